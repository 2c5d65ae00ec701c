//! The sending half of a [`NetConnection`](super::NetConnection): a ring for the messages that are
//! copied, and the list of the callers' buffers that the adapter still reads.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::lane::{Lane, fragments};
use super::{DIRECT_FRAGMENT, HEADER, Header, Protocol};
use crate::Signature;
use crate::base::lock_free::RING_MESSAGES;
use crate::base::os::registered::HostRegion;
use crate::transport::net::NetMemory;
use crate::transport::shm::ring::DATA_BYTES;

const LINE: usize = 64;
/// The data of a full ring, and its headers.
pub(super) const RING_BYTES: usize = DATA_BYTES + 8192;

pub(super) struct Outgoing {
    pub eager: Lane,
    pub direct: Lane,
    memory: Arc<NetMemory>,
    slot_bytes: usize,
    /// The bytes of the ring passed so far, on all laps.
    position: usize,
    /// The `position` at which each fragment of the eager lane that is in flight begins.
    on_the_way: VecDeque<usize>,
    zero_copy_sends: Vec<ZeroCopySend>,
}

/// A message that the adapter reads from the caller's buffer.
struct ZeroCopySend {
    addresses: Range<usize>,
    is_direct: bool,
    /// It has ended once this many fragments of its lane have.
    end: usize,
}

impl Outgoing {
    /// `memory` is registered with the eager lane, and has at least [`RING_BYTES`].
    pub fn new(eager: Lane, direct: Lane, memory: Arc<NetMemory>, slot_bytes: usize) -> Self {
        let (on_the_way, zero_copy_sends) = Default::default();
        Self { eager, direct, memory, slot_bytes, position: 0, on_the_way, zero_copy_sends }
    }

    /// Returns the position of the next message, which lies in one piece.
    fn place(&self, bytes: usize) -> usize {
        let fits = self.position % RING_BYTES + HEADER + bytes <= RING_BYTES;
        if fits { self.position } else { self.position.next_multiple_of(RING_BYTES) }
    }

    pub fn reserve(&self, bytes: usize) -> Option<*mut u8> {
        let start = self.place(bytes);
        let has_room = self
            .on_the_way
            .front()
            .is_none_or(|oldest| start + HEADER + bytes - oldest <= RING_BYTES);
        has_room.then(|| self.memory.mapping.at::<u8>(start % RING_BYTES).wrapping_add(HEADER))
    }

    /// Follows a successful `reserve` of the same size.
    pub fn commit(&mut self, signature: &Signature, protocol: Protocol, bytes: usize) {
        let start = self.place(bytes);
        let header = Header { signature: *signature, protocol: protocol as u64 };
        // SAFETY: `reserve` found this aligned part of the ring free of fragments in flight.
        unsafe { self.memory.mapping.at::<Header>(start % RING_BYTES).write(header) };
        for fragment in fragments(start..start + HEADER + bytes, self.slot_bytes) {
            let offset = fragment.start % RING_BYTES;
            // SAFETY: `reserve` gives out no part of a fragment that is on its way.
            unsafe { self.eager.post(offset..offset + fragment.len()) };
            self.on_the_way.push_back(fragment.start);
        }
        self.position = (start + HEADER + bytes).next_multiple_of(LINE);
    }

    pub fn lane(&mut self, protocol: Protocol) -> &mut Lane {
        if protocol == Protocol::Rendezvous { &mut self.direct } else { &mut self.eager }
    }

    pub fn has_room_for_zero_copy(&self) -> bool {
        self.zero_copy_sends.len() < RING_MESSAGES && self.reserve(0).is_some()
    }

    /// Follows a true [`Self::has_room_for_zero_copy`].
    ///
    /// # Safety
    /// `addresses` lie in `region`, and stay valid and unchanged while [`Self::reads`] them.
    pub unsafe fn send_zero_copy(
        &mut self,
        signature: &Signature,
        protocol: Protocol,
        region: &Arc<HostRegion>,
        addresses: Range<usize>,
    ) {
        self.commit(signature, protocol, 0);
        let is_direct = protocol == Protocol::Rendezvous;
        let fragment = if is_direct { DIRECT_FRAGMENT } else { self.slot_bytes };
        let lane = self.lane(protocol);
        // SAFETY: `reads` is true of the addresses until these requests have ended.
        unsafe { lane.post_in(region, addresses.clone(), fragment) };
        let end = lane.posted;
        self.zero_copy_sends.push(ZeroCopySend { addresses, is_direct, end });
        // These fragments hold no part of the ring that lies before the next message.
        self.on_the_way.resize(self.eager.posted - self.eager.ended, self.position);
    }

    /// Whether the adapter may still read any of the addresses.
    pub fn reads(&self, addresses: &Range<usize>) -> bool {
        let mut open = self.zero_copy_sends.iter().map(|it| &it.addresses);
        open.any(|it| it.start < addresses.end && addresses.start < it.end)
    }

    /// Returns whether all fragments have gone.
    pub fn flush(&mut self) -> io::Result<bool> {
        let before = self.eager.ended;
        let has_gone = self.eager.reach(self.eager.posted);
        self.on_the_way.drain(..self.eager.ended - before);
        let has_gone = has_gone? & self.direct.reach(self.direct.posted)?;
        let ended = [self.eager.ended, self.direct.ended];
        self.zero_copy_sends.retain(|it| ended[usize::from(it.is_direct)] < it.end);
        Ok(has_gone)
    }
}
