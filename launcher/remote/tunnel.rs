//! The encrypted connection between the head and a host that it does not log in to: one that `srun`
//! started, or one with a `listener`. It is the Noise protocol: both sides prove the job's secret,
//! and agree on keys that the secret does not reveal.
//!
//! Each message on the wire is a two-byte big-endian length and then that many bytes.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;
use std::{env, io};

use snow::{Builder, HandshakeState, StatelessTransportState};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, duplex};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Connection, RemoteProcess, StderrBuffer};
use crate::protocol::WaitStatus;
use crate::protocol::command::FORWARDED;

/// The limit for a call and its handshake.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// How `srun` gives the secret to `rcx dial`.
pub const SECRET_VARIABLE: &str = "RCX_DIAL_SECRET";
/// How long the last messages of an agent that has exited may take to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const BUFFER: usize = 32 << 10;
const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
const TAG: usize = 16;
/// Small, since the head keeps a buffer of this size for each host.
const MOST_PLAIN: usize = 16 << 10;
/// A public key and a tag.
const HANDSHAKE: usize = 32 + TAG;
const LONGEST_NAME: usize = 255;

pub type Secret = [u8; 32];

pub struct Tunnel {
    socket: TcpStream,
    keys: StatelessTransportState,
}

fn builder(secret: &Secret) -> Builder<'_> {
    let protocol = PROTOCOL.parse().expect("the name is valid");
    Builder::new(protocol).psk(0, secret).expect("the protocol has this place for a secret")
}

/// Frames the message that `write` puts in a buffer of `length` bytes, and sends it.
async fn send(
    to: &mut (impl AsyncWrite + Unpin),
    length: usize,
    write: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>,
) -> io::Result<()> {
    let mut bytes = vec![0; 2 + length];
    bytes[..2].copy_from_slice(&(length as u16).to_be_bytes());
    write(&mut bytes[2..]).map_err(io::Error::other)?;
    to.write_all(&bytes).await
}

/// Receives a message of at most `longest` bytes, and returns what `read` decrypts from it.
async fn receive(
    from: &mut (impl AsyncRead + Unpin),
    longest: usize,
    read: impl FnOnce(&[u8], &mut [u8]) -> Result<usize, snow::Error>,
) -> io::Result<Vec<u8>> {
    let stranger = || io::Error::other("something else answered");
    let length = Some(usize::from(from.read_u16().await?)).filter(|&it| it <= longest);
    let mut sealed = vec![0; length.ok_or_else(stranger)?];
    from.read_exact(&mut sealed).await?;
    let mut plain = vec![0; sealed.len()];
    let length = read(&sealed, &mut plain).map_err(|_| stranger())?;
    plain.truncate(length);
    Ok(plain)
}

impl Tunnel {
    /// Calls all of a peer's addresses at once, and returns the first on which it proves itself.
    /// [`Self::introduce`] must follow.
    pub async fn call_any(addresses: &[SocketAddr], secret: Secret) -> Result<Self, String> {
        let mut attempts = JoinSet::new();
        for &address in addresses {
            attempts.spawn(async move {
                let attempt =
                    async { Self::call(TcpStream::connect(address).await?, &secret).await };
                let result =
                    timeout(TIMEOUT, attempt).await.unwrap_or_else(|late| Err(late.into()));
                result.map_err(|error| format!("{address}: {error}"))
            });
        }
        let mut failures = Vec::new();
        while let Some(Ok(attempt)) = attempts.join_next().await {
            match attempt {
                Ok(tunnel) => return Ok(tunnel),
                Err(failure) => failures.push(failure),
            }
        }
        Err(failures.join("; "))
    }

    async fn call(socket: TcpStream, secret: &Secret) -> io::Result<Self> {
        Self::handshake(socket, builder(secret).build_initiator().map_err(io::Error::other)?).await
    }

    /// Says who calls, or what for.
    pub async fn introduce(&mut self, words: &str) -> io::Result<()> {
        let write = |it: &mut [u8]| self.keys.write_message(0, words.as_bytes(), it);
        send(&mut self.socket, words.len() + TAG, write).await
    }

    /// Returns the caller's introduction, which also shows that the handshake was not replayed.
    pub async fn answer(socket: TcpStream, secret: &Secret) -> io::Result<(String, Self)> {
        let state = builder(secret).build_responder().map_err(io::Error::other)?;
        let mut tunnel = Self::handshake(socket, state).await?;
        let read = |sealed: &[u8], plain: &mut [u8]| tunnel.keys.read_message(0, sealed, plain);
        let name = receive(&mut tunnel.socket, LONGEST_NAME + TAG, read).await?;
        Ok((String::from_utf8_lossy(&name).into(), tunnel))
    }

