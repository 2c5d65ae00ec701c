//! A workload's buffers in CPU or GPU memory, behind one interface.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::{env, ptr};

use rcx_kernels::gpu::{self, Gpu};
use rcx_runtime::{Memory, Stream};

use super::failed;
use crate::base::error::{Error, Result};

const PAGE: usize = 4096;

/// Where a rank keeps its buffers.
pub enum BufferLocation {
    Cpu,
    Gpu(Gpu, gpu::Stream),
}

impl BufferLocation {
    /// Selects the rank's GPU if it is to be used, so call it before making a communicator.
    /// `None` means device memory if the rank was given a GPU.
    pub fn open(memory: Option<Memory>) -> Result<Self> {
        let ordinal = variable("RCX_DEVICE");
        if memory == Some(Memory::Host) || memory.is_none() && ordinal.is_none() {
            return Ok(Self::Cpu);
        }
        let gpu = Gpu::select(ordinal.unwrap_or(0)).map_err(Error::usage)?;
        Ok(Self::Gpu(gpu, gpu.stream().map_err(failed)?))
    }

    pub fn memory(&self) -> Memory {
        match self {
            Self::Cpu => Memory::Host,
            Self::Gpu(..) => Memory::Device,
        }
    }

    pub fn stream(&self) -> Stream {
        match self {
            Self::Cpu => Stream::NULL,
            Self::Gpu(_, stream) => Stream(stream.as_raw()),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Gpu(_, stream) => stream.synchronize().map_err(failed),
        }
    }

    /// Refuses sizes beyond the host's RAM. Linux would grant them, and later kill any process.
    pub fn ensure_room(&self, bytes_per_rank: usize) -> Result<()> {
        let needed = bytes_per_rank as u64 * u64::from(variable("RCX_LOCAL_SIZE").unwrap_or(1));
        let installed = nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |it| it.ram_total());
        if matches!(self, Self::Cpu) && needed > installed {
            return Err(Error::usage(format!(
                "the largest size needs {} MiB on a host that has {} MiB; lower it with -e",
                needed >> 20,
                installed >> 20
            )));
        }
        Ok(())
    }
}

fn variable(name: &str) -> Option<u32> {
    env::var(name).ok()?.parse().ok()
}

pub enum Buffer<'a> {
    Cpu(*mut u8, Layout),
    Gpu(gpu::Buffer, &'a gpu::Stream),
}

impl<'a> Buffer<'a> {
    /// Ordinary memory, as a program would get it from `posix_memalign` or `cudaMalloc`.
    pub fn new(location: &'a BufferLocation, bytes: usize) -> Result<Self> {
        if let BufferLocation::Gpu(gpu, stream) = location {
            return Ok(Self::Gpu(gpu.allocate(bytes).map_err(failed)?, stream));
        }
        let refused = || failed(format!("cannot allocate {bytes} bytes; lower the size with -e"));
        let layout = Layout::from_size_align(bytes.max(1), PAGE).map_err(|_| refused())?;
        // SAFETY: the layout's size is at least 1.
        let start = unsafe { alloc_zeroed(layout) };
        if start.is_null() { Err(refused()) } else { Ok(Self::Cpu(start, layout)) }
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        match self {
            Self::Cpu(start, _) => start.wrapping_add(offset),
            Self::Gpu(buffer, _) => buffer.as_ptr().wrapping_add(offset),
        }
    }

    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        match self {
            Self::Cpu(_, layout) => {
                assert!(offset + data.len() <= layout.size());
                // SAFETY: the range lies in the allocation, to which no reference points.
                unsafe { ptr::copy_nonoverlapping(data.as_ptr(), self.at(offset), data.len()) };
                Ok(())
            }
            Self::Gpu(buffer, stream) => buffer.upload(offset, data, stream).map_err(failed),
        }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        match self {
            Self::Cpu(_, layout) => {
                assert!(offset + data.len() <= layout.size());
                // SAFETY: the range lies in the allocation, to which no reference points.
                unsafe { ptr::copy_nonoverlapping(self.at(offset), data.as_mut_ptr(), data.len()) };
                Ok(())
            }
            Self::Gpu(buffer, stream) => buffer.download(offset, data, stream).map_err(failed),
        }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        if let Self::Cpu(start, layout) = *self {
            // SAFETY: `new` allocated it with this layout.
            unsafe { dealloc(start, layout) };
        }
    }
}
