//! Takes a rank's call stack with py-spy or gdb, where one is installed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::link::Link;
use super::program::on_path;
use super::spawn;
use crate::protocol::{STACK_LIMIT, ToHead};

const FRAMES: usize = 8;

/// The debuggers that are running, by pid.
#[derive(Default)]
pub struct Stacks(HashMap<Pid, Debugger>);

struct Debugger {
    rank: u32,
    output: File,
    started: Instant,
}

impl Stacks {
    /// The head gets an answer in any case, if only an empty one.
    pub fn take(&mut self, rank: u32, process: Option<Pid>, link: &mut Link) {
        match process.and_then(start) {
            Some((pid, output)) => {
                _ = self.0.insert(pid, Debugger { rank, output, started: Instant::now() })
            }
            None => link.send(&ToHead::Stack(rank, Vec::new())),
        }
    }

    pub fn enforce_limit(&self) {
        let overdue = self.0.iter().filter(|(_, debugger)| {
            debugger.started.elapsed() > STACK_LIMIT - Duration::from_secs(1)
        });
        overdue.for_each(|(&pid, _)| _ = killpg(pid, Signal::SIGKILL));
    }

    /// A child has been reaped, which need not be a debugger.
    pub fn ended(&mut self, pid: Pid, link: &mut Link) {
        let Some(Debugger { rank, mut output, .. }) = self.0.remove(&pid) else { return };
        let mut bytes = Vec::new();
        let _ = output.rewind().and_then(|()| output.take(1 << 20).read_to_end(&mut bytes));
        link.send(&ToHead::Stack(rank, frames(&String::from_utf8_lossy(&bytes))));
    }
}

fn start(process: Pid) -> Option<(Pid, File)> {
    let executable = fs::read_link(format!("/proc/{process}/exe")).ok()?;
    let is_python = executable.file_name()?.as_encoded_bytes().starts_with(b"python");
    let mut command;
    if let Some(py_spy) = on_path("py-spy").filter(|_| is_python) {
        command = Command::new(py_spy);
        command.args(["dump", "--nonblocking", "--pid"]);
    } else {
        command = Command::new(on_path("gdb")?);
        // No start-up files, no scripts that come with the program, and no downloads.
        command.args(["-nx", "-batch", "-iex", "set auto-load off"]).env_remove("DEBUGINFOD_URLS");
        command.args(["-ex", &format!("backtrace {FRAMES}"), "-p"]);
    }
    let output = File::from(memfd_create(c"rcx-stack", MFdFlags::MFD_CLOEXEC).ok()?);
    command.arg(process.to_string()).stdin(Stdio::null()).stderr(Stdio::null());
    Some((spawn::child(command.stdout(output.try_clone().ok()?)).ok()?, output))
}

/// The innermost frames of the first thread. gdb numbers its frames, and py-spy indents them.
fn frames(output: &str) -> Vec<String> {
    let is_frame = |line: &&str| line.starts_with('#') || line.starts_with("    ");
    let frames = output.lines().skip_while(|line| !is_frame(line)).take_while(is_frame);
    let short = |line: &str| console::truncate_str(line.trim(), 160, "...").into_owned();
    frames.take(FRAMES).map(short).collect()
}
