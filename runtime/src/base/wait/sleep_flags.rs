//! Tells ranks that share memory which of them need their bell rung.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::base::lock_free::{AtomicU64, fence};

/// A bit for each of up to 64 ranks. Valid when zeroed.
///
/// The sleeper sets its bit and then looks; the other changes something and then reads the bits.
/// With a fence between each pair, at least one of them sees what the other did.
#[repr(C, align(128))]
pub(crate) struct SleepFlags(AtomicU64);

impl SleepFlags {
    /// Calls `look`. If it finds nothing in the last poll before a sleep, the next change wakes
    /// this rank.
    #[inline]
    pub(crate) fn look<T>(&self, own: usize, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        look().or_else(|| super::about_to_sleep().then(|| self.last_look(own, look))?)
    }

    fn last_look<T>(&self, own: usize, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        self.0.fetch_or(1 << own, Relaxed);
        fence(SeqCst);
        look()
    }

    /// To be called after a change that others may be waiting for.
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
