//! How one rail reaches device memory: directly, with a flush after receives where
//! the GPU needs one, or through staging memory if the rail is not part of the proven route or
//! cannot register the memory.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::config::Config;
use super::device::{Device, Rail, Region};
use super::queue_pair::QueuePair;
use super::{Adapters, abi};
use crate::base::os::lock;
use crate::transport::gpu_memory::GpuMemory;

/// Any of these exists while a module lets adapters register device memory by its address.
const PEER_MEMORY_MODULES: [&str; 5] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
    "/sys/kernel/mm/memory_peers/amdkfd/version",
    "/sys/kernel/memory_peers/amdkfd/version",
];
const TIME_TO_FLUSH: Duration = Duration::from_millis(200);

pub(super) fn has_peer_memory() -> bool {
    PEER_MEMORY_MODULES.iter().any(|it| Path::new(it).exists())
}

/// One adapter's registration of device memory. It is stored there, so that both end together.
struct Pin {
    device: Arc<Device>,
    access: u32,
    region: Arc<Region>,
}

/// Registers device memory, or returns the adapter's registration of it. `access` is 0 for a sender.
pub(super) fn register(
    Rail { device, .. }: &Rail,
    memory: &GpuMemory,
    access: u32,
    config: &Config,
) -> Result<Arc<Region>, String> {
    let mut pins = lock(&memory.pins);
    let mut own = pins.iter().filter_map(|it| it.downcast_ref::<Pin>());
    if let Some(known) = own.find(|it| Arc::ptr_eq(&it.device, device) && it.access == access) {
        return Ok(Arc::clone(&known.region));
    }
    let flushes = access != 0 && memory.route.needs_flush;
    let flags = access | ordering(config) | if flushes { abi::ACCESS_REMOTE_READ } else { 0 };
    let (range, dma_buf) = ((memory.address(), memory.bytes()), memory.dma_buf.as_ref());
    let region = device.register_range(Arc::new(()), range, dma_buf, flags)?;
    pins.push(Box::new(Pin { device: Arc::clone(device), access, region: Arc::clone(&region) }));
    Ok(region)
}

pub(super) fn ordering(config: &Config) -> u32 {
    if config.has_relaxed_ordering { abi::ACCESS_RELAXED_ORDERING } else { 0 }
}

/// What a queue pair needs for device memory.
#[derive(Default)]
pub(super) struct GpuPath {
    /// A queue pair that is connected to itself.
    flusher: Option<Box<QueuePair>>,
    open_flushes: u32,
    /// A registration can take long to fail, so it is tried once on each route.
    refused: Vec<Weak<GpuMemory>>,
}

impl QueuePair {
    /// Returns the adapter's registration of the memory, or `None` if its messages must be staged.
    /// `access` is 0 for a sender.
    pub fn reach(
        &mut self,
        memory: &Arc<GpuMemory>,
        access: u32,
        Adapters { rails, config, .. }: &Adapters,
    ) -> Result<Option<Arc<Region>>, String> {
        let Self { rail, gpu: path, .. } = self;
        let is_proven = memory.route.adapters.iter().any(|&it| Arc::ptr_eq(&rails[it], rail));
        if !is_proven || path.refused.iter().any(|it| it.as_ptr() == Arc::as_ptr(memory)) {
            return Ok(None);
        }
        match register(rail, memory, access, config) {
            Ok(region) => {
                if access != 0 && memory.route.needs_flush && path.flusher.is_none() {
                    path.flusher = Some(Box::new(Self::to_itself(rail, config)?));
                }
                Ok(Some(region))
            }
            Err(cause) if !memory.may_be_staged() => Err(cause),
            Err(_) => {
                path.refused.retain(|it| it.strong_count() > 0);
                path.refused.push(Arc::downgrade(memory));
                Ok(None)
            }
        }
    }
}

impl GpuPath {
    /// Reads a byte that has arrived at this offset. On PCIe, a read does not overtake the adapter's
    /// earlier writes. The caller keeps the memory until the flush has ended.
    pub fn start_flush(
        &mut self,
        (memory, offset): (&Arc<GpuMemory>, usize),
        config: &Config,
    ) -> Result<(), String> {
        let Some(flusher) = &mut self.flusher else { return Ok(()) };
        let source = register(&flusher.rail, memory, super::TARGET_ACCESS, config)?.at(offset);
        flusher.read_byte(source).map(|()| self.open_flushes += 1)
    }

    /// Returns whether all flushes have ended.
    pub fn has_flushed(&mut self) -> Result<bool, String> {
        while let Some(flusher) = self.flusher.as_ref().filter(|_| self.open_flushes > 0) {
            if flusher.poll()?.is_none() {
                return Ok(false);
            }
            self.open_flushes -= 1;
        }
        Ok(true)
    }

    /// Flushes and waits. Returns false if the adapter no longer can.
    pub fn flush(&mut self, byte: (&Arc<GpuMemory>, usize), config: &Config) -> bool {
        let (start, mut outcome) = (Instant::now(), self.start_flush(byte, config).map(|()| false));
        while outcome == Ok(false) && start.elapsed() < TIME_TO_FLUSH {
            outcome = self.has_flushed();
        }
        outcome == Ok(true)
    }
}
