//! Tells `teardown` whether the processes that ranks left behind are still working, as a save in
//! the background is, or only waiting, as a daemon is.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use super::descendants::{self, Process};
use crate::base::{format, os};

/// Processes count as idle once none of them has run for this long.
pub const IDLE_AFTER: Duration = Duration::from_secs(2);
/// A sleep of up to this length is a pause in work, as between an upload's tries.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// The state column of /proc/net/tcp.
const ESTABLISHED: &str = "01";

pub struct Activity {
    /// By thread: how often it has gone to sleep.
    sleeps: BTreeMap<Pid, Option<u64>>,
    last_work: Instant,
}

impl Activity {
    pub fn new() -> Self {
        Self { sleeps: BTreeMap::new(), last_work: Instant::now() }
    }

    /// Samples all descendants, and returns whether they have been idle for [`IDLE_AFTER`].
    pub fn is_idle(&mut self) -> bool {
        let processes = descendants::all();
        let threads: Vec<Process> =
            processes.iter().flat_map(|it| descendants::threads(it.pid)).collect();
        let count = |thread: &Process| {
            let status = format!("/proc/{}/status", thread.pid);
            (thread.pid, os::keyed_number(status, "voluntary_ctxt_switches:"))
        };
        let sleeps: BTreeMap<Pid, Option<u64>> = threads.iter().map(count).collect();
        if sleeps != self.sleeps || threads.iter().any(is_working) {
            (self.sleeps, self.last_work) = (sleeps, Instant::now());
        }
        // An upload sleeps for as long as its server takes to answer.
        self.last_work.elapsed() >= IDLE_AFTER && !has_connection(&processes)
    }
}

fn is_working(thread: &Process) -> bool {
    matches!(thread.state, 'R' | 'D')
        || sleep_length(thread.pid).is_some_and(|it| it <= LONGEST_PAUSE)
}

/// For at most how much longer the thread sleeps, if it waits for nothing but the time.
fn sleep_length(thread: Pid) -> Option<Duration> {
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let (number, rest) = call.split_once(' ')?;
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16);
    let arguments: Vec<u64> = rest.split_whitespace().flat_map(hex).collect();
    let (address, clock) = match (number.parse().ok()?, &arguments[..]) {
        (libc::SYS_clock_nanosleep, &[clock, flags, time, ..]) => {
            (time, (flags as i32 & libc::TIMER_ABSTIME != 0).then_some(clock))
        }
        // Python up to 3.10 sleeps by selecting among no descriptors.
        (libc::SYS_nanosleep, &[time, ..]) | (libc::SYS_pselect6, &[0, _, _, _, time, ..]) => {
            (time, None)
        }
        _ => return None,
    };
    let mut seconds = [0; 8];
    File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut seconds, address).ok()?;
    let now = clock.map(|it| clock_gettime(ClockId::from_raw(it as _))).transpose().ok()?;
    Some(
        Duration::from_secs(u64::from_ne_bytes(seconds))
            .saturating_sub(now.map_or(Duration::ZERO, Into::into)),
    )
}

/// Like `gzip (pid 7), sh (pid 6)`, or `None` if no descendant is left.
pub fn names() -> Option<String> {
    let alive = descendants::all().into_iter().filter(|it| it.state != 'Z');
    let names = alive.map(|it| format!("{} (pid {})", format::plain(&it.name), it.pid));
    Some(format::some_of(names)).filter(|it| !it.is_empty())
}

fn has_connection(processes: &[Process]) -> bool {
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|it| fs::read_to_string(it).unwrap_or_default());
    let link = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        (fields.get(3) == Some(&ESTABLISHED)).then_some(format!("socket:[{}]", fields.get(9)?))
    };
    let links: HashSet<String> = tables.iter().flat_map(|it| it.lines()).filter_map(link).collect();
    let directories = processes.iter().flat_map(|it| fs::read_dir(format!("/proc/{}/fd", it.pid)));
    let mut targets = directories.flatten().flatten().flat_map(|it| fs::read_link(it.path()));
    targets.any(|target| links.contains(&*target.to_string_lossy()))
}
