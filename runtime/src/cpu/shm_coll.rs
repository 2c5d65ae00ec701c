//! The shared-memory segment of a communicator on one host, on which the direct paths run.
//! [`ShmBarrier`] and [`BroadcastQueues`] are its protocols.

use std::future::poll_fn;
use std::task::Poll;

use super::broadcast_queue::BroadcastQueues;
use super::shm_barrier::{Missing, ShmBarrier};
use super::store_choice::StoreChoice;
use super::zero_copy::ZeroCopy;
use crate::Result;
use crate::base::os::{SharedMemory, prefer_node};
use crate::base::wait::{self, SpinPolicy};
use crate::control::{CallCtx, CommShared};
use crate::transport::CallControl;
use crate::types::channel::ChannelId;

/// The limit is the number of bits in [`wait::SleepFlags`].
pub(super) const MOST_RANKS: usize = 64;
/// Shared memory is polled this often, about a microsecond, before leaving the wait to the poll loop,
/// whose overhead would delay a short call.
const QUICK_POLLS: u32 = 48;

pub(super) struct ShmColl {
    pub(super) barrier: ShmBarrier,
    pub(super) queues: BroadcastQueues,
    pub(super) zero_copy: ZeroCopy,
    pub(super) store_choice: StoreChoice,
    pub(super) quick_polls: u32,
    /// The ranks that [`Self::try_sync`] has not seen, until [`Self::sync`] waits for them.
    unfinished: Option<Missing>,
    _memory: SharedMemory,
}

impl ShmColl {
    /// Returns `None` unless the communicator has one host, and few enough ranks.
    pub(super) async fn open(shared: &CommShared) -> Result<Option<Self>> {
        let peers = shared.peers();
        let (rank, ranks) = (peers.rank as usize, peers.size() as usize);
        if peers.nodes.hosts().len() > 1 || !(2..=MOST_RANKS).contains(&ranks) {
            return Ok(None);
        }
        let barrier_bytes = ShmBarrier::bytes(ranks);
        let bytes = barrier_bytes + BroadcastQueues::bytes(ranks);
        let connector = shared.connector(None);
        let memory = connector.share_on_host(c"rcx-shm-coll", ChannelId::ShmColl, bytes).await?;
        // SAFETY: the mapping is new, holds both parts, which are multiples of their alignment, and
        // lives as long as they do. `sync` waits for all ranks after each arrival.
        let (barrier, queues) = unsafe {
            let barrier = ShmBarrier::new(memory.at(0), rank, ranks);
            (barrier, BroadcastQueues::new(memory.at(barrier_bytes), rank, ranks))
        };
        if let Some(node) = peers.home_node(peers.rank) {
            let parts = barrier.own_parts().into_iter().chain([queues.own_part()]);
            parts.for_each(|part| prefer_node(part, node));
        }
        Ok(Some(Self {
            barrier,
            queues,
            zero_copy: ZeroCopy::new(ranks),
            store_choice: StoreChoice::default(),
            quick_polls: if peers.spin_policy() == SpinPolicy::Spin { QUICK_POLLS } else { 0 },
            unfinished: None,
            _memory: memory,
        }))
    }

    /// Like [`Self::sync`], but returns false if a peer is late or in another call. `sync` must then
    /// follow, to end the same round.
    #[inline]
    pub(super) fn try_sync(&mut self, ctx: CallCtx<'_>) -> bool {
        let mut missing = self.barrier.arrive(ctx.signature);
        let verify = |_, theirs: &_| if theirs == ctx.signature { Ok(()) } else { Err(()) };
        let outcome =
            poll_quickly(self.quick_polls, || self.barrier.try_wait(&mut missing, verify));
        match outcome {
            Some(Ok(())) => self.barrier.wake_others(waker(ctx)),
            _ => self.unfinished = Some(missing),
        }
        outcome == Some(Ok(()))
    }

    /// Returns true between a [`Self::try_sync`] that gave up and its [`Self::sync`].
    pub(super) fn has_arrived(&self) -> bool {
        self.unfinished.is_some()
    }

    /// Publishes what this rank has written at once. The future waits for all other ranks to do the
    /// same.
    #[inline]
    pub(super) fn sync(&mut self, ctx: CallCtx<'_>) -> impl Future<Output = Result<()>> {
        let (mut missing, mut quick_polls) = match self.unfinished.take() {
            Some(missing) => (missing, 0),
            None => (self.barrier.arrive(ctx.signature), self.quick_polls),
        };
        let mut has_waited = false;
        poll_fn(move |_| {
            let verify = |peer, theirs: &_| ctx.check_signature(peer, theirs);
            let try_wait = || {
                let polls = std::mem::take(&mut quick_polls);
                poll_quickly(polls, || self.barrier.try_wait(&mut missing, verify))
            };
            if let Some(outcome) = self.barrier.poll(try_wait, waker(ctx)) {
                return Poll::Ready(outcome);
            }
            if !std::mem::replace(&mut has_waited, true) {
                wait::note_progress();
            }
            missing.ranks().for_each(|peer| ctx.waiting_for(peer, false));
            Poll::Pending
        })
    }
}

/// Calls `attempt` until it returns something, but repeats it only `repeats` times.
#[inline(always)]
pub(super) fn poll_quickly<T>(
    mut repeats: u32,
    mut attempt: impl FnMut() -> Option<T>,
) -> Option<T> {
    loop {
        match attempt() {
            None if repeats > 0 => repeats -= 1,
            outcome => return outcome,
        }
        std::hint::spin_loop();
    }
}

/// Returns a function that wakes a sleeping rank.
#[inline]
pub(super) fn waker(ctx: CallCtx<'_>) -> impl Fn(usize) {
    move |rank| ctx.notify(ctx.shared.peers().infos.summary(rank as u32).doorbell)
}
