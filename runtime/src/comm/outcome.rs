//! The result of one request. The thread that runs the request sets it, and others wait for it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::Received;
use crate::Result;
use crate::base::os::lock;
use crate::base::wait::Blocked;

/// A short request ends sooner than a thread could sleep and be woken.
pub(super) const YIELD_FOR: Duration = Duration::from_micros(100);
/// How often a wait asks whether the program wants to give up.
pub(super) const BETWEEN_INTERRUPT_CHECKS: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Outcome {
    /// Only a tagged receive has a value.
    result: OnceLock<Result<Option<Received>>>,
    waiters: AtomicU32,
    sleepers: Mutex<u32>,
    ended: Condvar,
}

impl Outcome {
    /// Ends the request, which must not touch its buffers afterwards.
    pub(super) fn set(&self, result: Result<Option<Received>>) {
        self.result.get_or_init(|| result);
        if *lock(&self.sleepers) > 0 {
            self.ended.notify_all();
        }
    }

    pub(super) fn get(&self) -> Option<&Result<Option<Received>>> {
        self.result.get()
    }

    /// Returns whether a thread is waiting for the request now.
    pub(super) fn is_awaited(&self) -> bool {
        self.waiters.load(Ordering::Relaxed) > 0
    }

    /// Waits until the request has ended, `limit` has passed or `is_interrupted` returns true.
    /// Returns whether it has ended.
    pub(super) fn wait(&self, limit: Duration, is_interrupted: &mut dyn FnMut() -> bool) -> bool {
        if self.get().is_some() || limit.is_zero() {
            return self.get().is_some();
        }
        let start = Instant::now();
        while self.get().is_none() && start.elapsed() < limit.min(YIELD_FOR) {
            std::thread::yield_now();
        }
        self.waiters.fetch_add(1, Ordering::Relaxed);
        while let Some(left) = limit.checked_sub(start.elapsed()).filter(|_| self.get().is_none()) {
            self.sleep(left.min(BETWEEN_INTERRUPT_CHECKS));
            if self.get().is_none() && is_interrupted() {
                break;
            }
        }
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        self.get().is_some()
    }

    fn sleep(&self, limit: Duration) {
        let _blocked = Blocked::new();
        let mut sleepers = lock(&self.sleepers);
        *sleepers += 1;
        let woken = self.ended.wait_timeout_while(sleepers, limit, |_| self.get().is_none());
        *woken.unwrap_or_else(PoisonError::into_inner).0 -= 1;
    }
}
