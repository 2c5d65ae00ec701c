//! Owned buffers from the allocator behind `ncclMemAlloc`, which peers read without a copy.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use rcx_kernels::gpu::Gpu;

use super::Element;
use crate::base::os::buffers;
use crate::{Error, Result, gpu};

/// A slice in host memory. From 16 KiB, the host's other ranks read it in place when it is the
/// input of a collective. A forked child does not get such a buffer.
pub struct HostBuffer<T: Element>(NonNull<[T]>);

// SAFETY: the buffer owns its elements, which are plain numbers, as a `Box<[T]>` would.
unsafe impl<T: Element> Send for HostBuffer<T> {}
// SAFETY: `&self` gives only a shared slice of plain numbers.
unsafe impl<T: Element> Sync for HostBuffer<T> {}

impl<T: Element> HostBuffer<T> {
    pub fn zeroed(length: usize) -> Result<Self> {
        let bytes = length.saturating_mul(size_of::<T>());
        let start = buffers::allocate(bytes.max(1))?;
        // SAFETY: the allocation is not null, and has `bytes` bytes that nothing else uses.
        let start = unsafe {
            start.write_bytes(0, bytes);
            NonNull::new_unchecked(start.cast())
        };
        Ok(Self(NonNull::slice_from_raw_parts(start, length)))
    }
}

impl<T: Element> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is page-aligned and initialised, and peers never write to it.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Element> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the memory is page-aligned and initialised, and `&mut self` excludes any call.
        unsafe { self.0.as_mut() }
    }
}

impl<T: Element> Drop for HostBuffer<T> {
    fn drop(&mut self) {
        buffers::free(self.0.as_ptr().cast());
    }
}

/// Uninitialised GPU memory that is registered with every communicator. Dropping it waits for the
/// GPU's running kernels.
pub struct DeviceBuffer {
    address: usize,
    bytes: usize,
}

impl DeviceBuffer {
    /// Allocates on the GPU with this ordinal, whichever the calling thread has selected.
    pub fn new(gpu: u32, bytes: usize) -> Result<Self> {
        let _entered = Gpu::open(gpu)?.enter()?;
        let start = gpu::allocate(bytes.max(1))?;
        let start =
            start.ok_or_else(|| Error::argument(format!("GPU {gpu} cannot be selected")))?;
        Ok(Self { address: start as usize, bytes })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        gpu::free(self.as_ptr());
    }
}
