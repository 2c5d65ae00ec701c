//! One direction's ordered fragments, which take a connection's stripes in turns.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::base::os::registered::HostRegion;
use crate::transport::net::{Completion, NetComm, NetMemory};

pub(super) struct Lane {
    stripes: Vec<Box<dyn NetComm>>,
    /// Counts of fragments.
    pub posted: usize,
    pub ended: usize,
}

impl Lane {
    pub fn new(stripes: Vec<Box<dyn NetComm>>) -> Self {
        Self { stripes, posted: 0, ended: 0 }
    }

    pub fn is_open(&self) -> bool {
        !self.stripes.is_empty()
    }

    /// Once this returns, no request of the lane uses its memory.
    pub fn close(&mut self) {
        self.stripes.clear();
    }

    pub fn register(&mut self, memory: &Arc<NetMemory>) -> io::Result<()> {
        self.stripes.iter_mut().try_for_each(|it| it.register(memory))
    }

    pub fn pin(&mut self, region: &HostRegion) -> bool {
        self.stripes.iter_mut().all(|it| it.pin(region))
    }

    /// # Safety
    /// As for [`NetComm::post`].
    pub unsafe fn post(&mut self, range: Range<usize>) {
        // SAFETY: the caller keeps the range for the request until it ends.
        unsafe { self.next_stripe().post(range) };
    }

    /// Posts `addresses` in fragments of `fragment` bytes.
    ///
    /// # Safety
    /// As for [`NetComm::post_in`].
    pub unsafe fn post_in(
        &mut self,
        region: &Arc<HostRegion>,
        addresses: Range<usize>,
        fragment: usize,
    ) {
        for range in fragments(addresses, fragment) {
            // SAFETY: the caller keeps all of `addresses` valid and reserved for the requests.
            unsafe { self.next_stripe().post_in(region, range) };
        }
    }

    fn next_stripe(&mut self) -> &mut dyn NetComm {
        let stripe = self.posted % self.stripes.len();
        self.posted += 1;
        &mut *self.stripes[stripe]
    }

    /// Returns whether `count` fragments have ended.
    pub fn reach(&mut self, count: usize) -> io::Result<bool> {
        while self.ended < count {
            let stripe = self.ended % self.stripes.len();
            match self.stripes[stripe].test()? {
                Completion::Done(_) => self.ended += 1,
                Completion::Pending(_) => return Ok(false),
                Completion::Closed => return Err(io::Error::other("it closed the connection")),
            }
        }
        Ok(true)
    }
}

pub(super) fn fragments(whole: Range<usize>, bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let end = whole.end;
    whole.step_by(bytes).map(move |start| start..end.min(start + bytes))
}
