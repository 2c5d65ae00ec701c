//! Device memory that connections register, for GPUDirect RDMA. The CPU cannot touch it, so a
//! connection whose route does not reach it uses staging memory in its place.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rcx_kernels::gpu::{self, Allocation, Buffer, Gpu, Stream};

use super::driver_copies::{self, DriverCopies};
use super::net::NetMemory;
use crate::base::os::{Descriptor, lock, whole_pages};

/// In a request's range, the offsets from this one on lie in the connection's [`GpuMemory`].
pub(crate) const GPU_OFFSET: usize = 1 << 31;

/// Freeing waits for all of the GPU's kernels, which may be waiting for the thread that drops a
/// connection. So the last reference stays here until [`GpuMemory::free_unused`].
static ALLOCATED: Mutex<Vec<Arc<GpuMemory>>> = Mutex::new(Vec::new());

/// How an adapter registers device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GpuMapping {
    DmaBuf,
    /// By its address, through a kernel module such as nvidia-peermem.
    PeerMemory,
}

/// How a rank's adapters reach its GPU.
#[derive(Clone, Debug)]
pub(crate) struct GpuRoute {
    pub(crate) mapping: GpuMapping,
    /// The adapters that have proven to reach the memory, from near to far.
    pub(crate) adapters: Vec<usize>,
    /// Whether a receive can complete before the GPU sees its data. A read by the adapter then
    /// flushes the data.
    pub(crate) needs_flush: bool,
}

/// Of a copy between device memory and staging memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToGpu,
    ToHost,
}

pub(crate) struct GpuMemory {
    /// The adapters' registrations, which only their transport can read. They end before the memory.
    pub(super) pins: Mutex<Vec<Box<dyn Any + Send>>>,
    pub(super) route: GpuRoute,
    pub(super) dma_buf: Option<Descriptor>,
    addresses: Range<usize>,
    /// `None` for the program's memory.
    buffer: Option<Buffer>,
    driver: Option<Arc<DriverCopies>>,
}

/// Returns where a request's range lies in device memory, unless it lies in host memory.
pub(super) fn on_gpu(range: &Range<usize>) -> Option<Range<usize>> {
    Some(range.start.checked_sub(GPU_OFFSET)?..range.end - GPU_OFFSET)
}

/// Whether a request's range lies in a connection's memory.
pub(super) fn is_registered(
    range: &Range<usize>,
    host: Option<&NetMemory>,
    gpu: Option<&GpuMemory>,
) -> bool {
    match on_gpu(range) {
        Some(range) => gpu.is_some_and(|it| range.end <= it.bytes()),
        None => host.is_some_and(|it| range.end <= it.mapping.bytes()),
    }
}

fn export(gpu: Gpu, addresses: &Range<usize>, route: &GpuRoute) -> gpu::Result<Option<Descriptor>> {
    let open = || Descriptor::open(|| gpu.export_dma_buf(addresses.clone()));
    (route.mapping == GpuMapping::DmaBuf).then(open).transpose()
}

impl GpuMemory {
    /// Returns uninitialised memory. Without `driver` it is never staged, as a proof needs.
    pub(crate) fn allocate(
        gpu: Gpu,
        bytes: usize,
        route: GpuRoute,
        driver: Option<Arc<DriverCopies>>,
    ) -> gpu::Result<Arc<Self>> {
        let buffer = gpu.allocate_for_rdma(bytes)?;
        let addresses = buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.bytes();
        let (dma_buf, outcome) = match export(gpu, &addresses, &route) {
            Ok(file) => (file, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let (pins, buffer) = (Mutex::default(), Some(buffer));
        let memory = Arc::new(Self { pins, route, dma_buf, addresses, buffer, driver });
        lock(&ALLOCATED).push(Arc::clone(&memory));
        outcome.map(|()| memory)
    }

    /// Stands for the pages that an allocation of the program has now.
    pub(crate) fn of_program(
        gpu: Gpu,
        Allocation { start, bytes, .. }: Allocation,
        route: GpuRoute,
        driver: Arc<DriverCopies>,
    ) -> gpu::Result<Arc<Self>> {
        let addresses = whole_pages(start..start + bytes);
        let (pins, dma_buf) = (Mutex::default(), export(gpu, &addresses, &route)?);
        Ok(Arc::new(Self { pins, route, dma_buf, addresses, buffer: None, driver: Some(driver) }))
    }

    /// Frees what nothing refers to any more. No kernel of rcx's may be unfinished.
    pub(crate) fn free_unused() {
        let unused =
            Vec::from_iter(lock(&ALLOCATED).extract_if(.., |it| Arc::strong_count(it) == 1));
        drop(unused);
        driver_copies::free_unused();
    }

    pub(crate) fn address(&self) -> u64 {
        self.addresses.start as u64
    }

    pub(crate) fn bytes(&self) -> usize {
        self.addresses.len()
    }

    fn own_buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("a proof allocates its memory")
    }

    /// This and [`Self::download`] wait for the driver, so they are for init only.
    pub(crate) fn upload(&self, offset: usize, data: &[u8], stream: &Stream) -> Result<(), String> {
        let copy = || self.own_buffer().upload(offset, data, stream);
        self.own_buffer().gpu().despite_capture(copy).map_err(|it| it.to_string())
    }

    pub(crate) fn download(
        &self,
        offset: usize,
        data: &mut [u8],
        stream: &Stream,
    ) -> Result<(), String> {
        let copy = || self.own_buffer().download(offset, data, stream);
        self.own_buffer().gpu().despite_capture(copy).map_err(|it| it.to_string())
    }

    pub(super) fn may_be_staged(&self) -> bool {
        self.driver.is_some()
    }

    pub(super) fn driver(&self) -> &DriverCopies {
        self.driver.as_ref().expect("a proof's connection has no other route")
    }
}
