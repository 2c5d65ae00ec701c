//! What the host and the kernel share. `device/layout.h` is its twin.
//!
//! Addresses are those of the launching rank's GPU. The launches of one [`Team`] must not overlap.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU64;

pub use super::batch::{Batch, Parks};
use crate::{DataType, Operator};

pub const MAX_RANKS: usize = 64;
pub const MAX_LANES: u32 = 1024;
/// The rows that a block holds in registers on a direct path, and so the most ranks that one joins.
/// A row is a vector for each thread.
pub const CELLS: u32 = 8;
/// An absent place, FIFO, lane or peer.
pub const NONE: u32 = !0;
/// The bytes that a thread moves at once.
pub const VECTOR: u32 = 16;
pub const COUNTERS_BYTES: u32 = 48;
pub const OFFER_BYTES: u32 = 48;
/// One rank's signature, in another's mailbox.
pub const SIGNATURE_PACKETS_BYTES: u32 = 4 * VECTOR;
pub const PAIR_FLAGS_BYTES: u32 = 112;
/// The pieces that a FIFO for sends and receives holds.
pub const PAIR_DEPTH: u32 = 2;
/// A place is `buffer << PLACE_BITS | chunk`, with buffers numbered input, output, scratch.
pub const PLACE_BITS: u32 = 30;
pub const FERRY_BLOCKS: usize = 8;
pub const DOCK_DEPTH: usize = 32;
/// The allocations that a rank can share with a team at a time.
pub const LISTINGS: usize = 256;

/// Words that ranks must agree on. The first is the call's number, and never zero.
pub type Signature = [u64; 3];

/// A range of every rank's arena, with a part for each block.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Area {
    pub offset: u32,
    pub bytes_per_block: u32,
}

/// Those before `outbox` start as zeros.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Areas {
    pub counters: Area,
    /// Each rank's count of meetings.
    pub arrivals: Area,
    /// Two mailboxes that take turns, in place of a part for each block.
    pub signatures: Area,
    /// Where peers put the addresses of their registered buffers.
    pub offers: Area,
    /// Where peers put the packets of small calls.
    pub inbox: Area,
    pub plan_flags: Area,
    /// The FIFOs of plans with the low-latency wire format.
    pub plan_packets: Area,
    pub pair_flags: Area,
    /// Where peers read bulk data of the direct paths.
    pub outbox: Area,
    /// The FIFOs of plans with the bulk wire format.
    pub plan_slots: Area,
    pub scratch: Area,
    pub pair_slots: Area,
}

/// A communicator as one rank's kernel sees it. It lies at the start of that rank's arena.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Team {
    pub arenas: [u64; MAX_RANKS],
    pub status: u64,
    /// A [`Gate`] for each rank, or 0 where kernels wait by spinning.
    pub gates: u64,
    /// This rank's [`Listing`]s, or 0.
    pub listings: u64,
    pub rank: u32,
    pub ranks: u32,
    /// Set by a kernel that gave up, so that those after it return at once.
    pub broken: u32,
    /// The kernel's own, and zero between launches.
    pub blocks_left: u32,
    pub blocked_message: u32,
    pub pair_blocks: u32,
    /// Channels for sends and receives in each block: a power of two, at most its warps.
    pub pair_crews: u32,
    pub pair_slot_bytes: u32,
    pub areas: Areas,
    /// The kernel's own: this rank's input and output, as each rank addresses them.
    pub lent: [[u64; 2]; CELLS as usize],
}

/// Pinned memory through which the host and running kernels talk.
#[derive(Debug)]
#[repr(C)]
pub struct Status {
    /// Not zero to make every wait give up.
    pub abort: AtomicU64,
    /// The number of the last collective that block 0 finished. The host may clear it.
    pub finished: AtomicU64,
    /// Set when a block has finished its sends and receives. The host may clear it.
    pub messages_moved: AtomicU64,
    /// That of the last launch to finish, if it had one and was not followed.
    pub ticket: AtomicU64,
    /// Tickets whose launches have another right behind them: the first one's low half, and in the
    /// high half their number.
    pub followed: AtomicU64,
    /// The number of the last collective that block 0 ran without staging.
    pub last_zero_copy: AtomicU64,
    pub parked: Parked,
    pub mismatch: Mismatch,
    /// The call that waits for each rank: to enter a collective, for its data, to send and to
    /// receive. A wait rewrites its entry every few milliseconds, the number last.
    pub waits: [[[AtomicU64; 3]; MAX_RANKS]; 4],
}

