//! The agent's parent process, a subreaper that kills the ranks and their descendants if the agent
//! is killed. `ps` shows it as `job-guardian`.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{ForkResult, Pid, fork, getppid, setsid};

use super::descendants::{self, KILL_TIMEOUT, Reaped};
use super::workspace::Workspace;
use crate::protocol::WaitStatus;

/// The name lacks "rcx", so that `pkill rcx` leaves the reaper alive to clean up.
const NAME: &std::ffi::CStr = c"job-guardian";
/// What the agent receives if its reaper is killed.
pub const DEATH_SIGNAL: Signal = Signal::SIGPWR;

/// Forks. The parent becomes the reaper, and the child returns with every signal blocked. The
/// reaper clears `workspace` at the end. The process must have only one thread.
pub fn split(workspace: &Workspace) -> io::Result<()> {
    SigSet::all().thread_block()?;
    prctl::set_child_subreaper(true)?;
    let reaper = Pid::this();
    // SAFETY: the process has one thread, so the child may do anything.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        guard(child, workspace);
    }
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(DEATH_SIGNAL)?;
    if getppid() != reaper {
        return Err(io::Error::other("the guardian has died"));
    }
    // Ranks must not be stopped by, or take input from, the terminal that rcx was started on.
    setsid()?;
    Ok(())
}

fn guard(agent: Pid, workspace: &Workspace) -> ! {
    rename();
    let status = loop {
        match descendants::reap(0) {
            Reaped::Child(pid, status) if pid == agent => break ExitStatus::from_raw(status),
            Reaped::NoChildren => break ExitStatus::default(),
            _ => {}
        }
    };
    if !status.success() {
        kill_descendants();
    }
    let note = workspace.clear().unwrap_or_default();
    if status.signal().is_some() {
        // The head shows the end of this stderr as the reason for the lost host.
        let _ = writeln!(io::stderr(), "its agent {}\n{note}", WaitStatus::from(status));
    }
    process::exit(WaitStatus::from(status).code().into());
}

fn kill_descendants() {
    let start = Instant::now();
    while start.elapsed() < KILL_TIMEOUT {
        match descendants::reap(libc::WNOHANG) {
            Reaped::Child(..) => {}
            Reaped::NoChildren => return,
            Reaped::StillRunning => {
                descendants::signal_all(Signal::SIGKILL);
                thread::sleep(Duration::from_millis(2) + start.elapsed() / 4);
            }
        }
    }
}

/// Changes the name and, where the kernel allows, the command line that `ps` shows.
fn rename() -> Option<()> {
    prctl::set_name(NAME).ok()?;
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = stat.rsplit_once(") ")?.1.split(' ').skip(45).map(str::parse::<u64>);
    let (start, end) = (bounds.next()?.ok()?, bounds.next()?.ok()?);
    let mut line = NAME.to_bytes().to_vec();
    line.resize(end.checked_sub(start + 1)? as usize, 0);
    fs::File::options().write(true).open("/proc/self/mem").ok()?.write_all_at(&line, start).ok()
}
