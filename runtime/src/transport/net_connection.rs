//! The CPU executor's connection over a [`NetTransport`].
//!
//! A message is its signature and then its bytes, in a registered ring as large as a shared-memory
//! one, so plans cannot tell the two kinds of connection apart. It travels in fragments, which take
//! the stripes in turns and land in consecutive slots, where the executor reads them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::CallControl;
use super::net::{
    Completion, NetComm, NetHandle, NetMemory, NetTransport, SocketBroker, poll_often,
    size_above_low_memlock,
};
use super::shm::ring::DATA_BYTES;
use crate::base::os::SharedMemory;
use crate::base::wait::{self, BoxFuture};
use crate::bootstrap::ControlSocket;
use crate::{Error, ErrorKind, Result, Signature};

/// The signature, and padding that keeps the data aligned.
const HEADER: usize = 32;
const LINE: usize = 64;
/// The data of a full ring, and its headers.
const RING_BYTES: usize = DATA_BYTES + 8192;
const FRAGMENT: usize = (32 << 10) + LINE;
const SLOTS: usize = 16;
/// After the slots comes room for the rest of a message that wraps around them.
const SPARE_SLOTS: usize = (DATA_BYTES / 2 + HEADER).div_ceil(FRAGMENT) - 1;
/// One core cannot feed more.
const MOST_STRIPES: usize = 4;
/// No descriptor signals a message, so a wait sleeps for 1/64 of its idle time, within these
/// bounds.
const NAPS: (Duration, Duration) = (Duration::from_micros(30), Duration::from_millis(2));

pub(crate) struct NetConnection {
    peer: u32,
    outgoing: Outgoing,
    incoming: Incoming,
    /// When the connection first slept, and the count of completed fragments then.
    idle_since: Option<(Instant, usize)>,
}

struct Outgoing {
    stripes: Vec<Box<dyn NetComm>>,
    memory: Arc<NetMemory>,
    /// The bytes of the ring passed so far, on all laps.
    position: usize,
    /// The `position` at which each fragment in flight begins.
    on_the_way: VecDeque<usize>,
    ended: usize,
}

struct Incoming {
    stripes: Vec<Box<dyn NetComm>>,
    memory: Arc<NetMemory>,
    /// Counts of fragments.
    arrived: usize,
    released: usize,
    is_unwrapped: bool,
}

