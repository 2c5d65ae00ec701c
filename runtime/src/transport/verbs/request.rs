//! A send or a receive that has not ended, and where its bytes lie.

use std::ops::Range;
use std::sync::Arc;

use super::host_buffers::InBuffer;
use super::staged_copies::Staging;
use crate::base::os::registered::HostRegion;
use crate::transport::gpu_memory::{GpuMemory, is_registered, on_gpu};
use crate::transport::net::NetMemory;

pub(super) struct Request {
    /// Offsets from the start of `place`.
    pub range: Range<usize>,
    pub place: Place,
}

pub(super) enum Place {
    /// The connection's host memory.
    Own,
    Buffer(InBuffer),
    /// With the host memory through which the message passes if its route does not reach the GPU.
    Gpu(Arc<GpuMemory>, Option<Arc<Staging>>),
}

impl Request {
    /// For a range in the connection's memory.
    pub fn new(
        range: Range<usize>,
        host: Option<&NetMemory>,
        gpu: Option<&Arc<GpuMemory>>,
    ) -> Self {
        assert!(is_registered(&range, host, gpu.map(|it| &**it)));
        match on_gpu(&range).zip(gpu) {
            Some((range, memory)) => Self::on_gpu(memory, range),
            None => Self { range, place: Place::Own },
        }
    }

    pub fn in_buffer(region: &Arc<HostRegion>, addresses: Range<usize>) -> Self {
        assert!(region.addresses.start <= addresses.start && addresses.end <= region.addresses.end);
        let buffer = InBuffer { region: Arc::clone(region), address: addresses.start };
        Self { range: 0..addresses.len(), place: Place::Buffer(buffer) }
    }

    pub fn on_gpu(memory: &Arc<GpuMemory>, range: Range<usize>) -> Self {
        assert!(range.end <= memory.bytes());
        Self { range, place: Place::Gpu(Arc::clone(memory), None) }
    }

    /// Returns where the CPU finds the message. `own` is the connection's memory.
    ///
    /// # Panics
    /// If it is in device memory and has no staging memory.
    pub fn host_address(&self, own: Option<&NetMemory>) -> *mut u8 {
        match &self.place {
            Place::Own => own.expect("`new` has checked it").mapping.at(self.range.start),
            Place::Buffer(buffer) => buffer.address as *mut u8,
            Place::Gpu(_, staging) => staging.as_ref().expect("it is staged").memory.at(0),
        }
    }
}
