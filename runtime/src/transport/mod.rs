//! Ordered messages between two ranks, through shared memory or TCP.

mod shm;
mod tcp;

use std::os::fd::AsFd;

use rcx_algorithms::Port;

use crate::base::os::SharedMemory;
use crate::control::{Delivery, Need, Station};
use crate::{Result, Signature};
use shm::MemoryLink;
use tcp::TcpLink;

/// Plans use the channels below these.
pub(crate) const MESSAGE_CHANNEL: u16 = u16::MAX;
pub(crate) const ALL_TO_ALL_V_CHANNEL: u16 = u16::MAX - 1;
pub(crate) const BOARD_CHANNEL: u16 = u16::MAX - 2;
pub(crate) const FERRY_MESSAGE_CHANNEL: u16 = u16::MAX - 8;
pub(crate) const FERRY_UNEVEN_CHANNEL: u16 = u16::MAX - 9;
pub(crate) const COMMONS_CHANNEL: u16 = u16::MAX - 10;
/// The first channels of the executors that serve GPU calls through host memory.
pub(crate) const FERRY_CHANNELS: u16 = 1 << 14;
pub(crate) const RAIL_CHANNELS: u16 = 2 << 14;

/// A rank may have links to all its neighbours on these channels, so their rings are smaller.
const PAIR_CHANNELS: [u16; 4] =
    [MESSAGE_CHANNEL, ALL_TO_ALL_V_CHANNEL, FERRY_MESSAGE_CHANNEL, FERRY_UNEVEN_CHANNEL];
const PAIR_HALVINGS: u32 = 2;
/// Enough for both sides to copy at once.
const PIECES_IN_FLIGHT: u32 = 3;

/// The size up to which a plan's link is sure to hold `depth` messages that nobody has received yet.
/// 0 if it cannot hold that many.
pub(crate) fn largest_message(depth: u32) -> usize {
    shm::ring::largest_message(depth as usize)
}

/// The call that a message belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Errand<'a> {
    pub(crate) station: &'a Station,
    pub(crate) signature: &'a Signature,
}

impl Errand<'_> {
    fn needs(&self, peer: u32, is_on_socket: bool) {
        self.station.needs(Need { peer, call: Some(*self.signature), is_on_socket });
    }
}

/// Both directions of one channel. No method blocks: one that cannot proceed says so, and arranges
/// for the thread to wake when it can.
pub(crate) enum Link {
    Memory(MemoryLink),
    Tcp(TcpLink),
}

macro_rules! either {
    ($self:ident.$($call:tt)*) => {
        match $self {
            Self::Memory(link) => link.$($call)*,
            Self::Tcp(link) => link.$($call)*,
        }
    };
}

impl Link {
    /// The lower rank dials, and the higher waits until it has.
    pub(crate) async fn open(errand: Errand<'_>, port: Port) -> Result<Self> {
        let (station, call) = (errand.station, Some(*errand.signature));
        let roster = station.roster();
        let halvings = if PAIR_CHANNELS.contains(&port.channel) { PAIR_HALVINGS } else { 0 };
        let memory_link =
            |memory| Self::Memory(MemoryLink::new(memory, roster, port.peer, halvings));
        let tcp_link = |socket| Self::Tcp(TcpLink::new(socket, port.peer));
        if roster.rank > port.peer {
            Ok(match station.collect(port, call).await {
                Delivery::Memory(file) => memory_link(SharedMemory::map(file, shm::BYTES)?),
                Delivery::Socket(socket) => tcp_link(socket),
            })
        } else if roster.shares_memory_with(port.peer) {
            let (memory, file) = SharedMemory::create(c"rcx-link", shm::BYTES)?;
            station.deliver(port, Some(file.as_fd()), call).await?;
            Ok(memory_link(memory))
        } else {
            Ok(tcp_link(station.deliver(port, None, call).await?.into_socket()))
        }
    }

    /// The size of the messages into which both sides cut a send.
    pub(crate) fn piece_bytes(&self) -> usize {
        match self {
            Self::Memory(_) => largest_message(PIECES_IN_FLIGHT) >> PAIR_HALVINGS,
            Self::Tcp(_) => largest_message(PIECES_IN_FLIGHT),
        }
    }

    /// The peer, if the kernel holds data that the peer has had no room for. The kernel gives such
    /// data up a few minutes after the socket is closed.
    pub(crate) fn unsent_to(&self) -> Option<u32> {
        match self {
            Self::Memory(_) => None,
            Self::Tcp(link) => link.unsent_to(),
        }
    }

    /// The next message, once all its `bytes` are here. It stays valid until [`Self::release`].
    #[inline]
    pub(crate) fn peek(&mut self, errand: Errand<'_>, bytes: usize) -> Result<Option<*const u8>> {
        either!(self.peek(errand, bytes))
    }

    #[inline]
    pub(crate) fn release(&mut self, errand: Errand<'_>, bytes: usize) {
        either!(self.release(errand, bytes));
    }

    /// Receives the next message into `target`. Repeat it, unchanged, until it returns true.
    ///
    /// # Safety
    /// `target` is valid for writing `bytes` until then.
    pub(crate) unsafe fn receive(
        &mut self,
        errand: Errand<'_>,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        // SAFETY: as the caller promises.
        unsafe { either!(self.receive(errand, target, bytes)) }
    }

    /// Room for a message, which the caller fills and then [`commit`](Self::commit)s.
    #[inline]
    pub(crate) fn reserve(&mut self, errand: Errand<'_>, bytes: usize) -> Result<Option<*mut u8>> {
        either!(self.reserve(errand, bytes))
    }

    #[inline]
    pub(crate) fn commit(&mut self, errand: Errand<'_>, bytes: usize) -> Result<()> {
        either!(self.commit(errand, bytes))
    }

    /// Sends the whole message, or nothing if there is no room.
    ///
    /// # Safety
    /// `source` is valid for reading `bytes`.
    pub(crate) unsafe fn send(
        &mut self,
        errand: Errand<'_>,
        source: *const u8,
        bytes: usize,
    ) -> Result<bool> {
        // SAFETY: as the caller promises.
        unsafe { either!(self.send(errand, source, bytes)) }
    }

    /// True once the peer can get all that was sent without further help from this rank.
    pub(crate) fn flush(&mut self, errand: Errand<'_>) -> Result<bool> {
        match self {
            Self::Memory(_) => Ok(true),
            Self::Tcp(link) => link.flush(errand),
        }
    }
}
