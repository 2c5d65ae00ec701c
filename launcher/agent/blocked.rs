//! Collects evidence that a rank cannot make progress by itself. `monitor` puts it in the rank's
//! status, from which the supervisor proves a deadlock.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rcx_runtime::recorder::Page;

use super::descendants::{Process, threads};

/// A wait that the rank has not polled for this long may have ended without the rank noticing.
const RECENTLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct BlockedEvidence {
    /// By communicator: the recorder page's count of idle polls, and when it last changed.
    idle_polls: HashMap<u64, (u64, Option<Instant>)>,
}

impl BlockedEvidence {
    pub fn sample(&mut self, page: &Page) {
        let earlier = std::mem::take(&mut self.idle_polls);
        let entry = |(id, count)| match earlier.get(&id) {
            Some(&(before, at)) if before == count => (id, (count, at)),
            known => (id, (count, known.map(|_| Instant::now()))),
        };
        self.idle_polls = page.idle_polls().map(entry).collect();
    }

    /// Returns `all_threads_blocked` and `stuck_comms` for the rank's status.
    pub fn evaluate(&self, pid: Pid, page: &Page) -> (bool, Vec<u64>) {
        // The library's threads have a slash in their names, which no program's name can have.
        let (program_threads, library_threads): (Vec<Process>, Vec<Process>) =
            threads(pid).partition(|thread| thread.pid == pid || !thread.name.starts_with("rcx/"));
        // A runnable thread is not blocked, even if an oversubscribed host keeps it off the CPU.
        let are_asleep = |threads: &[Process]| threads.iter().all(|thread| thread.state == 'S');
        if !are_asleep(&library_threads) {
            return (false, Vec::new());
        }
        let blocked = page.blocked_threads() as usize;
        // Any other thread may yet send, even one that only a signal can wake.
        let all_threads_blocked =
            (1..=blocked).contains(&program_threads.len()) && are_asleep(&program_threads);
        let is_recent = |at: &Option<Instant>| at.is_some_and(|at| at.elapsed() < RECENTLY);
        let stuck_comms =
            self.idle_polls.iter().filter(|(_, (_, at))| is_recent(at)).map(|(&id, _)| id);
        (all_threads_blocked, stuck_comms.collect())
    }
}

/// The host's TCP sockets that have unacknowledged data, as during a network outage.
pub struct Sockets(LazyCell<HashSet<PathBuf>>);

impl Default for Sockets {
    fn default() -> Self {
        Self(LazyCell::new(|| {
            const RETRANSMIT_TIMER: &str = "01:";
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
            let waiting = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, _, _, _, _, timer, _, _, _, inode, ..]
                    if timer.starts_with(RETRANSMIT_TIMER) =>
                {
                    Some(format!("socket:[{inode}]").into())
                }
                _ => None,
            };
            tables.iter().flatten().flat_map(|table| table.lines()).filter_map(waiting).collect()
        }))
    }
}

impl Sockets {
    pub fn have_unacked_data(&self, pid: Pid) -> bool {
        let files = || fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        !self.0.is_empty()
            && files().filter_map(|it| fs::read_link(it.path()).ok()).any(|it| self.0.contains(&it))
    }
}
