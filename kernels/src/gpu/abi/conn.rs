//! Connections: FIFOs of slots between a kernel and a peer's kernel, or the proxy.
//!
//! Messages are numbered from 1 and never restart, so a launch can be replayed. Message `n` takes
//! slot `n % depth`. The sender fills the slot and then its header, and the receiver answers with
//! the number that it has released.

use std::sync::atomic::AtomicU64;

use bytemuck::NoUninit;

use super::{BytePtr, Signature, WordPtr};

/// The FIFOs over which the messages for one peer are spread, at most.
pub const MAX_P2P_FIFOS: u32 = 8;
/// The FIFOs of a region whose credits a sender remembers between calls.
pub const KEPT_CREDITS: usize = 3;
pub const TICKET_BITS: u32 = 16;

/// One end of a FIFO, as CTA 0 uses it. Each CTA has a FIFO of its own, `stride` bytes on.
///
/// Within a host, the FIFOs from one CTA to one peer share a *region*, which each plan divides in
/// its own way. They share the region's numbers and its [`ConnState`] too.
#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub struct DevConn {
    pub slots: BytePtr,
    /// A [`SlotHeader`] for each slot.
    pub headers: BytePtr,
    /// The last message that the receiver has released. On an eager lane, the next word counts the
    /// bytes that adapters have moved from or into the program's buffers.
    pub released: WordPtr,
    /// The region's last number when the receiver last ended a call. 0 without a region.
    pub drained: WordPtr,
    /// The [`ConnState`]s of all CTAs, side by side.
    pub state: BytePtr,
    /// A flag that lets the peer's time-sliced stream go on, or 0.
    pub wake_flag: WordPtr,
    pub stride: u32,
    pub peer: u32,
    /// From one slot to the next.
    pub slot_bytes: u32,
    /// A power of two.
    pub depth: u32,
    /// Equal exactly for equal divisions of the region.
    pub layout: u32,
    /// The bytes from the region's first header on that hold flags: headers and LL slots.
    pub flagged_bytes: u32,
    pub messages_per_pass: u32,
    /// The most of any FIFO in the region.
    pub region_messages_per_pass: u32,
    /// Among the region's FIFOs.
    pub index: u32,
    pub is_send: bool,
    /// Whether data has flags in it: LL packets or LL128 lines, as the plan's protocol says.
    pub is_ll: bool,
    /// Whether the proxy is at the other end.
    pub is_proxied: bool,
    pub padding: u8,
}

/// Each word has a value in its low half, and the low half of the message's number in its high half.
#[derive(Debug)]
#[repr(C)]
pub struct SlotHeader {
    /// The halves of its words. Only a call's first message has to bring it.
    pub signature: [AtomicU64; 6],
    /// Written last.
    pub bytes: AtomicU64,
    /// From either end's kernel to its proxy, which clears it: the bytes of an announced message
    /// above the [`TICKET_BITS`] of its ticket. It has no message number.
    pub announcement: AtomicU64,
}

/// What one end keeps in device memory between launches. It starts as zeros.
#[repr(C)]
pub struct ConnState {
    /// The last number used.
    pub count: u64,
    /// The count at which the sender last cleared the region's flags.
    pub cleared_at: u64,
    /// What the sender last read from `released`.
    pub credits: [u64; KEPT_CREDITS],
    /// Where sends or receives stand: the offset in a message, and that message's index.
    pub offset: u64,
    pub message: u32,
    /// How the sender last divided the region.
    pub layout: u32,
    /// The bytes of all announced messages that had a ticket.
    pub zero_copy_bytes: u64,
}

/// The sends to one peer, or the receives from it, which run in order.
#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Queue {
    /// The FIFOs of several CTAs, although any CTA may serve any of them.
    pub conn: DevConn,
    pub fifos: u32,
    /// FIFO `i` is served by the CTA that lies `i` after this one, cyclically.
    pub first_cta: u32,
    pub first_message: u32,
    pub end_message: u32,
}

/// What a queue carries of a send or a receive. Under GPUDirect, a large one is announced on its
/// peer's *eager lane*, and its data takes the *direct lane*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum Part {
    Whole,
    /// The signature, in an empty piece.
    Announcement,
    Data,
}

/// A send or a receive. Its pieces go to the queue's FIFOs in turn; an empty one has one piece.
#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Message {
    pub data: BytePtr,
    pub bytes: u64,
    pub signature: Signature,
    pub piece_bytes: u32,
    /// The byte that fills the buffer if the launch fails, or 0 for none.
    pub poison: u8,
    pub part: Part,
    /// Not 0 if an adapter uses an announced message's buffer, so that no queue has its data. The
    /// proxy finds the buffer's registration by it.
    pub ticket: u16,
}
