//! The lock-free queues through which the ranks of one host make small broadcasts. A root only
//! writes, so unlike on the barrier it need not wait for its peers, and can run ahead of them.
//!
//! Every rank counts its small broadcasts, and the count names a *cell* in the root's queue. Each
//! rank has a queue of its own, so that two ranks that both take themselves for the root write to
//! different cells. A root reuses a cell once all peers have reported a count past it.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::Signature;
use crate::base::lock_free::{AtomicU64, CELL_BYTES, Guarded, QUEUE_CELLS};
use crate::base::wait::SleepFlags;

/// Reporting every count would move its cache line between cores in every call.
const BETWEEN_REPORTS: u64 = QUEUE_CELLS.div_ceil(4) as u64;
/// How many cells ahead a root takes the cache lines. A reader may be polling the next cell.
const PREFETCH_DISTANCE: u64 = 2;
/// For larger cells, the hardware's own prefetching does better.
const MOST_PREFETCHED: usize = 256;

/// Valid when zeroed.
#[repr(C, align(128))]
struct Cell {
    /// The count of the broadcast. Storing it publishes the other fields.
    number: AtomicU64,
    signature: Guarded<Signature>,
    data: UnsafeCell<[u8; CELL_BYTES]>,
}

/// Valid when zeroed.
#[repr(C, align(128))]
struct Queue {
    /// The owner reads no cell of a broadcast up to this count any more.
    reported: AtomicU64,
    cells: [Cell; QUEUE_CELLS],
}

/// One rank's view of the shared memory: the sleep flags, and a queue for each rank.
pub(super) struct BroadcastQueues {
    memory: *mut u8,
    rank: usize,
    ranks: usize,
    /// The broadcasts that this rank has finished, as root or not.
    finished: u64,
    /// Every peer is known to have reported at least this count.
    slowest: u64,
}

// SAFETY: the shared memory belongs to no thread.
unsafe impl Send for BroadcastQueues {}
// SAFETY: `&self` only gives out addresses, accesses atomics, and reads published data.
unsafe impl Sync for BroadcastQueues {}

impl BroadcastQueues {
    pub(super) fn bytes(ranks: usize) -> usize {
        size_of::<SleepFlags>() + ranks * size_of::<Queue>()
    }

    /// # Safety
    /// `memory` is aligned, has [`Self::bytes`] bytes that began as zeros, and outlives the result.
    /// Each of the 2 to 64 ranks has one view of it.
    pub(super) unsafe fn new(memory: *mut u8, rank: usize, ranks: usize) -> Self {
        Self { memory, rank, ranks, finished: 0, slowest: 0 }
    }

    /// Returns the addresses that only this rank writes to.
    pub(super) fn own_part(&self) -> Range<usize> {
        let start = std::ptr::from_ref(self.queue_of(self.rank)).addr();
        start..start + size_of::<Queue>()
    }

    /// Calls `attempt`, and on `None` arranges for this rank to be woken if it sleeps.
    pub(super) fn poll<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        let (sleep_flags, rank) = (std::ptr::from_ref(self.sleep_flags()), self.rank);
        // SAFETY: the flags lie in the shared memory, which outlives this view.
        unsafe { &*sleep_flags }.poll(rank, || attempt(self))
    }

    #[inline]
    fn sleep_flags(&self) -> &SleepFlags {
        // SAFETY: the memory starts with the sleep flags, aligned and zeroed.
        unsafe { &*self.memory.cast() }
    }

    /// Returns where the root writes its next data, or `None` while a peer may still read there.
    #[inline]
    pub(super) fn reserve(&mut self) -> Option<*mut u8> {
        if !self.is_free(self.finished + 1) {
            self.slowest = self.peers().map(|peer| self.reported_by(peer)).min()?;
        }
        self.is_free(self.finished + 1).then(|| self.next_cell(self.rank).data.get().cast())
    }

    /// Returns the peers that keep [`Self::reserve`] from succeeding.
    pub(super) fn peers_behind(&self) -> impl Iterator<Item = usize> {
        self.peers().filter(|&peer| self.reported_by(peer) + QUEUE_CELLS as u64 <= self.finished)
    }

    /// Ends the root's broadcast of `bytes`. It follows a successful [`Self::reserve`].
    #[inline]
    pub(super) fn publish(&mut self, signature: &Signature, bytes: usize, wake: impl FnMut(usize)) {
        let cell = self.next_cell(self.rank);
        // SAFETY: `reserve` saw every peer past this cell, and its new number is not stored yet.
        unsafe { cell.signature.write(*signature) };
        cell.number.store(self.finished + 1, Release);
        self.finish();
        // The fence in `wake_others` waits until this core owns the lines that it has written.
        let later = self.finished + PREFETCH_DISTANCE;
        if bytes <= MOST_PREFETCHED && self.is_free(later) {
            let start = std::ptr::from_ref(self.cell(self.rank, later)).cast::<u8>();
            let end = std::mem::offset_of!(Cell, data) + bytes;
            (0..end).step_by(64).for_each(|at| prefetch_for_write(start.wrapping_add(at)));
        }
        self.sleep_flags().wake_others(self.rank, wake);
    }

    /// Returns the root's signature and data, if they have arrived. The data stays valid until
    /// [`Self::release`].
    #[inline]
    pub(super) fn peek(&self, root: usize) -> Option<(Signature, *const u8)> {
        let cell = self.next_cell(root);
        (cell.number.load(Acquire) == self.finished + 1).then(|| {
            // SAFETY: the root leaves the cell alone until this rank has reported its count.
            (unsafe { cell.signature.read() }, cell.data.get().cast_const().cast())
        })
    }

    /// Ends a reader's broadcast. It follows a successful [`Self::peek`].
    #[inline]
    pub(super) fn release(&mut self, wake: impl FnMut(usize)) {
        if self.finish() {
            self.sleep_flags().wake_others(self.rank, wake);
        }
    }

    /// Counts a broadcast, and returns whether it has reported the count.
    #[inline]
    fn finish(&mut self) -> bool {
        self.finished += 1;
        let is_due = self.finished.is_multiple_of(BETWEEN_REPORTS);
        if is_due {
            self.queue_of(self.rank).reported.store(self.finished, Release);
        }
        is_due
    }

    #[inline]
    fn is_free(&self, number: u64) -> bool {
        number <= self.slowest + QUEUE_CELLS as u64
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(|&peer| peer != self.rank)
    }

    fn reported_by(&self, peer: usize) -> u64 {
        self.queue_of(peer).reported.load(Acquire)
    }

    #[inline]
    fn next_cell(&self, root: usize) -> &Cell {
        self.cell(root, self.finished + 1)
    }

    #[inline]
    fn cell(&self, root: usize, number: u64) -> &Cell {
        &self.queue_of(root).cells[number as usize % QUEUE_CELLS]
    }

    #[inline]
    fn queue_of(&self, rank: usize) -> &Queue {
        assert!(rank < self.ranks);
        // SAFETY: a zeroed queue for each rank follows the sleep flags, and all that changes in one
        // is atomic or in cells.
        unsafe { &*self.memory.add(size_of::<SleepFlags>()).cast::<Queue>().add(rank) }
    }
}

/// Asks for a cache line in a state that allows writing. Rust's intrinsic would ask only for
/// reading, unless all code were compiled for CPUs that have the instruction.
#[inline]
fn prefetch_for_write(_line: *const u8) {
    // SAFETY: a prefetch accesses nothing, and x86-64 CPUs without this one ignore it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}
