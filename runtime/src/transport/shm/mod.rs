//! A link through shared memory: a ring each way, and a flag for each side's sleep.

pub(super) mod ring;
#[cfg(test)]
mod ring_tests;

use std::ptr;

use self::ring::{Receiver, Ring, Sender};
use super::Errand;
use crate::Result;
use crate::base::os::SharedMemory;
use crate::base::wait::{self, Sleepers};
use crate::control::Roster;

pub(super) const BYTES: usize = size_of::<Shared>();

#[repr(C)]
struct Shared {
    sleepers: Sleepers,
    /// By the sender's side.
    rings: [Ring; 2],
}

pub(crate) struct MemoryLink {
    ends: Ends,
    sender: Sender,
    receiver: Receiver,
}

struct Ends {
    memory: SharedMemory,
    /// 0 for the lower rank.
    side: usize,
    peer: u32,
    peer_bell: u64,
}

impl Ends {
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is aligned, of this size and began as zeros. All that changes in it
        // is atomic or in cells.
        unsafe { &*self.memory.at(0) }
    }

    fn outgoing(&self) -> &Ring {
        &self.shared().rings[self.side]
    }

    fn incoming(&self) -> &Ring {
        &self.shared().rings[1 - self.side]
    }

    #[inline]
    fn look<T>(&self, errand: Errand<'_>, look: impl FnMut() -> Option<T>) -> Option<T> {
        let found = self.shared().sleepers.look(self.side, look);
        if found.is_none() {
            errand.needs(self.peer, false);
        }
        found
    }

    #[inline]
    fn changed(&self, errand: Errand<'_>) {
        self.shared()
            .sleepers
            .wake_others(self.side, |_| errand.station.bell.ring_other(self.peer_bell));
        wait::advanced();
    }
}

impl MemoryLink {
    pub(super) fn new(memory: SharedMemory, roster: &Roster, peer: u32, halvings: u32) -> Self {
        let side = usize::from(roster.rank > peer);
        let ends = Ends { memory, side, peer, peer_bell: roster.member(peer).bell };
        let (sender, receiver) = ring::ends(halvings);
        Self { ends, sender, receiver }
    }

    pub(super) fn peek(&mut self, errand: Errand<'_>, bytes: usize) -> Result<Option<*const u8>> {
        let found = self.ends.look(errand, || self.receiver.peek(self.ends.incoming(), bytes));
        let Some((signature, message)) = found else { return Ok(None) };
        errand.station.verify(self.ends.peer, errand.signature, &signature)?;
        Ok(Some(message))
    }

    pub(super) fn release(&mut self, errand: Errand<'_>, bytes: usize) {
        self.receiver.release(self.ends.incoming(), bytes);
        self.ends.changed(errand);
    }

    pub(super) unsafe fn receive(
        &mut self,
        errand: Errand<'_>,
        target: *mut u8,
        bytes: usize,
    ) -> Result<bool> {
        let Some(message) = self.peek(errand, bytes)? else { return Ok(false) };
        // SAFETY: the caller vouches for the target, which is not the link's memory.
        unsafe { ptr::copy_nonoverlapping(message, target, bytes) };
        self.release(errand, bytes);
        Ok(true)
    }

    pub(super) fn reserve(&mut self, errand: Errand<'_>, bytes: usize) -> Result<Option<*mut u8>> {
        Ok(self.ends.look(errand, || self.sender.reserve(self.ends.outgoing(), bytes)))
    }

    pub(super) fn commit(&mut self, errand: Errand<'_>, bytes: usize) -> Result<()> {
        self.sender.commit(self.ends.outgoing(), errand.signature, bytes);
        self.ends.changed(errand);
        Ok(())
    }

    pub(super) unsafe fn send(
        &mut self,
        errand: Errand<'_>,
        source: *const u8,
        bytes: usize,
    ) -> Result<bool> {
        let Some(room) = self.reserve(errand, bytes)? else { return Ok(false) };
        // SAFETY: the caller vouches for the source, which is not the link's memory.
        unsafe { ptr::copy_nonoverlapping(source, room, bytes) };
        self.commit(errand, bytes).map(|()| true)
    }
}
