//! The memory that all ranks of one host share, for the direct paths. [`Rounds`] is its protocol.

use std::future::poll_fn;
use std::task::Poll;

use super::Scope;
use super::loans::Loans;
use super::rounds::Rounds;
use crate::Result;
use crate::base::os::SharedMemory;
use crate::base::wait::{self, Patience};
use crate::control::{Need, Station};
use crate::transport::{BOARD_CHANNEL, Errand};

/// One for each bit of [`wait::Sleepers`].
pub(super) const MOST_RANKS: usize = 64;
/// About a microsecond. Going back through the waiter for each look would delay a short call.
const QUICK_LOOKS: u32 = 48;

pub(super) struct Board {
    pub(super) rounds: Rounds,
    pub(super) loans: Loans,
    quick_looks: u32,
    _memory: SharedMemory,
}

impl Board {
    /// `None` unless the communicator has one host, and few enough ranks.
    pub(super) async fn open(station: &Station, scope: &Scope) -> Result<Option<Self>> {
        let roster = station.roster();
        let (rank, ranks) = (roster.rank as usize, roster.size() as usize);
        if roster.layout.hosts().len() > 1 || !(2..=MOST_RANKS).contains(&ranks) {
            return Ok(None);
        }
        let channel = BOARD_CHANNEL.wrapping_add(scope.first_channel);
        let memory = station.share_on_host(c"rcx-board", channel, Rounds::bytes(ranks)).await?;
        // SAFETY: the mapping is new, of that size, and kept beside the view. `meet` waits for all.
        let rounds = unsafe { Rounds::new(memory.at(0), rank, ranks) };
        let quick_looks = if roster.patience() == Patience::Spin { QUICK_LOOKS } else { 0 };
        Ok(Some(Self { rounds, loans: Loans::new(ranks), quick_looks, _memory: memory }))
    }

    /// Posts what this rank has written, and waits for all the others.
    #[inline]
    pub(super) fn meet(&mut self, errand: Errand<'_>) -> impl Future<Output = Result<()>> {
        let Errand { station, signature } = errand;
        let mut missing = self.rounds.post(signature);
        let (mut quick_looks, mut has_waited) = (self.quick_looks, false);
        poll_fn(move |_| {
            let verify = |peer, theirs: &_| station.verify(peer, signature, theirs);
            let wake = |rank: usize| station.bell.ring_other(station.roster().members[rank].bell);
            let glance = || loop {
                match self.rounds.glance(&mut missing, verify) {
                    None if quick_looks > 0 => quick_looks -= 1,
                    outcome => break outcome,
                }
                std::hint::spin_loop();
            };
            if let Some(outcome) = self.rounds.look(glance, wake) {
                return Poll::Ready(outcome);
            }
            if !std::mem::replace(&mut has_waited, true) {
                wait::advanced();
            }
            for peer in missing.ranks() {
                station.needs(Need { peer, call: Some(*signature), is_on_socket: false });
            }
            Poll::Pending
        })
    }
}
