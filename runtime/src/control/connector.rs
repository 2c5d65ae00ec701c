//! Connection set-up. One rank connects to the other's service thread, which keeps the connection
//! until that rank accepts it.

use std::collections::HashMap;
use std::ffi::CStr;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::task::Poll;

use rcx_algorithms::PeerChannel;

use super::request::{Request, ask};
use super::wait_tracker::WaitTracker;
use super::{PeerTable, PendingPeer};
use crate::base::os::{Descriptor, SharedMemory, lock};
use crate::base::wait;
use crate::bootstrap::ControlSocket;
use crate::transport::{Connection, SHM_BYTES};
use crate::{Error, ErrorKind, Result, Signature};

pub(super) enum ConnectHandle {
    /// Memory that a peer on this host shares.
    File(OwnedFd),
    Socket(Descriptor),
}

/// What peers have connected and this rank has not yet accepted. `None` after a failure.
pub(super) struct PendingAccepts(Mutex<Option<HashMap<PeerChannel, ConnectHandle>>>);

impl Default for PendingAccepts {
    fn default() -> Self {
        Self(Mutex::new(Some(HashMap::new())))
    }
}

impl PendingAccepts {
    pub(super) fn insert(&self, from: PeerChannel, handle: ConnectHandle) {
        lock(&self.0).as_mut().map(|it| it.insert(from, handle));
    }

    /// Nobody will accept them, and an open socket would keep its peer waiting.
    pub(super) fn close(&self) {
        *lock(&self.0) = None;
    }

    fn take(&self, from: PeerChannel) -> Option<ConnectHandle> {
        lock(&self.0).as_mut()?.remove(&from)
    }
}

/// A peer's buffer from `ncclMemAlloc`.
pub(crate) struct PeerMapping {
    pub(crate) memory: SharedMemory,
    /// The numbers of all buffers that the peer has not freed.
    pub(crate) live: Vec<u64>,
}

/// Its waits show as waits for the peer in `call`.
#[derive(Clone, Copy)]
pub(crate) struct Connector<'a> {
    pub(super) peers: &'a PeerTable,
    pub(super) accepts: &'a PendingAccepts,
    pub(super) waits: &'a WaitTracker,
    pub(super) call: Option<Signature>,
}

impl Connector<'_> {
    /// Opens a connection for the CPU executor. The lower rank connects, and the higher accepts.
    pub(crate) async fn open(self, to: PeerChannel) -> Result<Connection> {
        let (rank, doorbell) = (self.peers.rank, self.peers.info(to.peer).doorbell);
        let shm = |memory| Connection::shm(memory, rank, to, doorbell);
        if rank > to.peer {
            Ok(match self.accept(to).await {
                ConnectHandle::File(file) => shm(SharedMemory::map(file, SHM_BYTES)?),
                ConnectHandle::Socket(socket) => Connection::tcp(socket, to.peer),
            })
        } else if self.peers.shares_memory_with(to.peer) {
            let (memory, file) = SharedMemory::create(c"rcx-link", SHM_BYTES)?;
            self.connect(to, Some(file.as_fd())).await?;
            Ok(shm(memory))
        } else {
            Ok(Connection::tcp(self.connect(to, None).await?.into_socket(), to.peer))
        }
    }

    /// Returns zeroed memory that all ranks of this host map. They all call this, on one channel.
    pub(crate) async fn share_on_host(
        self,
        label: &CStr,
        channel: u16,
        bytes: usize,
    ) -> Result<SharedMemory> {
        let PeerTable { nodes, rank, .. } = self.peers;
        let ranks = &nodes.hosts()[nodes.host_of(*rank)];
        let to = |peer| PeerChannel { peer, channel };
        if *rank == ranks[0] {
            let (memory, file) = SharedMemory::create(label, bytes)?;
            let connect = async |&peer| self.connect(to(peer), Some(file.as_fd())).await.map(drop);
            wait::try_join(ranks[1..].iter().map(&connect)).await?;
            return Ok(memory);
        }
        match self.accept(to(ranks[0])).await {
            ConnectHandle::File(file) => SharedMemory::map(file, bytes),
            ConnectHandle::Socket(_) => {
                Err(Error::new(ErrorKind::Internal, "memory came over TCP"))
            }
        }
    }

    /// Maps a buffer that a peer on this host has offered.
    pub(crate) async fn map_buffer(self, peer: u32, number: u64) -> Result<PeerMapping> {
        self.with_peer(peer, async |socket| {
            let (bytes, live) = ask(&socket, &Request::MapBuffer(number)).await?;
            let file = socket.receive_file().await?;
            Ok(SharedMemory::map(file, bytes).map(|memory| PeerMapping { memory, live }))
        })
        .await?
    }

    /// `file` is for a peer on this host, and only for it.
    async fn connect(self, to: PeerChannel, file: Option<BorrowedFd<'_>>) -> Result<ControlSocket> {
        self.with_peer(to.peer, async |socket| {
            socket.send(&Request::Connect { from: self.peers.rank, channel: to.channel }).await?;
            if let Some(file) = file {
                socket.send_file(file).await?;
            }
            let refusal: Option<Error> = socket.receive().await?;
            refusal.map_or(Ok(socket), |it| Err(io::Error::other(it)))
        })
        .await
    }

    async fn accept(self, from: PeerChannel) -> ConnectHandle {
        let poll = || self.accepts.take(from).map_or(Poll::Pending, Poll::Ready);
        poll_fn(|_| self.note_wait(from.peer, poll())).await
    }

    /// Runs an exchange with a peer's service thread.
    async fn with_peer<T>(
        self,
        peer: u32,
        exchange: impl AsyncFnOnce(ControlSocket) -> io::Result<T>,
    ) -> Result<T> {
        let mut work = std::pin::pin!(async {
            let socket = self.peers.reach(peer, self.call.as_ref()).await?;
            exchange(socket).await.map_err(|cause| match cause.raw_os_error() {
                Some(libc::EMFILE) => Error::system("map another rank's memory", cause),
                _ => self.peers.lost(peer, self.call.as_ref(), &cause.to_string()),
            })
        });
        poll_fn(|context| self.note_wait(peer, work.as_mut().poll(context))).await
    }

    /// It asks for no spinning, since the peer's service thread needs a core to answer.
    fn note_wait<T>(self, peer: u32, poll: Poll<T>) -> Poll<T> {
        match poll {
            Poll::Pending => {
                self.waits.add(PendingPeer { peer, call: self.call, is_on_socket: false })
            }
            Poll::Ready(_) => wait::note_progress(),
        }
        poll
    }
}
