//! `rcx listen`, which starts agents for a `--head` that cannot log in to its host. The user's
//! machine starts it, and gives the head its addresses and its secret.
//!
//! Each call through the `tunnel` is like a login, so resuming and restarts need nothing more. It
//! exits when the head's `keeper` says so, or has not called for a long time.

pub mod keeper;
mod server;

use std::fs::File;
use std::io;
use std::time::Duration;

use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};
use rcx_runtime::SocketConfig;
use serde::{Deserialize, Serialize};

pub use self::server::main;
use super::command::RemoteCommand;
use super::tunnel::Tunnel;
use super::{ConnectError, Connection, Connector, StderrBuffer, deploy};
use crate::base::error::{Error, Result};
use crate::protocol::RECONNECT_FOR;
use crate::spec::{Host, Listener};

/// What a caller asks for, as its first words in the tunnel.
const START_AGENT: &str = "agent";
const STAY: &str = "stay";
const EXIT: &str = "exit";
/// For how many host timeouts a listener stays without a call. It cannot tell a dead head from a
/// cut, after which the job may want its host back.
const PATIENCE: u32 = 10;
const TRIES: u32 = 3;

#[derive(Serialize, Deserialize)]
struct Open {
    network: SocketConfig,
    secret: [u8; 32],
    patience: Duration,
}

fn period(host_timeout: Option<Duration>) -> Duration {
    host_timeout.unwrap_or(RECONNECT_FOR)
}

/// Logs in to `host`, and leaves a listener there.
pub async fn start(host: Host, connector: &Connector, network: SocketConfig) -> Result<Listener> {
    // Each host has its own secret, so an address that leads to another host is not taken for it.
    let mut secret = [0; 32];
    getrandom::fill(&mut secret).map_err(Error::launch)?;
    let open = Open { network, secret, patience: PATIENCE * period(connector.timeout) };
    let addresses = RemoteCommand::open(&host, connector).await?.call("listen", open).await?;
    Ok(Listener { host, addresses, secret })
}

/// Has the listener start an agent. A reset at the wrong moment is tried again.
pub(super) async fn connect(
    listener: &Listener,
    connector: &Connector,
) -> std::result::Result<Connection, ConnectError> {
    let mut failure = String::new();
    for _ in 0..TRIES {
        failure = match connector.with_timeout(call(listener, START_AGENT)).await? {
            Ok(tunnel) => {
                let connection = tunnel.into_connection(StderrBuffer::default(), async {});
                match deploy::await_greeting(connection, connector).await {
                    Err(ConnectError::Ended(_)) => "its agent did not start".into(),
                    other => return other,
                }
            }
            Err(failure) => failure,
        };
    }
    Err(ConnectError::Final(format!(
        "this machine cannot log in there, and the listener that rcx left there failed ({failure}).\n\
         Check the firewall and --ports, or let this machine log in there with a key of its own."
    )))
}

async fn call(listener: &Listener, request: &str) -> std::result::Result<Tunnel, String> {
    let mut tunnel = Tunnel::call_any(&listener.addresses, listener.secret).await?;
    tunnel.introduce(request).await.map_err(|error| error.to_string())?;
    Ok(tunnel)
}

/// Forks, and returns whether this is the child, which has a session of its own. The process must
/// have only one thread.
fn fork_session() -> io::Result<bool> {
    // SAFETY: the process has one thread, so the child may do anything.
    match unsafe { fork() }? {
        ForkResult::Parent { .. } => Ok(false),
        ForkResult::Child => Ok(setsid().map(|_| true)?),
    }
}

/// Lets go of the standard streams, so that the login which started this process can end.
fn leave_login() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?)
}
