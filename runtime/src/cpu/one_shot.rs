//! The one-shot direct path, which takes one barrier round for each slice: a rank writes its input
//! to shared memory, and reads what it needs of every peer's. An allreduce so reads every byte of
//! every peer, which suits only small calls.

use rcx_algorithms::Collective;

use super::Task;
use super::shm_barrier::{INLINE_BYTES, ShmBarrier};
use super::shm_coll::ShmColl;
use super::store_mode::StoreMode;
use super::tiles::{LONGEST_PIECE, TILE_BYTES, Tile};
use super::zero_copy::ZeroCopy;
use crate::Result;
use crate::base::lock_free::SLOT_BYTES;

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
    input_stores: StoreMode,
    output_stores: StoreMode,
}

/// The same range of bytes in each block.
#[derive(Clone, Copy)]
struct Part {
    in_block: usize,
    in_slice: usize,
    bytes: usize,
}

/// # Safety
/// The task's buffers are valid.
#[inline]
pub(super) async unsafe fn run(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    if task.block_bytes > TILE_BYTES {
        // SAFETY: the task's buffers hold its blocks, and are reserved for it until this future
        // ends.
        return unsafe { run_in_slices(shm_coll, task) }.await;
    }
    let (shot, all) =
        (OneShot::new(task), Part { in_block: 0, in_slice: 0, bytes: task.block_bytes });
    // SAFETY: the task's buffers are valid, the chosen buffer kind holds the whole block, and the
    // barrier separates the writes from the reads.
    unsafe {
        shot.write_input(&shm_coll.barrier, all);
        shm_coll.sync(task.ctx).await?;
        shot.read_output(&shm_coll.barrier, None, all);
    }
    Ok(())
}

/// # Safety
/// The task's buffers are valid.
async unsafe fn run_in_slices(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    let block = task.block_bytes;
    // In a rooted collective data moves one way, and a cached store would first have to invalidate
    // the readers' copies of each line.
    let input_stores =
        StoreMode::streamed_if(task.collective.has_root() && !task.arithmetic.scales());
    let shot = OneShot { input_stores, output_stores: task.output_stores(), ..OneShot::new(task) };
    let slice = match shot.kind {
        BufferKind::Pair => shm_coll.barrier.pair_buf_bytes().min(LONGEST_PIECE),
        _ => SLOT_BYTES,
    };
    let part = |start: usize, in_slice: usize, most: usize| {
        let in_block = (start + in_slice).min(block);
        Part { in_block, in_slice, bytes: most.min(slice - in_slice).min(block - in_block) }
    };
    // In place, these collectives would overwrite an input that peers are still reading.
    let overwrites = matches!(task.collective, Collective::AllReduce | Collective::AllToAll);
    shm_coll.zero_copy.publish(&shm_coll.barrier, task, !(task.is_in_place && overwrites));
    let writes = !shm_coll.zero_copy.is_sharing();
    if writes {
        // SAFETY: the task's buffers are valid, and a part lies within a block and a shared buffer.
        unsafe { shot.write_input(&shm_coll.barrier, part(0, 0, slice)) };
    }
    input_stores.fence();
    shm_coll.sync(task.ctx).await?;
    let any_zero_copy = shm_coll.zero_copy.map_peers(&shm_coll.barrier, task).await?;
    for start in (0..block).step_by(slice) {
        let is_last = start + slice >= block;
        let is_plain = shot.output_stores == StoreMode::Cached && !task.arithmetic.scales();
        let tile = if is_plain && (is_last || !writes) { slice } else { TILE_BYTES };
        for at in (0..slice.min(block - start)).step_by(tile) {
            // SAFETY: the task's buffers are valid, a part lies within a block and a shared buffer,
            // and all ranks have written this slice. Only an unscaled, cached read is longer than a
            // tile.
            unsafe {
                shot.read_output(
                    &shm_coll.barrier,
                    Some(&shm_coll.zero_copy),
                    part(start, at, tile),
                );
                if writes && !is_last {
                    shot.write_input(&shm_coll.barrier, part(start + slice, at, tile));
                }
            }
        }
        input_stores.fence();
        shot.output_stores.fence();
        // A rank whose input is read in place must learn that all peers have finished reading.
        if !is_last || any_zero_copy {
            shm_coll.sync(task.ctx).await?;
        }
    }
    if any_zero_copy {
        shm_coll.sync(task.ctx).await?;
    }
    Ok(())
}

