//! Decides whether a main thread may be stopped with ptrace.
//!
//! A stop ends a system call early where it would block: a `write` comes back short, and
//! `epoll_wait` fails with EINTR. /proc does not show which call a running thread is in. So the
//! periodic check stops one only if it has merely computed or polled since the last reading, as a
//! rank does that spins in MPI. System time alone does not tell, since such a rank yields and polls.

use nix::unistd::Pid;

use super::registers::Blocked;
use crate::agent::descendants::Process;
use crate::base::os;

/// A thread with this much system time and no other is taken to be in one long call.
const LONG_CALL_TICKS: u64 = 50;

#[derive(Clone, Copy)]
pub struct Caution {
    pub is_periodic: bool,
    /// As of the thread's last reading or stop.
    pub before: Option<Counts>,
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

    fn has_only_spun_since(&self, before: &Self) -> bool {
        let is_in_long_call = self.user_ticks == before.user_ticks
            && self.system_ticks >= before.system_ticks + LONG_CALL_TICKS;
        self.blocks == before.blocks && self.bytes == before.bytes && !is_in_long_call
    }
}

impl Caution {
    pub fn allows_stop(&self, pid: Pid) -> bool {
        if let Some(blocked) = Blocked::read(pid) {
            return blocked.may_stop(pid);
        }
        let has_only_spun = |it| Counts::read(pid).is_some_and(|now| now.has_only_spun_since(it));
        !self.is_periodic || self.before.as_ref().is_some_and(has_only_spun)
    }
}