/// Why the last launch left its call unfinished.
#[derive(Debug)]
#[repr(C)]
pub struct Parked {
    /// One of [`Parks`], written last.
    pub reason: AtomicU64,
    /// The other end of a blocked message.
    pub peer: AtomicU64,
    pub call: [AtomicU64; 3],
}

/// Where a rank's stream waits between launches, in host memory that the ranks share.
#[derive(Debug)]
#[repr(C)]
pub struct Gate {
    /// How often the rank has parked at a meeting.
    pub arrivals: AtomicU64,
    /// Each is 1 while open.
    pub to_meeting: AtomicU64,
    pub to_messages: AtomicU64,
}

/// An allocation that a rank shares, in host memory that the ranks share.
#[derive(Debug)]
#[repr(C, align(16))]
pub struct Listing {
    /// Where each rank has mapped it: the low and the high half, each under the stamp.
    pub addresses: [[AtomicU64; 2]; CELLS as usize],
    /// Different for each allocation that was ever listed here, and 0 for none.
    pub stamp: AtomicU64,
    /// For ranks of the owner's process.
    pub start: AtomicU64,
    pub handle: [AtomicU64; 8],
}

/// A buffer in a listed allocation.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Listed {
    pub listing: u32,
    /// 0 where peers need no such buffer.
    pub stamp: u32,
    pub offset: u64,
}

/// Pinned memory through which a thread of the host commands a ferrying launch.
#[repr(C)]
pub struct Dock {
    /// Set by the launch as it starts, and cleared by the host.
    pub job: AtomicU64,
    /// The transfers that each block has ever finished.
    pub done: [AtomicU64; FERRY_BLOCKS],
    pub queue: TransferQueue,
}

#[repr(C, align(128))]
pub struct TransferQueue {
    pub posted: AtomicU64,
    pub transfers: [UnsafeCell<Transfer>; DOCK_DEPTH],
}

/// Rows that lie `stride` bytes apart on the device, and side by side on the host.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Transfer {
    pub device: u64,
    pub host: u64,
    pub stride: u64,
    pub bytes: u32,
    pub rows: u32,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Direction {
    ToHost,
    ToDevice,
    /// Ends the launch.
    End,
}

#[derive(Debug)]
#[repr(C)]
pub struct Mismatch {
    /// Set last, once.
    pub ready: AtomicU64,
    /// The sender of a message, or [`NONE`] where every rank's signature is filled in.
    pub peer: AtomicU64,
    pub of_rank: [[AtomicU64; 3]; MAX_RANKS],
}

/// One end of a FIFO of a plan. Its index is that of its flag too.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fifo {
    pub peer: u32,
    /// The index of the other end, at the peer.
    pub far_index: u32,
    /// Where its slots start among a crew's, at the receiver.
    pub first_chunk: u32,
    /// The chunks in a slot.
    pub width: u32,
    pub messages_per_pass: u32,
}

/// The value is the message from FIFO `from`, or else `source`. It is combined with `operand`,
/// stored in `target` and sent into FIFO `to`, each unless [`NONE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Step {
    pub chunks: u32,
    pub source: u32,
    pub operand: u32,
    pub target: u32,
    pub from: u32,
    /// Which of the FIFO's messages in a pass it is.
    pub from_ordinal: u32,
    pub to: u32,
    pub to_ordinal: u32,
    /// It starts once all of these hold.
    pub first_dependency: u32,
    pub dependencies: u32,
    /// If over 1, the step only folds this many operands into its target, which lie so many chunks
    /// apart.
    pub operands: u32,
    pub operand_stride: u32,
}

