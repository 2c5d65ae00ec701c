//! The one-shot path for broadcasts that fit a cell of the [`BroadcastQueues`].

use std::future::poll_fn;
use std::task::Poll;

use rcx_algorithms::Collective;

use super::Task;
use super::arithmetic::copy;
use super::broadcast_queue::BroadcastQueues;
use super::shm_coll::{ShmColl, poll_quickly, waker};
use crate::Result;
use crate::base::lock_free::CELL_BYTES;
use crate::base::wait;
use crate::transport::CallControl;

#[inline]
pub(super) fn serves(task: &Task<'_>) -> bool {
    task.collective == Collective::Broadcast && task.block_bytes <= CELL_BYTES
}

/// Runs the call and returns true, unless it fails or must wait. It has no effect then.
///
/// # Safety
/// The task's buffers are valid, and this path [`serves`] it.
#[inline]
pub(super) unsafe fn try_at_once(shm_coll: &mut ShmColl, task: &Task<'_>) -> bool {
    // SAFETY: the task's buffers are valid, and its block fits a cell.
    let attempt = || unsafe { attempt(&mut shm_coll.queues, task) };
    matches!(poll_quickly(shm_coll.quick_polls, attempt), Some(Ok(())))
}

/// # Safety
/// The task's buffers are valid, and this path [`serves`] it.
pub(super) async unsafe fn run(shm_coll: &mut ShmColl, task: &Task<'_>) -> Result<()> {
    let queues = &mut shm_coll.queues;
    poll_fn(|_| {
        // SAFETY: the task's buffers are valid, and its block fits a cell.
        let outcome = queues.poll(|queues| unsafe { attempt(queues, task) });
        match outcome {
            Some(outcome) => return Poll::Ready(outcome),
            None if task.rank != task.root => task.ctx.waiting_for(task.root, false),
            None => queues.peers_behind().for_each(|it| task.ctx.waiting_for(it as u32, false)),
        }
        // The peers may have caught up since the attempt, and then nothing has asked for a spin.
        wait::set_spin_policy(task.ctx.shared.peers().spin_policy());
        Poll::Pending
    })
    .await
}

/// Returns `None` while the root has no free cell, or a reader has no data.
///
/// # Safety
/// The task's buffers are valid, and its block fits a cell.
#[inline]
unsafe fn attempt(queues: &mut BroadcastQueues, task: &Task<'_>) -> Option<Result<()>> {
    let (ctx, bytes) = (task.ctx, task.block_bytes);
    // SAFETY: the cell and the task's buffers hold the block, and the buffers are equal or
    // disjoint. A cell with this call's signature has been written with that many bytes.
    unsafe {
        if task.rank == task.root {
            copy(queues.reserve()?, task.input, bytes);
            queues.publish(ctx.signature, bytes, waker(ctx));
            copy(task.output, task.input, bytes);
        } else {
            let (signature, data) = queues.peek(task.root as usize)?;
            if let Err(error) = ctx.check_signature(task.root, &signature) {
                return Some(Err(error));
            }
            copy(task.output, data, bytes);
            queues.release(waker(ctx));
        }
    }
    Some(Ok(()))
}
