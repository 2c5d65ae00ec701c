//! The memory that all ranks of one host share, for the direct paths. [`Rounds`] is its protocol.

use std::future::poll_fn;
use std::task::Poll;

use super::Scope;
use super::rounds::Rounds;
pub(super) use crate::lock_free::SLOT_BYTES;
use crate::os::SharedMemory;
use crate::service::{Need, Station};
use crate::transport::{BOARD_CHANNEL, Errand};
use crate::{Result, wait};

/// One for each bit of [`wait::Sleepers`].
pub(super) const MOST_RANKS: usize = 64;

pub(super) struct Board {
    rounds: Rounds,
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
        Ok(Some(Self { rounds, _memory: memory }))
    }

    /// Where this rank puts the next round's data, which is `bytes` at most on every rank.
    #[inline]
    pub(super) fn outgoing(&self, bytes: usize) -> *mut u8 {
        self.rounds.outgoing(bytes)
    }

    /// What `rank` posted in the last round, given the same `bytes`.
    #[inline]
    pub(super) fn posted(&self, rank: usize, bytes: usize) -> *const u8 {
        self.rounds.posted(rank, bytes)
    }

    /// Posts this rank's slot, and waits for all the others.
    #[inline]
    pub(super) async fn meet(&mut self, errand: Errand<'_>) -> Result<()> {
        let (Errand { station, signature }, roster) = (errand, errand.station.roster());
        let wake = |rank: usize| station.bell.ring_other(roster.members[rank].bell);
        let mut missing = self.rounds.post(signature, wake);
        wait::advanced();

        poll_fn(|_| {
            let verify = |peer, theirs: &_| station.verify(peer, signature, theirs);
            if let Some(outcome) = self.rounds.look(&mut missing, verify) {
                return Poll::Ready(outcome);
            }
            for peer in missing.ranks() {
                station.needs(Need { peer, call: Some(*signature), is_on_socket: false });
            }
            Poll::Pending
        })
        .await
    }
}
