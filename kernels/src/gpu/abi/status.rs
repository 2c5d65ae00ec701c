//! The pinned memory through which the host and running kernels talk.

use std::sync::atomic::AtomicU64;

/// Waits are reported in this many places for each [`Awaits`], by the peer's rank modulo this.
pub const WAIT_SLOTS: usize = 64;
pub const TIMING_SLOTS: usize = 16384;

#[derive(Debug)]
#[repr(C)]
pub struct Status {
    /// The host sets it to make every wait give up.
    pub abort: AtomicU64,
    /// The number of the last collective that CTA 0 finished. The host may clear it.
    pub finished: AtomicU64,
    /// Set when messages have finished, or a reported wait has ended. The host may clear it.
    pub has_progressed: AtomicU64,
    /// The number of the last launch to end, unless it has none or left this to the next launch.
    pub launch_seq: AtomicU64,
    /// The launches that have another right behind them: the low half of the first one's number,
    /// and in the high half how many they are.
    pub followed: AtomicU64,
    /// The number of the last collective that CTA 0 ran without staging.
    pub last_zero_copy: AtomicU64,
    /// The [`Suspends`](super::Suspends) of the last launch if it left its call unfinished. It is
    /// written after `suspended`, whose peer counts only for a message.
    pub suspend_reason: AtomicU64,
    pub suspended: Wait,
    pub mismatch: Mismatch,
    /// By [`Awaits`]. A long wait rewrites its entry every few milliseconds.
    pub waits: [[Wait; WAIT_SLOTS]; 4],
}

#[repr(u8)]
pub enum Awaits {
    /// The peer has not entered the collective.
    Entry,
    Data,
    Sender,
    Receiver,
}

#[derive(Debug)]
#[repr(C)]
pub struct Wait {
    /// The signature, whose number is written last.
    pub call: [AtomicU64; 3],
    pub peer: AtomicU64,
}

#[derive(Debug)]
#[repr(C)]
pub struct Mismatch {
    /// Set last, once.
    pub is_ready: AtomicU64,
    pub peer: AtomicU64,
    pub ours: [AtomicU64; 3],
    pub theirs: [AtomicU64; 3],
}

/// A ring with an entry for each timed launch. A launch never waits for the host to read it.
#[derive(Debug)]
#[repr(C)]
pub struct Timings {
    pub slots: [Timing; TIMING_SLOTS],
}

#[derive(Debug)]
#[repr(C)]
pub struct Timing {
    /// The low half counts the timed launches from 1. The high half is 1 once the rest is written.
    pub version: AtomicU64,
    pub group: AtomicU64,
    /// By the GPU's timer.
    pub started: AtomicU64,
    pub ended: AtomicU64,
}
