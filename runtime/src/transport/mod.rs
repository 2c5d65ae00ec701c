//! Ordered messages between two ranks, through shared memory or TCP.

mod shm;
mod tcp;

use std::os::fd::AsFd;

use rcx_algorithms::PeerChannel;

use crate::base::os::SharedMemory;
use crate::control::{CommShared, ConnectHandle, PendingPeer};
use crate::{Result, Signature};
use shm::ShmConnection;
use tcp::TcpConnection;

/// Plans use the channels below these.
pub(crate) const MESSAGE_CHANNEL: u16 = u16::MAX;
pub(crate) const ALL_TO_ALL_V_CHANNEL: u16 = u16::MAX - 1;
pub(crate) const SHM_COLL_CHANNEL: u16 = u16::MAX - 2;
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
pub(crate) struct CallCtx<'a> {
    pub(crate) shared: &'a CommShared,
    pub(crate) signature: &'a Signature,
}

impl CallCtx<'_> {
    fn needs(&self, peer: u32, is_on_socket: bool) {
        self.shared.needs(PendingPeer { peer, call: Some(*self.signature), is_on_socket });
    }
}

/// Both directions of one channel. No method blocks: one that cannot proceed says so, and arranges
/// for the thread to wake when it can.
pub(crate) enum Connection {
    Memory(ShmConnection),
    Tcp(TcpConnection),
}

macro_rules! either {
    ($self:ident.$($call:tt)*) => {
        match $self {
            Self::Memory(connection) => connection.$($call)*,
            Self::Tcp(connection) => connection.$($call)*,
        }
    };
}

impl Connection {
    /// The lower rank dials, and the higher waits until it has.
    pub(crate) async fn open(ctx: CallCtx<'_>, port: PeerChannel) -> Result<Self> {
        let (shared, call) = (ctx.shared, Some(*ctx.signature));
        let peers = shared.peers();
        let halvings = if PAIR_CHANNELS.contains(&port.channel) { PAIR_HALVINGS } else { 0 };
        let shm = |memory| Self::Memory(ShmConnection::new(memory, peers, port.peer, halvings));
        let tcp = |socket| Self::Tcp(TcpConnection::new(socket, port.peer));
        if peers.rank > port.peer {
            Ok(match shared.accept(port, call).await {
                ConnectHandle::Memory(file) => shm(SharedMemory::map(file, shm::BYTES)?),
                ConnectHandle::Socket(socket) => tcp(socket),
            })
        } else if peers.shares_memory_with(port.peer) {
            let (memory, file) = SharedMemory::create(c"rcx-link", shm::BYTES)?;
            shared.connect(port, Some(file.as_fd()), call).await?;
            Ok(shm(memory))
        } else {
            Ok(tcp(shared.connect(port, None, call).await?.into_socket()))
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
            Self::Tcp(connection) => connection.unsent_to(),
        }
    }

    /// The next message, once all its `bytes` are here. It stays valid until [`Self::release`].
    #[inline]
    pub(crate) fn peek(&mut self, ctx: CallCtx<'_>, bytes: usize) -> Result<Option<*const u8>> {
        either!(self.peek(ctx, bytes))
    }

    #[inline]
    pub(crate) fn release(&mut self, ctx: CallCtx<'_>, bytes: usize) {
        either!(self.release(ctx, bytes));
    }

    /// Receives the next message into `target`. Repeat it, unchanged, until it returns true.
    ///
    /// # Safety
    /// `target` is valid for writing `bytes` until then.
    pub(crate) unsafe fn receive(
        &mut self,
        ctx: CallCtx<'_>,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        // SAFETY: as the caller promises.
        unsafe { either!(self.receive(ctx, target, bytes)) }
    }

    /// Room for a message, which the caller fills and then [`commit`](Self::commit)s.
    #[inline]
    pub(crate) fn reserve(&mut self, ctx: CallCtx<'_>, bytes: usize) -> Result<Option<*mut u8>> {
        either!(self.reserve(ctx, bytes))
    }

    #[inline]
    pub(crate) fn commit(&mut self, ctx: CallCtx<'_>, bytes: usize) -> Result<()> {
        either!(self.commit(ctx, bytes))
    }

    /// Sends the whole message, or nothing if there is no room.
    ///
    /// # Safety
    /// `source` is valid for reading `bytes`.
    pub(crate) unsafe fn send(
        &mut self,
        ctx: CallCtx<'_>,
        source: *const u8,
        bytes: usize,
    ) -> Result<bool> {
        // SAFETY: as the caller promises.
        unsafe { either!(self.send(ctx, source, bytes)) }
    }

    /// True once the peer can get all that was sent without further help from this rank.
    pub(crate) fn flush(&mut self, ctx: CallCtx<'_>) -> Result<bool> {
        match self {
            Self::Memory(_) => Ok(true),
            Self::Tcp(connection) => connection.flush(ctx),
        }
    }
}
