//! What the driver offers for GPUDirect RDMA, in which a network adapter reads and writes device
//! memory.

use std::os::fd::{FromRawFd, OwnedFd};

use super::{Buffer, Gpu, Result, Vendor, driver, hip};

/// The driver carves smaller allocations out of shared pages, and an adapter maps whole pages.
const PAGE: usize = 2 << 20;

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

    fn has(&self, attribute: i32) -> bool {
        self.attribute(attribute).is_ok_and(|it| it != 0)
    }
}

impl Buffer {
    /// Returns a dma-buf that starts at this buffer, which is from [`Gpu::allocate_for_rdma`].
    pub fn export_dma_buf(&self) -> Result<OwnedFd> {
        let (gpu, start) = (self.gpu(), self.as_ptr().addr());
        // SAFETY: the driver only looks the range up, and writes the descriptor at `out`.
        let export = |out| unsafe {
            (gpu.driver.export_range)(out, start, self.bytes(), driver::DMA_BUF_HANDLE, 0)
        };
        let file = gpu.despite_capture(|| gpu.get("export GPU memory as a dma-buf", export))?;
        // SAFETY: the driver has just opened the descriptor, and nothing else owns or closes it.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }
}
