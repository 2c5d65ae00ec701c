//! Ordered messages between two ranks, through shared memory, TCP, verbs or a net plug-in. The CPU
//! executor uses [`Connection`], and the proxy uses [`NetTransport`].

mod driver_copies;
mod gpu_memory;
mod locked_memory;
mod monitor;
pub(crate) mod net;
mod net_connection;
mod plugin;
mod rails;
mod shm;
mod tcp;
mod verbs;

use std::ops::Range;
use std::sync::Arc;

use crate::base::os::registered::HostRegion;
use crate::base::os::{Descriptor, SharedMemory};
use crate::types::channel::ChannelId;
use crate::{Error, Result, Signature};
pub(crate) use driver_copies::{DriverCopies, stuck_copy};
pub(crate) use gpu_memory::{GPU_OFFSET, GpuMapping, GpuMemory, GpuRoute};
pub(crate) use net::{Completion, NetComm, NetHandle, NetMemory, NetTransport, SocketBroker};
pub(crate) use net_connection::{NetConnection, Protocol, holds_eager};
pub(crate) use plugin::PluginTransport;
pub(crate) use rails::{Rails, Registered};
pub(crate) use shm::BYTES as SHM_BYTES;
use shm::ShmConnection;
use tcp::TcpConnection;
pub(crate) use tcp::TcpTransport;
pub(crate) use verbs::VerbsTransport;
pub use verbs::verbs_ports;

/// A rank may have send/recv connections to every peer on its host, so their rings are halved this
/// many times to save memory.
const PAIR_HALVINGS: u32 = 2;
/// Enough pieces for the sender and the receiver to copy at the same time.
const PIECES_IN_FLIGHT: u32 = 3;
/// Smaller sends are copied even from a registered buffer, and need not wait for their receive.
const LEAST_RENDEZVOUS: usize = 64 << 10;

/// Returns the largest size at which a plan's connection is sure to hold `depth` unreceived
/// messages, or 0 if it cannot hold that many.
pub(crate) fn largest_message(depth: u32) -> usize {
    shm::ring::largest_message(depth as usize)
}

/// What a connection needs of the call that its messages belong to.
pub(crate) trait CallControl: Copy {
    fn signature(&self) -> &Signature;

    /// Fails unless the signature that came with a peer's message is this call's.
    fn check_signature(&self, peer: u32, theirs: &Signature) -> Result<()>;

    /// Tells the watchdog that the call cannot proceed without this peer.
    fn waiting_for(&self, peer: u32, is_on_socket: bool);

    fn peer_lost(&self, peer: u32, how: &str) -> Error;

    /// Returns the registered buffer that holds all of these addresses.
    fn registered(&self, _addresses: &Range<usize>) -> Option<Arc<HostRegion>> {
        None
    }

    /// Wakes the rank that sleeps on this doorbell.
    fn notify(&self, doorbell: u64);
}

/// Both directions of one channel. No method blocks: one that cannot proceed says so, and arranges
/// for the thread to wake when it can.
pub(crate) enum Connection {
    Memory(ShmConnection),
    Tcp(TcpConnection),
    Net(Box<NetConnection>),
}

macro_rules! either {
    ($self:ident.$($call:tt)*) => {
        match $self {
            Self::Memory(connection) => connection.$($call)*,
            Self::Tcp(connection) => connection.$($call)*,
            Self::Net(connection) => connection.$($call)*,
        }
    };
}

impl Connection {
    /// `memory` has [`SHM_BYTES`], and `doorbell` and `numa_node` are the peer's.
    pub(crate) fn shm(
        memory: SharedMemory,
        rank: u32,
        (peer, channel): (u32, ChannelId),
        doorbell: u64,
        numa_node: Option<u32>,
    ) -> Self {
        let halvings = if matches!(channel, ChannelId::Plan(_)) { 0 } else { PAIR_HALVINGS };
        let connection = ShmConnection::new(memory, rank, peer, doorbell, halvings);
        numa_node.inspect(|&node| connection.place_outgoing_ring(node));
        Self::Memory(connection)
    }

    pub(crate) fn tcp(socket: Descriptor, peer: u32) -> Self {
        Self::Tcp(TcpConnection::new(socket, peer))
    }

    /// The size of the messages into which both sides cut a send.
    pub(crate) fn piece_bytes(&self) -> usize {
        match self {
            Self::Memory(_) => largest_message(PIECES_IN_FLIGHT) >> PAIR_HALVINGS,
            Self::Tcp(_) | Self::Net(_) => largest_message(PIECES_IN_FLIGHT),
        }
    }

    /// Returns the peer if the socket's send buffer holds data that the peer has had no room for.
    /// Linux discards such data a few minutes after the socket is closed.
    pub(crate) fn unsent_to(&self) -> Option<u32> {
        match self {
            Self::Memory(_) | Self::Net(_) => None,
            Self::Tcp(connection) => connection.unsent_to(),
        }
    }

    pub(crate) fn has_zero_copy(&self) -> bool {
        matches!(self, Self::Net(connection) if connection.has_zero_copy())
    }

    /// Returns whether [`Self::send`] and [`Self::receive`] may need no buffer of the connection's.
    pub(crate) fn uses_callers_buffers(&self) -> bool {
        matches!(self, Self::Tcp(_)) || self.has_zero_copy()
    }

