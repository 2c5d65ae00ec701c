//! The direct paths: ranks of one host read what they need from each other's slots.
//!
//! Reductions fold in rank order, so every rank and every run gets the same bits.

use std::mem::MaybeUninit;

use rcx_algorithms::Collective;

use super::Task;
use super::arithmetic::copy;
use super::board::{Board, MOST_RANKS, SLOT_BYTES};
use crate::Result;

const LINE: usize = 64;

/// One round for each slice: a rank posts its input, and takes its share of everyone's.
/// An allreduce reads every byte of every peer, so it suits small calls and two ranks.
///
/// # Safety
/// The task's buffers are valid.
#[inline]
pub(super) async unsafe fn one_shot(board: &mut Board, task: &Task<'_>) -> Result<()> {
    let (rank, block) = (task.rank as usize, task.block_bytes);
    let blocks = task.collective.input_blocks(task.ranks) as usize;
    let share = if blocks > 1 { rank } else { 0 };
    let piece = block.min(SLOT_BYTES / blocks / LINE * LINE);
    let slot_bytes = piece * blocks;
    // A rank reads its own share from its input, unless that has to be scaled first.
    let posts_own = task.arithmetic.scales();
    let has_readers = match task.collective {
        Collective::Reduce | Collective::Gather => task.rank != task.root,
        _ => blocks == 1,
    };
    let mut offset = 0;
    while offset < block {
        let bytes = piece.min(block - offset);
        let input = |index: usize| task.input.wrapping_add(index * block + offset);
        let output = |index: usize| task.output.wrapping_add(index * block + offset);
        if !task.input.is_null() {
            for index in (0..blocks).filter(|&it| it != share || has_readers || posts_own) {
                // SAFETY: a slice of an input block goes to its piece of this rank's slot.
                unsafe {
                    task.arithmetic.load(
                        board.outgoing(slot_bytes).add(index * piece),
                        input(index),
                        bytes,
                    )
                };
            }
        }
        board.meet(task.errand).await?;
        let from = |peer: usize| match peer == rank && !posts_own {
            true => input(share),
            false => board.posted(peer, slot_bytes).wrapping_add(share * piece),
        };
        // SAFETY: all ranks made the same call, so each source holds this slice. In place, an
        // output slice is the input slice at that address, which has been posted or is `from(rank)`.
        unsafe {
            match task.collective {
                _ if task.output.is_null() => {}
                Collective::AllReduce | Collective::ReduceScatter | Collective::Reduce => {
                    reduce_ranks(task, output(0), from, bytes);
                }
                Collective::AllGather | Collective::AllToAll | Collective::Gather => {
                    (0..task.ranks as usize).for_each(|peer| copy(output(peer), from(peer), bytes));
                }
                Collective::Broadcast | Collective::Scatter => {
                    copy(output(0), from(task.root as usize), bytes)
                }
            }
        }
        offset += bytes;
    }
    Ok(())
}

/// For allreduce and reduce. A slice is cut into a piece for each rank, which reduces that piece
/// and posts the result where its own piece would be, along with its input for the next slice.
/// Each byte crosses twice whatever the number of ranks, and each slice adds one round.
///
/// # Safety
/// The task's buffers are valid.
pub(super) async unsafe fn two_shot(board: &mut Board, task: &Task<'_>) -> Result<()> {
    let (rank, ranks, block) = (task.rank as usize, task.ranks as usize, task.block_bytes);
    // One piece more than ranks: a scaled input needs a place beside the result.
    let piece =
        block.div_ceil(ranks).next_multiple_of(LINE).min(SLOT_BYTES / (ranks + 1) / LINE * LINE);
    let slices = block.div_ceil(piece * ranks);
    let extent = |slice: usize, owner: usize| {
        let offset = ((slice * ranks + owner) * piece).min(block);
        (offset, piece.min(block - offset))
    };
    // Ranks start with different peers, so that they do not all read one slot at once.
    let peers = || (1..ranks).map(|distance| (rank + distance) % ranks);
    let posted = |board: &Board, peer: usize, place: usize| {
        board.posted(peer, SLOT_BYTES).wrapping_add(place * piece)
    };
    let has_output = !task.output.is_null();

    for round in 0..slices + 2 {
        let outgoing = board.outgoing(SLOT_BYTES);
        // SAFETY: extents lie within the block and pieces within the slot. A piece of the output is
        // written only after the same piece of the input was posted or reduced.
        unsafe {
            if (1..=slices).contains(&round) {
                let (offset, bytes) = extent(round - 1, rank);
                let from = |peer: usize| match peer == rank {
                    true if task.arithmetic.scales() => posted(board, rank, ranks),
                    true => task.input.add(offset),
                    false => posted(board, peer, rank),
                };
                reduce_ranks(task, outgoing.add(rank * piece), from, bytes);
                if has_output {
                    copy(task.output.add(offset), outgoing.add(rank * piece), bytes);
                }
            }
            if round >= 2 && has_output {
                for peer in peers() {
                    let (offset, bytes) = extent(round - 2, peer);
                    copy(task.output.add(offset), posted(board, peer, peer), bytes);
                }
            }
            if round < slices {
                let own = task.arithmetic.scales().then_some((rank, ranks));
                for (owner, place) in peers().map(|peer| (peer, peer)).chain(own) {
                    let (offset, bytes) = extent(round, owner);
                    task.arithmetic.load(
                        outgoing.add(place * piece),
                        task.input.add(offset),
                        bytes,
                    );
                }
            }
        }
        if round <= slices {
            board.meet(task.errand).await?;
        }
    }
    Ok(())
}

/// # Safety
/// As for [`Arithmetic::reduce`](super::Arithmetic::reduce).
#[inline]
unsafe fn reduce_ranks(
    task: &Task<'_>,
    target: *mut u8,
    from: impl Fn(usize) -> *const u8,
    bytes: usize,
) {
    // Zeroing the array would show in the time of a small call.
    let mut operands = [MaybeUninit::uninit(); MOST_RANKS];
    let operands = &mut operands[..task.ranks as usize];
    for (rank, operand) in operands.iter_mut().enumerate() {
        operand.write(from(rank));
    }
    // SAFETY: the loop has filled the slice, and the caller vouches for what it points at.
    unsafe { task.arithmetic.reduce(target, operands.assume_init_ref(), bytes) };
}