impl<'a> OneShot<'a> {
    #[inline]
    fn new(task: &'a Task<'a>) -> Self {
        let blocks = task.collective.input_blocks(task.ranks) as usize;
        let kind = match task.collective {
            _ if task.block_bytes * blocks <= INLINE_BYTES => BufferKind::Inline,
            Collective::Broadcast => BufferKind::Slot,
            Collective::AllReduce | Collective::AllGather if task.ranks > 2 => BufferKind::Slot,
            _ => BufferKind::Pair,
        };
        Self {
            task,
            kind,
            has_block_per_rank: blocks > 1,
            input_stores: StoreMode::Cached,
            output_stores: StoreMode::Cached,
        }
    }

    /// Writes this rank's part of the input to shared memory.
    ///
    /// # Safety
    /// The task's buffers are valid, and the part lies within a block and a shared buffer.
    #[inline]
    unsafe fn write_input(&self, barrier: &ShmBarrier, part: Part) {
        let task = self.task;
        if task.input.is_null() {
            return;
        }
        // SAFETY: the part lies within the input and the shared buffer. Inline data is chosen only
        // if the whole input fits.
        let put = |place: *mut u8, index: usize, bytes: usize| unsafe {
            let input = task.input.add(index * task.block_bytes + part.in_block);
            match self.input_stores {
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

    /// Fills a part of the output from the peers' inputs and this rank's.
    ///
    /// # Safety
    /// The task's buffers are valid, the part lies within a block and a shared buffer, and all
    /// ranks have written it. It is at most a tile if the input is scaled or the output is
    /// streamed.
    #[inline]
    unsafe fn read_output(&self, barrier: &ShmBarrier, zero_copy: Option<&ZeroCopy>, part: Part) {
        let (task, rank) = (self.task, self.task.rank as usize);
        if task.output.is_null() {
            return;
        }
        let in_input =
            part.in_block + if self.has_block_per_rank { rank * task.block_bytes } else { 0 };
        let own = task.input.wrapping_add(in_input);
        let from = |peer: usize| match (zero_copy.and_then(|it| it.input_of(peer)), self.kind) {
            (Some(input), _) => input.wrapping_add(in_input),
            (_, BufferKind::Inline) => barrier.inline_data_of(peer).wrapping_add(in_input),
            (_, BufferKind::Slot) => barrier.slot_of(peer).wrapping_add(part.in_slice),
            (_, BufferKind::Pair) => barrier.pair_buf(peer).wrapping_add(part.in_slice),
        };
        // SAFETY: all ranks made the same call, so each source holds this part. In place, the
        // output overwrites only input that has been copied to shared memory or is `own`.
        unsafe {
            let output = |index: usize| task.output.add(index * task.block_bytes + part.in_block);
            match task.collective {
                Collective::AllGather | Collective::AllToAll | Collective::Gather => {
                    self.output_stores.copy(output(rank), own, part.bytes);
                    for peer in task.peers() {
                        self.output_stores.copy(output(peer), from(peer), part.bytes);
                    }
                }
                Collective::Broadcast | Collective::Scatter => {
                    let root = task.root as usize;
                    let source = if rank == root { own } else { from(root) };
                    self.output_stores.copy(output(0), source, part.bytes);
                }
                _ if self.output_stores == StoreMode::Cached => {
                    task.reduce(output(0), own, from, part.bytes)
                }
                _ => {
                    let mut result = Tile::new();
                    task.reduce(result.start(), own, from, part.bytes);
                    self.output_stores.copy(output(0), result.start(), part.bytes);
                }
            }
        }
    }
}
