//! Decides whether a main thread may be stopped with ptrace.
//!
//! A stop ends a system call early where it would block: a `write` comes back short, and
//! `epoll_wait` fails with EINTR. /proc does not show which call a running thread is in. So while
//! the job goes on, one is stopped only if it has merely computed or polled for a while, as a rank
//! does that spins in MPI. System time alone does not tell, since such a rank yields and polls.

use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::registers::{self, Blocked};
use crate::agent::descendants::Process;
use crate::base::os;
use crate::protocol::Occasion;

/// A thread with this much system time and no other is taken to be in one long call.
const LONG_CALL_TICKS: u64 = 50;
/// Where a thread is watched only briefly, this much user time shows that it was not merely waiting
/// for a core inside a system call.
const COMPUTING_TICKS: u64 = 3;
/// For how long after the request a host's running threads are watched, all together.
const PATIENCE: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Caution {
    occasion: Occasion,
    asked: Instant,
    /// The start of the time by which the thread is judged.
    before: Option<Counts>,
}

/// What a main thread has done since it started.
#[derive(Clone, Copy)]
pub struct Counts {
    blocks: u64,
    /// Read and written. Not every kernel counts them.
    bytes: [Option<u64>; 2],
    user_ticks: u64,
    system_ticks: u64,
}

impl Counts {
    pub fn read(pid: Pid) -> Option<Self> {
        let file = |name: &str| format!("/proc/{pid}/task/{pid}/{name}");
        let Process { user_ticks, system_ticks, .. } = Process::from_stat(file("stat").as_ref())?;
        let bytes = ["rchar:", "wchar:"].map(|key| os::keyed_number(file("io"), key));
        let blocks = os::keyed_number(file("status"), "voluntary_ctxt_switches:")?;
        Some(Self { blocks, bytes, user_ticks, system_ticks })
    }

    pub fn has_only_spun_since(&self, before: &Self) -> bool {
        let is_in_long_call = self.user_ticks == before.user_ticks
            && self.system_ticks >= before.system_ticks + LONG_CALL_TICKS;
        self.blocks == before.blocks && self.bytes == before.bytes && !is_in_long_call
    }
}

impl Caution {
    pub fn new(occasion: Occasion, asked: Instant, before: Option<Counts>) -> Self {
        Self { occasion, asked, before }
    }

    pub fn allows_stop(&self, pid: Pid) -> bool {
        if let Some(blocked) = Blocked::read(pid) {
            return blocked.may_stop(pid);
        }
        let least_ticks = match self.occasion {
            Occasion::Periodic => 0,
            Occasion::Once => COMPUTING_TICKS,
            Occasion::JobEnd => return true,
        };
        Counts::read(pid).zip(self.before).is_some_and(|(now, before)| {
            now.has_only_spun_since(&before) && now.user_ticks >= before.user_ticks + least_ticks
        })
    }

    /// Waits a little for a running thread to block, or to be safe to stop. Returns it if it is blocked.
    pub fn wait_for_chance(&mut self, pid: Pid) -> Option<Blocked> {
        match self.occasion {
            Occasion::Periodic if self.before.is_some() && !self.allows_stop(pid) => {
                registers::wait_until_blocked(pid)
            }
            Occasion::Once => loop {
                let blocked = Blocked::read(pid);
                if blocked.is_some() || self.allows_stop(pid) || self.asked.elapsed() > PATIENCE {
                    break blocked;
                }
                let now = Counts::read(pid)?;
                self.before = self.before.filter(|it| now.has_only_spun_since(it)).or(Some(now));
                thread::sleep(BETWEEN_LOOKS);
            },
            _ => Blocked::read(pid),
        }
    }

    /// A stop counts as blocking, and must not rule out the next.
    pub fn note_stop(&mut self, pid: Pid) {
        if let Some((before, now)) = self.before.as_mut().zip(Counts::read(pid)) {
            before.blocks = now.blocks;
        }
    }
}
