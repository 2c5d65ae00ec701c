//! Takes a rank's call stack for the head's stall report, with py-spy or gdb if one is installed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::conn::HeadConn;
use super::program::Invocation;
use super::rank_env::RankEnv;
use super::spawn;
use crate::protocol::{RunReport, STACK_TIMEOUT};

const FRAMES: usize = 8;
const PY_SPY: &[&str] = &["py-spy", "dump", "--nonblocking", "--pid"];
/// gdb loads no start-up files or scripts, and prints no arguments: they may be secrets, and
/// reports get shared.
const GDB: &[&str] = &[
    "gdb",
    "-nx",
    "-batch",
    "-iex",
    "set auto-load off",
    "-iex",
    "set print frame-arguments none",
    "-ex",
    "bt 8",
    "-p",
];

/// The debuggers that are running, by pid.
#[derive(Default)]
pub struct Stacks(HashMap<Pid, Debugger>);

struct Debugger {
    rank: u32,
    output: File,
    started: Instant,
}

impl Stacks {
    /// Starts a debugger on `process`. The head always gets a reply, which is empty if none can
    /// run.
    pub fn take(&mut self, rank: u32, process: Option<Pid>, env: &RankEnv, head: &mut HeadConn) {
        match process.and_then(|pid| start(pid, env)) {
            Some((pid, output)) => {
                _ = self.0.insert(pid, Debugger { rank, output, started: Instant::now() })
            }
            None => head.send(RunReport::Stack(rank, Vec::new())),
        }
    }

    pub fn enforce_limit(&self) {
        let overdue = self.0.iter().filter(|(_, debugger)| {
            debugger.started.elapsed() > STACK_TIMEOUT - Duration::from_secs(1)
        });
        overdue.for_each(|(&pid, _)| _ = killpg(pid, Signal::SIGKILL));
    }

    /// Sends the stack to the head, if the reaped child is a debugger.
    pub fn ended(&mut self, pid: Pid, head: &mut HeadConn) {
        let Some(Debugger { rank, mut output, .. }) = self.0.remove(&pid) else { return };
        let mut bytes = Vec::new();
        let _ = output.rewind().and_then(|()| output.take(1 << 20).read_to_end(&mut bytes));
        head.send(RunReport::Stack(rank, frames(&String::from_utf8_lossy(&bytes))));
    }
}

fn start(process: Pid, env: &RankEnv) -> Option<(Pid, File)> {
    let executable = fs::read_link(format!("/proc/{process}/exe")).ok()?;
    let is_python = executable.file_name()?.as_encoded_bytes().starts_with(b"python");
    let py_spy = env.which("py-spy").filter(|_| is_python).map(|it| (it, PY_SPY));
    let (executable, flags) = py_spy.or_else(|| Some((env.which("gdb")?, GDB)))?;
    let arguments = flags.iter().map(Into::into).chain([process.to_string().into()]).collect();
    let mut env = env.clone();
    // gdb would otherwise download debug information.
    env.change("DEBUGINFOD_URLS", None::<&str>);
    let output = memfd_create(c"rcx-stack", MFdFlags::MFD_CLOEXEC).ok()?;
    let streams = [None, Some(output.try_clone().ok()?), None];
    let pid = spawn::tool(&Invocation { executable, arguments, python_path: None }, &env, streams)
        .ok()?;
    Some((pid, output.into()))
}

/// The innermost frames of the first thread. gdb numbers its frames, and py-spy indents them.
fn frames(output: &str) -> Vec<String> {
    let is_frame = |line: &&str| line.starts_with('#') || line.starts_with("    ");
    let frames = output.lines().skip_while(|line| !is_frame(line)).take_while(is_frame);
    let short = |line: &str| console::truncate_str(line.trim(), 160, "...").into_owned();
    frames.take(FRAMES).map(short).collect()
}
