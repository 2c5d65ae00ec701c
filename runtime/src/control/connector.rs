//! Sets up connections for the executors. One rank connects to the other's service thread, which
//! holds the connection until its own rank accepts it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use nix::errno::Errno;

use super::gpu_connector::SharedFifos;
use super::request::{Request, ask};
use super::wait_tracker::WaitTracker;
use super::{CommShared, PeerTable, PendingPeer};
use crate::base::os::{Descriptor, SharedMemory, lock};
use crate::base::settings::Net;
use crate::base::wait;
use crate::bootstrap::{ControlSocket, Listener};
use crate::transport::{Connection, NetConnection, NetTransport, SHM_BYTES};
use crate::types::channel::ChannelId;
use crate::{Error, ErrorKind, Result, Signature};

/// How long a rank that needs a connection waits for its other threads to free a descriptor.
const TIME_TO_FREE_FILES: Duration = Duration::from_secs(3);

pub(super) enum ConnectHandle {
    /// Memory that a peer on this host shares.
    File(OwnedFd),
    Socket(Descriptor),
    Net(Box<NetConnection>),
}

impl ConnectHandle {
    pub(super) fn into_socket(self) -> Result<Descriptor> {
        match self {
            Self::Socket(socket) => Ok(socket),
            _ => Err(Error::new(ErrorKind::Internal, "a socket came as a file")),
        }
    }
}

/// The connections that peers have opened and this rank has not yet accepted. `None` after a
/// failure.
pub(super) struct PendingAccepts(Mutex<Option<HashMap<(u32, ChannelId), ConnectHandle>>>);

impl Default for PendingAccepts {
    fn default() -> Self {
        Self(Mutex::new(Some(HashMap::new())))
    }
}

impl PendingAccepts {
    pub(super) fn insert(&self, from: u32, channel: ChannelId, handle: ConnectHandle) {
        lock(&self.0).as_mut().map(|it| it.insert((from, channel), handle));
    }

    /// Drops all pending connections, since an open socket would keep its peer waiting.
    pub(super) fn close(&self) {
        *lock(&self.0) = None;
    }

    pub(super) fn take(&self, from: u32, channel: ChannelId) -> Option<ConnectHandle> {
        lock(&self.0).as_mut()?.remove(&(from, channel))
    }
}

/// A peer's buffer from `ncclMemAlloc`.
pub(crate) struct PeerMapping {
    pub(crate) memory: SharedMemory,
    /// The numbers of all buffers that the peer has not freed.
    pub(crate) live: Vec<u64>,
}

/// Opens connections to peers. The watchdog sees its waits as waits for the peer in `call`.
#[derive(Clone, Copy)]
pub(crate) struct Connector<'a> {
    pub(super) peers: &'a PeerTable,
    pub(super) accepts: &'a PendingAccepts,
    pub(super) fifos: &'a SharedFifos,
    pub(super) waits: Option<&'a WaitTracker>,
    pub(super) rdma: Option<&'a dyn NetTransport>,
    pub(super) call: Option<Signature>,
}

