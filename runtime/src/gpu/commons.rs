//! The host memory that all ranks of a team share, with each other and with their kernels.

use std::sync::atomic::AtomicU64;

use rcx_kernels::gpu::Gpu;
use rcx_kernels::gpu::layout::{CELLS, Gate, LISTINGS, Listing, MAX_RANKS};

use super::page::HostPage;
use crate::Result;
use crate::base::os::SharedMemory;

pub(super) struct Commons(pub HostPage);

#[repr(C)]
pub(super) struct Contents {
    pub gates: [Gate; MAX_RANKS],
    /// Rises whenever a rank has changed one of its listings.
    pub changes: AtomicU64,
    pub listings: [[Listing; LISTINGS]; CELLS as usize],
}

impl Commons {
    pub const BYTES: usize = size_of::<Contents>();

    pub fn new(gpu: Gpu, memory: SharedMemory) -> Result<Self> {
        HostPage::of(gpu, memory, Self::BYTES).map(Self)
    }

    pub fn contents(&self) -> &Contents {
        // SAFETY: the page is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.0.at(0) }
    }
}
