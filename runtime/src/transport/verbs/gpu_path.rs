//! How one rail reaches a connection's device memory: directly, with a flush after receives where
//! the GPU needs one, or through staging memory if the rail is not part of the proven route or
//! cannot register the memory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::config::Config;
use super::device::{Rail, Region};
use super::queue_pair::QueuePair;
use super::{Adapters, abi};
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

/// Registers device memory, or returns the adapter's registration of it. `access` is 0 for a sender.
pub(super) fn register(
    rail: &Rail,
    memory: &Arc<GpuMemory>,
    access: u32,
    config: &Config,
) -> Result<Arc<Region>, String> {
    let flushes = access != 0 && memory.route.needs_flush;
    let access = access | if flushes { abi::ACCESS_REMOTE_READ } else { 0 };
    rail.device.register_gpu(memory, access | ordering(config))
}

fn ordering(config: &Config) -> u32 {
    if config.has_relaxed_ordering { abi::ACCESS_RELAXED_ORDERING } else { 0 }
}

/// What is left to do when a message for device memory has arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    Complete,
    NeedsFlush,
    NeedsUpload,
}

pub(super) struct GpuPath {
    /// A queue pair that is connected to itself. It is dropped before the region that it reads.
    flusher: Option<Box<QueuePair>>,
    open_flushes: u32,
    pub region: Arc<Region>,
    pub is_staged: bool,
}

impl GpuPath {
    /// Returns the queue pair's path, which the first call opens. `access` is 0 for a sender.
    pub fn of<'a>(
        pair: &'a mut QueuePair,
        memory: &Arc<GpuMemory>,
        access: u32,
        adapters: &Adapters,
    ) -> Result<&'a Self, String> {
        Ok(match &mut pair.gpu {
            Some(path) => path,
            none => none.insert(Self::open(&pair.rail, memory, access, adapters)?),
        })
    }

    fn open(
        rail: &Arc<Rail>,
        memory: &Arc<GpuMemory>,
        access: u32,
        Adapters { rails, config, .. }: &Adapters,
    ) -> Result<Self, String> {
        let is_proven = memory.route.adapters.iter().any(|&it| Arc::ptr_eq(&rails[it], rail));
        let (region, is_staged) = match is_proven.then(|| register(rail, memory, access, config)) {
            Some(Ok(region)) => (region, false),
            Some(Err(cause)) if !memory.may_be_staged() => return Err(cause),
            _ => (rail.device.register(memory.staging()?, access | ordering(config))?, true),
        };
        let flushes = access != 0 && memory.route.needs_flush && !is_staged;
        let flusher = flushes.then(|| QueuePair::to_itself(rail, config).map(Box::new));
        Ok(Self { flusher: flusher.transpose()?, open_flushes: 0, region, is_staged })
    }

    pub fn arrival(&self) -> Arrival {
        match self {
            Self { is_staged: true, .. } => Arrival::NeedsUpload,
            Self { flusher: Some(_), .. } => Arrival::NeedsFlush,
            _ => Arrival::Complete,
        }
    }

    /// Reads the first byte of a message that has arrived. On PCIe, a read does not overtake the
    /// adapter's earlier writes.
    pub fn start_flush(&mut self, message: &Range<usize>) -> Result<(), String> {
        let Some(flusher) = &mut self.flusher else { return Ok(()) };
        let mut source = self.region.remote();
        source.remote_addr += message.start as u64;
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
    pub fn flush(&mut self, message: &Range<usize>) -> bool {
        let (start, mut outcome) = (Instant::now(), self.start_flush(message).map(|()| false));
        while outcome == Ok(false) && start.elapsed() < TIME_TO_FLUSH {
            outcome = self.has_flushed();
        }
        outcome == Ok(true)
    }
}
