//! What one rank can ask of another's service thread: both sides of each request.

use std::ffi::CStr;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;

use rcx_algorithms::PeerChannel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::finalize::FinalizeSummary;
use super::{CommShared, PeerInfo, PendingPeer};
use crate::base::os::{Descriptor, SharedMemory, buffers, lock};
use crate::base::wait;
use crate::bootstrap::ControlSocket;
use crate::transport::MESSAGE_CHANNEL;
use crate::{Error, ErrorKind, Result, Signature, UniqueId};

#[derive(Serialize, Deserialize)]
enum Request {
    /// Opens a link: shared memory follows on a Unix socket, and a TCP connection becomes the link.
    Connect { from: u32, channel: u16 },
    /// The caller's latest collectives. The answer is a [`PeerStatus`].
    Compare { from: u32, calls: Vec<Signature> },
    /// The caller has made its last call. The answer is a [`PeerStatus`].
    Finalize { from: u32, summary: FinalizeSummary },
    /// The communicator has failed.
    ErrorBroadcast(Error),
    /// The answer is the ID that is, or will be, published under this number.
    Fetch(u64),
    /// The answer is the roster, for a rank that the rendezvous has referred here.
    PeerInfos,
    /// The answer is the size of the buffer with this number and the numbers of all that are live,
    /// and then its file.
    MapBuffer(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) enum PeerStatus {
    /// Nothing is known to be wrong. That includes a peer that cannot be reached just now.
    Fine,
    /// It will do nothing more in this communicator.
    Gone,
    Failed(Error),
}

pub(crate) enum ConnectHandle {
    Memory(OwnedFd),
    Socket(Descriptor),
}

/// A peer's buffer.
pub(crate) struct PeerMapping {
    pub(crate) memory: SharedMemory,
    /// The numbers of all that the peer has not freed.
    pub(crate) live: Vec<u64>,
}

pub(super) async fn serve(stream: ControlSocket, shared: &CommShared) -> io::Result<()> {
    let request = stream.receive().await?;
    // The caller may have heard from the rendezvous sooner.
    if !matches!(request, Request::Connect { .. }) {
        wait::until(|| shared.peers.get()).await;
    }
    match request {
        Request::Connect { from, channel } => {
            let file = match stream.peer_address() {
                Some(_) => None,
                None => match stream.receive_file().await {
                    Ok(file) => Some(file),
                    Err(cause) => {
                        return stream.send(&Some(Error::system("take a link", cause))).await;
                    }
                },
            };
            if channel == MESSAGE_CHANNEL && !shared.accepts_messages_from(from) {
                return stream.send(&Some(Error::usage("it has ended the communicator"))).await;
            }
            stream.send(&None::<Error>).await?;
            let handle = file
                .map_or_else(|| ConnectHandle::Socket(stream.into_socket()), ConnectHandle::Memory);
            let mut pending_accepts = lock(&shared.pending_accepts);
            // Nobody would collect it, and an open socket would keep the peer waiting.
            if shared.check().is_ok() {
                pending_accepts.insert(PeerChannel { peer: from, channel }, handle);
            }
            shared.doorbell.notify();
        }
        Request::Compare { from, calls } => {
            send_status(&stream, shared, shared.first_difference(from, &calls)).await?;
        }
        Request::Finalize { from, summary } => {
            send_status(&stream, shared, shared.on_finalize(from, summary)).await?;
        }
        Request::ErrorBroadcast(error) => {
            let answer = stream.send(&()).await;
            shared.broadcast_error(error).await;
            answer?;
        }
        Request::PeerInfos => stream.send(&shared.peers().infos).await?,
        Request::MapBuffer(number) => {
            if let Some(buffer) = buffers::lendable(number) {
                stream.send(&(buffer.bytes, buffer.live)).await?;
                stream.send_file(buffer.file.as_fd()).await?;
            }
        }
        Request::Fetch(number) => {
            let id = wait::until(|| shared.take_published(number)).await;
            stream.send(&id.as_bytes().as_slice()).await?;
        }
    }
    Ok(())
}

/// `mismatch` is what the caller's request has shown.
async fn send_status(
    stream: &ControlSocket,
    shared: &CommShared,
    mismatch: Option<Error>,
) -> io::Result<()> {
    let peer_status = match shared.cause().or(mismatch.as_ref()) {
        None => PeerStatus::Fine,
        Some(error) if error.kind() == ErrorKind::Aborted => PeerStatus::Gone,
        Some(error) => PeerStatus::Failed(shared.for_peers(error)),
    };
    let answer = stream.send(&peer_status).await;
    if let Some(error) = mismatch {
        shared.broadcast_error(error).await;
    }
    answer
}

impl CommShared {
    /// Opens a link from this side. `memory` is for a peer on this host, and only for it.
    pub(crate) async fn connect(
        &self,
        to: PeerChannel,
        memory: Option<BorrowedFd<'_>>,
        call: Option<Signature>,
    ) -> Result<ControlSocket> {
        let lost = |cause: io::Error| self.lost(to.peer, call.as_ref(), &cause.to_string());
        let connecting = async {
            let stream = self.reach(to.peer, call.as_ref()).await?;
            let request = Request::Connect { from: self.peers().rank, channel: to.channel };
            stream.send(&request).await.map_err(lost)?;
            if let Some(file) = memory {
                stream.send_file(file).await.map_err(lost)?;
            }
            match stream.receive::<Option<Error>>().await.map_err(lost)? {
                None => Ok(stream),
                Some(refusal) => Err(lost(io::Error::other(refusal))),
            }
        };
        self.awaiting(to.peer, call, connecting).await
    }

