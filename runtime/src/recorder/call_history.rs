//! The extra records for a communicator of NCCL or RCCL that the profiler plug-in or
//! `--runtime watch` observes. Those libraries do not compare calls, so the head does, from these.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use serde::{Deserialize, Serialize};

use super::layout::Record;
use crate::Signature;

pub const PEER_SLOTS: usize = 32;
/// A snapshot includes the latest call whose number is a multiple of this, so that ranks that were
/// read at different moments have a call in common.
const MILESTONE: u64 = 512;

/// The calls that a vendor's communicator has been given.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Some of the latest collectives, oldest first.
    pub collectives: Vec<Signature>,
    pub messages: Vec<Messages>,
    /// False if `messages` leaves some peers out.
    pub has_all_peers: bool,
    /// Some calls may be missing or counted twice, so a difference from other ranks proves nothing.
    pub has_lost_calls: bool,
    /// How far the GPU has got. Only the profiler plug-in can tell.
    pub kernels: Option<KernelProgress>,
}

/// The numbers of collectives, or 0 for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelProgress {
    pub started: u64,
    /// The kernels of this collective and all earlier ones have ended.
    pub finished: u64,
}

/// The last send to a peer and the last receive from it. Number 0 means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Messages {
    /// The peer's rank in the communicator.
    pub peer: u32,
    pub sent: Signature,
    pub received: Signature,
}

#[repr(C)]
pub struct CallHistory {
    is_open: AtomicBool,
    is_profiled: AtomicBool,
    has_lost_calls: AtomicBool,
    hides_peers: AtomicBool,
    kernel_started: AtomicU64,
    kernel_finished: AtomicU64,
    slots: [Slot; PEER_SLOTS],
}

#[repr(C)]
struct Slot {
    /// A sequence lock: 0 while the slot is unused, and odd while it is being written.
    version: AtomicU64,
    words: [AtomicU64; 7],
}

impl CallHistory {
    /// Marks the communicator as interposed.
    pub fn open(&self) {
        self.is_open.store(true, Relaxed);
    }

    /// Marks the communicator as observed by the profiler plug-in.
    pub fn open_profiled(&self) {
        self.is_profiled.store(true, Relaxed);
        self.open();
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Records that calls may be missing. It must be called before a later call is recorded.
    pub fn note_lost_call(&self) {
        self.has_lost_calls.store(true, Release);
    }

    pub fn write_kernels(&self, progress: KernelProgress) {
        self.kernel_started.store(progress.started, Relaxed);
        self.kernel_finished.store(progress.finished, Relaxed);
    }

    fn kernels(&self) -> Option<KernelProgress> {
        self.is_profiled.load(Relaxed).then(|| KernelProgress {
            started: self.kernel_started.load(Relaxed),
            finished: self.kernel_finished.load(Relaxed),
        })
    }

    pub(super) fn clear(&self) {
        if self.is_open.swap(false, Relaxed) {
            for flag in [&self.is_profiled, &self.has_lost_calls, &self.hides_peers] {
                flag.store(false, Relaxed);
            }
            self.write_kernels(KernelProgress::default());
            self.slots.iter().for_each(|slot| slot.version.store(0, Relaxed));
        }
    }

    /// Records that not every peer has a slot. It must be called before a peer loses its slot.
    pub fn note_hidden_peer(&self) {
        self.hides_peers.store(true, Release);
    }

    /// Writes a slot. Only one thread may call it at a time.
    pub fn write_slot(&self, slot: usize, messages: &Messages) {
        let Messages { peer, sent: Signature([a, b, c]), received: Signature([d, e, f]) } =
            *messages;
        let Slot { version, words } = &self.slots[slot];
        let before = version.load(Relaxed);
        version.store(before + 1, Relaxed);
        for (cell, word) in words.iter().zip([peer.into(), a, b, c, d, e, f]) {
            cell.store(word, Release);
        }
        version.store(before + 2, Release);
    }
}

impl Slot {
    /// Returns `None` if the slot is being written.
    fn read(&self) -> Option<Messages> {
        let version = self.version.load(Acquire);
        let [peer, a, b, c, d, e, f] = self.words.each_ref().map(|it| it.load(Acquire));
        let (sent, received) = (Signature([a, b, c]), Signature([d, e, f]));
        let is_whole = version.is_multiple_of(2) && self.version.load(Relaxed) == version;
        is_whole.then_some(Messages { peer: peer as u32, sent, received })
    }
}

impl History {
    /// Reads up to `calls` collectives, the last being number `entered`. Returns `None` unless the
    /// communicator is interposed.
    pub(super) fn read(record: &Record, entered: u64, calls: u64) -> Option<Self> {
        let call_history = Some(&record.call_history).filter(|it| it.is_open.load(Relaxed))?;
        let first = entered.saturating_sub(calls) + 1;
        let milestone = Some(entered - entered % MILESTONE).filter(|&it| it < first);
        // The GPU may be far behind, and a stall is named after the call that it is in.
        let kernels = call_history.kernels();
        let on_gpu = kernels.map(|it| it.finished.saturating_add(1));
        let mut older: Vec<u64> = milestone.into_iter().chain(on_gpu).collect();
        older.retain(|&it| it < first);
        older.sort_unstable();
        older.dedup();
        let numbers = older.into_iter().chain(first..=entered);
        let used = call_history.slots.iter().take_while(|slot| slot.version.load(Relaxed) > 0);
        let slots: Vec<Option<Messages>> = used.map(Slot::read).collect();
        Some(Self {
            collectives: numbers.filter_map(|number| record.recall(number)).collect(),
            has_all_peers: !slots.contains(&None) && !call_history.hides_peers.load(Acquire),
            messages: slots.into_iter().flatten().collect(),
            has_lost_calls: call_history.has_lost_calls.load(Acquire),
            kernels,
        })
    }

    /// Returns the oldest collective whose kernel is running.
    pub fn running(&self) -> Option<Signature> {
        let kernels = self.kernels.filter(|it| it.started > it.finished)?;
        self.collectives.iter().copied().find(|it| it.number() > kernels.finished)
    }

    /// Returns the last messages exchanged with `peer`, or `None` if the snapshot left that peer
    /// out.
    pub fn messages_with(&self, peer: u32) -> Option<Messages> {
        let none = self.has_all_peers.then(|| Messages { peer, ..Messages::default() });
        self.messages.iter().copied().find(|it| it.peer == peer).or(none)
    }
}
