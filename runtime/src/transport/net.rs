//! The interface through which the proxy moves bytes between hosts.
//!
//! It has the shape of NCCL's net plug-ins. A connection is one-way: the receiver listens, and its
//! handle travels to the sender, which connects. Buffers are registered, and then sent and received
//! by requests that end in the order in which they were posted. No method blocks.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::base::os::{Descriptor, SharedMemory};
use crate::base::wait::BoxFuture;

/// What a sender needs to connect to one listener. Only its transport can read it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NetHandle(pub(super) Vec<u8>);

/// Memory that connections can register.
pub(crate) struct NetMemory {
    pub(crate) mapping: Arc<SharedMemory>,
    pub(crate) file: OwnedFd,
}

/// Gives a transport authenticated sockets to the other ranks of a communicator.
pub(crate) trait SocketBroker {
    fn connect(&self, peer: u32, number: u64) -> BoxFuture<'_, Result<Descriptor>>;

    /// Waits for the peer's [`Self::connect`] with this number.
    fn accept(&self, peer: u32, number: u64) -> BoxFuture<'_, Result<Descriptor>>;
}

pub(crate) trait NetTransport: Send + Sync {
    fn name(&self) -> &'static str;

    fn listen(&self) -> Result<NetHandle>;

    fn connect<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>>;

    fn accept<'a>(
        &'a self,
        sockets: &'a dyn SocketBroker,
        peer: u32,
        handle: &'a NetHandle,
    ) -> BoxFuture<'a, Result<Box<dyn NetComm>>>;

    /// Takes in the events of all connections. Requests end only if some thread keeps calling it.
    fn progress(&self);

    /// It is readable while [`Self::progress`] has events to take in.
    fn events(&self) -> BorrowedFd<'_>;
}

/// The sending end of a connection, or the receiving end.
pub(crate) trait NetComm: Send {
    /// Comes before the first request, whose ranges are all in this memory.
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()>;

    /// Starts to send the range, or to receive a message of at most its size into it.
    ///
    /// # Safety
    /// Until the request ends, nothing else writes the range, or reads a range that is received.
    unsafe fn post(&mut self, range: Range<usize>);

    /// Works on the requests, and says whether the oldest has ended. A send has ended once its
    /// range may change, and the message will arrive even if this process exits.
    fn test(&mut self) -> io::Result<Completion>;

    /// Whether the system still holds sent data that the peer has had no room for. It gives such
    /// data up a few minutes after the connection is closed.
    fn has_unsent(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completion {
    /// With the bytes that this test has moved.
    Pending(usize),
    /// With the size of the message.
    Done(usize),
    /// The sender has closed the connection, between two messages.
    Closed,
}
