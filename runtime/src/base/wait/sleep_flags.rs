//! Tells ranks that share memory which of them are asleep, so that a rank notifies a doorbell only
//! when that is needed.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::base::lock_free::{AtomicU64, fence};

/// A bit for each of up to 64 ranks. Zeroed memory is a valid value.
///
/// A sleeper sets its bit and then checks its condition. A writer changes the condition and then
/// reads the bits. With a fence between each pair, at least one of them sees what the other did.
#[repr(C, align(128))]
pub(crate) struct SleepFlags(AtomicU64);

impl SleepFlags {
    /// Calls `check`. If that finds nothing in the last poll before a sleep, this rank's bit is
    /// set, so that the next change wakes it.
    #[inline]
    pub(crate) fn poll<T>(&self, own: usize, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        check().or_else(|| super::about_to_sleep().then(|| self.last_check(own, check))?)
    }

    fn last_check<T>(&self, own: usize, mut check: impl FnMut() -> Option<T>) -> Option<T> {
        self.0.fetch_or(1 << own, Relaxed);
        fence(SeqCst);
        check()
    }

    /// Calls `wake` for each sleeping rank. It must follow every change that others may be waiting
    /// for.
    #[inline]
    pub(crate) fn wake_others(&self, own: usize, mut wake: impl FnMut(usize)) {
        fence(SeqCst);
        let others = !(1 << own);
        if self.0.load(Relaxed) & others != 0 {
            let mut asleep = self.0.fetch_and(!others, Relaxed) & others;
            while asleep != 0 {
                wake(asleep.trailing_zeros() as usize);
                asleep &= asleep - 1;
            }
        }
    }
}
