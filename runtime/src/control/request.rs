//! What one rank can ask of another's service thread: both sides of each request.

use std::ffi::CStr;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;

use rcx_algorithms::Port;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::farewell::Farewell;
use super::{Member, Need, Station};
use crate::base::os::{Descriptor, SharedMemory, buffers, lock};
use crate::base::wait;
use crate::bootstrap::Stream;
use crate::transport::MESSAGE_CHANNEL;
use crate::{Error, ErrorKind, Result, Signature, UniqueId};

#[derive(Serialize, Deserialize)]
enum Request {
    /// Opens a link: shared memory follows on a Unix socket, and a TCP connection becomes the link.
    Deliver { from: u32, channel: u16 },
    /// The caller's latest collectives. The answer is a [`Standing`].
    Compare { from: u32, calls: Vec<Signature> },
    /// The caller has made its last call. The answer is a [`Standing`].
    Leave { from: u32, farewell: Farewell },
    /// The communicator has failed.
    Notice(Error),
    /// The answer is the ID that is, or will be, published under this number.
    Fetch(u64),
    /// The answer is the roster, for a rank that the rendezvous has referred here.
    Members,
    /// The answer is the size of the buffer with this number and the numbers of all that are live,
    /// and then its file.
    Borrow(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Standing {
    /// Nothing is known to be wrong. That includes a peer that cannot be reached just now.
    Fine,
    /// It will do nothing more in this communicator.
    Gone,
    Failed(Error),
}

pub(crate) enum Delivery {
    Memory(OwnedFd),
    Socket(Descriptor),
}

/// A peer's buffer.
pub(crate) struct Loan {
    pub(crate) memory: SharedMemory,
    /// The numbers of all that the peer has not freed.
    pub(crate) live: Vec<u64>,
}

pub(super) async fn serve(stream: Stream, station: &Station) -> io::Result<()> {
    let request = stream.receive().await?;
    // The caller may have heard from the rendezvous sooner.
    if !matches!(request, Request::Deliver { .. }) {
        wait::until(|| station.roster.get()).await;
    }
    match request {
        Request::Deliver { from, channel } => {
            let file = match stream.peer_address() {
                Some(_) => None,
                None => match stream.receive_file().await {
                    Ok(file) => Some(file),
                    Err(cause) => {
                        return stream.send(&Some(Error::system("take a link", cause))).await;
                    }
                },
            };
            if channel == MESSAGE_CHANNEL && !station.accepts_messages_from(from) {
                return stream.send(&Some(Error::usage("it has ended the communicator"))).await;
            }
            stream.send(&None::<Error>).await?;
            let delivery =
                file.map_or_else(|| Delivery::Socket(stream.into_socket()), Delivery::Memory);
            let mut inbox = lock(&station.inbox);
            // Nobody would collect it, and an open socket would keep the peer waiting.
            if station.check().is_ok() {
                inbox.insert(Port { peer: from, channel }, delivery);
            }
            station.bell.ring();
        }
        Request::Compare { from, calls } => {
            tell_standing(&stream, station, station.first_difference(from, &calls)).await?;
        }
        Request::Leave { from, farewell } => {
            tell_standing(&stream, station, station.hear_farewell(from, farewell)).await?;
        }
        Request::Notice(error) => {
            let answer = stream.send(&()).await;
            station.adopt(error).await;
            answer?;
        }
        Request::Members => stream.send(&station.roster().members).await?,
        Request::Borrow(number) => {
            if let Some(buffer) = buffers::lendable(number) {
                stream.send(&(buffer.bytes, buffer.live)).await?;
                stream.send_file(buffer.file.as_fd()).await?;
            }
        }
        Request::Fetch(number) => {
            let id = wait::until(|| station.take_published(number)).await;
            stream.send(&id.as_bytes().as_slice()).await?;
        }
    }
    Ok(())
}

/// `mismatch` is what the caller's request has shown.
async fn tell_standing(
    stream: &Stream,
    station: &Station,
    mismatch: Option<Error>,
) -> io::Result<()> {
    let standing = match station.cause().or(mismatch.as_ref()) {
        None => Standing::Fine,
        Some(error) if error.kind() == ErrorKind::Aborted => Standing::Gone,
        Some(error) => Standing::Failed(station.for_peers(error)),
    };
    let answer = stream.send(&standing).await;
    if let Some(error) = mismatch {
        station.adopt(error).await;
    }
    answer
}

impl Station {
    /// Opens a link from this side. `memory` is for a peer on this host, and only for it.
    pub(crate) async fn deliver(
        &self,
        to: Port,
        memory: Option<BorrowedFd<'_>>,
        call: Option<Signature>,
    ) -> Result<Stream> {
        let lost = |cause: io::Error| self.lost(to.peer, call.as_ref(), &cause.to_string());
        let delivering = async {
            let stream = self.reach(to.peer, call.as_ref()).await?;
            let request = Request::Deliver { from: self.roster().rank, channel: to.channel };
            stream.send(&request).await.map_err(lost)?;
            if let Some(file) = memory {
                stream.send_file(file).await.map_err(lost)?;
            }
            match stream.receive::<Option<Error>>().await.map_err(lost)? {
                None => Ok(stream),
                Some(refusal) => Err(lost(io::Error::other(refusal))),
            }
        };
        self.awaiting(to.peer, call, delivering).await
    }

    /// Maps a buffer that a peer on this host has offered in `call`.
    pub(crate) async fn borrow(&self, peer: u32, number: u64, call: Signature) -> Result<Loan> {
        let lost = |cause: io::Error| self.lost(peer, Some(&call), &cause.to_string());
        let borrowing = async {
            let stream = self.reach(peer, Some(&call)).await?;
            let (bytes, live) = ask(&stream, &Request::Borrow(number)).await.map_err(lost)?;
            let file = stream.receive_file().await.map_err(|cause| match cause.raw_os_error() {
                Some(libc::EMFILE) => Error::system("map another rank's buffer", cause),
                _ => lost(cause),
            })?;
            Ok(Loan { memory: SharedMemory::map(file, bytes)?, live })
        };
        self.awaiting(peer, Some(call), borrowing).await
    }

    /// The other side of [`Self::deliver`].
    pub(crate) async fn collect(&self, from: Port, call: Option<Signature>) -> Delivery {
        poll_fn(|_| {
            let delivery = lock(&self.inbox).remove(&from);
            self.note_slow_peer(from.peer, call, delivery.map_or(Poll::Pending, Poll::Ready))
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
        let roster = self.roster();
        let ranks = &roster.layout.hosts()[roster.layout.host_of(roster.rank)];
        let port = |peer| Port { peer, channel };
        if roster.rank == ranks[0] {
            let (memory, file) = SharedMemory::create(label, bytes)?;
            let deliver =
                async |&peer| self.deliver(port(peer), Some(file.as_fd()), None).await.map(drop);
            wait::try_join(ranks[1..].iter().map(&deliver)).await?;
            return Ok(memory);
        }
        match self.collect(port(ranks[0]), None).await {
            Delivery::Memory(file) => SharedMemory::map(file, bytes),
            Delivery::Socket(_) => Err(Error::new(ErrorKind::Internal, "memory came over TCP")),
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

    pub(super) async fn compare(&self, peer: u32, calls: Vec<Signature>) -> Standing {
        self.standing(peer, Request::Compare { from: self.roster().rank, calls }).await
    }

    pub(super) async fn leave(&self, peer: u32, farewell: Farewell) -> Standing {
        self.standing(peer, Request::Leave { from: self.roster().rank, farewell }).await
    }

    async fn standing(&self, peer: u32, request: Request) -> Standing {
        match self.roster().dial(peer).await {
            Ok(stream) => ask(&stream, &request).await.unwrap_or(Standing::Fine),
            Err(cause) if cause.refused => Standing::Gone,
            Err(_) => Standing::Fine,
        }
    }

    pub(super) async fn notify(&self, peer: u32, error: Error) {
        // The other neighbours get the news around a rank that cannot take it.
        if let Ok(stream) = self.roster().dial(peer).await {
            let _ = ask::<()>(&stream, &Request::Notice(error)).await;
        }
    }

    async fn reach(&self, peer: u32, call: Option<&Signature>) -> Result<Stream> {
        self.roster().dial(peer).await.map_err(|cause| match cause.local_cause() {
            Some(cause) => Error::system("connect to another rank", cause),
            None if cause.refused => self.lost(peer, call, &format!("it has gone ({cause})")),
            None => {
                let message = format!(
                    "cannot reach {} ({cause}); open those ports, or choose others with --iface \
                     and --ports (RCX_IFACE and RCX_PORTS)",
                    self.roster().name(peer)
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
            Poll::Pending => self.show_need(Need { peer, call, is_on_socket: false }),
            Poll::Ready(_) => wait::advanced(),
        }
        poll
    }
}

pub(crate) async fn ask_for_members(stream: Stream) -> io::Result<Vec<Member>> {
    ask(&stream, &Request::Members).await
}

async fn ask<T: DeserializeOwned>(stream: &Stream, request: &Request) -> io::Result<T> {
    stream.send(request).await?;
    stream.receive().await
}
