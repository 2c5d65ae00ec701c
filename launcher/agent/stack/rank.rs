//! Reads one rank: finds the program behind its wrappers, adds its child processes, and tells
//! whether it has moved since the last reading.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::caution::{Caution, Counts};
use super::process::{Reader, Reading};
use super::{calls, python, registers};
use crate::agent::descendants::Process;
use crate::protocol::{Motion, Occasion, Stack, Worker};

const MOST_CHILDREN: usize = 32;
/// A busy loop that spends most of its time on one line is read this many more times, to catch it
/// on another.
const REPEATS: usize = 10;
const BETWEEN_REPEATS: Duration = Duration::from_millis(7);
const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "tcsh", "csh", "fish"];

/// A rank's processes, parents first.
pub struct Family {
    pub processes: Vec<Process>,
    /// The one that uses rcx's library.
    client: Option<Pid>,
    occasion: Occasion,
    asked: Instant,
    /// Those of the running ones when stacks were asked for, so that all are watched at once.
    counts: HashMap<Pid, Counts>,
}

/// What is kept of a reading, to compare the next with.
#[derive(Clone, Copy)]
pub struct Position {
    fingerprint: Option<u64>,
    counts: Option<Counts>,
    switches: Option<u64>,
    ticks: u64,
}

pub fn read(
    reader: &mut Reader,
    family: &Family,
    before: Option<Position>,
    repeats_left: &AtomicI32,
) -> (Stack, Motion, Option<Position>) {
    let Some(program) = family.program() else {
        return (Stack::unreadable("it has exited"), Motion::Moved, None);
    };
    let switches = registers::switches(program.pid);
    let mut caution = family.caution(program.pid, before.and_then(|it| it.counts));
    let Reading { mut stack, fingerprint, is_exact } = reader.read(program.pid, &mut caution);
    let has_moved = |it: Option<u64>| it.is_none() || it != before.and_then(|it| it.fingerprint);
    let ticks = program.user_ticks;
    // On a crowded host a thread may be ready to run, and not have had its turn.
    let is_starved = switches.is_none()
        && stack.waits_in.is_none()
        && before.is_some_and(|it| it.ticks == ticks);
    let motion = if has_moved(fingerprint) || is_starved {
        Motion::Moved
    } else if is_exact || switches.is_some() && switches == before.and_then(|it| it.switches) {
        Motion::Still
    } else if switches.is_none()
        && stack.waits_in.is_none()
        && repeats_left.fetch_sub(1, Ordering::Relaxed) > 0
        && (0..REPEATS).any(|_| {
            thread::sleep(BETWEEN_REPEATS);
            has_moved(reader.read(program.pid, &mut caution).fingerprint)
        })
    {
        Motion::Moved
    } else {
        Motion::Unchanged
    };
    // Counted afresh, since reading may have woken the thread.
    let switches = registers::switches(program.pid);
    let counts = Counts::read(program.pid);
    stack.is_stopped = program.state == 'T';
    for child in family.below(program.pid).into_iter().take(MOST_CHILDREN) {
        let frames = reader.frames(child, &mut family.caution(child, None));
        stack.workers.extend((!frames.is_empty()).then_some(Worker { is_thread: false, frames }));
    }
    stack.workers.sort();
    stack.workers.dedup();
    (stack, motion, Some(Position { fingerprint, counts, switches, ticks }))
}

impl Family {
    pub fn new(processes: Vec<Process>, client: Option<Pid>, occasion: Occasion) -> Self {
        let watched = processes.iter().filter(|it| occasion == Occasion::Once && it.state == 'R');
        let counts = watched.filter_map(|it| Some((it.pid, Counts::read(it.pid)?))).collect();
        Self { processes, client, occasion, asked: Instant::now(), counts }
    }

    /// The counts of the process's last reading go further back, and serve if it has only spun since.
    fn caution(&self, pid: Pid, last_read: Option<Counts>) -> Caution {
        let before = match self.counts.get(&pid) {
            Some(now) => last_read.filter(|it| now.has_only_spun_since(it)).or(Some(*now)),
            None => last_read,
        };
        Caution::new(self.occasion, self.asked, before)
    }

    fn alive(&self) -> impl DoubleEndedIterator<Item = &Process> {
        self.processes.iter().filter(|it| it.state != 'Z')
    }

    /// The process that does the rank's work. Those above it are wrappers, and those below it are
    /// its workers.
    fn program(&self) -> Option<&Process> {
        if self.processes.len() == 1 {
            return self.alive().next();
        }
        let maps = |it: &Process| proc_maps::get_process_maps(it.pid.as_raw()).unwrap_or_default();
        let communicates =
            |it: &&Process| maps(it).iter().filter_map(|it| it.filename()).any(calls::communicates);
        let is_python = |it: &&Process| python::interpreter(&maps(it)).is_some();
        let has_child = |it: &Process| self.alive().any(|child| child.parent == it.pid);
        let is_no_wrapper = |it: &&Process| {
            !has_child(it) || !(SHELLS.contains(&&*it.name) || registers::waits_for_child(it.pid))
        };
        (self.alive().find(|it| Some(it.pid) == self.client))
            .or_else(|| self.alive().find(communicates))
            .or_else(|| self.alive().filter(is_python).find(is_no_wrapper))
            .or_else(|| self.alive().rfind(is_python))
            .or_else(|| self.alive().find(is_no_wrapper))
    }

    fn below(&self, ancestor: Pid) -> Vec<Pid> {
        let mut found = vec![ancestor];
        for process in self.alive() {
            if found.contains(&process.parent) {
                found.push(process.pid);
            }
        }
        found.split_off(1)
    }
}
