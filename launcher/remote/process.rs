//! What is behind a connection's streams: a child process, or the task that drives an SSH session.
//! It keeps the end of their stderr for error messages.

use std::io;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::{Pid, setpgid, setsid};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Connection;

/// How long an agent may take to exit once its streams are closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const KEPT_OUTPUT: usize = 4096;

/// Dropping it cuts the connection. The agent then cleans up by itself.
pub struct RemoteProcess {
    pub(super) output: StderrBuffer,
    /// Completes when the remote end does, with its exit status or error if there is one.
    task: JoinHandle<Option<String>>,
}

/// The last bytes that the remote end wrote outside the protocol.
#[derive(Clone, Default)]
pub struct StderrBuffer(Arc<Mutex<Vec<u8>>>);

/// Decides whether a child keeps the terminal, and whether it dies with rcx.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChildRole {
    /// It outlives rcx for as long as it takes to stop the ranks. The process that it forks
    /// to run them starts a session of its own.
    LocalAgent,
    /// An srun, which outlives rcx too.
    Srun,
    /// A command such as ssh, without a terminal: it cannot prompt, and Ctrl-C does not reach it.
    Transport,
    /// An ssh that may prompt on the terminal.
    Prompting,
}

impl RemoteProcess {
    pub(super) fn new(
        output: StderrBuffer,
        task: impl Future<Output = Option<String>> + Send + 'static,
    ) -> Self {
        Self { output, task: tokio::spawn(task) }
    }

    /// What the agent, or the command that reaches it, has written to stderr.
    pub fn diagnostics(&self) -> String {
        let text = String::from_utf8_lossy(&self.output.bytes()).into_owned();
        let text =
            console::strip_ansi_codes(&text).replace(|it: char| it != '\n' && it.is_control(), "");
        text.lines().filter(|line| !line.trim().is_empty()).collect::<Vec<_>>().join("\n")
    }

    /// Waits briefly for the agent to exit. Drop the connection's streams first.
    pub async fn close(self) {
        self.stderr_tail().await;
    }

    /// Like `close`, and returns the remote end's stderr, or its exit status if that is empty.
    pub async fn stderr_tail(mut self) -> String {
        let ending =
            timeout(EXIT_TIMEOUT, &mut self.task).await.ok().and_then(Result::ok).flatten();
        let stderr = self.diagnostics();
        if stderr.is_empty() { ending.unwrap_or_default() } else { stderr }
    }
}

impl Drop for RemoteProcess {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl StderrBuffer {
    pub fn push(&self, more: &[u8]) {
        let mut bytes = self.bytes();
        bytes.extend_from_slice(more);
        let excess = bytes.len().saturating_sub(KEPT_OUTPUT);
        bytes.drain(..excess);
    }

    fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Connects to the standard streams of a new process.
pub fn spawn(mut command: Command, role: ChildRole) -> io::Result<Connection> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let group = super::relay::head_group().filter(|_| role == ChildRole::Prompting);
    if role == ChildRole::LocalAgent {
        // With `pre_exec`, std would fork the head, which takes longer than the exec.
        command.process_group(0);
    } else {
        // SAFETY: `detach` makes only async-signal-safe system calls.
        unsafe { command.pre_exec(move || Ok(detach(role, group)?)) };
    }
    let mut child = command.spawn()?;
    let streams = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(writer), Some(reader), Some(mut stderr)) = streams else {
        unreachable!("all three streams are piped")
    };
    let output = StderrBuffer::default();
    let kept = output.clone();
    let mut process = ChildGuard { child, role };
    let process = RemoteProcess::new(output, async move {
        let mut piece = [0; 1024];
        let draining = async {
            while let Ok(length @ 1..) = stderr.read(&mut piece).await {
                kept.push(&piece[..length]);
            }
        };
        tokio::pin!(draining);
        // A child of the process may keep its stderr open, so do not wait long for the end of that.
        let status = tokio::select! {
            () = &mut draining => process.wait().await,
            status = process.wait() => {
                let _ = timeout(Duration::from_millis(100), draining).await;
                status
            }
        };
        status.ok().map(|status| status.to_string())
    });
    Ok(Connection { reader: Box::new(reader), writer: Box::new(writer), process })
}

/// `group` is the head's process group, for a child that needs the terminal.
fn detach(role: ChildRole, group: Option<Pid>) -> nix::Result<()> {
    if let Some(group) = group {
        // Ctrl-C must reach only rcx, which needs this connection to stop the job.
        for key in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTSTP, Signal::SIGHUP] {
            // SAFETY: ignoring a signal installs no handler.
            unsafe { signal(key, SigHandler::SigIgn)? };
        }
        setpgid(Pid::from_raw(0), group)?;
    } else {
        setsid()?;
    }
    if role == ChildRole::Srun { Ok(()) } else { set_pdeathsig(Signal::SIGTERM) }
}

struct ChildGuard {
    child: Child,
    role: ChildRole,
}

impl ChildGuard {
    async fn wait(&mut self) -> io::Result<std::process::ExitStatus> {
        self.child.wait().await
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        // tokio returns the pid only until the child is reaped, so it cannot have been reused.
        let Some(pid) = self.child.id().map(|id| Pid::from_raw(id as i32)) else { return };
        let _ = match self.role {
            ChildRole::LocalAgent | ChildRole::Srun => Ok(()),
            ChildRole::Transport => killpg(pid, Signal::SIGTERM),
            ChildRole::Prompting => kill(pid, Signal::SIGTERM),
        };
    }
}
