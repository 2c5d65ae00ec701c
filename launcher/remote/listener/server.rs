//! The listener's process. `ps` shows it as `job-listener`.

use std::process::ExitCode;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{EXIT, Open, START_AGENT, fork_session, leave_login};
use crate::base::error::{Error, Result};
use crate::remote::port::Port;
use crate::remote::tunnel::{self, Tunnel};
use crate::remote::{block_on, command};

/// The pause after a failed `accept`, as when strangers hold all descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub fn main() -> Result<ExitCode> {
    let open: Open = command::question()?;
    if fork_session().map_err(Error::launch)? {
        let _ = nix::sys::prctl::set_name(c"job-listener");
        block_on(serve(open))?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn serve(Open { network, secret, patience }: Open) -> Result<()> {
    let port = Port::open(&network).map_err(|error| {
        Error::launch(format!("cannot listen: {error}\nCheck that --ports has a free port."))
    })?;
    command::answer(&port.addresses)?;
    leave_login().map_err(Error::launch)?;
    let (mut callers, mut agents, mut last_call) = (JoinSet::new(), JoinSet::new(), Instant::now());
    loop {
        tokio::select! {
            accepted = port.accept() => match accepted {
                // A stranger that says nothing must not keep a descriptor.
                Ok(stream) => _ = callers.spawn_local(async move {
                    timeout(tunnel::TIMEOUT, Tunnel::answer(stream, &secret)).await?
                }),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
            Some(caller) = callers.join_next() => {
                let Ok(Ok((request, tunnel))) = caller else { continue };
                last_call = Instant::now();
                match &*request {
                    START_AGENT => _ = agents.spawn_local(tunnel.serve_agent()),
                    EXIT => break,
                    _ => {}
                }
            }
            Some(_) = agents.join_next() => {}
            () = sleep_until(last_call + patience) => break,
        }
    }
    drop((port, callers));
    // Agents end by themselves without their head, and may still have something to tell it.
    while agents.join_next().await.is_some() {}
    Ok(())
}
