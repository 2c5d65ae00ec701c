//! The lock-free barrier through which all ranks of one host exchange data on the direct paths.
//!
//! Ranks go through *rounds* together. In each, a rank writes its data, arrives, waits until all
//! have arrived, and then reads their data. A rank that has arrived has finished reading the round
//! before, so two copies of each buffer suffice. There are three kinds of buffer:
//!
//! - *Inline data* is a few bytes in the cache line that peers poll.
//! - A *slot* is written by one rank, and read by all others.
//! - A *pair buffer* is for one peer, and two ranks swap their two in every round.
//!
//! With pair buffers a rank writes to the lines that it has just read, which its core holds.
//! Writing to a slot must first invalidate the readers' copies, which costs as much again as the
//! reading.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::Signature;
use crate::base::lock_free::{AtomicU64, Guarded, SLOT_BYTES};
use crate::base::wait::SleepFlags;

pub(super) const INLINE_BYTES: usize = 32;
/// Cores fetch lines in pairs.
const TWO_LINES: usize = 128;

/// The cache line in which a rank announces a round. Zeroed memory is a valid value.
#[repr(C, align(128))]
struct RankFlag {
    /// Storing the round publishes the other fields, and the round's slot and pair buffers.
    round: AtomicU64,
    signature: Guarded<Signature>,
    inline_data: UnsafeCell<[u8; INLINE_BYTES]>,
}

/// One rank's view of the shared memory: the sleep flags, two rank flags and two slots for each
/// rank, and a square of pair buffers.
pub(super) struct ShmBarrier {
    sleep_flags: *const SleepFlags,
    flags: *const RankFlag,
    slots: *mut u8,
    pair_bufs: *mut u8,
    pair_buf_bytes: usize,
    rank: usize,
    ranks: usize,
    /// The last round at which this rank arrived.
    round: u64,
}

// SAFETY: the shared memory belongs to no thread.
unsafe impl Send for ShmBarrier {}
// SAFETY: `&self` only gives out addresses, accesses atomics, and reads published data.
unsafe impl Sync for ShmBarrier {}

/// A bit for each rank that has not been seen to arrive in this round.
#[derive(Clone, Copy)]
pub(super) struct Missing(u64);

impl ShmBarrier {
    pub(super) fn bytes(ranks: usize) -> usize {
        size_of::<SleepFlags>()
            + 2 * ranks * (size_of::<RankFlag>() + SLOT_BYTES)
            + ranks * ranks * (pair_buf_bytes(ranks) + TWO_LINES)
    }

    /// # Safety
    /// `memory` is aligned, has [`Self::bytes`] bytes that began as zeros, and outlives the result.
    /// Each of the 2 to 64 ranks has one view of it, and waits for all others after each arrival.
    pub(super) unsafe fn new(memory: *mut u8, rank: usize, ranks: usize) -> Self {
        let flags = memory.wrapping_add(size_of::<SleepFlags>());
        let slots = flags.wrapping_add(2 * ranks * size_of::<RankFlag>());
        let pair_bufs = slots.wrapping_add(2 * ranks * SLOT_BYTES);
        let (sleep_flags, flags, pair_buf_bytes) =
            (memory.cast(), flags.cast(), pair_buf_bytes(ranks));
        Self { sleep_flags, flags, slots, pair_bufs, pair_buf_bytes, rank, ranks, round: 0 }
    }

    /// Returns the addresses of this rank's slots, and of one of each two pair buffers that it swaps.
    pub(super) fn own_parts(&self) -> [Range<usize>; 2] {
        let row = self.ranks * (self.pair_buf_bytes + TWO_LINES);
        [(self.slots, 2 * SLOT_BYTES), (self.pair_bufs, row)].map(|(all, bytes)| {
            let start = all.addr() + self.rank * bytes;
            start..start + bytes
        })
    }

    #[inline]
    pub(super) fn next_inline_data(&self) -> *mut u8 {
        self.flag_of(self.rank, self.round + 1).inline_data.get().cast()
    }

    /// Returns a peer's inline data of the last round. With two ranks, this rank's next inline data
    /// goes to the same address.
    #[inline]
    pub(super) fn inline_data_of(&self, peer: usize) -> *const u8 {
        self.flag_of(peer, self.round).inline_data.get().cast()
    }

