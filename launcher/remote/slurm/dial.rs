//! `rcx dial`, which `srun` starts on each host. It calls the head, starts the agent, and carries the
//! agent's stdin and stdout through the `tunnel`.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::{env, io};

use hex::FromHex;

use crate::base::error::{Error, Result};
use crate::base::signals::Signals;
use crate::remote::block_on;
use crate::remote::tunnel::{SECRET_VARIABLE, Secret, Tunnel};

const NODE_VARIABLE: &str = "SLURMD_NODENAME";

pub fn main(addresses: Vec<SocketAddr>) -> Result<ExitCode> {
    let missing = |name: &str| Error::usage(format!("{name} is not set"));
    let secret = env::var(SECRET_VARIABLE).ok().and_then(|it| Secret::from_hex(it).ok());
    let secret = secret.ok_or_else(|| missing(SECRET_VARIABLE))?;
    let node = env::var(NODE_VARIABLE).map_err(|_| missing(NODE_VARIABLE))?;
    block_on(async {
        let tunnel = Tunnel::call_any(&addresses, secret).await.map_err(|failures| {
            Error::launch(format!("{node} cannot call the head ({failures})"))
        })?;
        let served = serve(tunnel, &node).await;
        served.map_err(|error| Error::launch(format!("the agent on {node} cannot start: {error}")))
    })
}

/// Returns only when the agent exits, even without a connection, since Slurm then ends the step.
async fn serve(mut tunnel: Tunnel, node: &str) -> io::Result<ExitCode> {
    // Slurm signals every process of the step, and the agent must still reach the head afterwards.
    let _signals = Signals::listen()?;
    tunnel.introduce(node).await?;
    Ok(tunnel.serve_agent().await?.code().into())
}
