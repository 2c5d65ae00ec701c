//! A rank's GPU and its links, which the rank sends in its peer info. The choice of an algorithm
//! directory depends on them.

use std::env;
use std::path::Path;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{BusId, Gpu, HostTopology};

/// A rank's place in its host's topology. The default is a rank without a GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankLocality {
    pub(super) gpu: Option<GpuLocality>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct GpuLocality {
    pub bus_id: BusId,
    pub architecture: Option<String>,
    /// The GPUs that an NVLink or XGMI link leads to.
    pub peers: Vec<BusId>,
    pub on_switch: bool,
}

impl RankLocality {
    /// Returns the locality of a rank that uses `host.gpus[gpu]`, or no GPU.
    pub fn new(host: &HostTopology, gpu: Option<usize>) -> Self {
        Self { gpu: gpu.and_then(|index| host.gpus.get(index)).map(GpuLocality::of) }
    }

    pub(crate) fn bus_id(&self) -> Option<BusId> {
        self.gpu.as_ref().map(|it| it.bus_id)
    }

    /// Returns this rank's locality from the PCI address of its GPU. Without one, nothing is
    /// detected.
    pub fn of_rank(gpu_bus_id: Option<&str>) -> Self {
        let Some(bus_id) = gpu_bus_id.and_then(BusId::parse) else { return Self::default() };
        // Starting NVML takes long, and a program may make many communicators.
        static DETECTED: LazyLock<HostTopology> = LazyLock::new(super::detect);
        let described: Option<HostTopology> =
            env::var_os("RCX_TOPOLOGY").and_then(|path| super::from_file(Path::new(&path)).ok());
        let own: Option<&Gpu> = match &described {
            // A topology file need not have this host's PCI addresses. `RCX_DEVICE` then picks the
            // GPU.
            Some(host) => host
                .gpu_at(bus_id)
                .or_else(|| host.gpus.get(env::var("RCX_DEVICE").ok()?.parse::<usize>().ok()?)),
            None => DETECTED.gpu_at(bus_id),
        };
        let unknown =
            || GpuLocality { bus_id, architecture: None, peers: Vec::new(), on_switch: false };
        Self { gpu: Some(own.map_or_else(unknown, GpuLocality::of)) }
    }
}

impl GpuLocality {
    fn of(gpu: &Gpu) -> Self {
        Self {
            bus_id: gpu.bus_id,
            architecture: gpu.architecture.clone(),
            peers: gpu.links.iter().map(|link| link.peer).collect(),
            on_switch: gpu.switch_links > 0,
        }
    }

    /// Returns whether data reaches `other`, on the same host, without crossing PCIe.
    pub fn is_linked_to(&self, other: &Self) -> bool {
        self.bus_id.card() == other.bus_id.card()
            || (self.on_switch && other.on_switch)
            || self.peers.contains(&other.bus_id)
            || other.peers.contains(&self.bus_id)
    }
}
