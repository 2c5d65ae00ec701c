//! The one-shot direct path, which takes one barrier round for each slice: a rank writes its input
//! to shared memory, and reads what it needs of every peer's. An allreduce so reads every byte of
//! every peer, which suits only small calls.

use std::time::Instant;

use rcx_algorithms::Collective;

use super::shm_barrier::{INLINE_BYTES, ShmBarrier};
use super::shm_coll::ShmColl;
use super::store_mode::StoreMode;
use super::tiles::{LONGEST_PIECE, TILE_BYTES, Tile};
use super::zero_copy::{SMALLEST_BLOCK, ZeroCopy};
use super::{Task, small_broadcast};
use crate::Result;
use crate::base::lock_free::SLOT_BYTES;

/// Up to this many bytes in all, a copy for each peer is written faster than one slot, whose lines
/// the readers still hold.
const MOST_COPIED_FOR_PEERS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum BufferKind {
    Inline,
    Slot,
    Pair,
}

struct OneShot<'a> {
    task: &'a Task<'a>,
    kind: BufferKind,
    /// True if the input has a block for each rank.
    has_block_per_rank: bool,
    output_stores: StoreMode,
}

/// The same range of bytes in each block.
#[derive(Clone, Copy)]
struct Part {
    in_block: usize,
    in_slice: usize,
    bytes: usize,
}

/// Returns whether blocks of this size take one round, with none of the provisions for large calls.
#[inline]
pub(super) fn is_small(shm_coll: &ShmColl, block_bytes: usize) -> bool {
    block_bytes < SMALLEST_BLOCK && block_bytes <= shm_coll.barrier.pair_buf_bytes()
}

/// Runs the call without a future and returns true, unless it fails or must wait for a peer. [`run`]
/// must then follow, and goes on from there.
///
/// # Safety
/// The task's buffers are valid, and it [`is_small`].
#[inline]
pub(super) unsafe fn try_at_once(shm_coll: &mut ShmColl, task: &Task<'_>) -> bool {
    // SAFETY: the task's buffers are valid, the chosen buffer kind holds the whole block, and the
    // barrier separates the writes from the reads.
    unsafe {
        if small_broadcast::serves(task) {
            return small_broadcast::try_at_once(shm_coll, task);
        }
        let (shot, all) = (OneShot::new(task), Part::whole(task));
        shot.write_input(&shm_coll.barrier, all, StoreMode::Cached);
        let have_all_arrived = shm_coll.try_sync(task.ctx);
        if have_all_arrived {
            shot.copy_own(all);
            shot.read_output(&shm_coll.barrier, None, all);
        }
        have_all_arrived
    }
}

/// # Safety
/// The task's buffers are valid.
pub(super) async unsafe fn run(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    // SAFETY: the task's buffers are valid until this future ends. The chosen buffer kind holds a
    // small block whole, and the barrier separates the writes from the reads.
    unsafe {
        if small_broadcast::serves(task) {
            return small_broadcast::run(shm_coll, task).await;
        }
        if !is_small(shm_coll, task.block_bytes) {
            return run_in_slices(shm_coll, task).await;
        }
        let (shot, all) = (OneShot::new(task), Part::whole(task));
        if !shm_coll.has_arrived() {
            shot.write_input(&shm_coll.barrier, all, StoreMode::Cached);
        }
        shm_coll.sync(task.ctx).await?;
        shot.copy_own(all);
        shot.read_output(&shm_coll.barrier, None, all);
    }
    Ok(())
}

