//! A process beside a `--head` that keeps the job's listeners there, and tells them to exit when
//! the head has gone, however it ended. `ps` shows it as `job-keeper`.

use std::io::{self, PipeReader, PipeWriter};
use std::process;
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::{EXIT, STAY, call, fork_session, leave_login, period};
use crate::base::error::{Error, Result};
use crate::remote::block_on;
use crate::spec::{Listener, RemoteOptions};

/// Starts the keeper, which runs until the returned pipe closes. `at_end` then runs in it. The
/// process must have only one thread.
pub fn start(options: &RemoteOptions, at_end: impl FnOnce()) -> io::Result<PipeWriter> {
    let (reader, writer) = io::pipe()?;
    if !fork_session()? {
        return Ok(writer);
    }
    drop(writer);
    // The name lacks "rcx", so that after `pkill -9 rcx` it still tells the listeners.
    let _ = nix::sys::prctl::set_name(c"job-keeper");
    let _ = leave_login();
    let _ = block_on(keep(options, reader, at_end));
    process::exit(0)
}

async fn keep(options: &RemoteOptions, mut head: PipeReader, at_end: impl FnOnce()) -> Result<()> {
    let (listeners, period) = (&options.listeners, period(options.timeout));
    let renew = async {
        loop {
            tokio::join!(tell(listeners, STAY, period), sleep(period));
        }
    };
    tokio::select! {
        () = renew => {}
        ended = spawn_blocking(move || io::copy(&mut head, &mut io::sink())) => {
            drop(ended.map_err(Error::launch)?);
        }
    }
    at_end();
    tell(listeners, EXIT, period).await;
    Ok(())
}

async fn tell(listeners: &[Listener], request: &'static str, limit: Duration) {
    let mut calls = JoinSet::new();
    for listener in listeners {
        let listener = listener.clone();
        calls.spawn_local(timeout(limit, async move { call(&listener, request).await }));
    }
    calls.join_all().await;
}