    #[inline]
    pub(super) fn next_slot(&self) -> *mut u8 {
        self.slots.wrapping_add((2 * self.rank + (self.round as usize + 1) % 2) * SLOT_BYTES)
    }

    /// Returns a peer's slot of the last round.
    #[inline]
    pub(super) fn slot_of(&self, peer: usize) -> *const u8 {
        self.slots.wrapping_add((2 * peer + self.round as usize % 2) * SLOT_BYTES)
    }

    /// Returns the buffer that holds what `peer` wrote for this rank in the last round. This rank
    /// writes its data for `peer` there in the next.
    #[inline]
    pub(super) fn pair_buf(&self, peer: usize) -> *mut u8 {
        let (row, column) =
            if self.round.is_multiple_of(2) { (peer, self.rank) } else { (self.rank, peer) };
        // The gap keeps the buffers that one reduction reads out of the same cache set.
        self.pair_bufs.wrapping_add((row * self.ranks + column) * (self.pair_buf_bytes + TWO_LINES))
    }

    #[inline]
    pub(super) fn pair_buf_bytes(&self) -> usize {
        self.pair_buf_bytes
    }

    /// Arrives at the next round. No buffer may be read or written until all ranks have arrived.
    #[inline]
    pub(super) fn arrive(&mut self, signature: &Signature) -> Missing {
        self.round += 1;
        let own = self.flag_of(self.rank, self.round);
        // SAFETY: all peers have arrived at the round before, so none still reads this flag.
        unsafe { own.signature.write(*signature) };
        own.round.store(self.round, Release);
        Missing((u64::MAX >> (64 - self.ranks)) & !(1 << self.rank))
    }

    /// Checks the signatures of the ranks that have arrived since the last call. Returns `None`
    /// while some are missing.
    #[inline]
    pub(super) fn try_wait<E>(
        &self,
        missing: &mut Missing,
        verify: impl Fn(u32, &Signature) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        for peer in missing.ranks() {
            let flag = self.flag_of(peer as usize, self.round);
            if flag.round.load(Acquire) == self.round {
                // SAFETY: the peer does not write this signature again until this rank arrives at
                // the next round.
                if let Err(error) = verify(peer, &unsafe { flag.signature.read() }) {
                    return Some(Err(error));
                }
                missing.0 &= !(1 << peer);
            }
        }
        (missing.0 == 0).then_some(Ok(()))
    }

    /// Calls `try_wait`, and on `None` arranges for this rank to be woken if it sleeps. Otherwise it
    /// calls [`Self::wake_others`].
    #[inline]
    pub(super) fn poll<T>(
        &self,
        try_wait: impl FnMut() -> Option<T>,
        wake: impl FnMut(usize),
    ) -> Option<T> {
        self.sleep_flags().poll(self.rank, try_wait).inspect(|_| self.wake_others(wake))
    }

    /// Calls `wake` for each sleeping rank. Those can continue only once all have arrived, so every
    /// rank that sees this must call it.
    #[inline]
    pub(super) fn wake_others(&self, wake: impl FnMut(usize)) {
        self.sleep_flags().wake_others(self.rank, wake);
    }

    #[inline]
    fn sleep_flags(&self) -> &SleepFlags {
        // SAFETY: the memory starts with the sleep flags, aligned and zeroed.
        unsafe { &*self.sleep_flags }
    }

    #[inline]
    fn flag_of(&self, rank: usize, round: u64) -> &RankFlag {
        debug_assert!(rank < self.ranks);
        let turn = round as usize % 2;
        // With two ranks each flag has one reader, so they are swapped like the pair buffers.
        let index = if self.ranks == 2 { rank ^ turn } else { 2 * rank + turn };
        // SAFETY: the memory has two zeroed flags for each rank, and all their fields are atomics
        // or `UnsafeCell`s.
        unsafe { &*self.flags.add(index) }
    }
}

/// Returns the size of a pair buffer. A rank's pair buffers together are as large as its two slots.
fn pair_buf_bytes(ranks: usize) -> usize {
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