impl NetConnection {
    /// Connects to the peer. Both ranks call it, with the two ends of one socket. If it fails on
    /// one, the other gets that error.
    pub(crate) async fn open(
        transport: &dyn NetTransport,
        sockets: &dyn SocketBroker,
        peer: u32,
        socket: &ControlSocket,
        is_proof: bool,
    ) -> Result<Self> {
        let lost = |cause| {
            Error::new(ErrorKind::LostPeer, format!("lost rank {peer} while connecting: {cause}"))
                .caused_by(peer)
        };
        let own: Result<Vec<_>> =
            (0..transport.stripes().min(MOST_STRIPES)).map(|_| transport.listen()).collect();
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
                Self::new(peer, senders, receivers, is_proof).map(|it| connection = Some(it))
            });
            let told = socket.send(&outcome).await;
            outcome.and(told.map_err(lost))
        };
        wait::try_join([Box::pin(hear) as BoxFuture<'_, _>, Box::pin(connect)]).await?;
        Ok(connection.expect("both parts have succeeded"))
    }

    fn new(
        peer: u32,
        mut senders: Vec<Box<dyn NetComm>>,
        mut receivers: Vec<Box<dyn NetComm>>,
        is_proof: bool,
    ) -> Result<Self> {
        let registered = |stripes: &mut [Box<dyn NetComm>], bytes| {
            let (mapping, _) = SharedMemory::create(c"rcx-net", bytes)?;
            let memory = Arc::new(NetMemory { mapping: Arc::new(mapping), file: None });
            let outcome = stripes.iter_mut().try_for_each(|it| it.register(&memory));
            outcome.map(|()| memory).map_err(|cause| Error::system("register memory", cause))
        };
        let least_bytes = is_proof.then(size_above_low_memlock).flatten().unwrap_or(0);
        let memory = registered(&mut senders, RING_BYTES.max(least_bytes))?;
        let outgoing = Outgoing {
            stripes: senders,
            memory,
            position: 0,
            on_the_way: VecDeque::new(),
            ended: 0,
        };
        let memory = registered(&mut receivers, (SLOTS + SPARE_SLOTS) * FRAGMENT)?;
        let mut incoming =
            Incoming { stripes: receivers, memory, arrived: 0, released: 0, is_unwrapped: false };
        (0..SLOTS).for_each(|number| incoming.post(number));
        Ok(Self { peer, outgoing, incoming, idle_since: None })
    }

    /// Exchanges a known message with the peer, over every stripe, and checks what arrives.
    pub(crate) async fn prove(&mut self) -> io::Result<()> {
        let message: Vec<u8> =
            (0..MOST_STRIPES * FRAGMENT - HEADER).map(|it| (it % 251) as u8).collect();
        let room = self.outgoing.reserve(message.len()).expect("the ring is empty");
        // SAFETY: `reserve` has returned this many bytes of the ring, which no request uses.
        unsafe { room.copy_from(message.as_ptr(), message.len()) };
        self.outgoing.commit(&Signature::default(), message.len());
        let mut swap = || -> io::Result<bool> {
            Ok(self.outgoing.flush()? & self.incoming.has(MOST_STRIPES)?)
        };
        poll_often(|| swap().map(|is_done| is_done.then_some(())).transpose()).await?;
        // SAFETY: the whole message has arrived in the first slots, which are not posted again
        // while the slice lives.
        let arrived = unsafe {
            std::slice::from_raw_parts(self.incoming.memory.mapping.at::<u8>(HEADER), message.len())
        };
        if arrived == message {
            Ok(())
        } else {
            Err(io::Error::other("a message arrived with wrong bytes"))
        }
    }

    pub(super) fn peek(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*const u8>> {
        // The header first: a peer in another call may never send this much.
        if !self.poll(ctx, |it| it.incoming.has(1))? {
            return Ok(None);
        }
        let start = self.incoming.memory.mapping.at::<u8>(slot(self.incoming.released).start);
        // SAFETY: the fragment has arrived and is not released, so no request writes its slot. The
        // slot is aligned and starts with a signature.
        ctx.check_signature(self.peer, &unsafe { start.cast::<Signature>().read() })?;
        if !self.poll(ctx, |it| it.incoming.has(fragments(bytes)))? {
            return Ok(None);
        }
        self.incoming.unwrap_message(bytes);
        Ok(Some(start.wrapping_add(HEADER)))
    }

    pub(super) fn release(&mut self, _: impl CallControl, bytes: usize) {
        let incoming = &mut self.incoming;
        for _ in 0..fragments(bytes) {
            incoming.post(incoming.released + SLOTS);
            incoming.released += 1;
        }
        incoming.is_unwrapped = false;
        wait::note_progress();
    }

    pub(super) fn reserve(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*mut u8>> {
        let has_room = |it: &Self| it.outgoing.reserve(bytes).is_some();
        self.poll(ctx, |it| Ok(has_room(it) || it.outgoing.flush().map(|_| has_room(it))?))?;
        Ok(self.outgoing.reserve(bytes))
    }

    pub(super) fn commit(&mut self, ctx: impl CallControl, bytes: usize) -> Result<()> {
        self.outgoing.commit(ctx.signature(), bytes);
        wait::note_progress();
        self.poll(ctx, |it| it.outgoing.flush().map(|_| true)).map(drop)
    }

    pub(super) fn flush(&mut self, ctx: impl CallControl) -> Result<bool> {
        self.poll(ctx, |it| it.outgoing.flush())
    }

    /// Calls `is_ready`. If it returns false, tells the watchdog and schedules the next poll.
    fn poll(
        &mut self,
        ctx: impl CallControl,
        is_ready: impl FnOnce(&mut Self) -> io::Result<bool>,
    ) -> Result<bool> {
        let moved = |it: &Self| it.outgoing.ended + it.incoming.arrived;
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

fn fragments(bytes: usize) -> usize {
    (HEADER + bytes).div_ceil(FRAGMENT)
}

fn slot(fragment: usize) -> Range<usize> {
    let start = fragment % SLOTS * FRAGMENT;
    start..start + FRAGMENT
}

impl Outgoing {
    /// Returns the position of the next message, which lies in one piece.
    fn place(&self, bytes: usize) -> usize {
        let fits = self.position % RING_BYTES + HEADER + bytes <= RING_BYTES;
        if fits { self.position } else { self.position.next_multiple_of(RING_BYTES) }
    }

    fn reserve(&self, bytes: usize) -> Option<*mut u8> {
        let start = self.place(bytes);
        let has_room = self
            .on_the_way
            .front()
            .is_none_or(|oldest| start + HEADER + bytes - oldest <= RING_BYTES);
        has_room.then(|| self.memory.mapping.at::<u8>(start % RING_BYTES).wrapping_add(HEADER))
    }

    /// Follows a successful `reserve` of the same size.
    fn commit(&mut self, signature: &Signature, bytes: usize) {
        let start = self.place(bytes);
        let (end, count) = (start + HEADER + bytes, self.stripes.len());
        // SAFETY: `reserve` found this aligned part of the ring free of fragments in flight.
        unsafe { self.memory.mapping.at::<Signature>(start % RING_BYTES).write(*signature) };
        for position in (start..end).step_by(FRAGMENT) {
            let (offset, stripe) =
                (position % RING_BYTES, (self.ended + self.on_the_way.len()) % count);
            // SAFETY: `reserve` gives out no part of a fragment that is on its way.
            unsafe { self.stripes[stripe].post(offset..offset + FRAGMENT.min(end - position)) };
            self.on_the_way.push_back(position);
        }
        self.position = end.next_multiple_of(LINE);
    }

    /// Returns whether all fragments have gone.
    fn flush(&mut self) -> io::Result<bool> {
        let count = self.stripes.len();
        while !self.on_the_way.is_empty() {
            let Completion::Done(_) = self.stripes[self.ended % count].test()? else {
                return Ok(false);
            };
            self.on_the_way.pop_front();
            self.ended += 1;
        }
        Ok(true)
    }
}

impl Incoming {
    fn post(&mut self, fragment: usize) {
        let stripe = fragment % self.stripes.len();
        // SAFETY: the slot's earlier fragment is released, and nothing reads the slot until this
        // one has arrived.
        unsafe { self.stripes[stripe].post(slot(fragment)) };
    }

    /// Returns whether this many fragments are here and not released.
    fn has(&mut self, count: usize) -> io::Result<bool> {
        while self.arrived < self.released + count {
            let stripe = self.arrived % self.stripes.len();
            match self.stripes[stripe].test()? {
                Completion::Done(_) => self.arrived += 1,
                Completion::Pending(_) => return Ok(false),
                Completion::Closed => return Err(io::Error::other("it closed the connection")),
            }
        }
        Ok(true)
    }

    /// Makes the next message, which has arrived, contiguous if it wraps around the slots.
    fn unwrap_message(&mut self, bytes: usize) {
        let wrapped = (slot(self.released).start + HEADER + bytes).saturating_sub(SLOTS * FRAGMENT);
        if wrapped > 0 && !std::mem::replace(&mut self.is_unwrapped, true) {
            assert!(wrapped <= SPARE_SLOTS * FRAGMENT);
            let mapping = &self.memory.mapping;
            // SAFETY: the first slots hold the rest of this message until it is released. The spare
            // slots fit it, as asserted, and are never posted.
            unsafe {
                mapping.at::<u8>(SLOTS * FRAGMENT).copy_from_nonoverlapping(mapping.at(0), wrapped)
            };
        }
    }
}
