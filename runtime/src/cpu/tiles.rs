//! The steps that both direct paths share. A value that is scaled or streamed passes through a *tile*
//! on the stack, which is small enough to stay in the L1 cache. All else moves in long runs, which
//! the hardware prefetches better.

use std::mem::MaybeUninit;

use rcx_algorithms::Collective;

use super::Task;
use super::shm_coll::MOST_RANKS;
use super::store_mode::StoreMode;

pub(super) const LINE: usize = 64;
pub(super) const TILE_BYTES: usize = 4096;
/// The most that a rank writes for one peer in one round, so that it stays in the L2 cache.
pub(super) const LONGEST_PIECE: usize = 128 << 10;
/// From this total size of a host's outputs, caching them would only evict other data.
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
    /// Returns the other ranks, starting after this one, so that ranks do not all read from one at
    /// once.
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

    /// Reduces this rank's input and the data `from` each peer. The order is that of the ranks, so
    /// every rank and every run gets the same bits.
    ///
    /// # Safety
    /// All pointers are valid for `bytes`, which is at most a tile if the input is scaled. The
    /// target equals an operand or does not overlap it.
    #[inline]
    pub(super) unsafe fn reduce(
        &self,
        target: *mut u8,
        mut own: *const u8,
        from: impl Fn(usize) -> *const u8,
        bytes: usize,
    ) {
        let mut scaled = Tile::new();
        if self.arithmetic.scales() {
            // SAFETY: `own` is valid for `bytes`, and a scaled input is at most a tile.
            unsafe { self.arithmetic.load(scaled.start(), own, bytes) };
            own = scaled.start();
        }
        // Zeroing the array would show in the time of a small call.
        let mut operands = [MaybeUninit::uninit(); MOST_RANKS];
        let operands = &mut operands[..self.ranks as usize];
        for (rank, operand) in operands.iter_mut().enumerate() {
            operand.write(if rank == self.rank as usize { own } else { from(rank) });
        }
        // SAFETY: the loop has initialised the slice, and each operand is valid for `bytes`.
        unsafe { self.arithmetic.reduce(target, operands.assume_init_ref(), [1; 2], bytes) };
    }
}
