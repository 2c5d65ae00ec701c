//! Sets up connections for the GPU executor. The sender asks the receiver's service thread, which
//! never calls the GPU driver. So a rank can enqueue a call before its peer has made the same call.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use super::CommShared;
use super::connector::Connector;
use super::request::{Request, ask};
use crate::base::os::{Descriptor, SharedMemory, lock};
use crate::base::wait::{self, BoxFuture};
use crate::bootstrap::ControlSocket;
use crate::transport::{NetComm, NetHandle, NetTransport, SocketBroker};
use crate::types::channel::{ChannelId, NetFifoId, Traffic};
use crate::{Error, Result};

type NetComms = HashMap<(u32, NetFifoId, u32), Box<dyn NetComm>>;

/// The connections that the service thread has accepted and the proxy has not yet taken.
#[derive(Default)]
pub(crate) struct NetAccepts(Mutex<NetComms>);

impl NetAccepts {
    pub(crate) fn take(&self, peer: u32, id: NetFifoId, index: u32) -> Option<Box<dyn NetComm>> {
        lock(&self.0).remove(&(peer, id, index))
    }

    pub(super) fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// The shared memory of FIFOs from peers on this host. The first end to ask creates it, and it is
/// kept here until the other end takes it.
#[derive(Default)]
pub(super) struct SharedFifos(Mutex<HashMap<(u32, Traffic), OwnedFd>>);

impl SharedFifos {
    pub(super) fn take_or_create(
        &self,
        from: u32,
        traffic: Traffic,
        bytes: usize,
    ) -> Result<OwnedFd> {
        let mut files = lock(&self.0);
        if let Some(file) = files.remove(&(from, traffic)) {
            return Ok(file);
        }
        let (_, file) = SharedMemory::create(c"rcx-fifos", bytes)?;
        let kept = file.try_clone().map_err(|cause| Error::system("share memory", cause))?;
        files.insert((from, traffic), kept);
        Ok(file)
    }
}

impl Connector<'_> {
    /// Maps the FIFOs to or from a peer on this host. Each end calls it once.
    pub(crate) async fn shared_fifos(
        self,
        peer: u32,
        is_send: bool,
        traffic: Traffic,
        bytes: usize,
    ) -> Result<SharedMemory> {
        let request = Request::SharedFifos { from: self.peers.rank, traffic, bytes };
        let fetch = async |socket: ControlSocket| {
            ask::<Result<()>>(&socket, &request).await?.map_err(io::Error::other)?;
            socket.receive_file().await
        };
        let file = match is_send {
            true => self.with_peer(peer, fetch).await?,
            false => self.fifos.take_or_create(peer, traffic, bytes)?,
        };
        SharedMemory::map(file, bytes)
    }

    /// Returns a socket to the peer's [`KernelStatus::accept_memory`](super::KernelStatus).
    pub(crate) async fn offer_gpu_memory(self, peer: u32) -> io::Result<ControlSocket> {
        let socket = self.peers.dial(peer).await.map_err(|_| io::ErrorKind::NotConnected)?;
        socket.send(&Request::OfferGpuMemory).await.map(|()| socket)
    }

    /// Returns the sending end of each of the FIFOs' connections.
    pub(crate) async fn connect_net(
        self,
        transport: &dyn NetTransport,
        peer: u32,
        id: NetFifoId,
    ) -> Result<Vec<Box<dyn NetComm>>> {
        let request = Request::Listen { from: self.peers.rank, id };
        let listen = async |socket: ControlSocket| {
            ask::<Result<Vec<NetHandle>>>(&socket, &request).await?.map_err(io::Error::other)
        };
        let handles = self.with_peer(peer, listen).await?;
        let connects = handles.iter().map(|handle| transport.connect(&self, peer, handle));
        wait::join_all(connects).await.into_iter().collect()
    }
}

impl SocketBroker for Connector<'_> {
    fn connect(&self, peer: u32, number: u64) -> BoxFuture<'_, Result<Descriptor>> {
        let connect = self.connect_to(peer, ChannelId::NetSocket(number), None);
        Box::pin(async { connect.await.map(ControlSocket::into_socket) })
    }

    fn accept(&self, peer: u32, number: u64) -> BoxFuture<'_, Result<Descriptor>> {
        let arrival = wait::until(move || self.accepts.take(peer, ChannelId::NetSocket(number)));
        Box::pin(async { arrival.await.into_socket() })
    }
}

/// The service thread's side of [`Connector::connect_net`].
pub(super) async fn on_listen(
    socket: ControlSocket,
    shared: &CommShared,
    from: u32,
    id: NetFifoId,
) -> io::Result<()> {
    let transport = wait::until(|| shared.transport.get()).await;
    let handles: Result<Vec<_>> = (0..id.shape.connections()).map(|_| transport.listen()).collect();
    socket.send(&handles).await?;
    drop(socket);
    let connector = shared.connector(None);
    let (handles, connector) = (handles.unwrap_or_default(), &connector);
    let accepts = (0..).zip(&handles).map(async |(index, handle)| {
        let comm = transport.accept(connector, from, handle).await?;
        lock(&shared.net_accepts.0).insert((from, id, index), comm);
        Ok(())
    });
    if let Err(error) = wait::try_join(accepts).await {
        shared.broadcast_error(error).await;
    }
    Ok(())
}
