//! An agent's ID names its socket and scratch directory and tags its processes, so that a second
//! agent on the host can reach it and clean up after it.
//!
//! The tag is the soft `RLIMIT_LOCKS`. Linux has not enforced that limit since 2.4, and unlike a
//! variable or a descriptor it survives `setsid`, `env -i` and closing all files.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, ptr, thread};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{Pid, gethostname};

use super::descendants::{KILL_TIMEOUT, Tree};
use super::workspace;
use crate::base::os;
use crate::protocol::AgentId;

/// The bits of an ID that say where it was made.
const PLACE: u64 = 0xffff;

/// A hash of this boot and network namespace, within which an agent's sockets can be reached.
fn place() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
    let namespace = fs::metadata("/proc/self/ns/net").ok().map(|it| it.ino());
    let mut hasher = DefaultHasher::new();
    (boot, namespace).hash(&mut hasher);
    hasher.finish() & PLACE
}

impl AgentId {
    /// The value is too large to be a real limit, and is never `RLIM_INFINITY`.
    pub(super) fn generate() -> Self {
        Self((os::random() >> 2 & !PLACE) | place() | 1 << 62)
    }

    /// One name may lead to several machines or containers. An agent that was started in another
    /// cannot be found from here, even if it lives.
    pub(super) fn is_from_here(self) -> bool {
        self.0 & PLACE == place()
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

    /// Kills the agent with this ID and its processes, and clears its directory. Returns a note if
    /// the job left files there.
    pub(super) fn clean_up(self, cache: &Path) -> Option<String> {
        self.kill_tagged();
        workspace::clear(
            &self.directory(cache),
            &gethostname().unwrap_or_default().to_string_lossy(),
        )
    }

    pub(super) fn kill_tagged(self) {
        let start = Instant::now();
        while start.elapsed() < KILL_TIMEOUT {
            let found = Tree::of_host().take_families(|pid| self.is_tag_of(pid));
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
