//! The CPU executor's connection over a [`NetTransport`].
//!
//! Each message begins with a header on the *eager lane*, whose receiver keeps slots posted. Its
//! bytes follow by one of the [`Protocol`]s, which the sender chooses alone. On the *direct lane*,
//! the receiver posts a message's target once it has checked the header's signature.
//!
//! The sender's ring is as large as a shared-memory one, so plans cannot tell the two kinds of
//! connection apart.

mod incoming;
mod lane;
mod outgoing;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::CallControl;
use super::net::{
    NetHandle, NetMemory, NetTransport, SocketBroker, poll_often, size_above_low_memlock,
};
use crate::base::lock_free::RING_MESSAGES;
use crate::base::os::SharedMemory;
use crate::base::wait::{self, BoxFuture};
use crate::bootstrap::ControlSocket;
use crate::types::channel::ChannelId;
use crate::{Error, ErrorKind, Result, Signature};
use incoming::{Incoming, LARGEST_PEEK, SLOTS_BYTES};
use lane::Lane;
use outgoing::{Outgoing, RING_BYTES};

const HEADER: usize = size_of::<Header>();
/// Sends have [`RING_MESSAGES`] slots, so that as many return unreceived as over shared memory.
/// Collectives have fewer and larger ones, which take fewer work requests.
const COLLECTIVE_SLOTS: usize = 32;
const DIRECT_FRAGMENT: usize = 64 << 10;
/// One core cannot feed more.
const MOST_STRIPES: usize = 4;
/// No descriptor signals a message, so a wait sleeps for 1/64 of its idle time, within these
/// bounds.
const NAPS: (Duration, Duration) = (Duration::from_micros(30), Duration::from_millis(2));

#[repr(C)]
#[derive(Clone, Copy)]
struct Header {
    signature: Signature,
    /// A [`Protocol`].
    protocol: u64,
}

/// How a message's bytes travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// From the sender's ring, together with the header, into the receiver's slots.
    Copied,
    /// From the sender's buffer into the slots after the header's. It ends without a receive while
    /// there are slots, and suits a receiver that reduces the message where it lands.
    Eager,
    /// From the sender's buffer into the receiver's, on the direct lane. It ends only with its
    /// receive.
    Rendezvous,
}

pub(crate) struct NetConnection {
    peer: u32,
    outgoing: Outgoing,
    incoming: Incoming,
    /// When the connection first slept, and the count of completed fragments then.
    idle_since: Option<(Instant, usize)>,
}

/// Whether a collective's connection has slots for `depth` [`Protocol::Eager`] messages of `bytes`.
pub(crate) fn holds_eager(depth: u32, bytes: usize) -> bool {
    depth as usize * (1 + bytes.div_ceil(SLOTS_BYTES / COLLECTIVE_SLOTS)) <= COLLECTIVE_SLOTS
}

