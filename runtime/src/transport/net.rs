//! The interface through which the proxy, and with RDMA the CPU executor, move bytes between hosts.
//!
//! It has the shape of NCCL's net plug-ins. A connection is one-way: the receiver listens, and its
//! handle travels to the sender, which connects. Buffers are registered, and then sent and received
//! by requests that end in the order in which they were posted. No method blocks.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::gpu_memory::GpuMemory;
use super::rails::Rails;
use crate::base::os::registered::HostRegion;
use crate::base::os::{Descriptor, SharedMemory};
use crate::base::wait::{self, BoxFuture};
use crate::{Error, ErrorKind, Result};

/// The least `RLIMIT_MEMLOCK` for RDMA: the FIFOs of a few peers take this much. A lower limit
/// would pass init, and fail in a large call.
const LEAST_LOCKED_BYTES: u64 = 64 << 20;

/// Returns a size above `RLIMIT_MEMLOCK`, if that limit is too low. Only a registration of this
/// size shows whether the limit is enforced.
pub(super) fn size_above_low_memlock() -> Option<usize> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    (limit < LEAST_LOCKED_BYTES).then(|| limit as usize + 4096)
}

/// What a sender needs to connect to one listener. Only its transport can read it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NetHandle(Vec<u8>);

impl NetHandle {
    pub(super) fn new(contents: &impl Serialize) -> Self {
        Self(postcard::to_stdvec(contents).expect("a handle is plain data"))
    }

    /// Returns the contents, or their first part.
    pub(super) fn read<T: DeserializeOwned>(&self) -> Result<T> {
        postcard::from_bytes(&self.0).map_err(|_| Error::new(ErrorKind::Internal, "a bad handle"))
    }
}

/// Waits for a step of set-up that no descriptor signals, and that only polling advances.
pub(crate) async fn poll_often<T>(mut check: impl FnMut() -> Option<T>) -> T {
    const PAUSES: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(2));
    let start = Instant::now();
    poll_fn(|_| {
        wait::wake_at(Instant::now() + (start.elapsed() / 64).clamp(PAUSES.0, PAUSES.1));
        check().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// Memory that connections can register.
pub(crate) struct NetMemory {
    pub(crate) mapping: Arc<SharedMemory>,
    /// The mapping's file, from which TCP sends large messages with `sendfile`.
    pub(crate) file: Option<OwnedFd>,
}

/// Gives a transport authenticated sockets to the other ranks of a communicator.
pub(crate) trait SocketBroker {
    fn connect(&self, peer: u32, number: u64) -> BoxFuture<'_, Result<Descriptor>>;

    /// Waits for the peer's [`Self::connect`] with this number.
    fn accept(&self, peer: u32, number: u64) -> BoxFuture<'_, Result<Descriptor>>;
}

pub(crate) trait NetTransport: Send + Sync {
    /// For example "verbs on mlx5_0".
    fn name(&self) -> String;

    /// Returns how many connections to one peer it takes to use all of this rank's adapters.
    fn stripes(&self) -> usize;

    /// `None` for TCP.
    fn rails(&self) -> Option<&dyn Rails> {
        None
    }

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
}

/// The sending end of a connection, or the receiving end.
///
/// Once dropping it has returned, no adapter uses a caller's buffer for its requests.
pub(crate) trait NetComm: Send {
    /// Registers the memory that holds the ranges of all requests. Call it before the first `post`.
    fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()>;

    /// Also registers device memory, for the ranges from [`GPU_OFFSET`](super::GPU_OFFSET) on. Call
    /// it before the first `post`. A receive into it ends only once the GPU can read the data.
    fn register_gpu(&mut self, _: &Arc<GpuMemory>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Starts to send the range, or to receive a message of at most its size into it.
    ///
    /// # Safety
    /// Until the request ends, nothing else writes the range, or reads a range that is received.
    unsafe fn post(&mut self, range: Range<usize>);

    /// Registers a caller's buffer for as long as its [`HostRegion`] lives. Returns false if its
    /// messages must be copied instead.
    fn pin(&mut self, _: &HostRegion) -> bool {
        false
    }

    /// Like [`Self::post`], for addresses in a buffer that has just been pinned.
    ///
    /// # Safety
    /// As for [`Self::post`], and the addresses stay valid until the request ends or `self` drops.
    unsafe fn post_in(&mut self, _: &Arc<HostRegion>, _: Range<usize>) {
        unreachable!("this transport pins no buffer");
    }

    /// Like [`Self::post`], for offsets in a caller's device memory that
    /// [`Rails::register_gpu`] has taken.
    ///
    /// # Safety
    /// As for [`Self::post_in`].
    unsafe fn post_on_gpu(&mut self, _: &Arc<GpuMemory>, _: Range<usize>) {
        unreachable!("this transport has no GPUDirect");
    }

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