impl Connector<'_> {
    /// Returns a connector whose waits the watchdog does not see.
    pub(crate) fn unwatched(self) -> Self {
        Self { waits: None, ..self }
    }

    /// Opens a connection for the CPU executor. The lower rank connects, and the higher accepts.
    pub(crate) async fn open(self, peer: u32, channel: ChannelId) -> Result<Connection> {
        let (rank, doorbell) = (self.peers.rank, self.peers.infos.summary(peer).doorbell);
        let shm = |memory| {
            Connection::shm(memory, rank, (peer, channel), doorbell, self.peers.home_node(peer))
        };
        if rank > peer {
            Ok(match self.accept_from(peer, channel).await? {
                ConnectHandle::File(file) => shm(SharedMemory::map(file, SHM_BYTES)?),
                ConnectHandle::Socket(socket) => Connection::tcp(socket, peer),
                ConnectHandle::Net(connection) => Connection::Net(connection),
            })
        } else if self.peers.shares_memory_with(peer) {
            let (memory, file) = SharedMemory::create(c"rcx-link", SHM_BYTES)?;
            self.connect_to(peer, channel, Some(file.as_fd())).await?;
            Ok(shm(memory))
        } else if let Some(transport) = self.rdma {
            let open = async |socket: ControlSocket| {
                ask::<Result<()>>(&socket, &Request::ConnectNet { from: rank, channel })
                    .await?
                    .map_err(io::Error::other)?;
                Ok(NetConnection::open(transport, &self, peer, &socket, channel).await)
            };
            self.with_peer(peer, open).await?.map(Connection::Net)
        } else {
            Ok(Connection::tcp(self.connect_to(peer, channel, None).await?.into_socket(), peer))
        }
    }

    /// Tests an RDMA transport by exchanging a checked message with the peer, which calls this too.
    pub(crate) async fn prove(
        self,
        transport: &dyn NetTransport,
        net: Net,
        peer: u32,
    ) -> Result<()> {
        let channel = ChannelId::NetProof(net as u8);
        let socket = match self.peers.rank < peer {
            true => self.connect_to(peer, channel, None).await?,
            false => ControlSocket::new(self.accept_from(peer, channel).await?.into_socket()?),
        };
        let mut connection = NetConnection::open(transport, &self, peer, &socket, channel).await?;
        let outcome = connection.prove().await;
        // The peer's sends may not have ended yet, and closing would fail them.
        if outcome.is_ok() && socket.send(&()).await.is_ok() {
            let _ = socket.receive::<()>().await;
        }
        outcome.map_err(|cause| {
            let [own, other] = [self.peers.rank, peer].map(|it| self.peers.name(it));
            let message = format!("{} fails between {own} and {other}: {cause}", transport.name());
            Error::new(ErrorKind::System, message)
        })
    }

    /// Returns zeroed memory that all ranks of this host map. They all call this, on one channel.
    pub(crate) async fn share_on_host(
        self,
        label: &CStr,
        channel: ChannelId,
        bytes: usize,
    ) -> Result<SharedMemory> {
        let PeerTable { nodes, rank, .. } = self.peers;
        let ranks = &nodes.hosts()[nodes.host_of(*rank)];
        if *rank == ranks[0] {
            let (memory, file) = SharedMemory::create(label, bytes)?;
            let connect = async |&peer| self.send_file(peer, channel, file.as_fd()).await;
            wait::try_join(ranks[1..].iter().map(&connect)).await?;
            return Ok(memory);
        }
        SharedMemory::map(self.receive_file(ranks[0], channel).await?, bytes)
    }

    /// Passes a descriptor to a peer on this host, which takes it with [`Self::receive_file`].
    pub(crate) async fn send_file(
        self,
        peer: u32,
        channel: ChannelId,
        file: BorrowedFd<'_>,
    ) -> Result<()> {
        self.connect_to(peer, channel, Some(file)).await.map(drop)
    }

    pub(crate) async fn receive_file(self, peer: u32, channel: ChannelId) -> Result<OwnedFd> {
        match self.accept_from(peer, channel).await? {
            ConnectHandle::File(file) => Ok(file),
            _ => Err(Error::new(ErrorKind::Internal, "a file came as a socket")),
        }
    }

    /// Maps a peer's buffer from `ncclMemAlloc`, by the number that the peer published.
    pub(crate) async fn map_buffer(self, peer: u32, number: u64) -> Result<PeerMapping> {
        self.with_peer(peer, async |socket| {
            let (bytes, live) = ask(&socket, &Request::MapBuffer(number)).await?;
            let file = socket.receive_file().await?;
            Ok(SharedMemory::map(file, bytes).map(|memory| PeerMapping { memory, live }))
        })
        .await?
    }

    /// Connects to the peer's service thread for `channel`. `file` passes shared memory, so only a
    /// peer on this host can take one.
    pub(super) async fn connect_to(
        self,
        peer: u32,
        channel: ChannelId,
        file: Option<BorrowedFd<'_>>,
    ) -> Result<ControlSocket> {
        self.with_peer(peer, async |socket| {
            socket
                .send(&Request::Connect {
                    from: self.peers.rank,
                    channel,
                    has_file: file.is_some(),
                })
                .await?;
            if let Some(file) = file {
                socket.send_file(file).await?;
            }
            let refusal: Option<Error> = socket.receive().await?;
            refusal.map_or(Ok(socket), |it| Err(io::Error::other(it)))
        })
        .await
    }

    async fn accept_from(self, peer: u32, channel: ChannelId) -> Result<ConnectHandle> {
        let poll = || match self.accepts.take(peer, channel) {
            Some(handle) => Poll::Ready(Ok(handle)),
            None if Listener::has_lacked_files_for(TIME_TO_FREE_FILES) => {
                Poll::Ready(Err(Error::system("accept a rank's connection", Errno::EMFILE)))
            }
            None => Poll::Pending,
        };
        poll_fn(|_| self.note_wait(peer, poll())).await
    }

    /// Runs an exchange with a peer's service thread.
    pub(super) async fn with_peer<T>(
        self,
        peer: u32,
        exchange: impl AsyncFnOnce(ControlSocket) -> io::Result<T>,
    ) -> Result<T> {
        let mut work = std::pin::pin!(async {
            let socket = self.peers.reach(peer, self.call.as_ref()).await?;
            exchange(socket).await.map_err(|cause| self.explain(peer, cause))
        });
        poll_fn(|context| self.note_wait(peer, work.as_mut().poll(context))).await
    }

    /// `cause` holds an [`Error`] if the peer has answered with a refusal. Its connection works then,
    /// so the peer must not be reported as lost.
    fn explain(self, peer: u32, cause: io::Error) -> Error {
        let refusal = cause.get_ref().and_then(|it| it.downcast_ref::<Error>());
        match refusal.filter(|it| it.kind() != ErrorKind::InvalidUsage) {
            Some(refusal) => self.peers.failed(peer, refusal),
            None if cause.raw_os_error() == Some(libc::EMFILE) => {
                Error::system("map another rank's memory", cause)
            }
            None => self.peers.lost(peer, self.call.as_ref(), &cause.to_string()),
        }
    }

    /// Tells the watchdog of a wait. It does not spin, since the peer's service thread needs a core
    /// to answer.
    fn note_wait<T>(self, peer: u32, poll: Poll<T>) -> Poll<T> {
        match poll {
            Poll::Pending => {
                let pending = PendingPeer { peer, call: self.call, is_on_socket: false };
                self.waits.inspect(|it| it.add(pending));
            }
            Poll::Ready(_) => wait::note_progress(),
        }
        poll
    }
}

/// The service thread's side of [`Connector::open`] with RDMA. A failure is sent to the peer.
pub(super) async fn on_connect_net(
    socket: ControlSocket,
    shared: &CommShared,
    from: u32,
    channel: ChannelId,
) -> io::Result<()> {
    let transport = wait::until(|| shared.rdma.get()).await;
    if channel == ChannelId::P2p && !shared.finalize.accepts_messages_from(from) {
        return socket.send(&Err::<(), _>(Error::usage("it has ended the communicator"))).await;
    }
    socket.send(&Ok::<_, Error>(())).await?;
    let connection =
        NetConnection::open(&**transport, &shared.connector(None), from, &socket, channel).await;
    shared.accepts.insert(from, channel, ConnectHandle::Net(connection.map_err(io::Error::other)?));
    shared.doorbell.notify();
    Ok(())
}
