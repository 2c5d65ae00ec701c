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
/// How long a thread must have slept without a break to count as parked.
const PARKED_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct BlockedEvidence {
    /// By communicator: the recorder page's count of idle polls, and when it last changed.
    idle_polls: HashMap<u64, (u64, Option<Instant>)>,
    /// Threads that only another thread can wake: their count of context switches, and since when
    /// it has been the same.
    parked: HashMap<Pid, (u64, Instant)>,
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
    pub fn evaluate(&mut self, pid: Pid, page: &Page) -> (bool, Vec<u64>) {
        // The library's threads have a slash in their names, which no program's name can have.
        let (program_threads, library_threads): (Vec<Process>, Vec<Process>) =
            threads(pid).partition(|thread| thread.pid == pid || !thread.name.starts_with("rcx/"));
        // A runnable thread is not blocked, even if an oversubscribed host keeps it off the CPU.
        let are_asleep = |threads: &[Process]| threads.iter().all(|thread| thread.state == 'S');
        if !are_asleep(&library_threads) {
            return (false, Vec::new());
        }
        let blocked = page.blocked_threads() as usize;
        let all_threads_blocked = blocked > 0
            && are_asleep(&program_threads)
            && (program_threads.len() <= blocked
                || program_threads.len() <= blocked + self.count_parked(pid, &program_threads));
        let is_recent = |at: &Option<Instant>| at.is_some_and(|at| at.elapsed() < RECENTLY);
        let stuck_comms =
            self.idle_polls.iter().filter(|(_, (_, at))| is_recent(at)).map(|(&id, _)| id);
        (all_threads_blocked, stuck_comms.collect())
    }

    /// Counts the threads that have slept on a futex for [`PARKED_FOR`]. /proc is not read
    /// atomically, so a thread counts only if it has not run between two readings.
    fn count_parked(&mut self, pid: Pid, threads: &[Process]) -> usize {
        let earlier = std::mem::take(&mut self.parked);
        let entry = |thread: &Process| {
            let read = |file| fs::read_to_string(format!("/proc/{pid}/task/{}/{file}", thread.pid));
            read("syscall").ok().filter(|call| waits_for_a_sibling(call, threads))?;
            let context_switches = context_switches(&read("status").ok()?)?;
            let same = earlier.get(&thread.pid).filter(|&&(before, _)| before == context_switches);
            Some((thread.pid, same.copied().unwrap_or((context_switches, Instant::now()))))
        };
        self.parked = threads.iter().filter_map(entry).collect();
        self.parked.values().filter(|(_, since)| since.elapsed() >= PARKED_FOR).count()
    }
}

/// Whether a thread's `syscall` file shows it at a lock, a condition or a join, with no time limit.
fn waits_for_a_sibling(call: &str, threads: &[Process]) -> bool {
    let mut words = call.split_whitespace();
    let is_futex = words.next().and_then(|it| it.parse().ok()) == Some(libc::SYS_futex);
    let arguments: Vec<u64> =
        words.map_while(|it| u64::from_str_radix(it.strip_prefix("0x")?, 16).ok()).collect();
    let (true, &[_, operation, value, 0, ..]) = (is_futex, &arguments[..]) else { return false };
    let operation = operation as i32 & !libc::FUTEX_CLOCK_REALTIME;
    let is_join = || threads.iter().any(|thread| thread.pid.as_raw() == value as i32);
    matches!(operation & !libc::FUTEX_PRIVATE_FLAG, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
        && (operation & libc::FUTEX_PRIVATE_FLAG != 0 || is_join())
}

fn context_switches(status: &str) -> Option<u64> {
    let counts = status.lines().filter_map(|line| line.split_once("voluntary_ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<u64>().ok()).reduce(|a, b| Some(a? + b?))?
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
