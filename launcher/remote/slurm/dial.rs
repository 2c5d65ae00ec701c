//! `rcx dial`, which `srun` starts on each host. It calls the head, starts the agent, and carries the
//! agent's stdin and stdout through the `tunnel`.

use std::net::SocketAddr;
use std::process::{ExitCode, Stdio};
use std::time::Duration;
use std::{env, io};

use hex::FromHex;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::timeout;

use super::tunnel::{Secret, Tunnel};
use crate::base::error::{Error, Result};
use crate::base::signals::Signals;
use crate::protocol::WaitStatus;
use crate::remote::block_on;

pub const SECRET_VARIABLE: &str = "RCX_DIAL_SECRET";
const NODE_VARIABLE: &str = "SLURMD_NODENAME";
/// The limit for a call and its handshake.
pub const TIMEOUT: Duration = Duration::from_secs(20);
/// How long the last messages of an agent that has exited may take to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub fn main(addresses: Vec<SocketAddr>) -> Result<ExitCode> {
    let missing = |name: &str| Error::usage(format!("{name} is not set"));
    let secret = env::var(SECRET_VARIABLE).ok().and_then(|it| Secret::from_hex(it).ok());
    let secret = secret.ok_or_else(|| missing(SECRET_VARIABLE))?;
    let node = env::var(NODE_VARIABLE).map_err(|_| missing(NODE_VARIABLE))?;
    block_on(async {
        let tunnel = call(addresses, secret).await.map_err(|failures| {
            Error::launch(format!("{node} cannot call the head ({})", failures.join("; ")))
        })?;
        let served = serve(tunnel, &node).await;
        served.map_err(|error| Error::launch(format!("the agent on {node} cannot start: {error}")))
    })
}

/// Tries all of the head's addresses at once, and returns the first on which it proves itself.
async fn call(
    addresses: Vec<SocketAddr>,
    secret: Secret,
) -> std::result::Result<Tunnel, Vec<String>> {
    let mut attempts = JoinSet::new();
    for address in addresses {
        attempts.spawn_local(async move {
            let attempt = async { Tunnel::call(TcpStream::connect(address).await?, &secret).await };
            let result = timeout(TIMEOUT, attempt).await.unwrap_or_else(|late| Err(late.into()));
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
    Err(failures)
}

/// Returns only when the agent exits, even without a connection, since Slurm then ends the step.
async fn serve(mut tunnel: Tunnel, node: &str) -> io::Result<ExitCode> {
    // Slurm signals every process of the step, and the agent must still reach the head afterwards.
    let _signals = Signals::listen()?;
    tunnel.introduce(node).await?;
    let mut agent = Command::new(env::current_exe()?)
        .arg("agent")
        .env_remove(SECRET_VARIABLE)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (Some(output), Some(input)) = (agent.stdout.take(), agent.stdin.take()) else {
        unreachable!("both streams are piped")
    };
    let carrying = spawn_local(tunnel.carry(output, input));
    let status = WaitStatus::from(agent.wait().await?);
    let _ = timeout(FLUSH_TIMEOUT, carrying).await;
    Ok(status.code().into())
}
