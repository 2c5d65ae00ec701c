//! Which of the callers' host buffers an adapter may lock.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::{Resource, getrlimit};

use super::net::size_above_low_memlock;
use crate::base::os::registered::{HostRegion, Owner};

/// Buffers take at most one part in this many of `RLIMIT_MEMLOCK`. Connections need the rest, and
/// cannot fall back on copying.
const SHARES_OF_MEMLOCK: u64 = 4;

static LOCKED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Counts a registration's bytes for as long as it lives.
pub(super) struct Locked(usize);

impl Locked {
    pub fn new(bytes: usize) -> Self {
        LOCKED_BYTES.fetch_add(bytes, Relaxed);
        Self(bytes)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        LOCKED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

/// Says why the buffer must be copied, if it must. `copies_on_fork` is whether the kernel gives a
/// forked child a copy of registered pages.
pub(super) fn may_lock(buffer: &HostRegion, copies_on_fork: bool) -> Result<(), String> {
    let limit = match size_above_low_memlock() {
        // Init has passed despite it, so it is not enforced, as with `CAP_IPC_LOCK`.
        Some(_) => u64::MAX,
        None => getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |it| it.0),
    };
    let bytes = LOCKED_BYTES.load(Relaxed).saturating_add(buffer.addresses.len());
    if !copies_on_fork && buffer.owner != Owner::Mapping {
        Err("before Linux 5.12, forked children would lose its pages; use ncclMemAlloc".into())
    } else if bytes as u64 > limit / SHARES_OF_MEMLOCK {
        Err("it would take too much of `ulimit -l`; make that unlimited".into())
    } else {
        Ok(())
    }
}
