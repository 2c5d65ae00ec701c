//! Moves sends and receives between the GPU and links, a piece at a time.
//!
//! A piece takes a slot only once its link is ready for it. So slots are held only while the kernel
//! copies, and a peer that is late cannot hold up the others.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::task::Poll;

use rcx_algorithms::Port;
use rcx_kernels::gpu::layout::{Direction, Message};

use super::dock::{Dock, Rows};
use crate::base::wait::{self, BoxFuture};
use crate::control::Station;
use crate::transport::{Errand, Link};
use crate::{Result, Signature};

/// The links of one channel.
pub(super) struct Pieces {
    channel: u16,
    pub links: HashMap<u32, Link>,
}

impl Pieces {
    pub fn new(channel: u16) -> Self {
        Self { channel, links: HashMap::new() }
    }

    /// A send to the rank itself comes right after its receive.
    pub async fn exchange(
        &mut self,
        dock: &Dock<'_>,
        station: &Station,
        messages: &[Message],
    ) -> Result<()> {
        let mut by_peer = BTreeMap::<u32, Vec<&Message>>::new();
        messages.iter().for_each(|it| by_peer.entry(it.peer).or_default().push(it));
        for &[receive, send] in
            by_peer.remove(&station.roster().rank).unwrap_or_default().as_chunks().0
        {
            for (from, to) in cut(send, dock.sizes.slot).zip(cut(receive, dock.sizes.slot)) {
                let slot = dock.slot().await;
                dock.copy(Direction::ToHost, from, slot.start()).await;
                dock.copy(Direction::ToDevice, to, slot.start()).await;
            }
        }
        let channel = self.channel;
        let mut work: Vec<_> =
            by_peer.into_iter().map(|(peer, it)| (peer, self.links.remove(&peer), it)).collect();
        let result = wait::try_join(work.iter_mut().map(async |(peer, link, messages)| {
            let errand = Errand { station, signature: &Signature(messages[0].signature) };
            let link = match link {
                Some(link) => link,
                None => link.insert(Link::open(errand, Port { peer: *peer, channel }).await?),
            };
            let piece = link.piece_bytes().min(dock.sizes.slot);
            let pair = Pair { dock, station, link: RefCell::new(link), piece, messages };
            wait::try_join([Box::pin(pair.send()) as BoxFuture<_>, Box::pin(pair.receive())]).await
        }))
        .await;
        self.links.extend(work.into_iter().filter_map(|(peer, link, _)| Some((peer, link?))));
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
    station: &'a Station,
    link: RefCell<&'a mut Link>,
    piece: usize,
    messages: &'a [&'a Message],
}

impl Pair<'_> {
    async fn send(&self) -> Result<()> {
        for message in self.messages.iter().filter(|it| it.is_send == 1) {
            let errand = Errand { station: self.station, signature: &Signature(message.signature) };
            for rows in cut(message, self.piece) {
                self.until(|link| Ok(link.reserve(errand, rows.bytes)?.is_some())).await?;
                let slot = self.dock.slot().await;
                self.dock.copy(Direction::ToHost, rows, slot.start()).await;
                // SAFETY: the slot holds a piece, and is this task's.
                self.until(|link| unsafe { link.send(errand, slot.start(), rows.bytes) }).await?;
            }
            self.until(|link| link.flush(errand)).await?;
        }
        Ok(())
    }

    async fn receive(&self) -> Result<()> {
        for message in self.messages.iter().filter(|it| it.is_send == 0) {
            let errand = Errand { station: self.station, signature: &Signature(message.signature) };
            for rows in cut(message, self.piece) {
                self.until(|link| Ok(link.peek(errand, rows.bytes)?.is_some())).await?;
                let slot = self.dock.slot().await;
                // SAFETY: the slot holds a piece, and is this task's.
                self.until(|link| unsafe { link.receive(errand, slot.start(), rows.bytes) })
                    .await?;
                self.dock.copy(Direction::ToDevice, rows, slot.start()).await;
            }
        }
        Ok(())
    }

    async fn until(&self, mut attempt: impl FnMut(&mut Link) -> Result<bool>) -> Result<()> {
        poll_fn(|_| match attempt(&mut self.link.borrow_mut()) {
            Ok(false) => Poll::Pending,
            done => Poll::Ready(done.map(drop)),
        })
        .await
    }
}
