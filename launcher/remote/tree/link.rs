//! The head's end of its connection to a relay, which carries a channel for each agent. Bytes that
//! several agents are sent, such as a staged file or an MPI fence, cross it once.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::iter::Peekable;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender, WeakUnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::{ChannelId, Delivery, FromRelay, Gathering, PIECE, Sink, Target, ToRelay, WRITE_SIZE};
use crate::protocol::frame::{self, Decoder};
use crate::protocol::resume::{Chunk, Liveness};
use crate::protocol::{ConnRequest, ToAgent, heartbeat_interval};
use crate::remote::{Connection, Reader, RemoteProcess, StderrBuffer, Writer};
use crate::spec::{Host, RemoteOptions};

/// Shorter pieces are not worth keeping.
const LEAST_KEPT: usize = 256;

/// The connection is closed once this and all its channels have been dropped.
pub struct Link {
    queue: UnboundedSender<Queued>,
    next_channel: Cell<ChannelId>,
    inbound: Rc<Inbound>,
    /// What a channel gives as the reason for its end, if the link ends first.
    loss: String,
}

/// What the link's task shares with those who open channels.
struct Inbound {
    channels: RefCell<HashMap<ChannelId, Receiver>>,
    liveness: RefCell<Liveness>,
    /// Set while the relay's heartbeats are late, to the silence at which that was noticed.
    silence: watch::Sender<Option<Duration>>,
}

/// Where the relay's messages for one channel go.
struct Receiver {
    opened: Option<oneshot::Sender<()>>,
    data: DuplexStream,
    ended: oneshot::Sender<String>,
}

pub(super) enum Queued {
    Message(ToRelay),
    /// The permit lets the channel queue its next piece.
    Piece(ChannelId, Piece, OwnedSemaphorePermit),
}

/// Up to [`PIECE`] bytes of a chunk.
pub(super) struct Piece {
    chunk: Chunk,
    start: usize,
}

/// Dropping it closes the channel.
pub struct ChannelWriter {
    id: ChannelId,
    queue: UnboundedSender<Queued>,
    /// A channel has one piece in the queue at most, so none keeps another's heartbeats waiting.
    turn: Arc<Semaphore>,
    link_silence: watch::Receiver<Option<Duration>>,
}

/// The pieces that the relay keeps. Hosts share a chunk here, so its address identifies it.
#[derive(Default)]
struct Kept {
    /// The oldest first. They keep their chunks alive, so no address is used again.
    pieces: VecDeque<Piece>,
    numbers: HashMap<*const u8, u64>,
    next_number: u64,
    size: usize,
    capacity: usize,
}

impl Link {
    /// Makes a relay of the new agent behind `connection`. It will keep `most_kept` bytes.
    pub fn start(
        host: &Host,
        connection: Connection,
        options: &RemoteOptions,
        most_kept: usize,
    ) -> Self {
        let (queue, mut queued) = mpsc::unbounded_channel();
        let (interval, weak_queue) = (heartbeat_interval(options.timeout), queue.downgrade());
        let inbound = Inbound {
            channels: RefCell::default(),
            liveness: Liveness::new(interval).into(),
            silence: watch::Sender::new(None),
        };
        let (inbound, mut first) = (Rc::new(inbound), Vec::new());
        frame::encode(&ToAgent::Conn(ConnRequest::Relay), &mut first);
        frame::encode(options, &mut first);
        let (shared, kept) = (Rc::clone(&inbound), Kept { capacity: most_kept, ..Kept::default() });
        spawn_local(async move {
            let Connection { reader, writer, process } = connection;
            tokio::select! {
                _ = shared.read(reader) => {}
                _ = write(writer, first, &mut queued, kept) => {}
                () = shared.send_heartbeats(weak_queue, interval) => {}
            }
            drop(queued);
            shared.channels.take();
            process.close().await;
        });
        let loss = format!("its relay on {host} was lost");
        Self { queue, next_channel: Cell::new(0), inbound, loss }
    }

    pub fn is_open(&self) -> bool {
        !self.queue.is_closed()
    }

    /// Whether the link is open, and has worked in both directions within `limit`.
    pub fn works(&self, limit: Duration) -> bool {
        self.is_open() && self.inbound.liveness.borrow_mut().silence() < limit
    }