impl NetConnection {
    /// Connects to the peer. Both ranks call it, with the two ends of one socket. If it fails on
    /// one, the other gets that error.
    pub(crate) async fn open(
        transport: &dyn NetTransport,
        sockets: &dyn SocketBroker,
        peer: u32,
        socket: &ControlSocket,
        channel: ChannelId,
    ) -> Result<Box<Self>> {
        let lost = |cause| {
            Error::new(ErrorKind::LostPeer, format!("lost rank {peer} while connecting: {cause}"))
                .caused_by(peer)
        };
        let has_direct = !matches!(channel, ChannelId::NetProof(_));
        let lanes = 1 + usize::from(has_direct);
        let stripes = transport.stripes().min(MOST_STRIPES);
        let own: Result<Vec<_>> = (0..lanes * stripes).map(|_| transport.listen()).collect();
        socket.send(&own).await.map_err(lost)?;
        let theirs: Result<Vec<NetHandle>> = socket.receive().await.map_err(lost)?;
        let (own, theirs) = (own?, theirs?);

        let mut ends: Vec<_> = own.iter().chain(&theirs).map(|_| None).collect();
        let mut connection = None;
        let hear = async { socket.receive::<Result<()>>().await.map_err(lost)? };
        let connect = async {
            let accepts = own.iter().map(|it| transport.accept(sockets, peer, it));
            let starts =
                accepts.chain(theirs.iter().map(|it| transport.connect(sockets, peer, it)));
            let finishes = starts
                .zip(&mut ends)
                .map(async |(start, end)| start.await.map(|it| *end = Some(it)));
            let outcome = wait::try_join(finishes).await.and_then(|()| {
                let mut receivers: Vec<_> = ends.drain(..).flatten().collect();
                let senders = receivers.split_off(own.len());
                let [senders, receivers] = [senders, receivers].map(|mut ends| {
                    let direct = ends.split_off(ends.len() / lanes);
                    [ends, direct].map(Lane::new)
                });
                Self::new(peer, senders, receivers, channel).map(|it| connection = Some(it))
            });
            let told = socket.send(&outcome).await;
            outcome.and(told.map_err(lost))
        };
        wait::try_join([Box::pin(hear) as BoxFuture<'_, _>, Box::pin(connect)]).await?;
        Ok(Box::new(connection.expect("both parts have succeeded")))
    }

    /// Each direction has its eager lane and then its direct one.
    fn new(
        peer: u32,
        [mut sender, direct_sender]: [Lane; 2],
        [mut receiver, direct_receiver]: [Lane; 2],
        channel: ChannelId,
    ) -> Result<Self> {
        let registered = |lane: &mut Lane, mapping| {
            let memory = Arc::new(NetMemory { mapping: Arc::new(mapping), file: None });
            let outcome = lane.register(&memory);
            outcome.map(|()| memory).map_err(|cause| Error::system("register memory", cause))
        };
        let is_proof = matches!(channel, ChannelId::NetProof(_));
        let is_collective = matches!(channel, ChannelId::Plan(_) | ChannelId::AllToAllV);
        let slots = if is_collective || is_proof { COLLECTIVE_SLOTS } else { RING_MESSAGES };
        let least_bytes = is_proof.then(size_above_low_memlock).flatten().unwrap_or(0);
        let (ring, _) = SharedMemory::create(c"rcx-net", RING_BYTES.max(least_bytes))?;
        let memory = registered(&mut sender, ring)?;
        let outgoing = Outgoing::new(sender, direct_sender, memory, SLOTS_BYTES / slots);
        let circle = SharedMemory::create_circular(c"rcx-net", SLOTS_BYTES, LARGEST_PEEK)?;
        let memory = registered(&mut receiver, circle)?;
        let incoming = Incoming::new(receiver, direct_receiver, memory, SLOTS_BYTES / slots);
        Ok(Self { peer, outgoing, incoming, idle_since: None })
    }

    /// Exchanges a known message with the peer, over every stripe, and checks what arrives.
    pub(crate) async fn prove(&mut self) -> io::Result<()> {
        let bytes = MOST_STRIPES * SLOTS_BYTES / COLLECTIVE_SLOTS - HEADER;
        let message: Vec<u8> = (0..bytes).map(|it| (it % 251) as u8).collect();
        let room = self.outgoing.reserve(bytes).expect("the ring is empty");
        // SAFETY: `reserve` has returned this many bytes of the ring, which no request uses.
        unsafe { room.copy_from(message.as_ptr(), bytes) };
        self.outgoing.commit(&Signature::default(), Protocol::Copied, bytes);
        let mut swap = || -> io::Result<Option<*const u8>> {
            let has_gone = self.outgoing.flush()?;
            Ok(self.incoming.peek(Protocol::Copied, bytes)?.filter(|_| has_gone))
        };
        let start = poll_often(|| swap().transpose()).await?;
        // SAFETY: the whole message has arrived in slots that are not posted again while the slice
        // lives.
        if unsafe { std::slice::from_raw_parts(start, bytes) } == message {
            Ok(())
        } else {
            Err(io::Error::other("a message arrived with wrong bytes"))
        }
    }

    pub(super) fn has_zero_copy(&self) -> bool {
        self.outgoing.direct.is_open()
    }

    /// Returns the next message's protocol once its header is here, and has this call's signature.
    pub(crate) fn next_protocol(&mut self, ctx: impl CallControl) -> Result<Option<Protocol>> {
        let Some(header) = self.poll_for(ctx, |it| it.incoming.header())? else { return Ok(None) };
        ctx.check_signature(self.peer, &header.signature)?;
        let protocols = [Protocol::Copied, Protocol::Eager, Protocol::Rendezvous];
        let known = protocols.into_iter().find(|&it| it as u64 == header.protocol);
        known.map(Some).ok_or_else(|| ctx.peer_lost(self.peer, "it sent a damaged message"))
    }

    pub(super) fn peek(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*const u8>> {
        // The header first: a peer in another call may never send this much.
        let Some(protocol) = self.next_protocol(ctx)? else { return Ok(None) };
        self.poll_for(ctx, |it| it.incoming.peek(protocol, bytes))
    }

    pub(super) fn release(&mut self, _: impl CallControl, _: usize) {
        self.incoming.release();
        wait::note_progress();
    }

    /// Receives the next message, which is a rendezvous. Repeat it until it returns true.
    ///
    /// # Safety
    /// `target` is valid and reserved for the message until then, or until [`Self::withdraw`].
    pub(super) unsafe fn receive_rendezvous(
        &mut self,
        ctx: impl CallControl,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        let addresses = target as usize..target as usize + bytes;
        if !self.incoming.has_begun_rendezvous()
            && let Some(region) = ctx.registered(&addresses)
            && self.incoming.direct.pin(&region)
        {
            // SAFETY: the target lies in the region, and the caller keeps it for the message.
            unsafe { self.incoming.begin_zero_copy(&region, addresses) };
        }
        // SAFETY: `target` is writable for `bytes`.
        let has_arrived = self.poll(ctx, |it| unsafe { it.incoming.receive(target, bytes) })?;
        if has_arrived {
            self.release(ctx, bytes);
        }
        Ok(has_arrived)
    }

    /// Starts to send a message from where it lies, or returns false if there is no room for one.
    /// Returns `None` if the adapter cannot read it there, or if no `protocol` suits it.
    ///
    /// # Safety
    /// The addresses stay valid and unchanged until [`Self::flush_range`] or [`Self::withdraw`].
    pub(crate) unsafe fn send_zero_copy(
        &mut self,
        ctx: impl CallControl,
        addresses: Range<usize>,
        protocol: impl FnOnce() -> Option<Protocol>,
    ) -> Result<Option<bool>> {
        let Some(region) = ctx.registered(&addresses) else { return Ok(None) };
        if !self.poll_room(ctx, Outgoing::has_room_for_zero_copy)? {
            return Ok(Some(false));
        }
        let Some(protocol) = protocol().filter(|&it| self.outgoing.lane(it).pin(&region)) else {
            return Ok(None);
        };
        // SAFETY: the addresses lie in the region, and the caller keeps them while they are read.
        unsafe { self.outgoing.send_zero_copy(ctx.signature(), protocol, &region, addresses) };
        wait::note_progress();
        Ok(Some(true))
    }

    /// Returns whether the adapter has stopped reading the addresses.
    pub(crate) fn flush_range(
        &mut self,
        ctx: impl CallControl,
        addresses: &Range<usize>,
    ) -> Result<bool> {
        self.poll_room(ctx, |it| !it.reads(addresses))
    }

    /// Closes the connection if the adapter may still use a caller's buffer.
    pub(crate) fn withdraw(&mut self) {
        if self.outgoing.reads(&(0..usize::MAX)) || self.incoming.is_zero_copy {
            let Self { outgoing, incoming, .. } = self;
            for lane in [&mut outgoing.eager, &mut outgoing.direct, &mut incoming.direct] {
                lane.close();
            }
        }
    }

    pub(super) fn reserve(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*mut u8>> {
        self.poll_room(ctx, |it| it.reserve(bytes).is_some())?;
        Ok(self.outgoing.reserve(bytes))
    }

    pub(super) fn commit(&mut self, ctx: impl CallControl, bytes: usize) -> Result<()> {
        self.outgoing.commit(ctx.signature(), Protocol::Copied, bytes);
        wait::note_progress();
        self.poll(ctx, |it| it.outgoing.flush().map(|_| true)).map(drop)
    }

    pub(super) fn flush(&mut self, ctx: impl CallControl) -> Result<bool> {
        self.poll(ctx, |it| it.outgoing.flush())
    }

    /// Looks for completed sends unless `is_ready` already, and returns whether it is.
    fn poll_room(
        &mut self,
        ctx: impl CallControl,
        is_ready: impl Fn(&Outgoing) -> bool,
    ) -> Result<bool> {
        Ok(is_ready(&self.outgoing)
            || self.poll(ctx, |it| it.outgoing.flush().map(|_| is_ready(&it.outgoing)))?)
    }

    fn poll_for<T>(
        &mut self,
        ctx: impl CallControl,
        find: impl FnOnce(&mut Self) -> io::Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut found = None;
        self.poll(ctx, |it| {
            found = find(it)?;
            Ok(found.is_some())
        })?;
        Ok(found)
    }

    /// Calls `is_ready`. If it returns false, tells the watchdog and schedules the next poll.
    fn poll(
        &mut self,
        ctx: impl CallControl,
        is_ready: impl FnOnce(&mut Self) -> io::Result<bool>,
    ) -> Result<bool> {
        let moved = |Self { outgoing, incoming, .. }: &Self| {
            let lanes = [&outgoing.eager, &outgoing.direct, &incoming.eager, &incoming.direct];
            lanes.iter().map(|it| it.ended).sum::<usize>()
        };
        let before = moved(self);
        let is_ready =
            is_ready(self).map_err(|cause| ctx.peer_lost(self.peer, &cause.to_string()))?;
        let after = moved(self);
        if after != before {
            wait::note_progress();
        }
        if !is_ready {
            ctx.waiting_for(self.peer, true);
            if wait::about_to_sleep() {
                let now = Instant::now();
                self.idle_since.take_if(|it| it.1 != after);
                let idle_for = now - self.idle_since.get_or_insert((now, after)).0;
                wait::wake_at(now + (idle_for / 64).clamp(NAPS.0, NAPS.1));
            }
        }
        Ok(is_ready)
    }
}
