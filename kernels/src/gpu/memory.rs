//! Allocates, pins and classifies the memory that a GPU can access, for the runtime.

use std::ffi::c_uint;

use super::driver::{self, Driver};
use super::vmm::Mapping;
use super::{Export, Gpu, Result, Stream, StreamRef};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Ordinary memory, which only the CPU can use.
    Host,
    /// Host memory that GPUs can use too.
    Pinned,
    Device,
    /// Unified memory, which migrates to the CPU or GPU that touches it.
    Managed,
}

impl MemoryKind {
    /// All memory counts as ordinary until a driver [is known](super::is_driver_known).
    pub fn of(address: *const u8) -> Self {
        let Some(driver) = Driver::known() else { return Self::Host };
        let (mut memory_type, mut managed): (c_uint, c_uint) = (0, 0);
        let wanted = [driver::POINTER_MEMORY_TYPE, driver::POINTER_IS_MANAGED];
        let answers = [(&raw mut memory_type).cast(), (&raw mut managed).cast()];
        // SAFETY: each answer fits an int, and the address is only looked up. One that the driver
        // does not know leaves the zeros.
        unsafe {
            (driver.pointer_attributes)(2, wanted.as_ptr(), answers.as_ptr(), address.addr())
        };
        match memory_type {
            _ if managed != 0 => Self::Managed,
            driver::DEVICE_MEMORY => Self::Device,
            driver::HOST_MEMORY => Self::Pinned,
            _ => Self::Host,
        }
    }
}

/// An allocation. Dropping it may wait for all of the GPU's kernels.
#[derive(Debug)]
pub struct Buffer {
    gpu: Gpu,
    start: usize,
    bytes: usize,
    pinned: bool,
    mapping: Option<Mapping>,
}

/// A registration of existing host memory, which GPUs can use until this is dropped. It does not
/// own the memory. Dropping it may wait for all of the GPU's kernels.
#[derive(Debug)]
pub struct Pinned {
    gpu: Gpu,
    on_host: usize,
    on_gpu: usize,
}

impl Gpu {
    /// Uninitialised device memory.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        // SAFETY: `out` points to a live pointer, which is all that the driver writes.
        self.buffer(bytes, false, |out, bytes| unsafe { (self.driver.allocate)(out, bytes) })
    }

    /// Uninitialised device memory in which running kernels of different GPUs see each other's
    /// stores. On AMD's GPUs it bypasses the caches, so it is slow to compute in. It may be
    /// larger than asked for, and no kernel may be using it when it is dropped.
    pub fn allocate_coherent(&self, bytes: usize) -> Result<Buffer> {
        if let Some(mapping) = Mapping::allocate(*self, bytes, false).transpose()? {
            return Ok(self.mapped_buffer(mapping));
        }
        self.buffer(bytes, false, |out, bytes| {
            // SAFETY: `out` points to a live pointer, which is all that the driver writes.
            unsafe { (self.driver.allocate_coherent)(out, bytes) }
        })
    }

    /// Uninitialised device memory for a program, as NCCL allocates it: where the GPU can, one
    /// [`Segment`](super::Segment) that adapters and the process's other GPUs may use too. It may
    /// be larger than asked for, and no kernel may be using it when it is dropped.
    pub fn allocate_shareable(&self, bytes: usize) -> Result<Buffer> {
        let Some(mapping) = Mapping::allocate(*self, bytes, true).transpose()? else {
            return self.allocate(bytes);
        };
        for other in (0..Self::count()?).filter(|&it| it != self.ordinal()) {
            // A GPU without peer access does without.
            let _ = mapping.allow(other);
        }
        Ok(self.mapped_buffer(mapping))
    }

    fn mapped_buffer(&self, mapping: Mapping) -> Buffer {
        let Mapping { start, bytes, .. } = mapping;
        Buffer { gpu: *self, start, bytes, pinned: false, mapping: Some(mapping) }
    }

    pub fn allocate_managed(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, false, |out, bytes| {
            // SAFETY: `out` points to a live pointer, which is all that the driver writes.
            unsafe { (self.driver.allocate_managed)(out, bytes, driver::ATTACH_GLOBAL) }
        })
    }

    /// Host memory that has the same address on every GPU.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, true, |out, bytes| {
            // SAFETY: `out` points to a live pointer, which is all that the driver writes.
            unsafe { (self.driver.allocate_pinned)(out, bytes, driver::PORTABLE_AND_MAPPED) }
        })
    }

    /// Lets every GPU use existing host memory, such as a mapping that processes share.
    ///
    /// # Safety
    /// The range is mapped and writable, and stays so until the result is dropped.
    pub unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<Pinned> {
        let attempt = format!("pin {bytes} bytes of host memory for GPU {}", self.ordinal());
        // SAFETY: the range is mapped and writable until the `Pinned`, which unpins it, is dropped.
        let pin = || unsafe { (self.driver.pin)(start, bytes, driver::PORTABLE_AND_MAPPED) };
        self.despite_capture(|| self.call(&attempt, pin))?;
        let mut pinned = Pinned { gpu: *self, on_host: start as usize, on_gpu: 0 };
        // SAFETY: `start` has just been pinned, and the driver writes only the pointer at `out`.
        let on_gpu =
            self.get(&attempt, |out| unsafe { (self.driver.pinned_address)(out, start, 0) });
        pinned.on_gpu = on_gpu? as usize;
        Ok(pinned)
    }

    pub(super) fn buffer(
        &self,
        bytes: usize,
        pinned: bool,
        allocate: impl FnOnce(*mut *mut u8, usize) -> driver::Status,
    ) -> Result<Buffer> {
        let attempt = format!("allocate {bytes} bytes for GPU {}", self.ordinal());
        // The driver refuses an empty allocation.
        let start =
            self.despite_capture(|| self.get(&attempt, |out| allocate(out, bytes.max(1))))?;
        Ok(Buffer { gpu: *self, start: start as usize, bytes, pinned, mapping: None })
    }
}