/// # Safety
/// The task's buffers are valid.
async unsafe fn run_in_slices(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    let block = task.block_bytes;
    let shot = OneShot { output_stores: task.output_stores(), ..OneShot::new(task) };
    let slice = match shot.kind {
        BufferKind::Pair => shm_coll.barrier.pair_buf_bytes().min(LONGEST_PIECE),
        _ => SLOT_BYTES,
    };
    // In place, these collectives would overwrite an input that peers are still reading.
    let overwrites = matches!(task.collective, Collective::AllReduce | Collective::AllToAll);
    shm_coll.zero_copy.publish(&shm_coll.barrier, task, !(task.is_in_place && overwrites));
    let mut any_zero_copy = false;
    for start in (0..block).step_by(slice) {
        let part = Part { in_block: start, in_slice: 0, bytes: slice.min(block - start) };
        // SAFETY: the task's buffers are valid, and the part lies within a block and a shared
        // buffer. All ranks have written it once they have arrived.
        unsafe {
            if !shm_coll.zero_copy.is_sharing() {
                shot.write_slice(shm_coll, part);
            }
            let all_have_arrived = shm_coll.sync(task.ctx);
            shot.copy_own(part);
            shot.output_stores.fence();
            all_have_arrived.await?;
            if start == 0 {
                any_zero_copy = shm_coll.zero_copy.map_peers(&shm_coll.barrier, task).await?;
            }
            shot.read_output(&shm_coll.barrier, Some(&shm_coll.zero_copy), part);
            shot.output_stores.fence();
        }
    }
    // A rank whose input is read in place must learn that all peers have finished reading, and they
    // that it had not aborted by then.
    if any_zero_copy {
        shm_coll.sync(task.ctx).await?;
        shm_coll.sync(task.ctx).await?;
    }
    Ok(())
}

impl Part {
    #[inline]
    fn whole(task: &Task<'_>) -> Self {
        Self { in_block: 0, in_slice: 0, bytes: task.block_bytes }
    }

    fn tiles(self) -> impl Iterator<Item = Self> {
        (0..self.bytes).step_by(TILE_BYTES).map(move |at| Self {
            in_block: self.in_block + at,
            in_slice: self.in_slice + at,
            bytes: TILE_BYTES.min(self.bytes - at),
        })
    }
}

impl<'a> OneShot<'a> {
    #[inline]
    fn new(task: &'a Task<'a>) -> Self {
        let blocks = task.collective.input_blocks(task.ranks) as usize;
        let peers = task.ranks as usize - 1;
        let kind = match task.collective {
            _ if task.block_bytes * blocks <= INLINE_BYTES => BufferKind::Inline,
            Collective::Broadcast => BufferKind::Slot,
            Collective::AllReduce | Collective::AllGather
                if peers > 1 && task.block_bytes * peers > MOST_COPIED_FOR_PEERS =>
            {
                BufferKind::Slot
            }
            _ => BufferKind::Pair,
        };
        Self { task, kind, has_block_per_rank: blocks > 1, output_stores: StoreMode::Cached }
    }

    /// Like [`Self::write_input`], with the stores that are faster for a large call.
    ///
    /// # Safety
    /// As for [`Self::write_input`].
    unsafe fn write_slice(&self, shm_coll: &mut ShmColl, part: Part) {
        let task = self.task;
        let sends_one_way = match task.collective {
            Collective::Broadcast | Collective::Scatter => task.rank == task.root,
            Collective::Reduce | Collective::Gather => task.rank != task.root,
            _ => false,
        };
        // A short write is too quick to time.
        let has_choice = sends_one_way && !task.arithmetic.scales() && part.bytes >= SMALLEST_BLOCK;
        if !has_choice {
            // SAFETY: the caller's promises are the same.
            return unsafe { self.write_input(&shm_coll.barrier, part, StoreMode::Cached) };
        }
        let (stores, start) = (shm_coll.store_choice.next(), Instant::now());
        // SAFETY: the caller's promises are the same, the input is not scaled, and a fence follows.
        unsafe { self.write_input(&shm_coll.barrier, part, stores) };
        stores.fence();
        let copies = if self.has_block_per_rank { task.ranks as usize - 1 } else { 1 };
        shm_coll.store_choice.record(stores, copies * part.bytes, start.elapsed());
    }

