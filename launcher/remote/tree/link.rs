//! The head's end of its connection to a relay, which carries a channel for each agent. Bytes that
//! several agents are sent, such as a staged file or an MPI fence, cross it once.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::spawn_local;

use super::{ChannelId, FromRelay, PIECE, Sink, Target, ToRelay, WRITE_SIZE};
use crate::protocol::frame::{self, Decoder};
use crate::protocol::resume::Chunk;
use crate::protocol::{ConnRequest, ToAgent};
use crate::remote::{Connection, Reader, RemoteProcess, StderrBuffer, Writer};
use crate::spec::{Host, RemoteOptions};

/// Shorter pieces are not worth keeping. Most are heartbeats.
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
    last_heard: Cell<Instant>,
}

/// Where the relay's messages for one channel go.
struct Receiver {
    opened: Option<oneshot::Sender<()>>,
    data: DuplexStream,
    ended: oneshot::Sender<String>,
}

enum Queued {
    Message(ToRelay),
    /// The permit lets the channel queue its next piece.
    Piece(ChannelId, Piece, OwnedSemaphorePermit),
}

/// Up to [`PIECE`] bytes of a chunk.
struct Piece {
    chunk: Chunk,
    start: usize,
}

/// Dropping it closes the channel.
pub struct ChannelWriter {
    id: ChannelId,
    queue: UnboundedSender<Queued>,
    /// A channel has one piece in the queue at most, so none keeps another's heartbeats waiting.
    turn: Arc<Semaphore>,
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
        let inbound = Inbound { channels: RefCell::default(), last_heard: Instant::now().into() };
        let (inbound, mut first) = (Rc::new(inbound), Vec::new());
        frame::encode(&ToAgent::Conn(ConnRequest::Relay), &mut first);
        frame::encode(options, &mut first);
        let (shared, kept) = (Rc::clone(&inbound), Kept { capacity: most_kept, ..Kept::default() });
        spawn_local(async move {
            let Connection { reader, writer, process } = connection;
            tokio::select! {
                _ = shared.read(reader) => {}
                _ = write(writer, first, &mut queued, kept) => {}
            }
            drop(queued);
            shared.channels.take();
            process.close().await;
        });
        let loss = format!("its relay on {host} was lost");
        Self { queue, next_channel: Cell::new(0), inbound, loss }
    }

    /// Whether the link is open, and has carried something from the relay within `limit`.
    pub fn works(&self, limit: Duration) -> bool {
        !self.queue.is_closed() && self.inbound.last_heard.get().elapsed() < limit
    }

    /// Has the relay start an agent. Returns `None` if that fails.
    pub async fn open(&self, target: Target) -> Option<Connection<Sink>> {
        let id = self.next_channel.replace(self.next_channel.get() + 1);
        self.queue.send(Queued::Message(ToRelay::Open(id, Box::new(target)))).ok()?;
        let turn = Arc::new(Semaphore::new(1));
        let writer = ChannelWriter { id, queue: self.queue.clone(), turn };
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
            self.last_heard.set(Instant::now());
            while let Some(message) = decoder.message()? {
                self.deliver(message).await;
            }
        }
        Ok(())
    }

    async fn deliver(&self, message: FromRelay) {
        let (FromRelay::Opened(id) | FromRelay::Data(id, _) | FromRelay::Ended(id, _)) = message;
        let Some(mut receiver) = self.channels.borrow_mut().remove(&id) else { return };
        match message {
            FromRelay::Opened(_) => _ = receiver.opened.take().map(|it| it.send(())),
            FromRelay::Data(_, bytes) => _ = receiver.data.write_all(&bytes).await,
            FromRelay::Ended(_, last_words) => return drop(receiver.ended.send(last_words)),
        }
        self.channels.borrow_mut().insert(id, receiver);
    }
}

/// Writes `bytes`, and then all that is queued.
async fn write(
    mut writer: Writer,
    mut bytes: Vec<u8>,
    queue: &mut UnboundedReceiver<Queued>,
    mut kept: Kept,
) -> io::Result<()> {
    loop {
        if queue.is_empty() || bytes.len() >= WRITE_SIZE {
            writer.write_all(&bytes).await?;
            bytes.clear();
        }
        match queue.recv().await {
            Some(Queued::Message(message)) => frame::encode(&message, &mut bytes),
            Some(Queued::Piece(id, piece, _turn)) => kept.encode(id, piece, &mut bytes),
            None => return Ok(()),
        }
    }
}

impl Piece {
    fn bytes(&self) -> &[u8] {
        &self.chunk[self.start..self.chunk.len().min(self.start + PIECE)]
    }
}

impl Kept {
    /// Appends the messages that give `piece` to a channel.
    fn encode(&mut self, id: ChannelId, piece: Piece, out: &mut Vec<u8>) {
        let bytes = piece.bytes();
        if bytes.len() < LEAST_KEPT {
            return frame::encode(&ToRelay::Data(id, ByteBuf::from(bytes)), out);
        }
        if let Some(&number) = self.numbers.get(&bytes.as_ptr()) {
            return frame::encode(&ToRelay::Kept(id, number), out);
        }
        frame::encode(&ToRelay::Keep(ByteBuf::from(bytes)), out);
        frame::encode(&ToRelay::Kept(id, self.next_number), out);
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
    use super::super::server::Channels;
    use super::*;

    /// Sends each of `order`'s chunks to its channel. Returns how many bytes the link carried.
    fn carry(chunks: &[Chunk], order: &[(ChannelId, usize)], capacity: usize) -> usize {
        let (mut kept, mut wire) = (Kept { capacity, ..Kept::default() }, Vec::new());
        let mut sent = [Vec::new(), Vec::new()];
        for &(id, index) in order {
            sent[id as usize].extend_from_slice(&chunks[index]);
            for start in (0..chunks[index].len()).step_by(PIECE) {
                kept.encode(id, Piece { chunk: Arc::clone(&chunks[index]), start }, &mut wire);
            }
        }
        let (mut relay, mut unread) = (Channels::default(), &wire[..]);
        let inputs = [0, 1].map(|id| relay.open(id));
        while let Ok(message) = frame::read(&mut unread) {
            relay.handle(message);
        }
        for (mut input, sent) in inputs.into_iter().zip(sent) {
            let arrived = std::iter::from_fn(|| input.try_recv().ok());
            assert!(arrived.flat_map(|it| it.to_vec()).eq(sent));
        }
        wire.len()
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
