//! Counts the program's threads that sleep inside the library. The agent reads the count to tell a
//! deadlock from a rank that is still computing.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

static COUNTER: OnceLock<&'static AtomicU32> = OnceLock::new();
static HAS_HIDDEN_TRAFFIC: AtomicBool = AtomicBool::new(false);

/// Call this once the process uses RDMA. The agent sees data that TCP still retries, but not what
/// an adapter does, so a wait that a fail-over will end would look like a deadlock.
pub(crate) fn note_hidden_traffic() {
    HAS_HIDDEN_TRAFFIC.store(true, Relaxed);
}

/// Whether the agent may take this process's waits as evidence of a deadlock.
pub(crate) fn waits_are_evidence() -> bool {
    !HAS_HIDDEN_TRAFFIC.load(Relaxed)
}

/// Sets where the count is kept. Only the first call has an effect.
pub(crate) fn count_blocked_threads_in(counter: &'static AtomicU32) {
    COUNTER.get_or_init(|| counter);
}

/// Counts the calling thread as blocked until it is dropped, unless the library started the thread.
pub(crate) struct Blocked(Option<&'static AtomicU32>);

impl Blocked {
    pub(crate) fn new() -> Self {
        let is_programs =
            || nix::sys::prctl::get_name().is_ok_and(|it| !it.to_bytes().starts_with(b"rcx/"));
        let counter = COUNTER.get().copied().filter(|_| waits_are_evidence() && is_programs());
        counter.map(|counter| counter.fetch_add(1, Relaxed));
        Self(counter)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        self.0.map(|counter| counter.fetch_sub(1, Relaxed));
    }
}
