//! An agent's ID names its socket and scratch directory and tags its processes, so that a second
//! agent on the host can reach it and clean up after it.
//!
//! The tag is the soft `RLIMIT_LOCKS`. Linux has not enforced that limit since 2.4, and unlike a
//! variable or a descriptor it survives `setsid`, `env -i` and closing all files.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::descendants::{KILL_TIMEOUT, Tree};
use crate::base::os;
use crate::protocol::AgentId;

impl AgentId {
    /// The value is too large to be a real limit, and is never `RLIM_INFINITY`.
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

    /// Kills the agent with this ID and its processes, and clears its directory.
    pub(super) fn clean_up(self, cache: &Path) {
        self.kill_tagged();
        crate::install::scratch::clear(&self.directory(cache));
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
        // SAFETY: the new limit is null, and `limit` is valid for writes during the call.
        unsafe { libc::prlimit(pid.as_raw(), libc::RLIMIT_LOCKS, ptr::null(), &mut limit) };
        limit.rlim_cur == self.0
    }
}
