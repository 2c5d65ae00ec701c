//! A communicator as one rank's kernel sees it, and the memory of the direct paths.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};

use super::{BytePtr, MAX_DIRECT_RANKS, MAX_ZERO_COPY_RANKS};

/// One rank's signature in another's mailbox: a packet for each word, and padding.
pub const MAILBOX_BYTES: u32 = 64;
/// The allocations that a rank can register with a communicator at a time.
pub const REG_ENTRIES: usize = 256;

/// It lies at the start of the rank's *arena*, the device memory that its peers map.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DevComm {
    /// The CTAs that have started and whose launch has not ended. A CTA adds itself and reads
    /// `is_aborted` in one atomic step, so the host can tell when the last one has left.
    pub running_ctas: u32,
    /// Set by the host. A CTA that starts afterwards touches none of the program's memory.
    pub is_aborted: u32,
    /// Its own address.
    pub arena: BytePtr,
    /// Every rank's arena, where the communicator has direct paths.
    pub arenas: [BytePtr; MAX_DIRECT_RANKS],
    /// The [`Status`](super::Status).
    pub status: BytePtr,
    /// A [`StreamWaitFlags`] for each rank, or 0 unless ranks are time-sliced on a GPU.
    pub wait_flags: BytePtr,
    /// This rank's [`RegEntry`]s, or 0.
    pub reg_entries: BytePtr,
    /// The [`Timings`](super::Timings), or 0 unless the job is traced.
    pub timings: BytePtr,
    pub rank: u32,
    pub ranks: u32,
    /// Set by a kernel that gave up, so that later ones do not start their calls.
    pub is_broken: u32,
    /// The rest is the kernel's own. These three are zero between launches. The second of each
    /// pair is for [`Task::ForkedMessages`](super::Task::ForkedMessages).
    pub ended_ctas: [u32; 2],
    /// A bit for each work of the launch that failed. The top one is for its messages.
    pub failed_works: [u32; 2],
    /// The launches that have been timed.
    pub timed_launches: u32,
    /// A message that a time-sliced launch left unfinished: its peer, and its index plus one.
    pub blocked_message: u64,
    pub areas: Areas,
    /// This rank's input and output, as each rank addresses them.
    pub peer_reg_addrs: [[BytePtr; 2]; MAX_ZERO_COPY_RANKS],
}

/// A range of every rank's arena, with a part for each CTA.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Area {
    pub offset: u32,
    pub bytes_per_cta: u32,
}

/// The memory of the direct paths.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Areas {
    pub counters: Area,
    /// How many barriers each rank has reached.
    pub arrivals: Area,
    /// Two sets of mailboxes that alternate, in place of a part for each CTA.
    pub signatures: Area,
    /// Where peers put the addresses of their registered buffers.
    pub reg_addrs: Area,
    /// Where peers put the packets of small calls.
    pub ll_buf: Area,
    /// Where larger calls stage their data.
    pub staging_buf: Area,
}

/// What one CTA has done on the direct paths. They never restart, so a launch can be replayed.
#[repr(C)]
pub struct Counters {
    pub calls: u64,
    pub barriers: u64,
    pub ll_calls: u64,
}

/// What a CTA tells a peer's about its registered buffers.
#[repr(C)]
pub struct RegAddrs {
    /// The barrier that comes next, written last. Zero withdraws the addresses.
    pub barrier: u64,
    pub count: u64,
    pub fields: u64,
    /// As the reader addresses them.
    pub input: BytePtr,
    pub output: BytePtr,
    /// In a rank's own entry: whether all peers have mapped its buffers, as CTA 0 has found.
    pub lookup: u64,
}

/// What a time-sliced rank's stream waits for between launches, in host memory that ranks share.
#[derive(Debug)]
#[repr(C)]
pub struct StreamWaitFlags {
    /// How many launches of the rank have ended at a barrier.
    pub arrivals: AtomicU64,
    /// Each is 1 while the stream may go on.
    pub after_barrier: AtomicU64,
    pub after_messages: AtomicU64,
}

/// A registered allocation, in host memory that the ranks share. It is aligned to a vector.
#[derive(Debug)]
#[repr(C)]
pub struct RegEntry {
    /// Where each rank has mapped it: the low and the high half, each under the generation.
    pub addresses: [[AtomicU64; 2]; MAX_ZERO_COPY_RANKS],
    /// Different for each allocation that was ever entered here, and 0 for none.
    pub generation: AtomicU64,
    pub padding: u64,
}

/// A buffer in a registered allocation.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RegRef {
    pub entry: u32,
    /// 0 where peers need no such buffer.
    pub generation: u32,
    pub offset: u64,
}
