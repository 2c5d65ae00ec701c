//! Pinned host memory, which the GPU executor's threads share with kernels.

use std::sync::Arc;

use rcx_kernels::gpu::{Gpu, Pinned};

use crate::Result;
use crate::base::os::SharedMemory;

/// The mapping is the library's own, so its threads can still read it after an exiting program
/// has shut the driver down.
pub(super) struct PinnedMemory {
    // Dropped first.
    pinned: Pinned,
    pub mapping: Arc<SharedMemory>,
}

impl PinnedMemory {
    /// Returns zeroed memory for this process alone.
    pub fn new(gpu: Gpu, bytes: usize) -> Result<Self> {
        Self::of(gpu, Arc::new(SharedMemory::create(c"rcx-pinned", bytes)?.0))
    }

    pub fn of(gpu: Gpu, mapping: Arc<SharedMemory>) -> Result<Self> {
        // SAFETY: the mapping has this size, and is dropped after the pin.
        let pinned = unsafe { gpu.pin(mapping.at(0), mapping.bytes()) }?;
        Ok(Self { pinned, mapping })
    }

    pub fn bytes(&self) -> usize {
        self.mapping.bytes()
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        self.mapping.at(offset)
    }

    /// Returns the device address of `place`, which lies in this memory.
    pub fn on_gpu<T>(&self, place: *const T) -> u64 {
        (self.pinned.device_address().addr() + (place.addr() - self.at::<u8>(0).addr())) as u64
    }
}
