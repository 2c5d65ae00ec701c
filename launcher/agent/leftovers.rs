//! Tells `teardown` whether the processes that ranks left behind are still working, as a save in
//! the background is, or only waiting, as a daemon is.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::descendants::{self, Process};
use crate::base::{format, os};

/// Processes count as idle once none of them has run for this long.
pub const IDLE_AFTER: Duration = Duration::from_secs(2);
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
        if sleeps != self.sleeps || threads.iter().any(|thread| matches!(thread.state, 'R' | 'D')) {
            (self.sleeps, self.last_work) = (sleeps, Instant::now());
        }
        // An upload sleeps for as long as its server takes to answer.
        self.last_work.elapsed() >= IDLE_AFTER && !has_connection(&processes)
    }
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
