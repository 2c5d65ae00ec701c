//! What both direct paths do to a *tile*: so few bytes that they stay in the first-level cache.
//!
//! Taking one slice and giving the next tile by tile keeps the core fetching from its peers and
//! from memory at once.

use std::mem::MaybeUninit;

use rcx_algorithms::Collective;

use super::Task;
use super::shm_coll::MOST_RANKS;
use super::store_mode::StoreMode;

pub(super) const LINE: usize = 64;
pub(super) const TILE_BYTES: usize = 4096;
/// What a rank gives a peer in one round, at most, so that it stays in the second-level cache.
pub(super) const LONGEST_PIECE: usize = 128 << 10;
/// The outputs of a host's ranks from which they would only push each other out of the cache.
const BEYOND_CACHE: usize = 16 << 20;

#[repr(align(64))]
pub(super) struct Tile(MaybeUninit<[u8; TILE_BYTES]>);

impl Tile {
    #[inline]
    pub(super) fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline]
    pub(super) fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

impl Task<'_> {
    /// Each rank starts with another, so that they do not all turn to one at once.
    #[inline]
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, ranks) = (self.rank as usize, self.ranks as usize);
        (rank + 1..rank + ranks).map(move |peer| if peer < ranks { peer } else { peer - ranks })
    }

    pub(super) fn output_stores(&self) -> StoreMode {
        let bytes = self.block_bytes * self.collective.output_blocks(self.ranks) as usize;
        let gathers = matches!(self.collective, Collective::AllGather | Collective::Gather);
        let was_just_read = self.is_in_place && !gathers;
        StoreMode::streamed_if(bytes >= BEYOND_CACHE / self.ranks as usize && !was_just_read)
    }

    /// Folds this rank's input and what comes `from` each peer. The order is that of the ranks, so
    /// every rank and every run gets the same bits.
    ///
    /// # Safety
    /// As for [`Arithmetic::reduce`](super::Arithmetic::reduce), and `bytes` is a tile at most.
    #[inline]
    pub(super) unsafe fn fold(
        &self,
        target: *mut u8,
        mut own: *const u8,
        from: impl Fn(usize) -> *const u8,
        bytes: usize,
    ) {
        let mut scaled = Tile::new();
        if self.arithmetic.scales() {
            // SAFETY: the tile has room, as the caller promises.
            unsafe { self.arithmetic.load(scaled.start(), own, bytes) };
            own = scaled.start();
        }
        // Zeroing the array would show in the time of a small call.
        let mut operands = [MaybeUninit::uninit(); MOST_RANKS];
        let operands = &mut operands[..self.ranks as usize];
        for (rank, operand) in operands.iter_mut().enumerate() {
            operand.write(if rank == self.rank as usize { own } else { from(rank) });
        }
        // SAFETY: the loop has filled the slice, and the caller vouches for what it points at.
        unsafe { self.arithmetic.reduce(target, operands.assume_init_ref(), bytes) };
    }
}
