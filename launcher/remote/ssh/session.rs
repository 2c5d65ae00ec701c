//! Opens a libssh2 session to a host: resolves, connects, checks the host key, logs in and starts
//! `sh`.

use std::io::ErrorKind;
use std::net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use ssh2::{Channel, ErrorCode, MethodType, Session};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::config::Config;
use super::key::PublicKey;
use super::login::{self, Passphrases};
use super::trust::Trust;
use super::{SshError, pattern, pump};
use crate::remote::{ConnectError, Connection, deploy};

/// How long to try one of a host's addresses before the next.
const ADDRESS_TIMEOUT: Duration = Duration::from_secs(5);
/// libssh2's codes for a peer that hung up: banner, send, disconnect and receive.
const HUNG_UP: [i32; 5] = [-2, -3, -7, -13, -43];

pub const NO_ROUTE: &str =
    "This machine has no route there. Check its network, its routes and any VPN.";

/// Shuts the connection when dropped, which also releases a thread that is blocked on it.
pub struct Socket(pub TcpStream);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

pub async fn open_shell(
    config: &Config,
    confirmed: Option<PublicKey>,
    typed: Passphrases,
) -> Result<Connection, SshError> {
    let trust = Trust::load(config, confirmed);
    if trust.expects_certificate() && config.has_command {
        return Err(SshError::Unsupported("a host certificate".into()));
    }
    let attempts = config.get("connectionattempts").and_then(|it| it.parse().ok()).unwrap_or(1_u16);
    let mut stream = connect(config).await;
    for _ in 1..attempts {
        if stream.is_err() {
            sleep(Duration::from_secs(1)).await;
            stream = connect(config).await;
        }
    }
    let stream = stream?;
    let socket = Socket(stream.try_clone()?);
    let config = config.clone();
    let (session, channel) =
        on_thread(move || establish(stream, &config, &trust, &typed)).await??;
    Ok(pump::start(socket, session, channel)?)
}

/// Unlike `spawn_blocking`, work that is abandoned here does not hold up rcx's exit.
async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<T> {
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("ssh".into()).spawn(move || sender.send(work()).is_ok())?;
    receiver.await.map_err(std::io::Error::other)
}

async fn connect(config: &Config) -> Result<TcpStream, SshError> {
    let (name, port) = (config.hostname().to_owned(), config.port());
    let found = on_thread(move || (name, port).to_socket_addrs()).await?;
    // The C library's words for EAI_AGAIN, which std does not pass on as a code.
    if found.as_ref().is_err_and(|error| error.to_string().contains("Temporary failure")) {
        return Err(SshError::fatal(format!(
            "the name {} has no address, since no DNS server answers.\n\
             Check its spelling and this machine's network, or list the host by its address.",
            config.hostname()
        )));
    }
    let family = config.get("addressfamily").unwrap_or("any");
    let allowed = |it: &SocketAddr| family != if it.is_ipv4() { "inet6" } else { "inet" };
    let addresses: Vec<SocketAddr> = found.into_iter().flatten().filter(allowed).collect();
    if addresses.is_empty() {
        return Err(SshError::fatal(format!(
            "the name {} has no address.\nCheck its spelling, or list the host by its address.",
            config.hostname()
        )));
    }
    let mut failures: Vec<String> = Vec::new();
    let mut has_route = false;
    for (index, address) in addresses.iter().enumerate() {
        // TCP doubles the time between SYNs, so retry the last address with new connections.
        let outcome = loop {
            match timeout(ADDRESS_TIMEOUT, tokio::net::TcpStream::connect(address)).await {
                Err(_) if index + 1 == addresses.len() => {}
                outcome => break outcome,
            }
        };
        has_route |= !matches!(&outcome, Ok(Err(it)) if it.kind() == ErrorKind::NetworkUnreachable);
        match outcome {
            Ok(Ok(stream)) => {
                stream.set_nodelay(true)?;
                let stream = stream.into_std()?;
                stream.set_nonblocking(false)?;
                return Ok(stream);
            }
            Ok(Err(error)) => failures.push(format!("{address}: {error}")),
            Err(_) => failures.push(format!("{address}: no answer")),
        }
    }
    let remedy = match has_route {
        true => &format!("Check that it is up and that its SSH server listens on port {port}."),
        false => NO_ROUTE,
    };
    Err(SshError::fatal(format!("{}.\n{remedy}", failures.join("; "))))
}

fn establish(
    stream: TcpStream,
    config: &Config,
    trust: &Trust,
    typed: &Passphrases,
) -> Result<(Session, Channel), SshError> {
    let unsupported = |error: ssh2::Error| SshError::Unsupported(error.message().into());
    let address =
        stream.peer_addr().map_err(|error| ConnectError::Dropped(error.to_string()))?.ip();
    let mut session = Session::new().map_err(unsupported)?;
    choose_algorithms(&session, config, trust).map_err(unsupported)?;
    let socket = stream.try_clone()?;
    session.set_tcp_stream(stream);
    session.handshake().map_err(|error| match error.code() {
        ErrorCode::Session(code) if HUNG_UP.contains(&code) => {
            ConnectError::Dropped(error.message().into()).into()
        }
        _ => unsupported(error),
    })?;
    let (key, _) = session.host_key().ok_or_else(|| SshError::fatal("it showed no host key"))?;
    trust.check(&PublicKey(key.into()), address)?;
    login::log_in(&session, config, typed)?;

    let channel = session.channel_session().and_then(|mut channel| {
        channel.exec(deploy::SHELL)?;
        Ok(channel)
    });
    let channel = channel.map_err(|error| {
        // A connection that was reset has no peer any more.
        if let Err(cause) = socket.peer_addr() {
            return ConnectError::Dropped(cause.to_string()).into();
        }
        SshError::fatal(format!(
            "it let you in but would not run a command: {}.\nCheck that `ssh HOST true` works.",
            error.message()
        ))
    })?;
    Ok((session, channel))
}

/// Offers only what both the configuration allows and libssh2 has.
fn choose_algorithms(session: &Session, config: &Config, trust: &Trust) -> Result<(), ssh2::Error> {
    let lists = [
        (MethodType::Kex, "kexalgorithms"),
        (MethodType::HostKey, "hostkeyalgorithms"),
        (MethodType::CryptCs, "ciphers"),
        (MethodType::CryptSc, "ciphers"),
        (MethodType::MacCs, "macs"),
        (MethodType::MacSc, "macs"),
    ];
    for (method, key) in lists {
        let mut names = allowed(config.get(key).unwrap_or("*"), session.supported_algs(method)?);
        names.retain(|name| !name.contains("-cert-"));
        match method {
            MethodType::HostKey => trust.order(&mut names),
            // OpenSSL's AES is several times faster than libssh2's own ChaCha20.
            _ => names.sort_by_key(|name| !name.contains("gcm")),
        }
        session.method_pref(method, &names.join(","))?;
    }
    Ok(())
}

/// Without `ssh -G`, a list may still start with +, ^ or -, and hold wildcards.
pub fn allowed<'a>(list: &'a str, mut supported: Vec<&'a str>) -> Vec<&'a str> {
    if let Some(removed) = list.strip_prefix('-') {
        supported.retain(|name| !pattern::any_match(removed.split(','), name));
    } else if !list.starts_with(['+', '^']) {
        if !list.contains(['*', '?']) {
            return list.split(',').collect();
        }
        supported.retain(|name| pattern::any_match(list.split(','), name));
    }
    supported
}
