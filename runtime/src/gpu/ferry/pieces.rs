//! Moves sends and receives between the GPU and links, a piece at a time.
//!
//! A piece takes a slot only once its link is ready for it. So slots are held only while the kernel
//! copies, and a peer that is late cannot hold up the others.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::task::Poll;

use rcx_algorithms::PeerChannel;
use rcx_kernels::gpu::layout::{Direction, Message};

use super::dock::{Dock, Rows};
use crate::base::wait::{self, BoxFuture};
use crate::control::CallCtx;
use crate::control::CommShared;
use crate::transport::Connection;
use crate::{Result, Signature};

/// The links of one channel.
pub(super) struct Pieces {
    channel: u16,
    pub connections: HashMap<u32, Connection>,
}

impl Pieces {
    pub fn new(channel: u16) -> Self {
        Self { channel, connections: HashMap::new() }
    }

    /// A send to the rank itself comes right after its receive.
    pub async fn exchange(
        &mut self,
        dock: &Dock<'_>,
        shared: &CommShared,
        messages: &[Message],
    ) -> Result<()> {
        let mut by_peer = BTreeMap::<u32, Vec<&Message>>::new();
        messages.iter().for_each(|it| by_peer.entry(it.peer).or_default().push(it));
        for &[receive, send] in
            by_peer.remove(&shared.peers().rank).unwrap_or_default().as_chunks().0
        {
            for (from, to) in cut(send, dock.sizes.slot).zip(cut(receive, dock.sizes.slot)) {
                let slot = dock.slot().await;
                dock.copy(Direction::ToHost, from, slot.start()).await;
                dock.copy(Direction::ToDevice, to, slot.start()).await;
            }
        }
        let channel = self.channel;
        let mut work: Vec<_> = by_peer
            .into_iter()
            .map(|(peer, it)| (peer, self.connections.remove(&peer), it))
            .collect();
        let result = wait::try_join(work.iter_mut().map(async |(peer, connection, messages)| {
            let ctx = CallCtx { shared, signature: &Signature(messages[0].signature) };
            let connection = match connection {
                Some(connection) => connection,
                None => connection
                    .insert(ctx.connector().open(PeerChannel { peer: *peer, channel }).await?),
            };
            let piece = connection.piece_bytes().min(dock.sizes.slot);
            let pair = Pair { dock, shared, connection: RefCell::new(connection), piece, messages };
            wait::try_join([Box::pin(pair.send()) as BoxFuture<_>, Box::pin(pair.receive())]).await
        }))
        .await;
        self.connections
            .extend(work.into_iter().filter_map(|(peer, connection, _)| Some((peer, connection?))));
        result
    }
}

/// An empty message has one piece.
fn cut(message: &Message, piece: usize) -> impl Iterator<Item = Rows> {
    let starts = (0..message.bytes.max(1)).step_by(piece);
    starts.map(move |at| Rows::one(message.data + at, piece.min((message.bytes - at) as usize)))
}

/// Both directions toward one peer.
struct Pair<'a> {
    dock: &'a Dock<'a>,
    shared: &'a CommShared,
    connection: RefCell<&'a mut Connection>,
    piece: usize,
    messages: &'a [&'a Message],
}

impl Pair<'_> {
    async fn send(&self) -> Result<()> {
        for message in self.messages.iter().filter(|it| it.is_send == 1) {
            let ctx = CallCtx { shared: self.shared, signature: &Signature(message.signature) };
            for rows in cut(message, self.piece) {
                self.until(|connection| Ok(connection.reserve(ctx, rows.bytes)?.is_some())).await?;
                let slot = self.dock.slot().await;
                self.dock.copy(Direction::ToHost, rows, slot.start()).await;
                // SAFETY: the slot holds a piece, and is this task's.
                self.until(|connection| unsafe { connection.send(ctx, slot.start(), rows.bytes) })
                    .await?;
            }
            self.until(|connection| connection.flush(ctx)).await?;
        }
        Ok(())
    }

    async fn receive(&self) -> Result<()> {
        for message in self.messages.iter().filter(|it| it.is_send == 0) {
            let ctx = CallCtx { shared: self.shared, signature: &Signature(message.signature) };
            for rows in cut(message, self.piece) {
                self.until(|connection| Ok(connection.peek(ctx, rows.bytes)?.is_some())).await?;
                let slot = self.dock.slot().await;
                // SAFETY: the slot holds a piece, and is this task's.
                self.until(|connection| unsafe {
                    connection.receive(ctx, slot.start(), rows.bytes)
                })
                .await?;
                self.dock.copy(Direction::ToDevice, rows, slot.start()).await;
            }
        }
        Ok(())
    }

    async fn until(&self, mut attempt: impl FnMut(&mut Connection) -> Result<bool>) -> Result<()> {
        poll_fn(|_| match attempt(&mut self.connection.borrow_mut()) {
            Ok(false) => Poll::Pending,
            done => Poll::Ready(done.map(drop)),
        })
        .await
    }
}