    /// Writes this rank's part of the input to shared memory. Only cached stores scale it.
    ///
    /// # Safety
    /// The task's buffers are valid, and the part lies within a block and a shared buffer.
    #[inline(always)]
    unsafe fn write_input(&self, barrier: &ShmBarrier, part: Part, stores: StoreMode) {
        let task = self.task;
        if task.input.is_null() {
            return;
        }
        // SAFETY: the part lies within the input and the shared buffer. Inline data is chosen only
        // if the whole input fits.
        let put = |place: *mut u8, index: usize, bytes: usize| unsafe {
            let input = task.input.add(index * task.block_bytes + part.in_block);
            match stores {
                StoreMode::Cached => task.arithmetic.load(place.add(part.in_slice), input, bytes),
                stores => stores.copy(place.add(part.in_slice), input, bytes),
            }
        };
        match (self.kind, task.collective) {
            (BufferKind::Inline, _) if self.has_block_per_rank => {
                put(barrier.next_inline_data(), 0, part.bytes * task.ranks as usize);
            }
            (BufferKind::Inline, _) => put(barrier.next_inline_data(), 0, part.bytes),
            (BufferKind::Slot, _) => put(barrier.next_slot(), 0, part.bytes),
            (_, Collective::Reduce | Collective::Gather) if task.rank == task.root => {}
            (_, Collective::Reduce | Collective::Gather) => {
                put(barrier.pair_buf(task.root as usize), 0, part.bytes);
            }
            _ => {
                for peer in task.peers() {
                    put(
                        barrier.pair_buf(peer),
                        if self.has_block_per_rank { peer } else { 0 },
                        part.bytes,
                    );
                }
            }
        }
    }

    /// Returns where the part lies in an input, counting to the block that is meant for this rank.
    #[inline]
    fn offset_in_input(&self, part: Part) -> usize {
        let block = if self.has_block_per_rank { self.task.rank as usize } else { 0 };
        block * self.task.block_bytes + part.in_block
    }

    /// Fills what of a part of the output is only a copy of this rank's input, and so needs no peer.
    ///
    /// # Safety
    /// The task's buffers are valid, and the part lies within a block.
    #[inline(always)]
    unsafe fn copy_own(&self, part: Part) {
        let task = self.task;
        if task.input.is_null() || task.output.is_null() || task.collective.reduces() {
            return;
        }
        let block = match task.collective {
            Collective::Broadcast | Collective::Scatter => 0,
            _ => task.rank as usize,
        };
        // SAFETY: both buffers hold these ranges, which are the same in place and else disjoint.
        unsafe {
            let output = task.output.add(block * task.block_bytes + part.in_block);
            self.output_stores.copy(output, task.input.add(self.offset_in_input(part)), part.bytes);
        }
    }

    /// Fills the rest of a part of the output, from the peers' inputs.
    ///
    /// # Safety
    /// The task's buffers are valid, the part lies within a block and a shared buffer, and all
    /// ranks have written it.
    #[inline(always)]
    unsafe fn read_output(&self, barrier: &ShmBarrier, zero_copy: Option<&ZeroCopy>, part: Part) {
        let task = self.task;
        if task.output.is_null() {
            return;
        }
        let from = |peer: usize, part: Part| {
            let in_input = self.offset_in_input(part);
            match (zero_copy.and_then(|it| it.input_of(peer)), self.kind) {
                (Some(input), _) => input.wrapping_add(in_input),
                (_, BufferKind::Inline) => barrier.inline_data_of(peer).wrapping_add(in_input),
                (_, BufferKind::Slot) => barrier.slot_of(peer).wrapping_add(part.in_slice),
                (_, BufferKind::Pair) => barrier.pair_buf(peer).wrapping_add(part.in_slice),
            }
        };
        // SAFETY: all ranks made the same call, so each source holds this part. In place, the
        // output overwrites only input that has been copied to shared memory or is an operand. What
        // is scaled or streamed is reduced a tile at a time.
        unsafe {
            let copy = |peer: usize, block: usize| {
                let output = task.output.add(block * task.block_bytes + part.in_block);
                self.output_stores.copy(output, from(peer, part), part.bytes);
            };
            let reduce = |target: *mut u8, part: Part| {
                let own = task.input.add(self.offset_in_input(part));
                task.reduce(target, own, |peer| from(peer, part), part.bytes);
            };
            match task.collective {
                Collective::AllGather | Collective::AllToAll | Collective::Gather => {
                    task.peers().for_each(|peer| copy(peer, peer))
                }
                Collective::Broadcast | Collective::Scatter if task.rank == task.root => {}
                Collective::Broadcast | Collective::Scatter => copy(task.root as usize, 0),
                _ if self.output_stores == StoreMode::Cached && !task.arithmetic.scales() => {
                    reduce(task.output.add(part.in_block), part)
                }
                _ => {
                    let mut result = Tile::new();
                    for tile in part.tiles() {
                        reduce(result.start(), tile);
                        let output = task.output.add(tile.in_block);
                        self.output_stores.copy(output, result.start(), tile.bytes);
                    }
                }
            }
        }
    }
}
