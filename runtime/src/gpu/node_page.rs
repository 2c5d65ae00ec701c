//! Pinned memory that all ranks and their kernels share, where the communicator is one team. It
//! holds the registered-buffer table and the stream wait flags.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rcx_kernels::gpu::Gpu;
use rcx_kernels::gpu::abi::{MAX_ZERO_COPY_RANKS, REG_ENTRIES, RegEntry, StreamWaitFlags};

use super::config::LARGEST_TEAM;
use super::pinned::PinnedMemory;
use crate::Result;
use crate::base::os::SharedMemory;

pub(super) struct NodeSharedPage(pub PinnedMemory);

#[repr(C)]
pub(super) struct Contents {
    /// They come first, since the kernel reads them as aligned vectors.
    pub entries: [[RegEntry; REG_ENTRIES]; MAX_ZERO_COPY_RANKS],
    /// Rises whenever a rank has changed one of its entries.
    pub changes: AtomicU64,
    pub wait_flags: [StreamWaitFlags; LARGEST_TEAM],
}

impl NodeSharedPage {
    pub const BYTES: usize = size_of::<Contents>();

    pub fn new(gpu: Gpu, memory: SharedMemory) -> Result<Self> {
        PinnedMemory::of(gpu, Arc::new(memory)).map(Self)
    }

    pub fn contents(&self) -> &Contents {
        // SAFETY: the page is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.0.at(0) }
    }
}
