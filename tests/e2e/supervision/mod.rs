//! `rcx run`: starting ranks, their streams, stopping them, and saying why.

mod connections;
mod control;
mod debugger;
mod detached;
mod diagnosis;
mod faults;
mod hangs;
mod head;
mod hosts;
mod input;
mod outages;
mod output;
mod recovery;
mod stacks;
mod starting;
mod stock_nccl;
mod stragglers;
mod terminal;
mod trainer;
mod tree;
mod unattended;

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Running, program, rcx, wait_until};

fn run(flags: &str) -> Command {
    let mut command = rcx();
    command.arg("run").args(flags.split_whitespace());
    command
}

/// A job whose ranks run a shell line.
fn shell(flags: &str, line: &str) -> Command {
    let mut command = run(flags);
    command.args(["bash", "-c", line]);
    command
}

/// See tests/programs/misbehave.c. Nothing is on its path, since rcx needs no tool on a host.
fn misbehave(flags: &str, mode: &str, victim: u32) -> Command {
    let mut command = run(flags);
    command
        .args(["-x", "PATH=/nowhere"])
        .arg(program("misbehave"))
        .args([mode, &victim.to_string()]);
    command
}

/// From the rank's line `rank R pid P`.
fn pid_of(job: &Running, rank: u32) -> Pid {
    let start = format!("rank {rank} pid ");
    job.wait_for(&start, 1);
    let stdout = job.stdout();
    Pid::from_raw(
        stdout.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap(),
    )
}

/// The fields of /proc/PID/stat that follow the name: the state, the parent and so on.
fn stat(pid: Pid) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

fn is_alive(pid: Pid) -> bool {
    stat(pid).is_some_and(|fields| fields[0] != "Z")
}

fn parent(pid: Pid) -> Pid {
    Pid::from_raw(stat(pid).unwrap()[1].parse().unwrap())
}

/// Both are stopped first, so that neither gets to see the other die.
fn kill_agent_and_reaper(rank: Pid) {
    let both = [parent(rank), parent(parent(rank))];
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        both.iter().for_each(|&pid| kill(pid, signal).unwrap());
    }
}

fn all_processes() -> impl Iterator<Item = Pid> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw)
}

fn json(file: &Path) -> serde_json::Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// A variable by which one job's processes can be told from all others.
struct Mark(String);

impl Mark {
    fn on(command: &mut Command) -> Self {
        let value = format!("{:x}", fastrand::u128(..));
        command.env("TEST_MARK", &value);
        Self(format!("TEST_MARK={value}"))
    }

    fn processes(&self) -> Vec<Pid> {
        let environment = |pid: &Pid| fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let is_marked =
            |pid: &Pid| environment(pid).split(|&it| it == 0).any(|it| it == self.0.as_bytes());
        all_processes().filter(is_marked).collect()
    }

    #[track_caller]
    fn wait_until_gone(&self) {
        wait_until("the job's processes have gone", || self.processes().is_empty());
    }
}
