//! The shared-memory segment of a communicator on one host, on which the direct paths run.
//! [`ShmBarrier`] is its protocol.

use std::future::poll_fn;
use std::task::Poll;

use super::shm_barrier::ShmBarrier;
use super::zero_copy::ZeroCopy;
use crate::Result;
use crate::base::os::SharedMemory;
use crate::base::wait::{self, SpinPolicy};
use crate::control::CallCtx;
use crate::control::{CommShared, PendingPeer};
use crate::transport::CallControl;
use crate::types::channel::ChannelId;

/// The limit is the number of bits in [`wait::SleepFlags`].
pub(super) const MOST_RANKS: usize = 64;
/// The barrier is polled this often, about a microsecond, before returning to the poll loop, whose
/// overhead would delay a short call.
const QUICK_POLLS: u32 = 48;

pub(super) struct ShmColl {
    pub(super) barrier: ShmBarrier,
    pub(super) zero_copy: ZeroCopy,
    quick_polls: u32,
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
        let memory = shared
            .connector(None)
            .share_on_host(c"rcx-shm-coll", ChannelId::ShmColl, ShmBarrier::bytes(ranks))
            .await?;
        // SAFETY: the mapping is new, has that size and lives as long as the barrier. `sync` waits
        // for all ranks after each arrival.
        let barrier = unsafe { ShmBarrier::new(memory.at(0), rank, ranks) };
        let quick_polls = if peers.spin_policy() == SpinPolicy::Spin { QUICK_POLLS } else { 0 };
        Ok(Some(Self { barrier, zero_copy: ZeroCopy::new(ranks), quick_polls, _memory: memory }))
    }

    /// Publishes what this rank has written, and waits for all other ranks to do the same.
    #[inline]
    pub(super) fn sync(&mut self, ctx: CallCtx<'_>) -> impl Future<Output = Result<()>> {
        let CallCtx { shared, signature } = ctx;
        let mut missing = self.barrier.arrive(signature);
        let (mut quick_polls, mut has_waited) = (self.quick_polls, false);
        poll_fn(move |_| {
            let verify = |peer, theirs: &_| ctx.check_signature(peer, theirs);
            let wake = |rank: usize| {
                shared.doorbell.notify_other(shared.peers().infos.summary(rank as u32).doorbell)
            };
            let try_wait = || loop {
                match self.barrier.try_wait(&mut missing, verify) {
                    None if quick_polls > 0 => quick_polls -= 1,
                    outcome => break outcome,
                }
                std::hint::spin_loop();
            };
            if let Some(outcome) = self.barrier.poll(try_wait, wake) {
                return Poll::Ready(outcome);
            }
            if !std::mem::replace(&mut has_waited, true) {
                wait::note_progress();
            }
            for peer in missing.ranks() {
                shared.waiting_for(PendingPeer {
                    peer,
                    call: Some(*signature),
                    is_on_socket: false,
                });
            }
            Poll::Pending
        })
    }
}
