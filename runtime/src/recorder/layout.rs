//! The memory layout of the recorder page, which a rank and its agent share. A zeroed page
//! describes a rank that has not used the library.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::call_history::CallHistory;
use super::pace::PaceCounters;
use super::trace::TraceRing;
use crate::Signature;
use crate::types::signature::MOST_RANKS;

/// Further communicators work, but the agent does not see them.
const RECORDS: usize = 256;
/// This covers about as many calls as a GPU stream can queue.
pub(super) const RECENT_CALLS: usize = 1024;

#[repr(C)]
pub(super) struct Layout {
    /// One more than the highest record ever claimed, so that readers touch no other memory.
    pub(super) records_used: AtomicU32,
    /// The program's threads that have gone to sleep in a call and not yet returned from it.
    pub(super) blocked_threads: AtomicU32,
    pub(super) failure: SeqlockCell<2048>,
    pub(super) records: [Record; RECORDS],
    pub(super) trace: TraceRing,
    /// A bit for each rank of the job whose host the head has declared lost. The agent sets them.
    pub(super) lost: [AtomicU8; MOST_RANKS as usize / 8],
}

impl Layout {
    pub(super) fn used_records(&self) -> &[Record] {
        &self.records[..RECORDS.min(self.records_used.load(Acquire) as usize)]
    }
}

/// The state of one communicator.
#[repr(C, align(64))]
pub(super) struct Record {
    /// A `Phase`, or 0.
    pub(super) phase: AtomicU32,
    pub(super) rank: AtomicU32,
    pub(super) size: AtomicU32,
    pub(super) has_failed: AtomicU32,
    pub(super) id: AtomicU64,
    pub(super) entered: AtomicU64,
    pub(super) finished: AtomicU64,
    /// The number of sends and receives that have finished.
    pub(super) messages: AtomicU64,
    /// Counts the polls of the wait in `awaited` that found nothing.
    pub(super) idle_polls: AtomicU64,
    pub(super) pace: PaceCounters,
    pub(super) awaited: SeqlockCell<1024>,
    pub(super) call_history: CallHistory,
    recent: [[AtomicU64; 3]; RECENT_CALLS],
    /// The call number and the stream ID of each recent collective on a GPU.
    streams: [[AtomicU64; 2]; RECENT_CALLS],
}

impl Record {
    pub(super) fn remember(&self, signature: &Signature) {
        let [number, count, fields] = &self.recent[signature.number() as usize % RECENT_CALLS];
        // Readers check the number before and after the other words.
        number.store(0, Relaxed);
        count.store(signature.0[1], Release);
        fields.store(signature.0[2], Release);
        number.store(signature.number(), Release);
    }

    pub(super) fn remember_stream(&self, call: u64, name: u64) {
        let [number, stream] = &self.streams[call as usize % RECENT_CALLS];
        number.store(0, Relaxed);
        stream.store(name, Release);
        number.store(call, Release);
    }

    pub(super) fn stream_of(&self, call: u64) -> Option<u64> {
        let [number, stream] = &self.streams[call as usize % RECENT_CALLS];
        let (before, name) = (number.load(Acquire), stream.load(Acquire));
        (before == call && number.load(Relaxed) == call).then_some(name)
    }

    pub(super) fn forget_streams(&self) {
        self.streams.iter().for_each(|[number, _]| number.store(0, Relaxed));
    }

    pub(super) fn recall(&self, wanted: u64) -> Option<Signature> {
        let [number, count, fields] = &self.recent[wanted as usize % RECENT_CALLS];
        let words = [number.load(Acquire), count.load(Acquire), fields.load(Acquire)];
        let is_whole = words[0] == wanted && number.load(Relaxed) == wanted;
        (wanted > 0 && is_whole).then_some(Signature(words))
    }
}

/// A small serialised value that seldom changes, under a sequence lock. It has one writer at a
/// time.
#[repr(C)]
pub(super) struct SeqlockCell<const BYTES: usize> {
    /// The version is odd while a write is under way.
    version: AtomicU32,
    length: AtomicU32,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> SeqlockCell<BYTES> {
    /// Stores the value, or empties the cell if the value does not fit.
    pub(super) fn write(&self, value: &impl serde::Serialize) {
        let mut buffer = [0; BYTES];
        let bytes = postcard::to_slice(value, &mut buffer).unwrap_or_default();
        let version = self.version.load(Relaxed) | 1;
        self.version.store(version, Relaxed);
        self.length.store(bytes.len() as u32, Release);
        self.bytes.iter().zip(bytes).for_each(|(slot, byte)| slot.store(*byte, Release));
        self.version.store(version.wrapping_add(1), Release);
    }

    pub(super) fn read<T: serde::de::DeserializeOwned>(&self) -> Option<T> {
        let version = self.version.load(Acquire);
        let length = self.length.load(Acquire) as usize;
        let bytes: Vec<u8> = self.bytes.get(..length)?.iter().map(|it| it.load(Acquire)).collect();
        let is_whole = version.is_multiple_of(2) && self.version.load(Relaxed) == version;
        postcard::from_bytes(&bytes).ok().filter(|_| is_whole)
    }
}
