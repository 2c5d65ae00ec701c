//! The one allocation that holds all of a rank's buffers, on the host or on a GPU.

use std::ptr;

use anyhow::{Context, Result, ensure};
use rcx_kernels::gpu::{self, Gpu};

use crate::graph::{Capture, Graph};
use crate::job::{Buffers, Memory};
use crate::nccl::{Stream, ncclMemAlloc, ncclMemFree};

const ALIGNMENT: usize = 256;

pub struct Pool {
    start: *mut u8,
    bytes: usize,
    owner: Owner,
    device: Option<Device>,
}

enum Owner {
    Heap { _bytes: Vec<u8> },
    Driver { _buffer: gpu::Buffer },
    Library,
}

struct Device {
    gpu: Gpu,
    streams: [gpu::Stream; 2],
}

impl Pool {
    pub fn new(memory: Memory, buffers: Buffers, rank: usize, bytes: usize) -> Result<Self> {
        let gpu = match memory {
            Memory::Host => None,
            Memory::Device => Some(Gpu::select(rank as u32 % Gpu::count()?.max(1))?),
        };
        let (start, owner) = match (buffers, gpu) {
            (Buffers::Ordinary, None) => {
                let mut heap = vec![0; bytes + ALIGNMENT];
                let padding = heap.as_ptr().align_offset(ALIGNMENT);
                (heap.as_mut_ptr().wrapping_add(padding), Owner::Heap { _bytes: heap })
            }
            (Buffers::Ordinary, Some(gpu)) => {
                let buffer = gpu.allocate(bytes)?;
                (buffer.as_ptr(), Owner::Driver { _buffer: buffer })
            }
            (Buffers::Registered, _) => {
                let mut start = ptr::null_mut();
                ncclMemAlloc(&mut start, bytes).finished()?;
                (start, Owner::Library)
            }
        };
        let device = match gpu {
            Some(it) => Some(Device { gpu: it, streams: [it.stream()?, it.stream()?] }),
            None => None,
        };
        Ok(Self { start, bytes, owner, device })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.start.wrapping_add(offset)
    }

    /// Makes the pool's GPU, if any, the calling thread's.
    pub fn select(&self) -> Result<()> {
        Ok(self.device.iter().try_for_each(|device| Gpu::select(device.gpu.ordinal()).map(drop))?)
    }

    pub fn stream(&self, index: usize) -> Stream {
        Stream(self.device.as_ref().map_or(0, |it| it.streams[index].as_raw() as usize))
    }

    /// Starts a capture, during which the work of both streams goes into a graph.
    pub fn capture(&self) -> Result<Capture<'_>> {
        let device = self.device.as_ref().context("graphs need a GPU")?;
        Capture::begin(device.gpu, &device.streams)
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let device = self.device.as_ref().context("graphs need a GPU")?;
        graph.launch(device.gpu, &device.streams[0])
    }

    pub fn synchronize(&self) -> Result<()> {
        Ok(self.device.iter().flat_map(|it| &it.streams).try_for_each(gpu::Stream::synchronize)?)
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        ensure!(offset + data.len() <= self.bytes, "a write past the pool's end");
        // SAFETY: the range lies in the pool, and `data` does not.
        unsafe { self.copy(self.at(offset), data.as_ptr(), data.len()) }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        ensure!(offset + data.len() <= self.bytes, "a read past the pool's end");
        // SAFETY: the range lies in the pool, and `data` does not.
        unsafe { self.copy(data.as_mut_ptr(), self.at(offset), data.len()) }
    }

    /// # Safety
    /// Both pointers are valid for `bytes`, and the ranges do not overlap.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        let Some(Device { streams: [stream, _], .. }) = &self.device else {
            // SAFETY: both ranges are valid host memory, and are disjoint.
            unsafe { ptr::copy_nonoverlapping(from, to, bytes) };
            return Ok(());
        };
        // SAFETY: both ranges are valid and disjoint, and the copy ends before this returns.
        unsafe { stream.as_ref().copy(to, from, bytes) }?;
        Ok(stream.synchronize()?)
    }

    pub fn free(self) -> Result<()> {
        match self.owner {
            // SAFETY: ncclMemAlloc gave this address, and the pool ends here.
            Owner::Library => unsafe { ncclMemFree(self.start) }.finished(),
            _ => Ok(()),
        }
    }
}
