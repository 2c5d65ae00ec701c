//! Matches and moves a communicator's tagged messages. It is a state machine that never blocks, so
//! any thread that holds the engine can poll it beside its own call.
//!
//! Each pair of ranks has one connection. A message is an envelope, which is its signature, and then
//! its data in pieces. A connection is read only while a receive could match what comes on it, and
//! a message that no receive wants yet is copied to the heap.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use super::outcome::Outcome;
use super::{Direction, Message, Received};
use crate::base::os::lock;
use crate::base::os::registered::{HostRegion, HostRegistration};
use crate::base::wait::{self, BoxFuture};
use crate::control::{CallCtx, CommShared, PendingPeer};
use crate::transport::{CallControl, Connection};
use crate::types::channel::ChannelId;
use crate::{Error, ErrorKind, Result, Signature};

const ENVELOPE_BYTES: usize = size_of::<Signature>();

#[derive(Default)]
pub(super) struct Mailbox {
    /// New messages have their own lock, so that posting never waits for a copy.
    posted: Mutex<Vec<Posted>>,
    is_active: AtomicBool,
    state: Mutex<State>,
}

struct Posted {
    message: Message,
    signature: Signature,
    outcome: Arc<Outcome>,
}

#[derive(Default)]
struct State {
    peers: BTreeMap<u32, Peer>,
    matching: Matching,
    departures: Departures,
}

