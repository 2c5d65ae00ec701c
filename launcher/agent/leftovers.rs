//! Tells `teardown` whether the processes that ranks left behind may still do work, as a save in
//! the background may. They are idle only if it shows that nothing will wake them in time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use super::descendants::{self, Process};
use crate::base::{format, os};

/// Processes count as idle once none of them has run for this long.
pub const IDLE_AFTER: Duration = Duration::from_secs(2);
/// These hold nothing of the job's, and forbid others to see what they wait for.
const KEY_AGENTS: [&str; 2] = ["ssh-agent", "gpg-agent"];

pub struct Activity {
    /// By thread: how often it has gone to sleep.
    sleeps: BTreeMap<Pid, Option<u64>>,
    last_work: Instant,
}

impl Activity {
    pub fn new() -> Self {
        Self { sleeps: BTreeMap::new(), last_work: Instant::now() }
    }

    /// Samples all descendants, and returns whether they have been idle for [`IDLE_AFTER`] and will
    /// stay so for the time that is `left`.
    pub fn is_idle(&mut self, left: Duration) -> bool {
        let processes =
            descendants::all().into_iter().filter(|it| !KEY_AGENTS.contains(&it.name.as_str()));
        let threads: Vec<Process> = processes.flat_map(|it| descendants::threads(it.pid)).collect();
        let count = |thread: &Process| {
            let status = format!("/proc/{}/status", thread.pid);
            (thread.pid, os::keyed_number(status, "voluntary_ctxt_switches:"))
        };
        let sleeps: BTreeMap<Pid, Option<u64>> = threads.iter().map(count).collect();
        let stays_asleep = |it: &Process| it.state == 'Z' || stays_asleep(it, left) == Some(true);
        if sleeps != self.sleeps || !threads.iter().all(stays_asleep) {
            (self.sleeps, self.last_work) = (sleeps, Instant::now());
        }
        self.last_work.elapsed() >= IDLE_AFTER
    }
}

/// Whether only another leftover can wake the thread within `left`. `None` if /proc does not say.
fn stays_asleep(thread: &Process, left: Duration) -> Option<bool> {
    let pid = (thread.state == 'S').then_some(thread.pid)?;
    let call = fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
    let (number, rest) = call.split_once(' ')?;
    let hex = |word: &str| u64::from_str_radix(word.trim_start_matches("0x"), 16);
    let arguments: Vec<u64> = rest.split_whitespace().flat_map(hex).collect();
    Some(match (number.parse().ok()?, &arguments[..]) {
        (libc::SYS_clock_nanosleep, &[clock, flags, time, ..])
            if flags as i32 & libc::TIMER_ABSTIME != 0 =>
        {
            let now = clock_gettime(ClockId::from_raw(clock as _)).ok()?;
            read_time(pid, time)?.saturating_sub(now.into()) > left
        }
        // Python up to 3.10 sleeps by selecting among no descriptors.
        (libc::SYS_clock_nanosleep, &[_, _, time, ..])
        | (libc::SYS_nanosleep, &[time, ..])
        | (libc::SYS_pselect6, &[0, _, _, _, time, ..]) => {
            // The sleep may have begun at any time since the thread did.
            read_time(pid, time)?.saturating_sub(thread.age()?) > left
        }
        (libc::SYS_wait4 | libc::SYS_waitid, _) | (libc::SYS_futex, &[_, _, _, 0, ..]) => true,
        (libc::SYS_rt_sigsuspend, _) => !catches_alarm(pid)?,
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_pause, _) => !catches_alarm(pid)?,
        (libc::SYS_read, &[descriptor, ..]) => {
            is_private_pipe(&fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?)
        }
        (libc::SYS_ppoll, &[list, count, 0, ..]) => polls_private_pipes(pid, list, count)?,
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_poll, &[list, count, timeout, ..]) if (timeout as i32) < 0 => {
            polls_private_pipes(pid, list, count)?
        }
        _ => false,
    })
}

fn read_memory<const N: usize>(thread: Pid, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut bytes, address).ok()?;
    Some(bytes)
}

/// The whole seconds of a `timespec`.
fn read_time(thread: Pid, address: u64) -> Option<Duration> {
    read_memory(thread, address).map(u64::from_ne_bytes).map(Duration::from_secs)
}

fn catches_alarm(thread: Pid) -> Option<bool> {
    let status = fs::read_to_string(format!("/proc/{thread}/status")).ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"))?;
    Some(u64::from_str_radix(mask.trim(), 16).ok()? & (1 << (libc::SIGALRM - 1)) != 0)
}

fn polls_private_pipes(thread: Pid, list: u64, count: u64) -> Option<bool> {
    let target = |index: u64| {
        let entry = list + index * size_of::<libc::pollfd>() as u64;
        let descriptor = i32::from_ne_bytes(read_memory(thread, entry)?);
        fs::read_link(format!("/proc/{thread}/fd/{descriptor}")).ok()
    };
    let is_private = |index| target(index).is_some_and(|it| is_private_pipe(&it));
    Some(!catches_alarm(thread)? && (0..count).all(is_private))
}

/// Whether a descriptor's target is a pipe that the job made. The agent holds all others that ranks
/// are given or inherit.
fn is_private_pipe(target: &Path) -> bool {
    let agents = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    target.to_string_lossy().starts_with("pipe:")
        && agents.flat_map(|it| fs::read_link(it.path())).all(|it| it != target)
}

/// Like `gzip (pid 7), sh (pid 6)`, or `None` if no descendant is left.
pub fn names() -> Option<String> {
    let alive = descendants::all().into_iter().filter(|it| it.state != 'Z');
    let names = alive.map(|it| format!("{} (pid {})", format::plain(&it.name), it.pid));
    Some(format::some_of(names)).filter(|it| !it.is_empty())
}
