//! Evidence that a rank cannot go on by itself, from which the head proves a deadlock.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rcx_runtime::recorder::Page;

use super::descendants::{Process, threads};

/// A wait that has not been looked at for this long may be over without the rank knowing.
const RECENTLY: Duration = Duration::from_secs(1);
/// How long a thread must have slept without a break to count as parked.
const PARKED_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Stillness {
    /// By communicator: the page's count of looks, and when it last changed.
    looks: HashMap<u64, (u64, Option<Instant>)>,
    /// Threads that only another thread can wake: their count of turns, and since when.
    parked: HashMap<Pid, (u64, Instant)>,
}

impl Stillness {
    pub fn sample(&mut self, page: &Page) {
        let earlier = std::mem::take(&mut self.looks);
        let entry = |(id, count)| match earlier.get(&id) {
            Some(&(before, at)) if before == count => (id, (count, at)),
            known => (id, (count, known.map(|_| Instant::now()))),
        };
        self.looks = page.idle_polls().map(entry).collect();
    }

    /// A view's `is_inert` and `held`.
    pub fn judge(&mut self, pid: Pid, page: &Page) -> (bool, Vec<u64>) {
        // The library names its own threads, with a slash that no program's name has.
        let (programs, librarys): (Vec<Process>, Vec<Process>) =
            threads(pid).partition(|thread| thread.pid == pid || !thread.name.starts_with("rcx/"));
        // On a crowded host a thread that has been woken may wait long for its turn.
        let are_asleep = |threads: &[Process]| threads.iter().all(|thread| thread.state == 'S');
        if !are_asleep(&librarys) {
            return (false, Vec::new());
        }
        let blocked = page.blocked_threads() as usize;
        let is_inert = blocked > 0
            && are_asleep(&programs)
            && (programs.len() <= blocked
                || programs.len() <= blocked + self.count_parked(pid, &programs));
        let is_recent = |at: &Option<Instant>| at.is_some_and(|at| at.elapsed() < RECENTLY);
        let held = self.looks.iter().filter(|(_, (_, at))| is_recent(at)).map(|(&id, _)| id);
        (is_inert, held.collect())
    }

    /// Threads are not all read at one moment, so only those count that have not run in between.
    fn count_parked(&mut self, pid: Pid, threads: &[Process]) -> usize {
        let earlier = std::mem::take(&mut self.parked);
        let entry = |thread: &Process| {
            let read = |file| fs::read_to_string(format!("/proc/{pid}/task/{}/{file}", thread.pid));
            read("syscall").ok().filter(|call| waits_for_a_sibling(call, threads))?;
            let turns = turns(&read("status").ok()?)?;
            let same = earlier.get(&thread.pid).filter(|&&(before, _)| before == turns);
            Some((thread.pid, same.copied().unwrap_or((turns, Instant::now()))))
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

fn turns(status: &str) -> Option<u64> {
    let counts = status.lines().filter_map(|line| line.split_once("voluntary_ctxt_switches:"));
    counts.map(|(_, count)| count.trim().parse::<u64>().ok()).reduce(|a, b| Some(a? + b?))?
}

/// The host's TCP sockets that wait for an acknowledgement, as in a break in the network.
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
    pub fn have_data_on_the_way(&self, pid: Pid) -> bool {
        let files = || fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        !self.0.is_empty()
            && files().filter_map(|it| fs::read_link(it.path()).ok()).any(|it| self.0.contains(&it))
    }
}
