//! Pinned memory that all ranks and their kernels share, where the communicator is one team. It
//! holds the registered-buffer table and the stream wait flags.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rcx_kernels::gpu::Gpu;
use rcx_kernels::gpu::abi::{MAX_ZERO_COPY_RANKS, REG_ENTRIES, RegEntry, StreamWaitFlags};

use super::config::LARGEST_TEAM;
use super::pinned::PinnedMemory;
use crate::Result;
use crate::base::os::SharedMemory;

pub(super) struct NodeSharedPage(pub PinnedMemory);

/// The page without its pin, so that dropping it never calls the driver.
#[derive(Clone)]
pub(super) struct HostView(Arc<SharedMemory>);

#[repr(C)]
pub(super) struct Contents {
    /// They come first, since the kernel reads them as aligned vectors.
    pub entries: [[RegEntry; REG_ENTRIES]; MAX_ZERO_COPY_RANKS],
    /// Rises whenever a rank has changed one of its entries. It is a futex.
    pub changes: AtomicU32,
    /// For each entry, the peers' mappings of what it holds or has held.
    pub mappings: [[AtomicU32; REG_ENTRIES]; MAX_ZERO_COPY_RANKS],
    pub wait_flags: [StreamWaitFlags; LARGEST_TEAM],
}

impl NodeSharedPage {
    pub const BYTES: usize = size_of::<Contents>();

    pub fn new(gpu: Gpu, memory: SharedMemory) -> Result<Self> {
        PinnedMemory::of(gpu, Arc::new(memory)).map(Self)
    }

    pub fn host_view(&self) -> HostView {
        HostView(Arc::clone(&self.0.mapping))
    }

    pub fn contents(&self) -> &Contents {
        // SAFETY: the page is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.0.at(0) }
    }
}

impl HostView {
    pub fn contents(&self) -> &Contents {
        // SAFETY: the page is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.0.at(0) }
    }
}
