//! What an agent leaves on its host, named so that another agent can find it.
//!
//! Processes carry the ID as their soft limit on file locks. Linux has not enforced that limit
//! since 2.4, and it is inherited through `setsid`, `env -i` and the closing of descriptors.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::descendants::{KILL_TIMEOUT, Tree};
use super::rank_socket::{self, ProbeResult};
use crate::base::os;
use crate::protocol::AgentId;

impl AgentId {
    /// Too large to be anyone's real limit, and never infinity.
    pub(super) fn generate() -> Self {
        Self(os::random() >> 2 | 1 << 62)
    }

    pub(super) fn socket(self) -> String {
        format!("rcx-agent-{:016x}", self.0)
    }

    pub(super) fn directory(self, cache: &Path) -> PathBuf {
        cache.join(format!("job-{:016x}", self.0))
    }

    /// Tags this process and all that it starts, unless the host has a hard limit.
    pub(super) fn tag_processes(self) {
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_LOCKS) {
            let _ = setrlimit(Resource::RLIMIT_LOCKS, self.0, hard);
        }
    }

    /// Returns whether the agent answered. If it is dead, removes what it left.
    pub(super) fn probe(self, cache: &Path) -> bool {
        let answer = rank_socket::probe_agent(self);
        if answer == ProbeResult::Gone {
            self.kill_tagged();
            let _ = fs::remove_dir_all(self.directory(cache));
        }
        answer == ProbeResult::Alive
    }

    fn kill_tagged(self) {
        let start = Instant::now();
        while start.elapsed() < KILL_TIMEOUT {
            let found = Tree::read().take_families(|pid| self.is_tag_of(pid));
            found.iter().for_each(|process| process.signal(Signal::SIGKILL));
            if found.iter().all(|process| process.state == 'Z') {
                return;
            }
            thread::sleep(Duration::from_millis(2) + start.elapsed() / 4);
        }
    }

    fn is_tag_of(self, pid: Pid) -> bool {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: with no new limit, the call only fills in the live structure.
        unsafe { libc::prlimit(pid.as_raw(), libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
        limit.rlim_cur == self.0
    }
}
