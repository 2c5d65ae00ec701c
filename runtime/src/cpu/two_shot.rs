//! The two-shot direct path for large allreduces and reduces, in which each rank reduces a share.
//!
//! A slice has a piece for each rank. In one round the others write their inputs for a rank's piece
//! to its pair buffers, and in the next it writes the result to the same lines. Each byte crosses
//! twice, whatever the number of ranks. A pair buffer holds two slices, so that each slice adds
//! only one round.

use rcx_algorithms::Collective;

use super::Task;
use super::arithmetic::copy;
use super::shm_coll::ShmColl;
use super::store_mode::StoreMode;
use super::tiles::{LINE, LONGEST_PIECE, TILE_BYTES};
use crate::Result;

struct TwoShot<'a> {
    task: &'a Task<'a>,
    piece: usize,
    slices: usize,
    output_stores: StoreMode,
}

/// # Safety
/// The task's buffers are valid.
pub(super) async unsafe fn run(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    let (ranks, block) = (task.ranks as usize, task.block_bytes);
    let longest = (shm_coll.barrier.pair_buf_bytes() / 2).min(LONGEST_PIECE);
    let piece = block.div_ceil(ranks).next_multiple_of(LINE).min(longest);
    let slices = block.div_ceil(piece * ranks);
    let shot = TwoShot { task, piece, slices, output_stores: task.output_stores() };
    // Zero-copy is safe in place, because a piece of the output is written only after its owner has
    // read that piece of the input.
    shm_coll.zero_copy.publish(&shm_coll.barrier, task, true);
    let mut any_zero_copy = false;
    for round in 0..slices + 2 {
        // SAFETY: the task's buffers are valid, and all ranks have arrived at the round before.
        unsafe { shot.work(shm_coll, round) };
        if round <= slices || any_zero_copy {
            shm_coll.sync(task.ctx).await?;
        }
        if round == 0 {
            any_zero_copy = shm_coll.zero_copy.map_peers(&shm_coll.barrier, task).await?;
        }
    }
    Ok(())
}

impl TwoShot<'_> {
    /// Reads the results of one slice, reduces the next, and writes the inputs of the one after.
    ///
    /// # Safety
    /// The task's buffers are valid, and all ranks have done this for the earlier rounds.
    unsafe fn work(&self, ShmColl { barrier, zero_copy, .. }: &ShmColl, round: usize) {
        let Self { task, piece, slices, output_stores } = *self;
        let (rank, ranks, block) = (task.rank as usize, task.ranks as usize, task.block_bytes);
        let has_output = !task.output.is_null();
        let (reads, reduces) = (round >= 2 && has_output, (1..=slices).contains(&round));
        let writes = round < slices && !zero_copy.is_sharing();
        let is_for_all = task.collective == Collective::AllReduce;
        let first_reader = if has_output { (rank + 1) % ranks } else { task.root as usize };
        let tile = if reduces && task.arithmetic.scales() { TILE_BYTES } else { piece };
        for at in (0..piece).step_by(tile) {
            let extent = |slice: usize, owner: usize| {
                let offset = ((slice * ranks + owner) * piece + at).min(block);
                (offset, tile.min(piece - at).min(block - offset))
            };
            let pair_buf = |slice: usize, peer: usize| {
                barrier.pair_buf(peer).wrapping_add(slice % 2 * piece + at)
            };
            // SAFETY: extents lie within the block, and two pieces fit in a pair buffer. A piece of
            // the output is written only after the same piece of the input was copied or reduced.
            unsafe {
                for peer in task.peers() {
                    if reads {
                        let (offset, bytes) = extent(round - 2, peer);
                        output_stores.copy(
                            task.output.add(offset),
                            pair_buf(round - 2, peer),
                            bytes,
                        );
                    }
                    if writes {
                        let (offset, bytes) = extent(round, peer);
                        task.arithmetic.load(pair_buf(round, peer), task.input.add(offset), bytes);
                    }
                }
                if reduces {
                    let (offset, bytes) = extent(round - 1, rank);
                    let from = |peer: usize| match zero_copy.input_of(peer) {
                        Some(input) => input.add(offset),
                        None => pair_buf(round - 1, peer),
                    };
                    let result = pair_buf(round - 1, first_reader);
                    task.reduce(result, task.input.add(offset), from, bytes);
                    if is_for_all {
                        task.peers()
                            .for_each(|peer| copy(pair_buf(round - 1, peer), result, bytes));
                    }
                    if has_output {
                        output_stores.copy(task.output.add(offset), result, bytes);
                    }
                }
            }
        }
        output_stores.fence();
    }
}
