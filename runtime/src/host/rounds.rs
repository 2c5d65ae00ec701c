//! The lock-free protocol by which all ranks of one host exchange data.
//!
//! Ranks go through *rounds* together. In each, a rank fills its own slot and posts it, waits until
//! all have posted, and then reads their slots. Two slots a rank are enough: whoever has posted a
//! round has finished reading the one before, whose slot the next round reuses.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::Signature;
use crate::lock_free::{AtomicU64, Guarded, SLOT_BYTES};
use crate::wait::Sleepers;

const INLINE_BYTES: usize = 32;

/// Valid when zeroed.
#[repr(C, align(128))]
struct Slot {
    /// Storing it publishes the rest.
    round: AtomicU64,
    signature: Guarded<Signature>,
    /// A tiny call travels in the cache line that peers poll.
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
    /// Keeps the data out of the line that is fetched along with the polled one.
    _gap: [u8; 64],
    data: UnsafeCell<[u8; SLOT_BYTES]>,
}

/// One rank's view of the shared memory, which holds the sleepers and then two slots a rank.
pub(super) struct Rounds {
    memory: *const Sleepers,
    rank: usize,
    ranks: usize,
    /// The last that this rank posted.
    round: u64,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Rounds {}
// SAFETY: `&self` gives only addresses and atomic accesses, and reads what is published.
unsafe impl Sync for Rounds {}

/// The ranks that have not been seen to post this round.
#[derive(Clone, Copy)]
pub(super) struct Missing(u64);

impl Rounds {
    pub(super) fn bytes(ranks: usize) -> usize {
        size_of::<Sleepers>() + 2 * ranks * size_of::<Slot>()
    }

    /// # Safety
    /// `memory` is aligned, has [`Self::bytes`] bytes that began as zeros, and outlives the result.
    /// Each of the 2 to 64 ranks has one view of it, and waits for all others between its posts.
    pub(super) unsafe fn new(memory: *mut u8, rank: usize, ranks: usize) -> Self {
        Self { memory: memory.cast(), rank, ranks, round: 0 }
    }

    /// Where this rank puts the next round's data, which is `bytes` at most on every rank.
    #[inline]
    pub(super) fn outgoing(&self, bytes: usize) -> *mut u8 {
        self.slot(self.rank, self.round + 1).data(bytes)
    }

    /// What `rank` posted in the last round, given the same `bytes`.
    #[inline]
    pub(super) fn posted(&self, rank: usize, bytes: usize) -> *const u8 {
        self.slot(rank, self.round).data(bytes)
    }

    /// Begins the next round, and calls `wake` for each rank that sleeps.
    #[inline]
    pub(super) fn post(&mut self, signature: &Signature, wake: impl FnMut(usize)) -> Missing {
        self.round += 1;
        let own = self.slot(self.rank, self.round);
        // SAFETY: all peers have posted the round before, so none still reads this slot.
        unsafe { own.signature.write(*signature) };
        own.round.store(self.round, Release);
        self.sleepers().wake_others(self.rank, wake);
        Missing((u64::MAX >> (64 - self.ranks)) & !(1 << self.rank))
    }

    /// Verifies the ranks that have posted since the last look. `None` while some are missing.
    #[inline]
    pub(super) fn look<E>(
        &self,
        missing: &mut Missing,
        verify: impl Fn(u32, &Signature) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        self.sleepers().look(self.rank, || {
            for peer in missing.ranks() {
                let slot = self.slot(peer as usize, self.round);
                if slot.round.load(Acquire) == self.round {
                    // SAFETY: the peer leaves the slot alone until this rank posts the next round.
                    if let Err(error) = verify(peer, &unsafe { slot.signature.read() }) {
                        return Some(Err(error));
                    }
                    missing.0 &= !(1 << peer);
                }
            }
            (missing.0 == 0).then_some(Ok(()))
        })
    }

    #[inline]
    fn sleepers(&self) -> &Sleepers {
        // SAFETY: the memory starts with them, aligned and zeroed.
        unsafe { &*self.memory }
    }

    #[inline]
    fn slot(&self, rank: usize, round: u64) -> &Slot {
        debug_assert!(rank < self.ranks);
        // SAFETY: the memory has two zeroed slots a rank. All that changes is atomic or in cells.
        unsafe { &*self.memory.add(1).cast::<Slot>().add(2 * rank + round as usize % 2) }
    }
}

impl Slot {
    fn data(&self, bytes: usize) -> *mut u8 {
        debug_assert!(bytes <= SLOT_BYTES);
        if bytes <= INLINE_BYTES { self.inline.get().cast() } else { self.data.get().cast() }
    }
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
