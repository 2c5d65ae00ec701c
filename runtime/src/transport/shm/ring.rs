//! The lock-free protocol of one direction of a shared-memory connection.
//!
//! The sender fills the next envelope and then stores its number, so the receiver polls a single
//! cache line, which also holds a tiny message. Larger messages lie in a circular data area, each
//! in one piece; both sides compute the same offsets from the sizes. The receiver counts the
//! messages that it has released, and the sender reads that count only when it seems to be out of
//! room.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::Signature;
use crate::base::lock_free::{AtomicU64, Guarded, RING_BYTES, RING_MESSAGES};

const LINE: usize = 64;
const ENVELOPES: usize = RING_MESSAGES;
pub(crate) const DATA_BYTES: usize = RING_BYTES;
const INLINE_BYTES: usize = 32;

/// Returns the largest size at which `depth` messages always fit. It allows for one more, since
/// skipping the end of the data area wastes less than one message.
pub(crate) fn largest_message(depth: usize) -> usize {
    if depth > ENVELOPES { 0 } else { DATA_BYTES / (depth.max(1) + 1) / LINE * LINE }
}

/// Valid when zeroed.
#[repr(C, align(128))]
pub(super) struct Ring {
    envelopes: [Envelope; ENVELOPES],
    data: UnsafeCell<[u8; DATA_BYTES]>,
    released: AtomicU64,
}

#[repr(C, align(64))]
struct Envelope {
    /// Counts from 1. Storing it publishes the rest, and the message's part of the data area.
    number: AtomicU64,
    signature: Guarded<Signature>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
}

/// Where the next message goes.
#[derive(Clone, Copy, Default)]
struct Cursor {
    /// How many times both sides halve the data area, for a connection that should take less
    /// memory.
    halvings: u32,
    messages: u64,
    /// Bytes of the data area passed so far, on all laps.
    position: u64,
}

impl Cursor {
    /// The address of a message of this size, and the cursor after it.
    fn place(self, ring: &Ring, bytes: usize) -> (*mut u8, Self) {
        let messages = self.messages + 1;
        if bytes <= INLINE_BYTES {
            return (self.envelope(ring).inline.get().cast(), Self { messages, ..self });
        }
        let length = bytes.next_multiple_of(LINE);
        let offset = self.position as usize % self.lap();
        let skipped = if offset + length > self.lap() { self.lap() - offset } else { 0 };
        let start = ring.data.get().cast::<u8>().wrapping_add((offset + skipped) % self.lap());
        (start, Self { messages, position: self.position + (skipped + length) as u64, ..self })
    }

    fn lap(self) -> usize {
        DATA_BYTES >> self.halvings
    }

    fn envelope(self, ring: &Ring) -> &Envelope {
        &ring.envelopes[self.messages as usize % ENVELOPES]
    }
}

/// Ends that use `DATA_BYTES >> halvings` of the data area. The rest is never touched.
pub(super) fn ends(halvings: u32) -> (Sender, Receiver) {
    let cursor = Cursor { halvings, ..Cursor::default() };
    (Sender { cursor, outstanding: VecDeque::new() }, Receiver { cursor })
}

pub(super) struct Sender {
    cursor: Cursor,
    /// The cursor before each message that is not known to be released.
    outstanding: VecDeque<Cursor>,
}

impl Sender {
    pub(super) fn reserve(&mut self, ring: &Ring, bytes: usize) -> Option<*mut u8> {
        let (start, after) = self.cursor.place(ring, bytes);
        if !self.has_room(after) {
            let released = ring.released.load(Acquire);
            while self.outstanding.pop_front_if(|oldest| oldest.messages < released).is_some() {}
        }
        self.has_room(after).then_some(start)
    }

    /// Follows a successful `reserve` of the same size.
    pub(super) fn commit(&mut self, ring: &Ring, signature: &Signature, bytes: usize) {
        let envelope = self.cursor.envelope(ring);
        // SAFETY: `reserve` saw this envelope released, and its new number is not stored yet.
        unsafe { envelope.signature.write(*signature) };
        self.outstanding.push_back(self.cursor);
        self.cursor = self.cursor.place(ring, bytes).1;
        envelope.number.store(self.cursor.messages, Release);
    }

    fn has_room(&self, after: Cursor) -> bool {
        self.outstanding.front().is_none_or(|oldest| {
            after.messages - oldest.messages <= ENVELOPES as u64
                && after.position - oldest.position <= after.lap() as u64
        })
    }
}

pub(super) struct Receiver {
    cursor: Cursor,
}

impl Receiver {
    /// Returns the next message, if it has arrived. Its address is right only if the signature is
    /// the expected one, which implies the size.
    pub(super) fn peek(&self, ring: &Ring, bytes: usize) -> Option<(Signature, *const u8)> {
        let envelope = self.cursor.envelope(ring);
        (envelope.number.load(Acquire) == self.cursor.messages + 1).then(|| {
            // SAFETY: the sender leaves a published envelope alone until it is released.
            let signature = unsafe { envelope.signature.read() };
            (signature, self.cursor.place(ring, bytes).0.cast_const())
        })
    }

    pub(super) fn release(&mut self, ring: &Ring, bytes: usize) {
        self.cursor = self.cursor.place(ring, bytes).1;
        ring.released.store(self.cursor.messages, Release);
    }
}
