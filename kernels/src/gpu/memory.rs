//! Memory that a GPU can reach, and sharing it between processes.

use std::ffi::c_uint;

use super::driver::{self, Driver};
use super::{Gpu, Result, Stream, StreamRef};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// Ordinary memory, which only the CPU can use.
    Host,
    /// Host memory that GPUs can use too.
    Pinned,
    Device,
    /// Moves to whichever side touches it.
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

/// An allocation. Dropping it waits for all of the GPU's kernels.
#[derive(Debug)]
pub struct Buffer {
    gpu: Gpu,
    start: usize,
    bytes: usize,
    pinned: bool,
}

/// Names a [`Buffer`] to other processes of the host.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct IpcHandle(pub [u8; 64]);

/// Another process's [`Buffer`].
#[derive(Debug)]
pub struct Imported {
    gpu: Gpu,
    start: usize,
}

impl Gpu {
    /// Uninitialised device memory.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        // SAFETY: it writes one pointer.
        self.buffer(bytes, false, |out, bytes| unsafe { (self.driver.allocate)(out, bytes) })
    }

    pub fn allocate_managed(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, false, |out, bytes| {
            // SAFETY: it writes one pointer.
            unsafe { (self.driver.allocate_managed)(out, bytes, driver::ATTACH_GLOBAL) }
        })
    }

    /// Host memory that has the same address on every GPU.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, true, |out, bytes| {
            // SAFETY: it writes one pointer.
            unsafe { (self.driver.allocate_pinned)(out, bytes, driver::PORTABLE_AND_MAPPED) }
        })
    }

    fn buffer(
        &self,
        bytes: usize,
        pinned: bool,
        allocate: impl FnOnce(*mut *mut u8, usize) -> driver::Status,
    ) -> Result<Buffer> {
        let attempt = format!("allocate {bytes} bytes for GPU {}", self.ordinal());
        // The driver refuses an empty allocation.
        let start =
            self.despite_capture(|| self.get(&attempt, |out| allocate(out, bytes.max(1))))?;
        Ok(Buffer { gpu: *self, start: start as usize, bytes, pinned })
    }

    /// Maps a buffer of another process, which may be on another GPU.
    pub fn import(&self, handle: IpcHandle) -> Result<Imported> {
        let start: *mut u8 = self.get("map another process's GPU memory", |out| {
            // SAFETY: it writes one pointer, and checks the handle.
            unsafe { (self.driver.import)(out, handle, driver::LAZY_PEER_ACCESS) }
        })?;
        Ok(Imported { gpu: *self, start: start as usize })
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
        // SAFETY: both ranges are valid.
        unsafe { copy_and_wait(self.range(offset, data.len()), data.as_ptr(), data.len(), stream) }
    }

    /// The reverse of [`Self::upload`].
    pub fn download(&self, offset: usize, data: &mut [u8], stream: &Stream) -> Result<()> {
        let from = self.range(offset, data.len());
        // SAFETY: both ranges are valid.
        unsafe { copy_and_wait(data.as_mut_ptr(), from, data.len(), stream) }
    }

    /// Sets the first `bytes` to `value`, and waits for the stream.
    pub fn fill(&self, value: u8, bytes: usize, stream: &Stream) -> Result<()> {
        self.gpu.call("fill GPU memory", || {
            // SAFETY: the range is valid.
            unsafe { (self.gpu.driver.fill)(self.range(0, bytes), value, bytes, stream.as_raw()) }
        })?;
        stream.synchronize()
    }

    pub fn export(&self) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        self.gpu.call("share GPU memory with other processes", || {
            // SAFETY: it writes one handle.
            unsafe { (self.gpu.driver.export)(&mut handle, self.as_ptr()) }
        })?;
        Ok(handle)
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
    // SAFETY: the caller vouches for the ranges, and the copy is over before this returns.
    unsafe { StreamRef::copy(&stream.as_ref(), to, from, bytes) }?;
    stream.synchronize()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let driver = self.gpu.driver;
        let free = if self.pinned { driver.free_pinned } else { driver.free };
        // SAFETY: the buffer owns the allocation.
        self.gpu.release(|| unsafe { free(self.as_ptr()) });
    }
}

impl Imported {
    pub fn as_ptr(&self) -> *mut u8 {
        self.start as *mut u8
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping.
        self.gpu.release(|| unsafe { (self.gpu.driver.close_import)(self.as_ptr()) });
    }
}