impl Buffer {
    pub fn as_ptr(&self) -> *mut u8 {
        self.start as *mut u8
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// Writes `data` at `offset` after the stream's earlier work, and waits for that stream only.
    ///
    /// # Panics
    /// If the range is not inside the buffer.
    pub fn upload(&self, offset: usize, data: &[u8], stream: &Stream) -> Result<()> {
        // SAFETY: `range` has checked the target against this buffer, and `data` is borrowed until
        // the copy has ended.
        unsafe { copy_and_wait(self.range(offset, data.len()), data.as_ptr(), data.len(), stream) }
    }

    /// The reverse of [`Self::upload`].
    pub fn download(&self, offset: usize, data: &mut [u8], stream: &Stream) -> Result<()> {
        let from = self.range(offset, data.len());
        // SAFETY: `range` has checked the source against this buffer, and `data` is borrowed
        // exclusively until the copy has ended.
        unsafe { copy_and_wait(data.as_mut_ptr(), from, data.len(), stream) }
    }

    /// Sets the first `bytes` to `value`, and waits for the stream.
    pub fn fill(&self, value: u8, bytes: usize, stream: &Stream) -> Result<()> {
        self.gpu.call("fill GPU memory", || {
            // SAFETY: `range` checks the bounds, and the buffer is borrowed until the stream has
            // finished.
            unsafe { (self.gpu.driver.fill)(self.range(0, bytes), value, bytes, stream.as_raw()) }
        })?;
        stream.synchronize()
    }

    pub fn export(&self) -> Result<Export> {
        match &self.mapping {
            Some(mapping) => mapping.segments[0].export().map(Export::File),
            None => self.gpu.export(self.as_ptr()).map(Export::Handle),
        }
    }

    fn range(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "past a GPU buffer's end");
        self.as_ptr().wrapping_add(offset)
    }
}

/// # Safety
/// Both pointers are valid for `bytes`.
unsafe fn copy_and_wait(to: *mut u8, from: *const u8, bytes: usize, stream: &Stream) -> Result<()> {
    // A copy of ordinary memory that waits inside the driver can hold up other threads' launches.
    stream.synchronize()?;
    // SAFETY: both pointers are valid for `bytes` during this call, which waits for the copy.
    unsafe { StreamRef::copy(&stream.as_ref(), to, from, bytes) }?;
    stream.synchronize()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.mapping.is_some() {
            return;
        }
        let driver = self.gpu.driver;
        let free = if self.pinned { driver.free_pinned } else { driver.free };
        // SAFETY: the buffer owns the allocation.
        self.gpu.release(|| unsafe { free(self.as_ptr()) });
    }
}

impl Pinned {
    /// Returns the address for kernels and streams, which may differ from the CPU's.
    pub fn device_address(&self) -> *mut u8 {
        self.on_gpu as *mut u8
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this value pinned the range that starts there.
        self.gpu.release(|| unsafe { (self.gpu.driver.unpin)(self.on_host as *mut u8) });
    }
}