    /// Maps a buffer that a peer on this host has offered in `call`.
    pub(crate) async fn map_buffer(
        &self,
        peer: u32,
        number: u64,
        call: Signature,
    ) -> Result<PeerMapping> {
        let lost = |cause: io::Error| self.lost(peer, Some(&call), &cause.to_string());
        let mapping = async {
            let stream = self.reach(peer, Some(&call)).await?;
            let (bytes, live) = ask(&stream, &Request::MapBuffer(number)).await.map_err(lost)?;
            let file = stream.receive_file().await.map_err(|cause| match cause.raw_os_error() {
                Some(libc::EMFILE) => Error::system("map another rank's buffer", cause),
                _ => lost(cause),
            })?;
            Ok(PeerMapping { memory: SharedMemory::map(file, bytes)?, live })
        };
        self.awaiting(peer, Some(call), mapping).await
    }

    /// The other side of [`Self::connect`].
    pub(crate) async fn accept(&self, from: PeerChannel, call: Option<Signature>) -> ConnectHandle {
        poll_fn(|_| {
            let handle = lock(&self.pending_accepts).remove(&from);
            self.note_slow_peer(from.peer, call, handle.map_or(Poll::Pending, Poll::Ready))
        })
        .await
    }

    /// Zeroed memory that all ranks of this host map. They all ask for it, on one channel.
    pub(crate) async fn share_on_host(
        &self,
        label: &CStr,
        channel: u16,
        bytes: usize,
    ) -> Result<SharedMemory> {
        let peers = self.peers();
        let ranks = &peers.nodes.hosts()[peers.nodes.host_of(peers.rank)];
        let port = |peer| PeerChannel { peer, channel };
        if peers.rank == ranks[0] {
            let (memory, file) = SharedMemory::create(label, bytes)?;
            let connect =
                async |&peer| self.connect(port(peer), Some(file.as_fd()), None).await.map(drop);
            wait::try_join(ranks[1..].iter().map(&connect)).await?;
            return Ok(memory);
        }
        match self.accept(port(ranks[0]), None).await {
            ConnectHandle::Memory(file) => SharedMemory::map(file, bytes),
            ConnectHandle::Socket(_) => {
                Err(Error::new(ErrorKind::Internal, "memory came over TCP"))
            }
        }
    }

