//! Maps the recorder page into a rank or an agent.

use std::os::fd::OwnedFd;

use super::layout::Layout;
use crate::Result;
use crate::base::os::SharedMemory;

#[derive(Debug)]
pub struct Mapping(pub(super) SharedMemory);

impl Mapping {
    pub fn open(file: OwnedFd) -> Result<Self> {
        SharedMemory::map(file, size_of::<Layout>()).map(Self)
    }

    pub(super) fn layout(&self) -> &Layout {
        // SAFETY: the mapping is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.0.at(0) }
    }
}