    async fn handshake(mut socket: TcpStream, mut state: HandshakeState) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        while !state.is_handshake_finished() {
            if state.is_my_turn() {
                send(&mut socket, HANDSHAKE, |it| state.write_message(&[], it)).await?;
            } else {
                receive(&mut socket, HANDSHAKE, |it, plain| state.read_message(it, plain)).await?;
            }
        }
        Ok(Self { socket, keys: state.into_stateless_transport_mode().map_err(io::Error::other)? })
    }

    /// The head's end. The connection's process lasts until `ended` has completed too.
    pub fn into_connection(
        self,
        stderr: StderrBuffer,
        ended: impl Future<Output = ()> + Send + 'static,
    ) -> Connection {
        let ((writer, input), (reader, output)) = (duplex(BUFFER), duplex(BUFFER));
        let process = RemoteProcess::new(stderr, async move {
            self.carry(input, output).await;
            ended.await;
            None
        });
        Connection { reader: Box::new(reader), writer: Box::new(writer), process }
    }

    /// The host's end: starts an agent, and carries its stdin and stdout. Returns only when the
    /// agent exits, even without a connection.
    pub async fn serve_agent(self) -> io::Result<WaitStatus> {
        let mut agent = Command::new(env::current_exe()?)
            .arg("agent")
            .env_remove(SECRET_VARIABLE)
            .env_remove(FORWARDED)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (Some(output), Some(input)) = (agent.stdout.take(), agent.stdin.take()) else {
            unreachable!("both streams are piped")
        };
        let mut carrying = JoinSet::new();
        carrying.spawn(self.carry(output, input));
        let status = agent.wait().await?;
        let _ = timeout(FLUSH_TIMEOUT, carrying.join_next()).await;
        Ok(status.into())
    }

    /// Sends `input` and delivers to `output`, until both have ended. An error, such as a changed
    /// message, ends its direction.
    async fn carry(self, mut input: impl AsyncRead + Unpin, mut output: impl AsyncWrite + Unpin) {
        let (keys, (mut from_peer, mut to_peer)) = (&self.keys, self.socket.into_split());
        // Nonce 0 is the introduction's.
        let sending = async move {
            let mut plain = vec![0; MOST_PLAIN];
            for nonce in 1.. {
                let length = input.read(&mut plain).await.ok().filter(|&it| it > 0)?;
                let write = |it: &mut [u8]| keys.write_message(nonce, &plain[..length], it);
                send(&mut to_peer, length + TAG, write).await.ok()?;
            }
            Some(())
        };
        let receiving = async move {
            for nonce in 1.. {
                let read =
                    |sealed: &[u8], plain: &mut [u8]| keys.read_message(nonce, sealed, plain);
                let plain = receive(&mut from_peer, MOST_PLAIN + TAG, read).await.ok()?;
                output.write_all(&plain).await.ok()?;
            }
            Some(())
        };
        tokio::join!(sending, receiving);
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    const TEXT: &[u8] = b"TOKEN=not-for-the-wire";

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    /// Sends `TEXT` from a head to a host, and flips the byte at `spoiled` on the way. Returns what
    /// the wire carried and what arrived.
    async fn transfer(hosts_secret: Secret, spoiled: Option<usize>) -> (Vec<u8>, Vec<u8>) {
        let ((host, to_host), (to_head, head)) = (pair().await, pair().await);
        let ((mut from_host, mut to_host), (mut from_head, mut to_head)) =
            (to_host.into_split(), to_head.into_split());
        let (mut wire, mut arrived) = (Vec::new(), Vec::new());
        let up = async move { tokio::io::copy(&mut from_host, &mut to_head).await };
        let down = async {
            while let Ok(byte) = from_head.read_u8().await {
                let _ = to_host.write_u8(byte ^ u8::from(spoiled == Some(wire.len()))).await;
                wire.push(byte);
            }
            drop(to_host);
        };
        let head = async {
            if let Ok((name, tunnel)) = Tunnel::answer(head, &[1; 32]).await {
                assert_eq!(name, "n1");
                tunnel.carry(TEXT, tokio::io::sink()).await;
            }
        };
        let host = async {
            if let Ok(mut tunnel) = Tunnel::call(host, &hosts_secret).await {
                tunnel.introduce("n1").await.unwrap();
                tunnel.carry(tokio::io::empty(), &mut arrived).await;
            }
        };
        let _ = tokio::join!(up, down, head, host);
        (wire, arrived)
    }

    #[tokio::test]
    async fn only_a_host_with_the_secret_gets_the_text_and_only_unchanged() {
        let (wire, arrived) = transfer([1; 32], None).await;
        assert!(arrived == TEXT && memchr::memmem::find(&wire, b"TOKEN").is_none());
        for spoiled in [10, wire.len() - TAG - 1] {
            assert_eq!(transfer([1; 32], Some(spoiled)).await.1, b"");
        }
        assert_eq!(transfer([2; 32], None).await, (Vec::new(), Vec::new()));
    }
}
