//! The memory that all ranks of one host share, for the direct paths.
//!
//! Ranks go through *rounds* together. In each, a rank fills its own slot and posts it, waits until
//! all have posted, and then reads their slots. Two slots a rank are enough: whoever has posted a
//! round has finished reading the one before, whose slot the next round reuses.

use std::cell::UnsafeCell;
use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Poll;

use rcx_algorithms::Port;

use crate::os::SharedMemory;
use crate::service::{Delivery, Need, Station};
use crate::transport::{BOARD_CHANNEL, Errand};
use crate::wait::{self, Sleepers};
use crate::{Error, ErrorKind, Result, Signature};

/// One for each bit of [`Sleepers`].
pub(super) const MOST_RANKS: usize = 64;
pub(super) const SLOT_BYTES: usize = 256 * 1024;
const INLINE_BYTES: usize = 32;

/// Valid when zeroed.
#[repr(C, align(128))]
struct Slot {
    /// Storing it publishes the rest.
    round: AtomicU64,
    signature: UnsafeCell<Signature>,
    /// A tiny call travels in the cache line that peers poll.
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
    /// Keeps the data out of the line that is fetched along with the polled one.
    _gap: [u8; 64],
    data: UnsafeCell<[u8; SLOT_BYTES]>,
}

pub(super) struct Board {
    memory: SharedMemory,
    rank: usize,
    ranks: usize,
    /// The last that this rank posted.
    round: u64,
}

impl Board {
    /// `None` unless the communicator has one host, and few enough ranks.
    pub(super) async fn open(station: &Station) -> Result<Option<Self>> {
        let roster = station.roster();
        let (rank, ranks) = (roster.rank as usize, roster.size() as usize);
        if roster.layout.hosts().len() > 1 || !(2..=MOST_RANKS).contains(&ranks) {
            return Ok(None);
        }
        let bytes = size_of::<Sleepers>() + 2 * ranks * size_of::<Slot>();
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
        Ok(Some(Self { memory, rank, ranks, round: 0 }))
    }

    /// Where this rank puts the next round's data, which is `bytes` at most on every rank.
    #[inline]
    pub(super) fn outgoing(&self, bytes: usize) -> *mut u8 {
        self.slot(self.rank, self.round + 1).data(bytes)
    }

    /// What `rank` posted in the last round, given the same `bytes`.
    #[inline]
    pub(super) fn posted(&self, rank: usize, bytes: usize) -> *const u8 {
        self.slot(rank, self.round).data(bytes)
    }

    /// Posts this rank's slot, and waits for all the others.
    #[inline]
    pub(super) async fn meet(&mut self, errand: Errand<'_>) -> Result<()> {
        self.round += 1;
        let own = self.slot(self.rank, self.round);
        // SAFETY: all peers have posted the round before, so none still reads this slot.
        unsafe { own.signature.get().write(*errand.signature) };
        own.round.store(self.round, Release);
        let (station, roster) = (errand.station, errand.station.roster());
        self.sleepers()
            .wake_others(self.rank, |rank| station.bell.ring_other(roster.members[rank].bell));
        wait::advanced();

        let mut missing = (u64::MAX >> (64 - self.ranks)) & !(1 << self.rank);
        poll_fn(|_| {
            let met =
                self.sleepers().look(self.rank, || self.greet(errand, &mut missing).transpose());
            met.map_or_else(
                || {
                    for peer in ranks_in(missing) {
                        station.needs(Need {
                            peer,
                            call: Some(*errand.signature),
                            is_on_socket: false,
                        });
                    }
                    Poll::Pending
                },
                Poll::Ready,
            )
        })
        .await
    }

    /// Checks the ranks that have posted since the last look. `Some` once none is missing.
    #[inline]
    fn greet(&self, errand: Errand<'_>, missing: &mut u64) -> Result<Option<()>> {
        for peer in ranks_in(*missing) {
            let slot = self.slot(peer as usize, self.round);
            if slot.round.load(Acquire) == self.round {
                // SAFETY: the peer leaves the slot alone until this rank posts the next round.
                errand.station.verify(peer, errand.signature, unsafe { &*slot.signature.get() })?;
                *missing &= !(1 << peer);
            }
        }
        Ok((*missing == 0).then_some(()))
    }

    fn sleepers(&self) -> &Sleepers {
        // SAFETY: the mapping starts with them, aligned and zeroed.
        unsafe { &*self.memory.at(0) }
    }

    #[inline]
    fn slot(&self, rank: usize, round: u64) -> &Slot {
        let index = 2 * rank + round as usize % 2;
        // SAFETY: the mapping has two zeroed slots a rank. All that changes is atomic or in cells.
        unsafe { &*self.memory.at(size_of::<Sleepers>() + index * size_of::<Slot>()) }
    }
}

impl Slot {
    fn data(&self, bytes: usize) -> *mut u8 {
        debug_assert!(bytes <= SLOT_BYTES);
        if bytes <= INLINE_BYTES { self.inline.get().cast() } else { self.data.get().cast() }
    }
}

fn ranks_in(mut bits: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let rank = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(rank)
    })
}