#[derive(Default)]
struct Departures(Option<BoxFuture<'static, ()>>);

// SAFETY: as for `Opening`.
unsafe impl Send for Departures {}

#[derive(Default)]
struct Matching {
    receives: VecDeque<Posted>,
    /// Whole messages that no receive has matched: the sender, the envelope and the data.
    unexpected: VecDeque<(u32, Signature, Vec<u8>)>,
}

#[derive(Default)]
struct Peer {
    link: Link,
    sends: VecDeque<Posted>,
    /// The bytes of the oldest send that have left, once its envelope has.
    sent: Option<usize>,
    /// They let adapters use the buffers of that send and of `incoming`, if the program has
    /// registered those.
    lent: [Option<HostRegistration>; 2],
    incoming: Option<Incoming>,
    /// A socket may fill this over several polls.
    envelope: Box<Signature>,
}

#[derive(Default)]
enum Link {
    #[default]
    Closed,
    Opening(Opening),
    Open(Connection),
    Lost(Error),
}

struct Opening(BoxFuture<'static, Result<Connection>>);

// SAFETY: the future owns all that it uses, apart from `CommShared`, which is `Sync`. It uses
// thread-locals only during a poll, and the state's lock lets one thread poll it at a time.
unsafe impl Send for Opening {}

struct Incoming {
    /// Without a receive, the data goes into `copy`.
    receive: Option<Posted>,
    copy: Vec<u8>,
    received: usize,
}

impl Mailbox {
    /// Returns whether any message is unfinished.
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(Ordering::SeqCst)
    }

    /// # Safety
    /// The message is validated, and its buffer is valid and reserved for it until `outcome` is set.
    pub(super) unsafe fn post(&self, mut message: Message, outcome: Arc<Outcome>) {
        if message.count == 0 {
            // A copy of 0 bytes still needs a pointer that is not null.
            message.buffer = NonNull::dangling().as_ptr();
        }
        let signature = Signature::of_tagged(message.tag, message.count, message.data_type);
        let mut posted = lock(&self.posted);
        posted.push(Posted { message, signature, outcome });
        self.is_active.store(true, Ordering::SeqCst);
    }

    /// Moves what the connections are ready for. An error must fail the communicator.
    #[cold]
    pub(super) fn poll(&self, shared: &Arc<CommShared>, context: &mut Context<'_>) -> Result<()> {
        let State { peers, matching, departures } = &mut *lock(&self.state);
        let (rank, ranks) = (shared.peers().rank, shared.peers().size());
        let mut result = Ok(());
        // An error stops nothing here, because `cancel` must find every message.
        for posted in std::mem::take(&mut *lock(&self.posted)) {
            wait::note_progress();
            let candidates = posted.message.peer().map_or(0..ranks, |peer| peer..peer + 1);
            candidates.filter(|&it| it != rank).for_each(|it| _ = peers.entry(it).or_default());
            result = result.and(match posted.message.direction {
                Direction::Send { peer } if peer == rank => matching.send_to_self(shared, posted),
                Direction::Send { peer } => {
                    peers.entry(peer).or_default().sends.push_back(posted);
                    Ok(())
                }
                Direction::Receive { .. } => matching.add_receive(shared, posted),
            });
        }
        result?;
        for (&number, peer) in peers.iter_mut() {
            peer.poll(shared, number, matching, context)?;
        }
        departures.check(shared, peers, matching, context)?;
        let posted = lock(&self.posted);
        let is_idle = matching.receives.is_empty() && peers.values().all(Peer::is_idle);
        self.is_active.store(!(is_idle && posted.is_empty()), Ordering::SeqCst);
        Ok(())
    }

    /// Ends every unfinished message with `error`.
    pub(super) fn cancel(&self, error: &Error) {
        let State { peers, matching, departures } = &mut *lock(&self.state);
        departures.0 = None;
        for peer in peers.values_mut().filter(|it| !it.is_idle()) {
            peer.lose(error.clone());
        }
        let mut posted = lock(&self.posted);
        for it in matching.receives.drain(..).chain(posted.drain(..)) {
            it.outcome.set(Err(error.clone()));
        }
        self.is_active.store(false, Ordering::SeqCst);
    }

    /// Returns a peer for which a socket still holds data; see [`Connection::unsent_to`].
    pub(super) fn unsent_to(&self) -> Option<u32> {
        lock(&self.state).peers.values().find_map(|peer| match &peer.link {
            Link::Open(connection) => connection.unsent_to(),
            _ => None,
        })
    }
}

impl Departures {
    /// Fails if a thread waits for a message from any rank, and all the others have left. The
    /// watchdog cannot tell, since it fails a wait for one peer that has left.
    fn check(
        &mut self,
        shared: &Arc<CommShared>,
        peers: &BTreeMap<u32, Peer>,
        matching: &Matching,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let is_awaited = |it: &&Posted| it.message.peer().is_none() && it.outcome.is_awaited();
        let is_quiet = peers.values().all(|it| it.incoming.is_none());
        let receive = matching.receives.iter().find(is_awaited).filter(|_| is_quiet);
        let Some((receive, &last)) = receive.zip(peers.keys().last()) else {
            self.0 = None;
            return Ok(());
        };
        let all_leave = self.0.get_or_insert_with(|| {
            let shared = Arc::clone(shared);
            Box::pin(async move { shared.checker().all_peers_leave().await })
        });
        if all_leave.as_mut().poll(context).is_pending() {
            return Ok(());
        }
        self.0 = None;
        let how = "it has left, and so has every other rank that could send the message";
        Err(shared.peers().lost(last, Some(&receive.signature), how))
    }
}

impl Posted {
    fn could_come_from(&self, source: u32) -> bool {
        self.message.peer().is_none_or(|it| it == source)
    }

    /// A tagged signature's number stands for its tag.
    fn matches(&self, source: u32, envelope: &Signature) -> bool {
        self.could_come_from(source) && self.signature.number() == envelope.number()
    }

    /// Fails unless this receive's buffer can take the message.
    fn check(&self, shared: &CommShared, source: u32, envelope: &Signature) -> Result<()> {
        let Message { direction, count, .. } = self.message;
        let fits = match direction {
            Direction::Receive { may_be_shorter: true, .. } => envelope.count() <= count,
            _ => envelope.count() == count,
        };
        if fits && envelope.with_count(count) == self.signature {
            return Ok(());
        }
        let peers = shared.peers();
        let message = format!(
            "{} sent {envelope}, but {} receives {}; give both the same count and type",
            peers.name(source),
            peers.name(peers.rank),
            self.signature
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    fn finish(self, shared: &CommShared, received: Option<Received>) {
        shared.recorder.finished_messages(1);
        self.outcome.set(Ok(received));
    }
}

impl Matching {
    fn add_receive(&mut self, shared: &CommShared, receive: Posted) -> Result<()> {
        let found = self.unexpected.iter().position(|it| receive.matches(it.0, &it.1));
        self.receives.push_back(receive);
        match found.and_then(|index| self.unexpected.remove(index)) {
            Some((source, envelope, data)) => self.deliver(shared, source, envelope, data),
            None => Ok(()),
        }
    }

    fn send_to_self(&mut self, shared: &CommShared, send: Posted) -> Result<()> {
        let envelope = send.signature;
        // SAFETY: the send has not ended, so its buffer is valid, and nothing writes to it.
        let data = unsafe { std::slice::from_raw_parts(send.message.buffer, envelope.bytes()) };
        let data = data.to_vec();
        send.finish(shared, None);
        self.deliver(shared, shared.peers().rank, envelope, data)
    }

    /// Removes the oldest receive that matches the message, if there is one.
    fn take_receive(
        &mut self,
        shared: &CommShared,
        source: u32,
        envelope: &Signature,
    ) -> Result<Option<Posted>> {
        let Some(index) = self.receives.iter().position(|it| it.matches(source, envelope)) else {
            return Ok(None);
        };
        self.receives[index].check(shared, source, envelope)?;
        Ok(self.receives.remove(index))
    }

    /// Copies a whole message to its receive, or keeps it for a later one.
    fn deliver(
        &mut self,
        shared: &CommShared,
        source: u32,
        envelope: Signature,
        data: Vec<u8>,
    ) -> Result<()> {
        let Some(receive) = self.take_receive(shared, source, &envelope)? else {
            self.unexpected.push_back((source, envelope, data));
            return Ok(());
        };
        // SAFETY: the receive has not ended, so its buffer is reserved for it, and `take_receive`
        // has checked that the data fits.
        unsafe { receive.message.buffer.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        receive.finish(shared, Some(Received { source, count: envelope.count() }));
        Ok(())
    }
}

impl Peer {
    fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.incoming.is_none()
    }

    fn poll(
        &mut self,
        shared: &Arc<CommShared>,
        number: u32,
        matching: &mut Matching,
        context: &mut Context<'_>,
    ) -> Result<()> {
        let is_wanted = |it: &&Posted| it.could_come_from(number);
        let receiving = self.incoming.as_ref().and_then(|it| it.receive.as_ref());
        let first = (self.sends.front().or(receiving)).or(matching.receives.iter().find(is_wanted));
        if first.is_none() && self.incoming.is_none() {
            return Ok(());
        }
        let call = first.map_or(*self.envelope, |it| it.signature);
        let names_peer = |it: &Posted| it.message.peer() == Some(number);
        let awaited = (self.sends.iter().chain(receiving))
            .chain(matching.receives.iter().filter(|it| names_peer(it)))
            .find(|it| it.outcome.is_awaited())
            .map(|it| it.signature);
        let ctx =
            MessageCtx { shared, call: &awaited.unwrap_or(call), is_awaited: awaited.is_some() };
        match self.advance(ctx, number, matching, context) {
            // A peer may leave while a receive that nobody waits for could still match it.
            Err(error) if error.kind() == ErrorKind::LostPeer && awaited.is_none() => {
                let (lost, others): (VecDeque<_>, _) =
                    matching.receives.drain(..).partition(names_peer);
                matching.receives = others;
                lost.iter().for_each(|it| it.outcome.set(Err(error.clone())));
                self.lose(error);
                Ok(())
            }
            result => result,
        }
    }

    fn lose(&mut self, error: Error) {
        // The connection goes first, since it may be part of the way through a buffer.
        (self.link, self.lent) = (Link::Lost(error.clone()), [None, None]);
        let receive = self.incoming.take().and_then(|it| it.receive);
        self.sends.drain(..).chain(receive).for_each(|it| it.outcome.set(Err(error.clone())));
    }

    fn advance(
        &mut self,
        ctx: MessageCtx<'_>,
        number: u32,
        matching: &mut Matching,
        context: &mut Context<'_>,
    ) -> Result<()> {
        loop {
            match &mut self.link {
                Link::Closed => {
                    let (shared, call) = (Arc::clone(ctx.shared), *ctx.call);
                    self.link = Link::Opening(Opening(Box::pin(async move {
                        let connector = shared.connector(Some(call)).unwatched();
                        connector.open(number, ChannelId::Tagged).await
                    })));
                }
                Link::Opening(Opening(opening)) => match opening.as_mut().poll(context) {
                    Poll::Ready(opened) => self.link = opened.map_or_else(Link::Lost, Link::Open),
                    Poll::Pending => {
                        ctx.waiting_for(number, false);
                        return Ok(());
                    }
                },
                Link::Lost(error) => return Err(error.clone()),
                // One step each way, so that a long message holds up nothing else. A step that moves
                // data notes progress, and is polled again at once.
                Link::Open(_) => {
                    return self.receive(ctx, number, matching).and_then(|()| self.send(ctx));
                }
            }
        }
    }

    fn send(&mut self, ctx: MessageCtx<'_>) -> Result<()> {
        let (Link::Open(connection), Some(send)) = (&mut self.link, self.sends.front()) else {
            return Ok(());
        };
        if self.sent.is_none() {
            // SAFETY: a signature is `ENVELOPE_BYTES` of plain data.
            let is_sent =
                unsafe { connection.send(ctx, send.signature.0.as_ptr().cast(), ENVELOPE_BYTES) }?;
            if is_sent {
                self.sent = Some(0);
                self.lent[0] =
                    ctx.as_call().lend_to_adapters(send.message.buffer, send.signature.bytes());
            }
        }
        let Some(sent) = &mut self.sent else { return Ok(()) };
        let rest = send.signature.bytes() - *sent;
        if rest > 0 {
            // SAFETY: the rest lies in the buffer of a send that ends only once the connection has
            // been flushed or dropped.
            *sent += unsafe { connection.send_piece(ctx, send.message.buffer.add(*sent), rest) }?
                .unwrap_or(0);
        }
        if *sent == send.signature.bytes() && connection.flush(ctx)? {
            (self.sent, self.lent[0]) = (None, None);
            self.sends.pop_front().expect("it is the front").finish(ctx.shared, None);
            wait::note_progress();
        }
        Ok(())
    }

    fn receive(&mut self, ctx: MessageCtx<'_>, source: u32, matching: &mut Matching) -> Result<()> {
        let Link::Open(connection) = &mut self.link else { return Ok(()) };
        if self.incoming.is_none() {
            let target = self.envelope.0.as_mut_ptr().cast();
            // SAFETY: the box is `ENVELOPE_BYTES` of plain data, and outlives the connection.
            let mut read = || unsafe { connection.receive(ctx, target, ENVELOPE_BYTES) };
            if !matching.receives.iter().any(|it| it.could_come_from(source)) || !read()? {
                return Ok(());
            }
            let receive = matching.take_receive(ctx.shared, source, &self.envelope)?;
            let copy = vec![0; if receive.is_some() { 0 } else { self.envelope.bytes() }];
            let lend = |it: &Posted| {
                ctx.as_call().lend_to_adapters(it.message.buffer, self.envelope.bytes())
            };
            self.lent[1] = receive.as_ref().and_then(lend);
            self.incoming = Some(Incoming { receive, copy, received: 0 });
        }
        let envelope = *self.envelope;
        let Some(Incoming { receive, copy, received }) = &mut self.incoming else { return Ok(()) };
        let target = receive.as_ref().map_or(copy.as_mut_ptr(), |it| it.message.buffer);
        let rest = envelope.bytes() - *received;
        if rest > 0 {
            // SAFETY: the target has room for the message, and stays in `incoming` until all of it
            // has come or the connection has been dropped.
            *received +=
                unsafe { connection.receive_piece(ctx, target.add(*received), rest) }?.unwrap_or(0);
        }
        match self.incoming.take_if(|it| it.received == envelope.bytes()) {
            Some(Incoming { receive: Some(receive), .. }) => {
                self.lent[1] = None;
                receive.finish(ctx.shared, Some(Received { source, count: envelope.count() }));
            }
            Some(Incoming { copy, .. }) => matching.deliver(ctx.shared, source, envelope, copy)?,
            None => {}
        }
        Ok(())
    }
}

/// The mailbox's dealings with one peer, as their connection sees them.
#[derive(Clone, Copy)]
struct MessageCtx<'a> {
    shared: &'a Arc<CommShared>,
    /// The message that reports name.
    call: &'a Signature,
    /// A message may rightly be pending for hours, so the watchdog hears of it only while a thread
    /// waits for it.
    is_awaited: bool,
}

impl MessageCtx<'_> {
    fn as_call(&self) -> CallCtx<'_> {
        CallCtx { shared: self.shared, signature: self.signature() }
    }
}

impl CallControl for MessageCtx<'_> {
    /// The receiver cannot know what comes next, so all pieces have the same signature.
    fn signature(&self) -> &Signature {
        &Signature([0; 3])
    }

    fn check_signature(&self, peer: u32, theirs: &Signature) -> Result<()> {
        self.as_call().check_signature(peer, theirs)
    }

    fn waiting_for(&self, peer: u32, is_on_socket: bool) {
        wait::set_spin_policy(self.shared.peers().spin_policy());
        if self.is_awaited {
            self.shared.waiting_for(PendingPeer { peer, call: Some(*self.call), is_on_socket });
        }
    }

    fn peer_lost(&self, peer: u32, how: &str) -> Error {
        self.shared.peers().lost(peer, Some(self.call), how)
    }

    fn registered(&self, addresses: &Range<usize>) -> Option<Arc<HostRegion>> {
        self.as_call().registered(addresses)
    }

    fn notify(&self, doorbell: u64) {
        self.shared.doorbell.notify_other(doorbell);
    }
}
