//! Host memory that kernels use too.

use rcx_kernels::gpu::{Gpu, Pinned};

use crate::Result;
use crate::base::os::SharedMemory;

/// The mapping is the library's own, so its threads can still read it after an exiting program
/// has shut the driver down.
pub(super) struct HostPage {
    // Dropped first.
    pinned: Pinned,
    memory: SharedMemory,
}

impl HostPage {
    /// Zeroed memory for this process alone.
    pub fn new(gpu: Gpu, bytes: usize) -> Result<Self> {
        Self::of(gpu, SharedMemory::create(c"rcx-pinned", bytes)?.0, bytes)
    }

    /// `bytes` is the size of `memory`.
    pub fn of(gpu: Gpu, memory: SharedMemory, bytes: usize) -> Result<Self> {
        // SAFETY: the mapping has this size, and is dropped after the pin.
        let pinned = unsafe { gpu.pin(memory.at(0), bytes) }?;
        Ok(Self { pinned, memory })
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        self.memory.at(offset)
    }

    /// Where the GPU finds something that lies in the page.
    pub fn on_gpu<T>(&self, place: *const T) -> u64 {
        (self.pinned.device_address().addr() + (place.addr() - self.at::<u8>(0).addr())) as u64
    }
}
