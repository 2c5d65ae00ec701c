//! The CPU executor's connection between two ranks of a host: a shared-memory ring each way, and a
//! flag for each side that says it is asleep.

pub(super) mod ring;
#[cfg(test)]
mod ring_tests;

use self::ring::{Receiver, Ring, Sender};
use super::CallControl;
use crate::Result;
use crate::base::os::{SharedMemory, prefer_node};
use crate::base::wait::{self, SleepFlags};

pub(crate) const BYTES: usize = size_of::<Shared>();

#[repr(C)]
struct Shared {
    sleep_flags: SleepFlags,
    /// Indexed by the sender's `side`.
    rings: [Ring; 2],
}

pub(crate) struct ShmConnection {
    ends: Ends,
    sender: Sender,
    receiver: Receiver,
}

struct Ends {
    memory: SharedMemory,
    /// 0 for the lower rank.
    side: usize,
    peer: u32,
    peer_doorbell: u64,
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
    fn poll<T>(&self, ctx: impl CallControl, look: impl FnMut() -> Option<T>) -> Option<T> {
        let found = self.shared().sleep_flags.poll(self.side, look);
        if found.is_none() {
            ctx.waiting_for(self.peer, false);
        }
        found
    }

    #[inline]
    fn changed(&self, ctx: impl CallControl) {
        self.shared().sleep_flags.wake_others(self.side, |_| ctx.notify(self.peer_doorbell));
        wait::note_progress();
    }
}

impl ShmConnection {
    pub(super) fn new(
        memory: SharedMemory,
        rank: u32,
        peer: u32,
        peer_doorbell: u64,
        halvings: u32,
    ) -> Self {
        let side = usize::from(rank > peer);
        let ends = Ends { memory, side, peer, peer_doorbell };
        let (sender, receiver) = ring::ends(halvings);
        Self { ends, sender, receiver }
    }

    /// A ring belongs on its receiver's NUMA node, because a load waits for memory and a store does
    /// not. The sender places it, since it touches the pages first.
    pub(super) fn place_outgoing_ring(&self, node: u32) {
        let start = std::ptr::from_ref(self.ends.outgoing()).addr();
        prefer_node(start..start + size_of::<Ring>(), node);
    }

    pub(super) fn peek(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*const u8>> {
        let found = self.ends.poll(ctx, || self.receiver.peek(self.ends.incoming(), bytes));
        let Some((signature, message)) = found else { return Ok(None) };
        ctx.check_signature(self.ends.peer, &signature)?;
        Ok(Some(message))
    }

    pub(super) fn release(&mut self, ctx: impl CallControl, bytes: usize) {
        self.receiver.release(self.ends.incoming(), bytes);
        self.ends.changed(ctx);
    }

    pub(super) fn reserve(
        &mut self,
        ctx: impl CallControl,
        bytes: usize,
    ) -> Result<Option<*mut u8>> {
        Ok(self.ends.poll(ctx, || self.sender.reserve(self.ends.outgoing(), bytes)))
    }

    pub(super) fn commit(&mut self, ctx: impl CallControl, bytes: usize) -> Result<()> {
        self.sender.commit(self.ends.outgoing(), ctx.signature(), bytes);
        self.ends.changed(ctx);
        Ok(())
    }
}
