//! `rcx health-worker`: a child of the agent for checks that load a GPU driver or the runtime, and
//! so may hang or crash.
//!
//! Its standard input is a socket, on which it receives one task and sends its results. It exits
//! when that socket closes, whatever its other threads are doing.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{ExitCode, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{allreduce, deadline, gpu_test, inventory};
use crate::agent::rank_env::RankEnv;
use crate::base::error::{Error, Result};
use crate::base::program;
use crate::protocol::checks::CheckConfig;
use crate::protocol::frame::{self, Decoder};
use crate::protocol::{EnvChanges, IdBytes};
use crate::spec::Timeout;

#[derive(Serialize, Deserialize)]
pub enum WorkerTask {
    Inventory { limit: Option<Duration> },
    GpuTest { bytes: usize },
    Reduce { id: IdBytes, rank: u32, size: u32, bytes: u64 },
}

/// One end of the socket.
pub struct WorkerSocket {
    socket: UnixStream,
    decoder: Decoder,
}

impl WorkerSocket {
    /// Starts a worker in the ranks' environment. The agent's loop reaps it.
    pub fn start(config: &CheckConfig, changes: EnvChanges, task: &WorkerTask) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut env = RankEnv::new(&config.environment);
        changes.into_iter().for_each(|(name, value)| env.change(name, value));
        let mut command = env.command(program::ITSELF);
        command.arg("health-worker").stdin(OwnedFd::from(theirs));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command.spawn()?;
        let channel = Self { socket: ours, decoder: Decoder::default() };
        channel.send(task);
        Ok(channel)
    }

    /// Ignores errors: if the other end has closed, the next `receive` reports it.
    pub fn send(&self, message: &impl Serialize) {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes);
        let _ = (&self.socket).write_all(&bytes);
    }

    /// `step` names what the worker is doing, for the error message.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        step: &str,
        limit: Option<Duration>,
    ) -> std::result::Result<T, String> {
        let deadline = deadline::after(limit);
        let crashed = || format!("{step} crashed its process");
        loop {
            if let Some(message) = self.decoder.message().map_err(|_| crashed())? {
                return Ok(message);
            }
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if self.socket.set_read_timeout(left).is_err() {
                return Err(format!("{step} did not return within {}", Timeout(limit)));
            }
            match self.socket.read(self.decoder.space()) {
                Ok(length @ 1..) => self.decoder.filled(length),
                Err(it) if matches!(it.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => {}
                Ok(0) | Err(_) => return Err(crashed()),
            }
        }
    }
}

pub fn main() -> Result<ExitCode> {
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(Error::launch)?.into();
    let mut channel = WorkerSocket { socket, decoder: Decoder::default() };
    let task =
        channel.receive("", None).map_err(|_| Error::usage("only rcx health runs this command"))?;
    thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        leave()
    });
    match task {
        WorkerTask::Inventory { limit } => inventory::report(&channel, limit),
        WorkerTask::GpuTest { bytes } => gpu_test::report(&channel, bytes),
        WorkerTask::Reduce { id, rank, size, bytes } => {
            allreduce::report(&channel, id, rank, size, bytes)
        }
    }
    leave()
}

/// Exits without running exit handlers, in which a driver would wait for its own hung call.
fn leave() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}