/// That a lane has finished so many steps.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Dependency {
    pub lane: u32,
    pub steps: u32,
}

/// One rank's plan. The index of each lane's first step and the end, the FIFOs, the steps and the
/// dependencies follow.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Program {
    /// The size of all that, in `u32`s.
    pub words: u32,
    pub lanes: u32,
    pub fifos: u32,
    /// The slots in each FIFO.
    pub depth: u32,
    /// The most messages per pass in any rank's FIFO.
    pub most_messages: u32,
    pub chunks_per_block: u32,
    /// Zero where the rank has no such buffer.
    pub input_chunks: u32,
    pub output_chunks: u32,
    /// Where a staged pass keeps the buffers, in chunks of scratch.
    pub staged_input: u32,
    pub staged_output: u32,
    /// Whether the plan may read its output, or leave some of it alone.
    pub preloads_output: u32,
    /// What each crew has of the areas, alike on all ranks.
    pub scratch_chunks: u32,
    pub slot_chunks: u32,
    pub flags: u32,
    /// 1 for the low-latency wire format, else 0.
    pub packets: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Path {
    /// Only compares signatures.
    Greeting,
    /// One shot, with a vector of each block of data for each thread.
    Packets,
    OneShot,
    TwoShot,
    Plan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Scaling {
    None,
    /// `factor` holds the element.
    Immediate,
    /// `factor` is its address.
    Indirect,
}

/// What a rank gives on a direct path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Sends {
    Nothing,
    /// One block for everybody.
    Same,
    /// A block, or in two shots a share, for each rank.
    Each,
}

/// What a rank's output is made of on a direct path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Takes {
    Nothing,
    /// The reduction of a block from each rank.
    Fold,
    /// A block, or in two shots a share, from each rank.
    Each,
    Root,
}

/// One collective.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Work {
    pub input: u64,
    pub output: u64,
    pub bias: u64,
    pub factor: u64,
    /// In one block of data.
    pub bytes: u64,
    pub signature: Signature,
    pub program: u64,
    pub chunk_bytes: u64,
    /// Passes that end within this much of a chunk run on the caller's buffers.
    pub unstaged_bytes: u64,
    /// The input and the output, if the rank `offers` them.
    pub listed: [Listed; 2],
    /// Alike on all ranks. Each of these blocks must have something to do.
    pub blocks: u32,
    /// What an integer result is divided by, or 0.
    pub divisor: u32,
    /// The one round of a direct path to run, or [`NONE`] for all.
    pub round: u32,
    /// All ones where there is none.
    pub root: u16,
    /// A power of two, at most the warps of a block.
    pub crews: u16,
    /// The logarithm of the bytes in a crew's slice of a chunk, or in an outbox's slot: whole rows,
    /// and at most half of the cells where it is reduced.
    pub slice_shift: u8,
    pub path: Path,
    pub sends: Sends,
    pub takes: Takes,
    pub data_type: DataType,
    pub operator: Operator,
    pub scaling: Scaling,
    /// Whether whoever sends has a block for each rank.
    pub slot_each: bool,
    /// Whether peers may use the buffers directly, which must be whole, aligned vectors.
    pub offers: bool,
    /// False where more of the call follows in another work.
    pub ends_call: bool,
    pub unused: [u8; 6],
}

/// A send or a receive. A send to the rank itself comes right after its receive.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Message {
    pub data: u64,
    pub bytes: u64,
    pub signature: Signature,
    pub peer: u32,
    pub is_send: u32,
}

const _: () = {
    assert!(size_of::<Team>() == 792 && size_of::<Status>() == 7784);
    assert!(size_of::<Program>() == 60 && size_of::<Fifo>() == 20 && size_of::<Step>() == 48);
    assert!(size_of::<Work>() == 152 && size_of::<Message>() == 48);
    assert!(size_of::<Gate>() == 24 && size_of::<Listing>() == 208 && size_of::<Dock>() == 1536);
};
