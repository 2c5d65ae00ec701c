//! The one-shot direct path, which takes one barrier round for each slice: a rank writes its input
//! to shared memory, and reads what it needs of every peer's. An allreduce so reads every byte of
//! every peer, which suits only small calls.

use rcx_algorithms::Collective;

use super::Task;
use super::shm_barrier::{NOTE_BYTES, ShmBarrier};
use super::shm_coll::ShmColl;
use super::store_mode::StoreMode;
use super::tiles::{LONGEST_PIECE, TILE_BYTES, Tile};
use super::zero_copy::ZeroCopy;
use crate::Result;
use crate::base::lock_free::SLOT_BYTES;

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Note,
    Slot,
    Cells,
}

struct Shot<'a> {
    task: &'a Task<'a>,
    route: Route,
    /// True if the input has a block for each rank.
    is_dealt: bool,
    giving: StoreMode,
    taking: StoreMode,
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
        // SAFETY: the task's buffers are valid.
        return unsafe { run_in_slices(shm_coll, task) }.await;
    }
    let (shot, all) = (Shot::new(task), Part { in_block: 0, in_slice: 0, bytes: task.block_bytes });
    // SAFETY: the task's buffers are valid, the chosen buffer kind holds the whole block, and the
    // barrier separates the writes from the reads.
    unsafe {
        shot.give(&shm_coll.barrier, all);
        shm_coll.meet(task.ctx).await?;
        shot.take(&shm_coll.barrier, None, all);
    }
    Ok(())
}

/// # Safety
/// The task's buffers are valid.
async unsafe fn run_in_slices(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    let block = task.block_bytes;
    // In a rooted collective data moves one way, and a cached store would first have to invalidate
    // the readers' copies of each line.
    let giving = StoreMode::streamed_if(task.collective.has_root() && !task.arithmetic.scales());
    let shot = Shot { giving, taking: task.output_stores(), ..Shot::new(task) };
    let slice = match shot.route {
        Route::Cells => shm_coll.barrier.cell_bytes().min(LONGEST_PIECE),
        _ => SLOT_BYTES,
    };
    let part = |start: usize, in_slice: usize, most: usize| {
        let in_block = (start + in_slice).min(block);
        Part { in_block, in_slice, bytes: most.min(slice - in_slice).min(block - in_block) }
    };
    // In place, these collectives would overwrite an input that peers are still reading.
    let overwrites = matches!(task.collective, Collective::AllReduce | Collective::AllToAll);
    shm_coll.zero_copy.offer(&shm_coll.barrier, task, !(task.is_in_place && overwrites));
    let gives = !shm_coll.zero_copy.is_lending();
    if gives {
        // SAFETY: the task's buffers are valid, and a part lies within a block and a shared buffer.
        unsafe { shot.give(&shm_coll.barrier, part(0, 0, slice)) };
    }
    giving.settle();
    shm_coll.meet(task.ctx).await?;
    let has_loans = shm_coll.zero_copy.accept(&shm_coll.barrier, task).await?;
    for start in (0..block).step_by(slice) {
        let is_last = start + slice >= block;
        let is_plain = shot.taking == StoreMode::Cached && !task.arithmetic.scales();
        let tile = if is_plain && (is_last || !gives) { slice } else { TILE_BYTES };
        for at in (0..slice.min(block - start)).step_by(tile) {
            // SAFETY: the task's buffers are valid, a part lies within a block and a shared buffer,
            // and all ranks have written this slice. Only an unscaled, cached read is longer than a
            // tile.
            unsafe {
                shot.take(&shm_coll.barrier, Some(&shm_coll.zero_copy), part(start, at, tile));
                if gives && !is_last {
                    shot.give(&shm_coll.barrier, part(start + slice, at, tile));
                }
            }
        }
        giving.settle();
        shot.taking.settle();
        // A rank whose input is read in place must learn that all peers have finished reading.
        if !is_last || has_loans {
            shm_coll.meet(task.ctx).await?;
        }
    }
    if has_loans {
        shm_coll.meet(task.ctx).await?;
    }
    Ok(())
}

