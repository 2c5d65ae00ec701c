//! The result of detection: one host's cores, interfaces and GPUs. Agents send it to the head,
//! which places ranks by it.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{BusId, Nic};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostTopology {
    pub cpu_model: Option<String>,
    /// The cores that this process may use, ordered by NUMA node and then by first CPU. This is
    /// empty only for a topology file that names no CPUs.
    pub cores: Vec<Core>,
    /// The container's share of CPU time in whole CPUs, rounded up, if it has a limit.
    pub cpu_quota: Option<u32>,
    /// Interfaces that are up, without loopback.
    pub interfaces: Vec<Interface>,
    /// The visible GPUs; a program's device `i` is `gpus[i]`.
    pub gpus: Vec<Gpu>,
    /// In the order of their PCI addresses.
    pub nics: Vec<Nic>,
    /// Warnings for the user about the detection, such as a driver that did not answer.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Core {
    /// The usable hardware threads, ascending and never empty.
    pub cpus: Vec<u32>,
    pub numa_node: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub megabits_per_second: Option<u32>,
    pub numa_node: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// One device as a program sees it: a card, a die, or a partition of a card.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub vendor: Vendor,
    pub model: Option<String>,
    /// A name such as `sm_90` or `gfx942`.
    pub architecture: Option<String>,
    pub uuid: Option<String>,
    pub bus_id: BusId,
    /// The index of this partition, if the card is partitioned.
    pub partition: Option<u32>,
    pub numa_node: Option<u32>,
    /// NVLink or XGMI links to other GPUs, visible or not, ordered by peer.
    pub links: Vec<GpuLink>,
    /// The number of NVLinks to switches, which join all GPUs that have any.
    pub switch_links: u32,
    /// The entry that selects this GPU in its vendor's visible-devices variable.
    pub selector: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuLink {
    pub peer: BusId,
    /// The number of parallel links.
    pub count: u32,
}

impl HostTopology {
    /// Returns every usable CPU, ascending.
    pub fn cpus(&self) -> Vec<u32> {
        let mut cpus: Vec<u32> = self.cores.iter().flat_map(|core| &core.cpus).copied().collect();
        cpus.sort_unstable();
        cpus
    }

    /// Returns the NUMA nodes that have a usable core, ascending.
    pub fn numa_nodes(&self) -> Vec<u32> {
        let mut nodes: Vec<u32> = self.cores.iter().map(|core| core.numa_node).collect();
        nodes.dedup();
        nodes
    }

    pub(super) fn gpu_at(&self, bus_id: BusId) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.bus_id == bus_id)
    }

    /// Returns the variables to set, or with `None` to remove, so that a child sees exactly the
    /// GPUs at these indices, in this order.
    pub fn show_only(&self, indices: &[usize]) -> Vec<(&'static str, Option<String>)> {
        let shown = indices.iter().filter_map(|&index| self.gpus.get(index));
        let list: String = shown.map(|gpu| gpu.selector.as_str()).collect::<Vec<_>>().join(",");
        match self.gpus.first().map(|gpu| gpu.vendor) {
            None => Vec::new(),
            Some(Vendor::Nvidia) => vec![("CUDA_VISIBLE_DEVICES", Some(list))],
            // The other two variables are removed, because they would index into the first's
            // result.
            Some(Vendor::Amd) => vec![
                ("ROCR_VISIBLE_DEVICES", Some(list)),
                ("HIP_VISIBLE_DEVICES", None),
                ("CUDA_VISIBLE_DEVICES", None),
            ],
        }
    }
}

impl Gpu {
    /// Returns a GPU of which only the vendor and the address are known.
    pub fn at(vendor: Vendor, bus_id: BusId) -> Self {
        Self {
            vendor,
            model: None,
            architecture: None,
            uuid: None,
            bus_id,
            partition: None,
            numa_node: None,
            links: Vec::new(),
            switch_links: 0,
            selector: String::new(),
        }
    }

    /// Returns the number of direct links to `peer`.
    pub fn links_to(&self, peer: &Self) -> u32 {
        self.links.iter().find(|link| link.peer == peer.bus_id).map_or(0, |link| link.count)
    }

    /// Adds to the links that already lead to that peer. A link to the GPU itself, which some files
    /// have, is ignored.
    pub(super) fn add_link(&mut self, link: GpuLink) {
        match self.links.binary_search_by_key(&link.peer, |known| known.peer) {
            _ if link.peer == self.bus_id || link.count == 0 => {}
            Ok(at) => self.links[at].count = self.links[at].count.saturating_add(link.count),
            Err(at) => self.links.insert(at, link),
        }
    }
}

impl Vendor {
    pub(super) fn from_pci_id(id: u32) -> Option<Self> {
        match id {
            0x10de => Some(Self::Nvidia),
            0x1002 => Some(Self::Amd),
            _ => None,
        }
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
        })
    }
}