    /// Has the relay start an agent. Returns `None` if that fails.
    pub async fn open(&self, target: Target) -> Option<Connection<Sink>> {
        let id = self.next_channel.replace(self.next_channel.get() + 1);
        self.queue.send(Queued::Message(ToRelay::Open(id, Box::new(target)))).ok()?;
        let (turn, link_silence) = (Arc::new(Semaphore::new(1)), self.inbound.silence.subscribe());
        let writer = ChannelWriter { id, queue: self.queue.clone(), turn, link_silence };
        let ((opened, is_open), (ended, last_words)) = (oneshot::channel(), oneshot::channel());
        // A channel that is not read must not hold up the others. An agent bounds what it sends
        // without an acknowledgement.
        let (data, reader) = duplex(usize::MAX);
        let receiver = Receiver { opened: Some(opened), data, ended };
        self.inbound.channels.borrow_mut().insert(id, receiver);
        is_open.await.ok()?;
        let loss = self.loss.clone();
        let ending = async { Some(last_words.await.unwrap_or(loss)) };
        let process = RemoteProcess::new(StderrBuffer::default(), ending);
        Some(Connection { reader: Box::new(reader), writer: Sink::Relayed(writer), process })
    }
}

impl Inbound {
    async fn read(&self, mut reader: Reader) -> io::Result<()> {
        let mut decoder = Decoder::default();
        while let length @ 1.. = reader.read(decoder.space()).await? {
            decoder.filled(length);
            self.liveness.borrow_mut().received(None);
            while let Some(message) = decoder.message()? {
                self.deliver(message).await;
            }
        }
        Ok(())
    }

    async fn deliver(&self, message: FromRelay) {
        let take = |id| self.channels.borrow_mut().remove(&id);
        match message {
            FromRelay::Heartbeat { hears_peer } => {
                self.liveness.borrow_mut().received(Some(hears_peer));
            }
            FromRelay::Opened(id) => {
                let mut channels = self.channels.borrow_mut();
                channels.get_mut(&id).and_then(|it| it.opened.take()).map(|it| it.send(()));
            }
            FromRelay::Data(id, bytes) => {
                let Some(mut receiver) = take(id) else { return };
                let _ = receiver.data.write_all(&bytes).await;
                self.channels.borrow_mut().insert(id, receiver);
            }
            FromRelay::Ended(id, last_words) => _ = take(id).map(|it| it.ended.send(last_words)),
        }
    }

    /// Runs for ever. The channels learn of a silence before the relay can renew another lease.
    async fn send_heartbeats(&self, queue: WeakUnboundedSender<Queued>, interval: Duration) {
        loop {
            sleep(interval).await;
            let silence = self.liveness.borrow_mut().late_by();
            if self.silence.borrow().is_some() != silence.is_some() {
                self.silence.send_replace(silence);
            }
            let heartbeat = ToRelay::Heartbeat { hears_peer: silence.is_none() };
            queue.upgrade().map(|queue| queue.send(Queued::Message(heartbeat)));
        }
    }
}

/// Writes `bytes`, and then all that is queued.
async fn write(
    mut writer: Writer,
    mut bytes: Vec<u8>,
    queue: &mut UnboundedReceiver<Queued>,
    mut kept: Kept,
) -> io::Result<()> {
    let mut batch = Vec::new();
    loop {
        writer.write_all(&bytes).await?;
        bytes.clear();
        if queue.recv_many(&mut batch, usize::MAX).await == 0 {
            return Ok(());
        }
        let mut rest = batch.drain(..).peekable();
        while kept.encode_next(&mut rest, &mut bytes).is_some() {
            if bytes.len() >= WRITE_SIZE {
                writer.write_all(&bytes).await?;
                bytes.clear();
            }
        }
    }
}

impl Piece {
    fn bytes(&self) -> &[u8] {
        &self.chunk[self.start..self.chunk.len().min(self.start + PIECE)]
    }
}

impl Kept {
    /// Appends the next message, or the next piece for all channels that follow each other with it.
    fn encode_next(
        &mut self,
        queued: &mut Peekable<impl Iterator<Item = Queued>>,
        out: &mut Vec<u8>,
    ) -> Option<()> {
        match queued.next()? {
            Queued::Message(message) => frame::encode(&message, out),
            Queued::Piece(id, piece, _turn) => {
                let mut channels = vec![id];
                while let Some(Queued::Piece(id, other, _)) = queued.peek()
                    && std::ptr::eq(other.bytes(), piece.bytes())
                {
                    channels.push(*id);
                    queued.next();
                }
                self.encode(channels, piece, out);
            }
        }
        Some(())
    }

    /// Appends the messages that give `piece` to these channels.
    fn encode(&mut self, channels: Vec<ChannelId>, piece: Piece, out: &mut Vec<u8>) {
        let bytes = piece.bytes();
        let to = Delivery { channels, ends_frame: piece.start + bytes.len() == piece.chunk.len() };
        if bytes.len() < LEAST_KEPT {
            return frame::encode(&ToRelay::Data(to, ByteBuf::from(bytes)), out);
        }
        if let Some(&number) = self.numbers.get(&bytes.as_ptr()) {
            return frame::encode(&ToRelay::Kept(to, number), out);
        }
        frame::encode(&ToRelay::Keep(ByteBuf::from(bytes)), out);
        frame::encode(&ToRelay::Kept(to, self.next_number), out);
        self.numbers.insert(bytes.as_ptr(), self.next_number);
        (self.next_number, self.size) = (self.next_number + 1, self.size + bytes.len());
        self.pieces.push_back(piece);
        while let Some(oldest) = self.pieces.pop_front_if(|_| self.size > self.capacity) {
            self.numbers.remove(&oldest.bytes().as_ptr());
            self.size -= oldest.bytes().len();
            frame::encode(&ToRelay::Forget, out);
        }
    }
}