impl<'a> Shot<'a> {
    #[inline]
    fn new(task: &'a Task<'a>) -> Self {
        let blocks = task.collective.input_blocks(task.ranks) as usize;
        let route = match task.collective {
            _ if task.block_bytes * blocks <= NOTE_BYTES => Route::Note,
            Collective::Broadcast => Route::Slot,
            Collective::AllReduce | Collective::AllGather if task.ranks > 2 => Route::Slot,
            _ => Route::Cells,
        };
        Self {
            task,
            route,
            is_dealt: blocks > 1,
            giving: StoreMode::Cached,
            taking: StoreMode::Cached,
        }
    }

    /// Writes this rank's part of the input to shared memory.
    ///
    /// # Safety
    /// The task's buffers are valid, and the part lies within a block and a shared buffer.
    #[inline]
    unsafe fn give(&self, barrier: &ShmBarrier, part: Part) {
        let task = self.task;
        if task.input.is_null() {
            return;
        }
        // SAFETY: the part lies within the input and the shared buffer. Inline data is chosen only
        // if the whole input fits.
        let put = |place: *mut u8, index: usize, bytes: usize| unsafe {
            let input = task.input.add(index * task.block_bytes + part.in_block);
            match self.giving {
                StoreMode::Cached => task.arithmetic.load(place.add(part.in_slice), input, bytes),
                stores => stores.copy(place.add(part.in_slice), input, bytes),
            }
        };
        match (self.route, task.collective) {
            (Route::Note, _) if self.is_dealt => {
                put(barrier.next_note(), 0, part.bytes * task.ranks as usize);
            }
            (Route::Note, _) => put(barrier.next_note(), 0, part.bytes),
            (Route::Slot, _) => put(barrier.next_slot(), 0, part.bytes),
            (_, Collective::Reduce | Collective::Gather) if task.rank == task.root => {}
            (_, Collective::Reduce | Collective::Gather) => {
                put(barrier.cell(task.root as usize), 0, part.bytes);
            }
            _ => {
                for peer in task.peers() {
                    put(barrier.cell(peer), if self.is_dealt { peer } else { 0 }, part.bytes);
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
    unsafe fn take(&self, barrier: &ShmBarrier, zero_copy: Option<&ZeroCopy>, part: Part) {
        let (task, rank) = (self.task, self.task.rank as usize);
        if task.output.is_null() {
            return;
        }
        let in_input = part.in_block + if self.is_dealt { rank * task.block_bytes } else { 0 };
        let own = task.input.wrapping_add(in_input);
        let from = |peer: usize| match (zero_copy.and_then(|it| it.input_of(peer)), self.route) {
            (Some(input), _) => input.wrapping_add(in_input),
            (_, Route::Note) => barrier.note_of(peer).wrapping_add(in_input),
            (_, Route::Slot) => barrier.slot_of(peer).wrapping_add(part.in_slice),
            (_, Route::Cells) => barrier.cell(peer).wrapping_add(part.in_slice),
        };
        // SAFETY: all ranks made the same call, so each source holds this part. In place, the
        // output overwrites only input that has been copied to shared memory or is `own`.
        unsafe {
            let output = |index: usize| task.output.add(index * task.block_bytes + part.in_block);
            match task.collective {
                Collective::AllGather | Collective::AllToAll | Collective::Gather => {
                    self.taking.copy(output(rank), own, part.bytes);
                    for peer in task.peers() {
                        self.taking.copy(output(peer), from(peer), part.bytes);
                    }
                }
                Collective::Broadcast | Collective::Scatter => {
                    let root = task.root as usize;
                    let source = if rank == root { own } else { from(root) };
                    self.taking.copy(output(0), source, part.bytes);
                }
                _ if self.taking == StoreMode::Cached => {
                    task.fold(output(0), own, from, part.bytes)
                }
                _ => {
                    let mut result = Tile::new();
                    task.fold(result.start(), own, from, part.bytes);
                    self.taking.copy(output(0), result.start(), part.bytes);
                }
            }
        }
    }
}
