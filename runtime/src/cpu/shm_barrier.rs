//! The lock-free protocol by which all ranks of one host exchange data.
//!
//! Ranks go through *rounds* together. In each, a rank writes its data and posts, waits until all
//! have posted, and then reads theirs. Whoever has posted a round has finished reading the one
//! before, so two places are enough for everything. Data travels in one of three kinds:
//!
//! - A *note* is a few bytes in the cache line that peers poll.
//! - A *slot* is one rank's, for all others to read.
//! - A *cell* is for one peer, and a pair of ranks swap their two cells in every round. A rank so
//!   writes to the lines that it has just read, which its core holds. Writing to a slot must first
//!   take each line back from the readers, and that costs as much again as the reading.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::Signature;
use crate::base::lock_free::{AtomicU64, Guarded, SLOT_BYTES};
use crate::base::wait::SleepFlags;

pub(super) const NOTE_BYTES: usize = 32;
/// Cores fetch lines in pairs.
const TWO_LINES: usize = 128;

/// Valid when zeroed.
#[repr(C, align(128))]
struct RankFlag {
    /// Storing it publishes the rest, and the round's slot and cells.
    round: AtomicU64,
    signature: Guarded<Signature>,
    note: UnsafeCell<[u8; NOTE_BYTES]>,
}

/// One rank's view of the shared memory: the sleepers, two posts and two slots for each rank, and
/// a square of cells.
pub(super) struct ShmBarrier {
    sleep_flags: *const SleepFlags,
    posts: *const RankFlag,
    slots: *mut u8,
    cells: *mut u8,
    cell_bytes: usize,
    rank: usize,
    ranks: usize,
    /// The last that this rank posted.
    round: u64,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for ShmBarrier {}
// SAFETY: `&self` gives only addresses and atomic accesses, and reads what is published.
unsafe impl Sync for ShmBarrier {}

/// The ranks that have not been seen to post this round.
#[derive(Clone, Copy)]
pub(super) struct Missing(u64);

impl ShmBarrier {
    pub(super) fn bytes(ranks: usize) -> usize {
        size_of::<SleepFlags>()
            + 2 * ranks * (size_of::<RankFlag>() + SLOT_BYTES)
            + ranks * ranks * (cell_bytes(ranks) + TWO_LINES)
    }

    /// # Safety
    /// `memory` is aligned, has [`Self::bytes`] bytes that began as zeros, and outlives the result.
    /// Each of the 2 to 64 ranks has one view of it, and waits for all others between its posts.
    pub(super) unsafe fn new(memory: *mut u8, rank: usize, ranks: usize) -> Self {
        let posts = memory.wrapping_add(size_of::<SleepFlags>());
        let slots = posts.wrapping_add(2 * ranks * size_of::<RankFlag>());
        let cells = slots.wrapping_add(2 * ranks * SLOT_BYTES);
        let (sleep_flags, posts, cell_bytes) = (memory.cast(), posts.cast(), cell_bytes(ranks));
        Self { sleep_flags, posts, slots, cells, cell_bytes, rank, ranks, round: 0 }
    }

    #[inline]
    pub(super) fn next_note(&self) -> *mut u8 {
        self.post_of(self.rank, self.round + 1).note.get().cast()
    }

    /// A peer's note of the last round. Between two ranks that is the place of the next note.
    #[inline]
    pub(super) fn note_of(&self, peer: usize) -> *const u8 {
        self.post_of(peer, self.round).note.get().cast()
    }

    #[inline]
    pub(super) fn next_slot(&self) -> *mut u8 {
        self.slots.wrapping_add((2 * self.rank + (self.round as usize + 1) % 2) * SLOT_BYTES)
    }

    /// A peer's slot of the last round.
    #[inline]
    pub(super) fn slot_of(&self, peer: usize) -> *const u8 {
        self.slots.wrapping_add((2 * peer + self.round as usize % 2) * SLOT_BYTES)
    }

    /// Holds what `peer` gave this rank in the last round, and goes back to it in the next.
    #[inline]
    pub(super) fn cell(&self, peer: usize) -> *mut u8 {
        let (row, column) =
            if self.round.is_multiple_of(2) { (peer, self.rank) } else { (self.rank, peer) };
        // The gap keeps the cells that a reduction reads together out of one set of the cache.
        self.cells.wrapping_add((row * self.ranks + column) * (self.cell_bytes + TWO_LINES))
    }

    #[inline]
    pub(super) fn cell_bytes(&self) -> usize {
        self.cell_bytes
    }

    /// Begins the next round. Nothing may be read or written until all have been seen to post it.
    #[inline]
    pub(super) fn post(&mut self, signature: &Signature) -> Missing {
        self.round += 1;
        let own = self.post_of(self.rank, self.round);
        // SAFETY: all peers have posted the round before, so none still reads this place.
        unsafe { own.signature.write(*signature) };
        own.round.store(self.round, Release);
        Missing((u64::MAX >> (64 - self.ranks)) & !(1 << self.rank))
    }

    /// Verifies the ranks that have posted since the last look. `None` while some are missing.
    #[inline]
    pub(super) fn try_wait<E>(
        &self,
        missing: &mut Missing,
        verify: impl Fn(u32, &Signature) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        for peer in missing.ranks() {
            let post = self.post_of(peer as usize, self.round);
            if post.round.load(Acquire) == self.round {
                // SAFETY: the peer leaves it alone until this rank posts the next round.
                if let Err(error) = verify(peer, &unsafe { post.signature.read() }) {
                    return Some(Err(error));
                }
                missing.0 &= !(1 << peer);
            }
        }
        (missing.0 == 0).then_some(Ok(()))
    }

    /// Ends a wait, or gives `None` and has this rank woken if it goes to sleep.
    ///
    /// Sleepers can go on only once all have posted, so whoever sees that calls `wake` for each.
    #[inline]
    pub(super) fn look<T>(
        &self,
        try_wait: impl FnMut() -> Option<T>,
        wake: impl FnMut(usize),
    ) -> Option<T> {
        // SAFETY: the memory starts with them, aligned and zeroed.
        let sleep_flags = unsafe { &*self.sleep_flags };
        sleep_flags.look(self.rank, try_wait).inspect(|_| sleep_flags.wake_others(self.rank, wake))
    }

    #[inline]
    fn post_of(&self, rank: usize, round: u64) -> &RankFlag {
        debug_assert!(rank < self.ranks);
        let turn = round as usize % 2;
        // Two ranks have one reader each, so they swap their posts as they do their cells.
        let index = if self.ranks == 2 { rank ^ turn } else { 2 * rank + turn };
        // SAFETY: the memory has two zeroed posts a rank. All that changes is atomic or in cells.
        unsafe { &*self.posts.add(index) }
    }
}

/// A rank's cells together are as large as its two slots.
fn cell_bytes(ranks: usize) -> usize {
    (2 * SLOT_BYTES / ranks).next_multiple_of(TWO_LINES)
}

impl Missing {
    pub(super) fn ranks(self) -> impl Iterator<Item = u32> {
        let mut bits = self.0;
        std::iter::from_fn(move || {
            let rank = (bits != 0).then(|| bits.trailing_zeros())?;
            bits &= bits - 1;
            Some(rank)
        })
    }
}
