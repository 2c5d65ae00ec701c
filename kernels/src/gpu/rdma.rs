//! What the driver offers for GPUDirect RDMA, in which a network adapter reads and writes device
//! memory.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use super::{Allocation, Buffer, Gpu, Result, Vendor, driver, hip};

/// The driver carves smaller allocations out of shared pages, and an adapter maps whole pages.
const PAGE: usize = 2 << 20;
/// `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL`.
const POINTER_GPU: i32 = 9;

impl Gpu {
    /// Uninitialised device memory that an adapter can register, and in which a running kernel sees
    /// the adapter's writes. It may be larger than asked for.
    pub fn allocate_for_rdma(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes.next_multiple_of(PAGE), false, |out, bytes| {
            // SAFETY: `out` points to a live pointer, which is all that the driver writes.
            unsafe { (self.driver.allocate_coherent)(out, bytes) }
        })
    }

    /// Whether an adapter can reach its memory at all. Consumer cards do not allow that.
    pub fn supports_rdma(&self) -> bool {
        self.vendor() == Vendor::Amd || self.has(driver::RDMA_SUPPORTED) || self.supports_dma_buf()
    }

    pub fn supports_dma_buf(&self) -> bool {
        match self.vendor() {
            Vendor::Nvidia => self.has(driver::DMA_BUF_SUPPORTED),
            Vendor::Amd => hip::has_dma_buf(),
        }
    }

    /// The major number of its compute capability: 8 for Ampere, 9 for Hopper. `None` for AMD's.
    pub fn generation(&self) -> Option<u32> {
        (self.vendor() == Vendor::Nvidia)
            .then(|| self.attribute(driver::COMPUTE_CAPABILITY_MAJOR).unwrap_or(0))
    }

    /// Returns the allocation that holds all of `addresses`, if it is of this GPU and from
    /// `cudaMalloc`. Its id then stands for its pages, and freeing it waits for all kernels.
    /// Neither holds for mapped virtual memory or a pool's.
    pub fn allocation_for_rdma(&self, addresses: Range<usize>) -> Option<Allocation> {
        let found = self.allocation_of(addresses.start as *const u8)?;
        if !found.can_export || addresses.end > found.start + found.bytes {
            return None;
        }
        let mut owner: i32 = -1;
        let answers = [(&raw mut owner).cast()];
        // SAFETY: the answer has its attribute's size, and the address is only looked up.
        unsafe { (self.driver.pointer_attributes)(1, &POINTER_GPU, answers.as_ptr(), found.start) };
        (owner == self.ordinal() as i32).then_some(found)
    }

    /// Returns a dma-buf that starts at the addresses, which are whole pages of the host's size.
    pub fn export_dma_buf(&self, addresses: Range<usize>) -> Result<OwnedFd> {
        let (start, bytes) = (addresses.start, addresses.len());
        // SAFETY: the driver only looks the range up, and writes the descriptor at `out`.
        let export = |out| unsafe {
            (self.driver.export_range)(out, start, bytes, driver::DMA_BUF_HANDLE, 0)
        };
        let file = self.despite_capture(|| self.get("export GPU memory as a dma-buf", export))?;
        // SAFETY: the driver has just opened the descriptor, and nothing else owns or closes it.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }

    fn has(&self, attribute: i32) -> bool {
        self.attribute(attribute).is_ok_and(|it| it != 0)
    }
}
