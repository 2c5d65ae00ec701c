//! The memory that all ranks of one host share, for the direct paths. [`Rounds`] is its protocol.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::task::Poll;

use rcx_algorithms::Port;

use super::rounds::Rounds;
pub(super) use crate::lock_free::SLOT_BYTES;
use crate::os::SharedMemory;
use crate::service::{Delivery, Need, Station};
use crate::transport::{BOARD_CHANNEL, Errand};
use crate::{Error, ErrorKind, Result, wait};

/// One for each bit of [`wait::Sleepers`].
pub(super) const MOST_RANKS: usize = 64;

pub(super) struct Board {
    rounds: Rounds,
    _memory: SharedMemory,
}

impl Board {
    /// `None` unless the communicator has one host, and few enough ranks.
    pub(super) async fn open(station: &Station) -> Result<Option<Self>> {
        let roster = station.roster();
        let (rank, ranks) = (roster.rank as usize, roster.size() as usize);
        if roster.layout.hosts().len() > 1 || !(2..=MOST_RANKS).contains(&ranks) {
            return Ok(None);
        }
        let bytes = Rounds::bytes(ranks);
        let port = |peer| Port { peer, channel: BOARD_CHANNEL };
        let memory = if rank == 0 {
            let (memory, file) = SharedMemory::create(c"rcx-board", bytes)?;
            let deliver =
                async |peer| station.deliver(port(peer), Some(file.as_fd()), None).await.map(drop);
            wait::try_join((1..roster.size()).map(&deliver)).await?;
            memory
        } else {
            let Delivery::Memory(file) = station.collect(port(0), None).await else {
                return Err(Error::new(ErrorKind::Internal, "the board came over TCP"));
            };
            SharedMemory::map(file, bytes)?
        };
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
