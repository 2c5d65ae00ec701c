//! The receiving half of a [`NetConnection`](super::NetConnection): the slots of the eager lane,
//! and the message that is arriving on the direct lane.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::lane::{Lane, fragments};
use super::{DIRECT_FRAGMENT, HEADER, Header, Protocol};
use crate::base::os::SharedMemory;
use crate::base::os::registered::HostRegion;
use crate::transport::net::NetMemory;
use crate::transport::shm::ring::DATA_BYTES;

/// All slots together.
pub(super) const SLOTS_BYTES: usize = 2 * DATA_BYTES;
/// No message that is read where it has arrived is larger.
pub(super) const LARGEST_PEEK: usize = DATA_BYTES / 2;
const STAGED_FRAGMENTS: usize = LARGEST_PEEK / DIRECT_FRAGMENT;

pub(super) struct Incoming {
    pub eager: Lane,
    pub direct: Lane,
    /// The slots, and then their start once more, so that a message that wraps is contiguous.
    memory: Arc<NetMemory>,
    slot_bytes: usize,
    /// Counts of the fragments that earlier messages took in each lane.
    released: usize,
    released_direct: usize,
    /// The slots that the next message takes, once it has arrived.
    held: usize,
    /// Where a rendezvous lands if it cannot land in its target. Most connections never need it.
    staging: Option<Arc<NetMemory>>,
    /// Whether the direct lane's open requests name the caller's buffer.
    pub is_zero_copy: bool,
    /// The fragments of the next message that have been copied out of `staging`.
    copied: usize,
}

impl Incoming {
    /// `memory` is registered with the eager lane.
    pub fn new(eager: Lane, direct: Lane, memory: Arc<NetMemory>, slot_bytes: usize) -> Self {
        let mut this = Self {
            eager,
            direct,
            memory,
            slot_bytes,
            released: 0,
            released_direct: 0,
            held: SLOTS_BYTES / slot_bytes,
            staging: None,
            is_zero_copy: false,
            copied: 0,
        };
        this.post_slots();
        this
    }

    fn offset(&self, fragment: usize) -> usize {
        fragment * self.slot_bytes % SLOTS_BYTES
    }

    fn post_slots(&mut self) {
        for _ in 0..std::mem::take(&mut self.held) {
            let offset = self.offset(self.eager.posted);
            // SAFETY: the slot's earlier fragment is released, and nothing reads the slot until
            // this one has arrived.
            unsafe { self.eager.post(offset..offset + self.slot_bytes) };
        }
    }

    /// Returns the next message's header, once it is here.
    pub fn header(&mut self) -> io::Result<Option<Header>> {
        let has_arrived = self.eager.reach(self.released + 1)?;
        let start = self.memory.mapping.at::<Header>(self.offset(self.released));
        // SAFETY: the fragment has arrived and is not released, so no request writes its slot. The
        // slot is aligned, and any bits are a header.
        Ok(has_arrived.then(|| unsafe { start.read() }))
    }

    /// Returns the next message, whose header is here, once all its `bytes` are.
    pub fn peek(&mut self, protocol: Protocol, bytes: usize) -> io::Result<Option<*const u8>> {
        assert!(bytes <= LARGEST_PEEK);
        if protocol == Protocol::Rendezvous {
            let start = self.stage(bytes)?;
            return Ok(self.has_all_direct()?.then_some(start));
        }
        let skipped = if protocol == Protocol::Copied { HEADER } else { self.slot_bytes };
        self.held = (skipped + bytes).div_ceil(self.slot_bytes);
        let offset = (self.offset(self.released) + skipped) % SLOTS_BYTES;
        let start = self.memory.mapping.at::<u8>(offset).cast_const();
        Ok(self.eager.reach(self.released + self.held)?.then_some(start))
    }

    /// Follows the arrival of a whole message.
    pub fn release(&mut self) {
        (self.released, self.released_direct) = (self.released + self.held, self.direct.posted);
        (self.is_zero_copy, self.copied) = (false, 0);
        self.post_slots();
    }

    pub fn has_begun_rendezvous(&self) -> bool {
        self.direct.posted > self.released_direct
    }

    /// Begins a rendezvous whose message lands in its target.
    ///
    /// # Safety
    /// `target` lies in `region`, and is valid and reserved for the message while `is_zero_copy`.
    pub unsafe fn begin_zero_copy(&mut self, region: &Arc<HostRegion>, target: Range<usize>) {
        self.is_zero_copy = true;
        // SAFETY: `is_zero_copy` stays true until the requests have ended.
        unsafe { self.direct.post_in(region, target, DIRECT_FRAGMENT) };
    }

    /// Works on a rendezvous, and returns whether its message is in `target`.
    ///
    /// # Safety
    /// `target` is valid for writing `bytes`.
    pub unsafe fn receive(&mut self, target: *mut u8, bytes: usize) -> io::Result<bool> {
        while !self.is_zero_copy && self.copied * DIRECT_FRAGMENT < bytes {
            let staging = self.stage(bytes)?;
            if !self.direct.reach(self.released_direct + self.copied + 1)? {
                return Ok(false);
            }
            let offset = self.copied * DIRECT_FRAGMENT;
            // SAFETY: the fragment has arrived in this part of the staging memory, which is not
            // posted again before `copied` rises. Its place in the target lies within `bytes`.
            unsafe {
                let source = staging.add(offset % LARGEST_PEEK);
                let count = DIRECT_FRAGMENT.min(bytes - offset);
                target.add(offset).copy_from_nonoverlapping(source, count);
            }
            self.copied += 1;
        }
        self.has_all_direct()
    }

    fn has_all_direct(&mut self) -> io::Result<bool> {
        self.held = 1;
        self.direct.reach(self.direct.posted)
    }

    /// Posts the fragments of a rendezvous for which the staging memory has room, and returns that.
    fn stage(&mut self, bytes: usize) -> io::Result<*const u8> {
        let staging = match &self.staging {
            Some(staging) => staging,
            None => {
                let (mapping, _) =
                    SharedMemory::create(c"rcx-net", LARGEST_PEEK).map_err(io::Error::other)?;
                let memory = Arc::new(NetMemory { mapping: Arc::new(mapping), file: None });
                self.direct.register(&memory)?;
                self.staging.insert(memory)
            }
        };
        let first = (self.direct.posted - self.released_direct) * DIRECT_FRAGMENT;
        let end = bytes.min((self.copied + STAGED_FRAGMENTS) * DIRECT_FRAGMENT);
        for fragment in fragments(first..end, DIRECT_FRAGMENT) {
            let offset = fragment.start % LARGEST_PEEK;
            // SAFETY: the fragment that was here before has been copied out or released.
            unsafe { self.direct.post(offset..offset + fragment.len()) };
        }
        Ok(staging.mapping.at::<u8>(0))
    }
}