    pub(crate) fn publish(&self, number: u64, id: UniqueId, readers: usize) {
        if readers > 0 {
            lock(&self.published).insert(number, (id, readers));
        }
    }

    fn take_published(&self, number: u64) -> Option<UniqueId> {
        let (id, readers) = lock(&self.published).remove(&number)?;
        self.publish(number, id, readers - 1);
        Some(id)
    }

    /// Waits for the peer to [`publish`](Self::publish). It works on a failed communicator too.
    pub(crate) async fn fetch(&self, peer: u32, number: u64) -> Result<UniqueId> {
        let stream = self.reach(peer, None).await?;
        let bytes = ask::<Vec<u8>>(&stream, &Request::Fetch(number)).await;
        let bytes =
            bytes.and_then(|it| it.try_into().map_err(|_| io::ErrorKind::InvalidData.into()));
        bytes.map(UniqueId::from_bytes).map_err(|cause| self.lost(peer, None, &cause.to_string()))
    }

    pub(super) async fn compare(&self, peer: u32, calls: Vec<Signature>) -> PeerStatus {
        self.peer_status(peer, Request::Compare { from: self.peers().rank, calls }).await
    }

    pub(super) async fn send_finalize(&self, peer: u32, summary: FinalizeSummary) -> PeerStatus {
        self.peer_status(peer, Request::Finalize { from: self.peers().rank, summary }).await
    }

    async fn peer_status(&self, peer: u32, request: Request) -> PeerStatus {
        match self.peers().dial(peer).await {
            Ok(stream) => ask(&stream, &request).await.unwrap_or(PeerStatus::Fine),
            Err(cause) if cause.refused => PeerStatus::Gone,
            Err(_) => PeerStatus::Fine,
        }
    }

    pub(super) async fn notify(&self, peer: u32, error: Error) {
        // The other neighbours get the news around a rank that cannot take it.
        if let Ok(stream) = self.peers().dial(peer).await {
            let _ = ask::<()>(&stream, &Request::ErrorBroadcast(error)).await;
        }
    }

    async fn reach(&self, peer: u32, call: Option<&Signature>) -> Result<ControlSocket> {
        self.peers().dial(peer).await.map_err(|cause| match cause.local_cause() {
            Some(cause) => Error::system("connect to another rank", cause),
            None if cause.refused => self.lost(peer, call, &format!("it has gone ({cause})")),
            None => {
                let message = format!(
                    "cannot reach {} ({cause}); open those ports, or choose others with --iface \
                     and --ports (RCX_IFACE and RCX_PORTS)",
                    self.peers().name(peer)
                );
                Error::new(ErrorKind::LostPeer, message).caused_by(peer)
            }
        })
    }

    /// Runs an exchange with a peer's service thread, and shows it as a wait for that peer.
    async fn awaiting<F: Future>(&self, peer: u32, call: Option<Signature>, work: F) -> F::Output {
        let mut work = std::pin::pin!(work);
        poll_fn(|context| self.note_slow_peer(peer, call, work.as_mut().poll(context))).await
    }

    /// The peer's service thread needs a core for this, so there is no point in spinning.
    fn note_slow_peer<T>(&self, peer: u32, call: Option<Signature>, poll: Poll<T>) -> Poll<T> {
        match poll {
            Poll::Pending => self.show_need(PendingPeer { peer, call, is_on_socket: false }),
            Poll::Ready(_) => wait::note_progress(),
        }
        poll
    }
}

pub(crate) async fn fetch_peer_infos(stream: ControlSocket) -> io::Result<Vec<PeerInfo>> {
    ask(&stream, &Request::PeerInfos).await
}

async fn ask<T: DeserializeOwned>(stream: &ControlSocket, request: &Request) -> io::Result<T> {
    stream.send(request).await?;
    stream.receive().await
}
