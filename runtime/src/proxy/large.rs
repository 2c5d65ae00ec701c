//! The large sends or receives between two ranks of which either has GPUDirect.
//!
//! The kernel announces each to its own proxy: the sender's as it sends the signature on the eager
//! lane, and the receiver's once it has checked that. So both keep stream order, and no data arrives
//! for another call. The data then takes the direct lane's stripes in pieces. Each end decides alone
//! whether its pieces lie in the FIFOs' slots or in the program's buffer.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, mpsc};

use rcx_kernels::gpu::abi::TICKET_BITS;

use super::ProxyFifos;
use crate::base::os::lock;
use crate::transport::{GpuMemory, Registered};
use crate::types::channel::NetFifoShape;

/// A stripe's open requests. More would not be faster, and each may need staging memory.
const MOST_OPEN: usize = 8;

/// An adapter, and whether it sends.
type Use = (usize, bool);

/// An allocation of the program that adapters may use.
pub(crate) struct UserBuffer {
    /// `None` if the adapter has refused.
    pub(crate) registrations: Mutex<Vec<(Use, Option<Registered>)>>,
    pub(crate) memory: Arc<GpuMemory>,
}

/// A buffer, and an offset in its memory.
type Start = (Arc<UserBuffer>, usize);

/// What is left of a message for one stripe.
struct Announced {
    bytes: u64,
    /// Of a stripe's next piece, and from one of its pieces to the next.
    offset: u64,
    step: u64,
    piece_bytes: u64,
    /// `None` if the pieces take the slots.
    start: Option<Start>,
}

/// One direction's large messages to or from a peer.
pub(super) struct LargeMessages {
    eager: ProxyFifos,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The direct lane, in order.
    stripes: Vec<(NetFifoShape, mpsc::Sender<Announced>)>,
    /// For the messages that are enqueued and not announced yet, in order.
    tickets: VecDeque<(u16, Start)>,
    last_ticket: u16,
}

impl LargeMessages {
    pub fn new(eager: &ProxyFifos) -> Arc<Self> {
        Arc::new(Self { eager: eager.clone(), state: Mutex::default() })
    }

    /// Returns the ticket for a message that is about to be enqueued, and never replayed.
    pub fn ticket_for(&self, buffer: Arc<UserBuffer>, address: u64) -> u16 {
        let (mut state, offset) = (lock(&self.state), address - buffer.memory.address());
        let ticket = state.last_ticket.wrapping_add(1).max(1);
        state.last_ticket = ticket;
        state.tickets.push_back((ticket, (buffer, offset as usize)));
        ticket
    }

    /// Passes on the announcement in the header of this message of the eager lane, if it has one.
    pub fn take_announcement(&self, number: u64) {
        let Some(word) = self.eager.take_announcement(number) else { return };
        let (mut state, ticket) = (lock(&self.state), word as u16);
        // Earlier tickets are those of launches that the driver has refused.
        let mut tickets = std::iter::from_fn(|| state.tickets.pop_front());
        let start = (ticket != 0).then(|| tickets.find(|it| it.0 == ticket)).flatten();
        let (bytes, start) = (word >> TICKET_BITS, start.map(|it| it.1));
        for (index, (shape, stripe)) in (0..).zip(&state.stripes) {
            let piece_bytes = u64::from(shape.direct_piece_bytes(bytes));
            let (offset, step) = (index * piece_bytes, u64::from(shape.ctas) * piece_bytes);
            if offset < bytes {
                // A stripe that has ended takes none.
                _ = stripe.send(Announced {
                    bytes,
                    offset,
                    step,
                    piece_bytes,
                    start: start.clone(),
                });
            }
        }
    }

    /// Adds the next stripe of the direct lane, before the kernel's first announcement.
    pub fn add_stripe(self: &Arc<Self>, shape: NetFifoShape) -> Pieces {
        let (sender, announced) = mpsc::channel();
        lock(&self.state).stripes.push((shape, sender));
        let (owner, open) = (Arc::clone(self), VecDeque::new());
        Pieces { owner, announced, current: None, open }
    }
}

/// Where a piece lies.
pub(super) enum Piece {
    InSlot,
    InBuffer(Arc<UserBuffer>, Range<usize>),
}

/// One stripe's pieces of the announced messages.
pub(super) struct Pieces {
    owner: Arc<LargeMessages>,
    announced: mpsc::Receiver<Announced>,
    /// The message with the next piece.
    current: Option<Announced>,
    open: VecDeque<Piece>,
}

impl Pieces {
    /// Returns the next piece, unless too many are open.
    pub fn peek(&mut self) -> Option<Piece> {
        self.current = self.current.take().or_else(|| self.announced.try_recv().ok());
        let message = self.current.as_ref().filter(|_| self.open.len() < MOST_OPEN)?;
        let Some((buffer, start)) = &message.start else { return Some(Piece::InSlot) };
        let end = message.bytes.min(message.offset + message.piece_bytes);
        let range = start + message.offset as usize..start + end as usize;
        Some(Piece::InBuffer(Arc::clone(buffer), range))
    }

    /// Follows the posting of what [`Self::peek`] has returned.
    pub fn note_posted(&mut self, piece: Piece) {
        self.current.take_if(|it| {
            it.offset += it.step;
            it.offset >= it.bytes
        });
        self.open.push_back(piece);
    }

    /// Ends the oldest open piece, and returns whether it has a slot.
    pub fn end_oldest(&mut self) -> bool {
        let Some(Piece::InBuffer(buffer, range)) = self.open.pop_front() else { return true };
        // Once the kernel has ended, the program may free the buffer and expect its memory back.
        drop(buffer);
        self.owner.eager.zero_copy_bytes().fetch_add(range.len() as u64, Release);
        false
    }

    pub fn has_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether an adapter may be using the program's memory.
    pub fn has_open_in_buffer(&self) -> bool {
        self.open.iter().any(|it| matches!(it, Piece::InBuffer(..)))
    }
}
