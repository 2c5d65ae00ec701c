//! `NCCL_LAUNCH_ORDER_IMPLICIT=1`: kernels of different communicators cannot deadlock, if all ranks
//! launch them in one order.
//!
//! They need no order while all of them fit on the GPU at once. Otherwise each waits for the one
//! that was launched before it. So does a captured one, since more communicators may exist by the
//! time of a replay.

use std::sync::{Arc, Mutex};

use rcx_kernels::gpu::{Event, Gpu, Result, StreamRef};

use super::freeing;
use super::setup::DeviceComm;
use crate::base::os::lock;
use crate::base::settings;
use crate::control::PeerTable;

/// Events after the last of some launches, in streams and in graphs.
pub(super) struct LastLaunch {
    pub event: Event,
    /// An event after the latest captured launch, and the id of that capture.
    captured: Mutex<(Event, Option<u64>)>,
}

impl LastLaunch {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { event: gpu.event()?, captured: Mutex::new((gpu.event()?, None)) })
    }

    pub fn wait(&self, stream: StreamRef, capture: Option<u64>) -> Result<()> {
        match &*lock(&self.captured) {
            (event, id) if capture.is_some() && capture == *id => stream.wait_for(event, false),
            _ => stream.wait_for(&self.event, capture.is_some()),
        }
    }

    pub fn record(&self, stream: StreamRef, capture: Option<u64>) -> Result<()> {
        stream.record(&self.event, capture.is_some())?;
        if capture.is_some() {
            let (event, id) = &mut *lock(&self.captured);
            stream.record(event, false)?;
            *id = capture;
        }
        Ok(())
    }
}

pub(super) struct LaunchOrder {
    gpu: Gpu,
    resident_ctas: u32,
    /// Shared by the GPU's communicators, whose resources keep it for their graphs.
    last: Arc<LastLaunch>,
}

impl LaunchOrder {
    /// Returns `None` where launches are not to be ordered.
    pub fn new(comm: &DeviceComm, peers: &PeerTable) -> Result<Option<Self>> {
        let place = |rank| (peers.info(rank).process(), peers.info(rank).locality.bus_id());
        let neighbours = &peers.nodes.hosts()[peers.nodes.host_of(peers.rank)];
        let beside = neighbours.iter().filter(|&&it| place(it) == place(peers.rank));
        // Ranks of one process that share a GPU wait for each other, and so must run at once.
        if !settings::orders_launches() || beside.count() > 1 {
            return Ok(None);
        }
        let (gpu, fresh) = (comm.gpu(), Arc::new(LastLaunch::new(comm.gpu())?));
        let registry = freeing::registry();
        let mut on_gpu = registry.in_use().filter(|it| it.arena.gpu() == gpu);
        let last = Arc::clone(on_gpu.find_map(|it| it.last_on_gpu.get()).unwrap_or(&fresh));
        comm.resources.last_on_gpu.get_or_init(|| Arc::clone(&last));
        Ok(Some(Self { gpu, resident_ctas: comm.kernel.resident_ctas, last }))
    }

    /// Puts what `enqueue` adds to the stream in its place among the GPU's launches.
    pub fn around(
        &self,
        stream: StreamRef,
        capture: Option<u64>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let reserved_ctas: u32 = (freeing::registry().in_use())
            .filter(|it| it.arena.gpu() == self.gpu)
            .map(|it| it.reserved_ctas)
            .sum();
        if capture.is_some() || reserved_ctas > self.resident_ctas {
            self.last.wait(stream, capture)?;
        }
        let result = enqueue();
        self.last.record(stream, capture).and(result)
    }
}
