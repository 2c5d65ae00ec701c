//! The extra records for a communicator of NCCL or RCCL under `--runtime watch`. Those libraries do
//! not compare calls, so the head does, from these.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use serde::{Deserialize, Serialize};

use super::layout::Record;
use crate::Signature;

pub const PEER_SLOTS: usize = 32;
/// A snapshot includes the latest call whose number is a multiple of this, so that ranks that were
/// read at different moments have a call in common.
const MILESTONE: u64 = 512;

/// The calls of an interposed communicator. It is not known which of them have finished.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Some of the latest collectives, oldest first.
    pub collectives: Vec<Signature>,
    pub messages: Vec<Messages>,
    /// False if `messages` leaves some peers out.
    pub has_all_peers: bool,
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
    hides_peers: AtomicBool,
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

    pub(super) fn clear(&self) {
        if self.is_open.swap(false, Relaxed) {
            self.hides_peers.store(false, Relaxed);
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
        let numbers = milestone.into_iter().chain(first..=entered);
        let used = call_history.slots.iter().take_while(|slot| slot.version.load(Relaxed) > 0);
        let slots: Vec<Option<Messages>> = used.map(Slot::read).collect();
        Some(Self {
            collectives: numbers.filter_map(|number| record.recall(number)).collect(),
            has_all_peers: !slots.contains(&None) && !call_history.hides_peers.load(Acquire),
            messages: slots.into_iter().flatten().collect(),
        })
    }

    /// Returns the last messages exchanged with `peer`, or `None` if the snapshot left that peer
    /// out.
    pub fn messages_with(&self, peer: u32) -> Option<Messages> {
        let none = self.has_all_peers.then(|| Messages { peer, ..Messages::default() });
        self.messages.iter().copied().find(|it| it.peer == peer).or(none)
    }
}