    /// Returns the connection if its adapter can use the caller's registered buffers.
    #[inline]
    pub(crate) fn zero_copy(&mut self) -> Option<&mut NetConnection> {
        match self {
            Self::Net(connection) if connection.has_zero_copy() => Some(connection),
            _ => None,
        }
    }

    /// Makes sure that no adapter uses the buffers of a call that has failed.
    pub(crate) fn withdraw(&mut self) {
        if let Some(connection) = self.zero_copy() {
            connection.withdraw();
        }
    }

    /// Sends the first piece of `bytes`, and returns its size. A rendezvous is all in one piece.
    ///
    /// # Safety
    /// The source is valid and unchanged until the connection is flushed or withdrawn.
    pub(crate) unsafe fn send_piece(
        &mut self,
        ctx: impl CallControl,
        source: *const u8,
        bytes: usize,
    ) -> Result<Option<usize>> {
        // SAFETY: the caller keeps the source for as long as either way of sending reads it.
        unsafe {
            if bytes >= LEAST_RENDEZVOUS
                && let Some(net) = self.zero_copy()
                && let addresses = (source as usize..source as usize + bytes)
                && let Some(is_sent) =
                    net.send_zero_copy(ctx, addresses, || Some(Protocol::Rendezvous))?
            {
                return Ok(is_sent.then_some(bytes));
            }
            let piece = bytes.min(self.piece_bytes());
            Ok(self.send(ctx, source, piece)?.then_some(piece))
        }
    }

    /// Receives what [`Self::send_piece`] has sent, and returns its size once all of it is there.
    ///
    /// # Safety
    /// The target is valid and reserved until then, or until the connection is withdrawn.
    pub(crate) unsafe fn receive_piece(
        &mut self,
        ctx: impl CallControl,
        target: *mut u8,
        bytes: usize,
    ) -> Result<Option<usize>> {
        let mut piece = bytes.min(self.piece_bytes());
        match self.zero_copy().map(|it| it.next_protocol(ctx)).transpose()? {
            Some(None) => return Ok(None),
            Some(Some(Protocol::Rendezvous)) => piece = bytes,
            _ => {}
        }
        // SAFETY: the piece lies in the target, which the caller keeps for it.
        Ok(unsafe { self.receive(ctx, target, piece) }?.then_some(piece))
    }

    /// The next message, once all its `bytes` are here. It stays valid until [`Self::release`].
    #[inline]
    pub(crate) fn peek(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*const u8>> {
        either!(self.peek(ctx, bytes))
    }

    #[inline]
    pub(crate) fn release(&mut self, ctx: impl CallControl, bytes: usize) {
        either!(self.release(ctx, bytes));
    }

    /// Receives the next message into `target`. Repeat it, unchanged, until it returns true.
    ///
    /// # Safety
    /// `target` is valid for writing `bytes` until then, or until [`Self::withdraw`].
    pub(crate) unsafe fn receive(
        &mut self,
        ctx: impl CallControl,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        // A socket is read straight into the target, which saves a copy.
        if let Self::Tcp(connection) = self {
            // SAFETY: `target` is writable for `bytes` until the message is complete.
            return unsafe { connection.receive(ctx, target, bytes) };
        }
        if let Some(connection) = self.zero_copy() {
            match connection.next_protocol(ctx)? {
                None => return Ok(false),
                Some(Protocol::Rendezvous) => {
                    // SAFETY: the caller keeps the target until the message is complete or
                    // withdrawn.
                    return unsafe { connection.receive_rendezvous(ctx, target, bytes) };
                }
                Some(_) => {}
            }
        }
        let Some(message) = self.peek(ctx, bytes)? else { return Ok(false) };
        // SAFETY: nothing writes the message's `bytes` until `release`. `target` is writable for
        // `bytes`, and lies outside the connection's memory.
        unsafe { target.copy_from_nonoverlapping(message, bytes) };
        self.release(ctx, bytes);
        Ok(true)
    }

    /// Room for a message, which the caller fills and then [`commit`](Self::commit)s.
    #[inline]
    pub(crate) fn reserve(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*mut u8>> {
        either!(self.reserve(ctx, bytes))
    }

    #[inline]
    pub(crate) fn commit(&mut self, ctx: impl CallControl, bytes: usize) -> Result<()> {
        either!(self.commit(ctx, bytes))
    }

    /// Sends the whole message, or nothing if there is no room.
    ///
    /// # Safety
    /// `source` is valid for reading `bytes`.
    pub(crate) unsafe fn send(
        &mut self,
        ctx: impl CallControl,
        source: *const u8,
        bytes: usize,
    ) -> Result<bool> {
        // A socket is written straight from the source, which saves a copy.
        if let Self::Tcp(connection) = self {
            // SAFETY: `source` is readable for `bytes` during this call, which keeps no pointer.
            return unsafe { connection.send(ctx, source, bytes) };
        }
        let Some(room) = self.reserve(ctx, bytes)? else { return Ok(false) };
        // SAFETY: nothing else uses the `bytes` at `room` until `commit`. `source` is readable for
        // `bytes`, and lies outside the connection's memory.
        unsafe { room.copy_from_nonoverlapping(source, bytes) };
        self.commit(ctx, bytes).map(|()| true)
    }

    /// True once the peer can get all that was sent without further help from this rank.
    pub(crate) fn flush(&mut self, ctx: impl CallControl) -> Result<bool> {
        match self {
            Self::Memory(_) => Ok(true),
            Self::Tcp(connection) => connection.flush(ctx),
            Self::Net(connection) => connection.flush(ctx),
        }
    }
}
