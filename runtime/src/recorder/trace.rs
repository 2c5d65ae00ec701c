//! A ring of timed events, which a rank fills only if its agent has asked for a trace.
//!
//! A rank never waits for the agent: if it gets a whole ring ahead, the oldest events are lost.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Signature;

const SLOTS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// The time since 1970, by the clock of the rank's host.
    pub nanoseconds: u64,
    pub communicator: u64,
    pub step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Joining,
    Ready,
    Entered(Signature),
    /// The kernel of the collective with this number has begun.
    Started(u64),
    /// The collectives up to this number have finished.
    Finished(u64),
    /// A message to or from this rank of the communicator has begun.
    Sending(u32, Signature),
    Receiving(u32, Signature),
    /// All sends and receives have finished.
    Delivered,
    /// A call on rcx's own kernel was made. One of the next two steps ends it.
    Enqueued(GpuCall),
    /// The call is in a graph, and so may run any number of times.
    Captured(GpuCall),
    /// The kernels of the call's group have ended, after so many nanoseconds.
    Ran(GpuCall, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuCall {
    Collective(Signature),
    /// With the peer's rank in the communicator.
    Send(u32, Signature),
    Receive(u32, Signature),
}

impl GpuCall {
    /// The first word fills the bits that a step's kind leaves free.
    fn to_words(self) -> (u64, Signature) {
        match self {
            Self::Collective(call) => (0, call),
            Self::Send(peer, call) => (u64::from(peer) << 32 | 1 << 8, call),
            Self::Receive(peer, call) => (u64::from(peer) << 32 | 2 << 8, call),
        }
    }

    fn from_words(word: u64, call: Signature) -> Self {
        match (word >> 8) as u8 {
            0 => Self::Collective(call),
            1 => Self::Send((word >> 32) as u32, call),
            _ => Self::Receive((word >> 32) as u32, call),
        }
    }
}

/// Adds one communicator's events to the ring, from any thread.
#[derive(Clone, Copy)]
pub(crate) struct Tracer {
    pub(super) ring: &'static TraceRing,
    pub(super) communicator: u64,
}

impl Tracer {
    /// Adds events that all happened `age` ago.
    #[cold]
    pub(crate) fn push(&self, steps: impl IntoIterator<Item = Step>, age: Duration) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let time = now.saturating_sub(age).as_nanos() as u64;
        steps.into_iter().for_each(|step| self.ring.push(time, self.communicator, step));
    }

    /// Counts events that were lost before they reached the ring.
    pub(crate) fn note_lost(&self, count: u64) {
        self.ring.lost_elsewhere.fetch_add(count, Relaxed);
    }
}

#[repr(C)]
pub(super) struct TraceRing {
    pub(super) is_wanted: AtomicBool,
    written: AtomicU64,
    lost_elsewhere: AtomicU64,
    slots: [Slot; SLOTS],
}

#[repr(C)]
struct Slot {
    /// The event's index plus one, or 0 while it is being written.
    version: AtomicU64,
    words: [AtomicU64; 7],
}

impl TraceRing {
    fn push(&self, time: u64, communicator: u64, step: Step) {
        let on_gpu = |kind: u64, call: GpuCall, value| {
            let (word, signature) = call.to_words();
            (kind | word, value, signature)
        };
        let (kind, value, Signature([a, b, c])) = match step {
            Step::Joining => (0, 0, Signature::default()),
            Step::Ready => (1, 0, Signature::default()),
            Step::Entered(call) => (2, 0, call),
            Step::Finished(number) => (3, number, Signature::default()),
            Step::Sending(peer, call) => (4, peer.into(), call),
            Step::Receiving(peer, call) => (5, peer.into(), call),
            Step::Started(number) => (6, number, Signature::default()),
            Step::Delivered => (7, 0, Signature::default()),
            Step::Enqueued(call) => on_gpu(8, call, 0),
            Step::Captured(call) => on_gpu(9, call, 0),
            Step::Ran(call, nanoseconds) => on_gpu(10, call, nanoseconds),
        };
        let index = self.written.fetch_add(1, Relaxed);
        let slot = &self.slots[index as usize % SLOTS];
        slot.version.store(0, Relaxed);
        for (cell, word) in slot.words.iter().zip([time, communicator, kind, value, a, b, c]) {
            cell.store(word, Release);
        }
        slot.version.store(index + 1, Release);
    }

    /// Returns the events from index `next` on and the number that were lost, and advances `next`.
    pub(super) fn read(&self, next: &mut u64) -> (Vec<Event>, u64) {
        let (first, written) = (*next, self.written.load(Acquire));
        let mut events = Vec::new();
        *next = first.max(written.saturating_sub(SLOTS as u64));
        while *next < written {
            match self.event(*next) {
                Some(event) => events.push(event),
                None if self.written.load(Acquire) > *next + SLOTS as u64 => {}
                // The slot is still being written.
                None => break,
            }
            *next += 1;
        }
        let lost = *next - first - events.len() as u64;
        (events, lost + self.lost_elsewhere.swap(0, Relaxed))
    }

    fn event(&self, index: u64) -> Option<Event> {
        let slot = &self.slots[index as usize % SLOTS];
        let before = slot.version.load(Acquire);
        let [nanoseconds, communicator, kind, value, call @ ..] =
            slot.words.each_ref().map(|it| it.load(Acquire));
        let on_gpu = GpuCall::from_words(kind, Signature(call));
        let step = match kind as u8 {
            0 => Step::Joining,
            1 => Step::Ready,
            2 => Step::Entered(Signature(call)),
            3 => Step::Finished(value),
            4 => Step::Sending(value as u32, Signature(call)),
            5 => Step::Receiving(value as u32, Signature(call)),
            6 => Step::Started(value),
            7 => Step::Delivered,
            8 => Step::Enqueued(on_gpu),
            9 => Step::Captured(on_gpu),
            _ => Step::Ran(on_gpu, value),
        };
        let is_whole = before == index + 1 && slot.version.load(Relaxed) == before;
        is_whole.then_some(Event { nanoseconds, communicator, step })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Page;
    use super::*;

    #[test]
    fn a_reader_that_falls_behind_gets_the_newest_events_and_a_count_of_the_rest() {
        let page = Page::create().unwrap();
        let (ring, mut next) = (&page.mapping.layout().trace, 0);
        (0..SLOTS as u64 + 5).for_each(|number| ring.push(0, 7, Step::Finished(number)));
        let (events, lost) = ring.read(&mut next);
        assert_eq!((events.len(), lost, events[0].step), (SLOTS, 5, Step::Finished(5)));
        assert_eq!(ring.read(&mut next), (vec![], 0));
    }
}
