//! What an RDMA transport tells about its adapters, from which init chooses the route to GPU memory
//! and learns the speed of the links.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::gpu_memory::{GpuMapping, GpuMemory};
use super::net::{NetComm, NetHandle};
use crate::base::os::Descriptor;
use crate::base::settings;
use crate::base::wait::BoxFuture;
use crate::topology::NicChoice;
use crate::{Error, Result};

/// Keeps memory registered with an adapter.
pub(crate) type Registered = Box<dyn Send>;

/// An adapter is named by its index among the transport's.
pub(crate) trait Rails {
    fn choice(&self) -> &NicChoice;

    fn adapter_name(&self, adapter: usize) -> &str;

    /// Whether the adapter claims to register device memory in this way.
    fn takes(&self, adapter: usize, mapping: GpuMapping) -> bool;

    /// Whether it wants a flush after a receive into any GPU's memory.
    fn forces_flush(&self, adapter: usize) -> bool;

    /// Whether a connection moves to another adapter when its own fails.
    fn fails_over(&self) -> bool;

    /// Registers device memory ahead of the connections that will send from it, or receive into it.
    fn register_gpu<'a>(
        &'a self,
        adapter: usize,
        memory: &'a Arc<GpuMemory>,
        is_send: bool,
    ) -> BoxFuture<'a, std::result::Result<Registered, String>>;

    /// Describes this rank's adapters, for its peers' [`Self::adapters_for`].
    fn summary(&self) -> NetHandle;

    /// Returns the adapters of this rank that carry its sends to a peer, or its receives from it,
    /// while no rail has failed. One end chooses the rail, so at the other it may be far from the
    /// GPU.
    fn adapters_for(&self, peer: &NetHandle, is_send: bool) -> Result<Vec<usize>>;

    /// Connects the adapter to itself. Returns the sending end and the receiving end.
    fn loop_back(&self, adapter: usize) -> BoxFuture<'_, Result<[Box<dyn NetComm>; 2]>>;
}

/// Whether `NCCL_CROSS_NIC` says that all rails meet, so that each end can use its nearest adapter.
pub(super) fn crosses_rails() -> Result<bool> {
    let parse = |text: &str| text.parse::<u8>().ok().filter(|&it| it <= 2);
    Ok(settings::parsed("NCCL_CROSS_NIC", "0, 1 or 2", parse)? == Some(1))
}

/// Returns the sockets for the two ends of a [`Rails::loop_back`].
pub(super) fn socket_pair() -> Result<[Descriptor; 2]> {
    let open = || {
        let (first, second) = UnixStream::pair()?;
        let own = |socket: UnixStream| {
            Descriptor::open(|| socket.set_nonblocking(true).map(|()| socket.into()))
        };
        Ok([own(first)?, own(second)?])
    };
    open().map_err(|cause: std::io::Error| Error::system("open a socket", cause))
}