impl ChannelWriter {
    pub(super) fn gathering(&self) -> Gathering {
        let (queue, link_silence) = (self.queue.clone(), self.link_silence.clone());
        Gathering { id: self.id, queue, link_silence, agent_silence: Some(Duration::ZERO) }
    }

    /// Queues a piece of `chunk` from `start` on, and returns its length. It is cancel-safe.
    pub(super) async fn write(&self, chunk: &Chunk, start: usize) -> io::Result<usize> {
        let turn = Arc::clone(&self.turn).acquire_owned().await.map_err(io::Error::other)?;
        let piece = Piece { chunk: Arc::clone(chunk), start };
        let length = piece.bytes().len();
        let queued = self.queue.send(Queued::Piece(self.id, piece, turn));
        queued.map(|()| length).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Drop for ChannelWriter {
    fn drop(&mut self) {
        let _ = self.queue.send(Queued::Message(ToRelay::Close(self.id)));
    }
}

#[cfg(test)]
mod tests {
    use super::super::server::{Channels, Input};
    use super::*;

    /// Sends each of `order`'s chunks to its channel. Returns how many bytes the link carried.
    fn carry(chunks: &[Chunk], order: &[(ChannelId, usize)], capacity: usize) -> usize {
        let (mut kept, mut wire) = (Kept { capacity, ..Kept::default() }, Vec::new());
        let mut sent = [Vec::new(), Vec::new()];
        for &(id, index) in order {
            sent[id as usize].extend_from_slice(&chunks[index]);
            for start in (0..chunks[index].len()).step_by(PIECE) {
                let piece = Piece { chunk: Arc::clone(&chunks[index]), start };
                kept.encode(vec![id], piece, &mut wire);
            }
        }
        let (mut relay, mut unread) = (Channels::default(), &wire[..]);
        let inputs = [0, 1].map(|id| relay.open(id));
        while let Ok(message) = frame::read(&mut unread) {
            relay.handle(message);
        }
        for (mut input, sent) in inputs.into_iter().zip(sent) {
            let arrived = std::iter::from_fn(|| input.try_recv().ok());
            let bytes = |input| match input {
                Input::Piece { bytes, .. } => bytes.to_vec(),
                _ => Vec::new(),
            };
            assert!(arrived.flat_map(bytes).eq(sent));
        }
        wire.len()
    }

    #[test]
    fn a_query_or_a_fence_for_a_whole_group_is_one_copy() {
        for size in [20, 20_000] {
            let (chunk, turns) = (Arc::new(vec![7; size]), Arc::new(Semaphore::new(32)));
            let queue = |id| {
                let turn = Arc::clone(&turns).try_acquire_owned().unwrap();
                Queued::Piece(id, Piece { chunk: Arc::clone(&chunk), start: 0 }, turn)
            };
            let (mut queued, mut wire) = ((0..32).map(queue).peekable(), Vec::new());
            Kept { capacity: PIECE, ..Kept::default() }.encode_next(&mut queued, &mut wire);
            assert!(queued.next().is_none() && wire.len() < size + 32 + 20, "{}", wire.len());
            let (mut relay, mut unread) = (Channels::default(), &wire[..]);
            let inputs: Vec<_> = (0..32).map(|id| relay.open(id)).collect();
            std::iter::from_fn(|| frame::read(&mut unread).ok()).for_each(|it| relay.handle(it));
            assert!(inputs.iter().all(|it| it.len() == 1));
        }
    }

    #[test]
    fn shared_bytes_cross_once_unless_a_host_lags_too_far() {
        let random = |size| Arc::new((0..size).map(|_| fastrand::u8(..)).collect::<Vec<_>>());
        let chunks = [3 * PIECE + 1, 10, 2 * PIECE, PIECE].map(random);
        let in_turns: Vec<_> = (0..4).flat_map(|index| [(0, index), (1, index)]).collect();
        let lagging: Vec<_> = (0..2).flat_map(|id| (0..4).map(move |index| (id, index))).collect();
        assert_eq!(carry(&chunks, &in_turns, 3 * PIECE) / PIECE, 6);
        assert_eq!(carry(&chunks, &lagging, 6 * PIECE) / PIECE, 6);
        assert_eq!(carry(&chunks, &lagging, 3 * PIECE) / PIECE, 12);
    }
}
