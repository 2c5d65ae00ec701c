//! The task that owns an open libssh2 session, and copies bytes between its channel and the
//! connection's streams.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use ssh2::{BlockDirections, Channel, Session};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::task::yield_now;
use tokio::time::sleep;

use super::session::Socket;
use crate::remote::{Connection, RemoteProcess, StderrBuffer};

pub const BROKE: &str = "the SSH connection broke";
const BUFFER: usize = 64 << 10;
const SMALL_BUFFER: usize = 1 << 10;
/// Smaller than `BUFFER`: the head sends little except files, and a pipe never frees its memory.
const TO_HOST: usize = 16 << 10;
/// A blocked write is retried after this long. A read may consume the window adjustment that it
/// waits for, and then no event would wake it.
const WRITE_RETRY: Duration = Duration::from_millis(10);

pub fn start(socket: Socket, session: Session, channel: Channel) -> io::Result<Connection> {
    socket.0.set_nonblocking(true)?;
    session.set_blocking(false);
    let ((writer, from_head), (reader, to_head)) = (duplex(TO_HOST), duplex(BUFFER));
    let output = StderrBuffer::default();
    // SAFETY: `Socket` owns its descriptor, and closes it only when dropped.
    let socket = unsafe { AsyncFd::register(socket)? };
    let mut pump = Pump { socket, session, channel, output: output.clone() };
    let process = RemoteProcess::new(output, async move {
        let ending = pump.run(from_head, to_head).await;
        ending.err().map(|error| format!("{BROKE}: {error}"))
    });
    Ok(Connection { reader: Box::new(reader), writer: Box::new(writer), process })
}

struct Pump {
    /// Declared first so that it is closed first, or libssh2 could block on the network while it
    /// frees the rest.
    socket: AsyncFd<Socket>,
    session: Session,
    channel: Channel,
    output: StderrBuffer,
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Pump {
    async fn run(
        &mut self,
        mut from_head: DuplexStream,
        mut to_head: DuplexStream,
    ) -> io::Result<()> {
        let (mut outgoing, mut incoming) = (vec![0; SMALL_BUFFER], vec![0; SMALL_BUFFER]);
        let (mut unsent, mut undelivered) = (0..0, 0..0);
        let (mut head_closed, mut eof_sent, mut drained) = (false, false, false);
        loop {
            let mut moved = false;
            if !unsent.is_empty() {
                let sent = self.call(|it| it.write(&outgoing[unsent.clone()])).await?.unwrap_or(0);
                unsent.start += sent;
                moved |= sent > 0;
            } else if head_closed && !eof_sent {
                eof_sent = self.call(|it| Ok(it.send_eof()?)).await?.is_some();
            }
            self.collect_stderr().await?;
            if undelivered.is_empty() {
                let received = self.call(|it| it.read(&mut incoming)).await?;
                // Loop once more after the end, to collect any stderr that arrived with it.
                if received == Some(0) && drained {
                    return Ok(());
                }
                drained = received == Some(0);
                undelivered = 0..received.unwrap_or(0);
                fit(&mut incoming, undelivered.end);
                moved |= drained;
            }
            let may_send = !unsent.is_empty() && self.channel.write_window().remaining > 0;
            tokio::select! {
                read = from_head.read(&mut outgoing), if unsent.is_empty() && !head_closed => {
                    unsent = 0..read?;
                    fit(&mut outgoing, unsent.end);
                    head_closed = unsent.is_empty();
                }
                written = to_head.write(&incoming[undelivered.clone()]), if !undelivered.is_empty() => {
                    // If the head has stopped reading, discard the data: it may still wait for the
                    // agent's exit.
                    undelivered.start += written.unwrap_or(undelivered.len());
                }
                ready = self.socket.readable() => ready?.clear_ready(),
                () = yield_now(), if moved => {}
                () = sleep(WRITE_RETRY), if may_send => {}
            }
        }
    }

    async fn collect_stderr(&mut self) -> io::Result<()> {
        let mut piece = [0; 1024];
        while let Some(length @ 1..) = self.call(|it| it.stderr().read(&mut piece)).await? {
            self.output.push(&piece[..length]);
        }
        Ok(())
    }

    /// Returns `None` if the call must wait for data from the host. After a partly sent packet
    /// libssh2 requires the same call again, so this retries that case itself.
    async fn call<T>(
        &mut self,
        mut call: impl FnMut(&mut Channel) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        loop {
            match call(&mut self.channel) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                other => return other.map(Some),
            }
            match self.session.block_directions() {
                BlockDirections::Outbound | BlockDirections::Both => {
                    self.socket.writable().await?.clear_ready();
                }
                _ => return Ok(None),
            }
        }
    }
}

/// Grows or shrinks a buffer to suit its last read, since the head may have thousands of sessions.
fn fit(buffer: &mut Vec<u8>, used: usize) {
    if used == buffer.len() {
        buffer.resize(BUFFER.min(2 * used), 0);
    } else if (1..buffer.len() / 8).contains(&used) && buffer.len() > SMALL_BUFFER {
        buffer.truncate(buffer.len() / 2);
        buffer.shrink_to_fit();
    }
}
