//! Applies a topology file, which either replaces detection or corrects what was detected.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rcx_algorithms::decode_text;

use super::nic::PciMap;
use super::{
    BusId, Core, Gpu, HostTopology, Interface, Nic, PciPlace, Variables, Vendor, visible, xml,
};
use crate::{Error, Result};

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, Default)]
pub struct Description {
    /// The NUMA node of each CPU that the file names.
    node_of_cpu: BTreeMap<u32, u32>,
    pub(super) devices: Vec<DescribedDevice>,
    pub(super) interfaces: Vec<Interface>,
    pub(super) nics: Vec<Nic>,
    text: String,
}

pub(super) struct DescribedNode {
    pub number: u32,
    pub cpus: Vec<u32>,
}

#[derive(Clone, Debug)]
pub(super) struct DescribedDevice {
    /// This is `None` where the file gives only an address.
    pub is_gpu: Option<bool>,
    /// The GPU's number in CUDA or HIP.
    pub index: Option<u32>,
    /// The target and count of each link to an NVSwitch.
    pub to_switches: Vec<(Option<BusId>, u32)>,
    pub gpu: Gpu,
    /// The outermost and the innermost PCI switch around it.
    pub switches: Option<[BusId; 2]>,
}

impl Description {
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |problem: String| {
            Error::argument(format!("cannot use the topology file {}: {problem}", path.display()))
        };
        let mut bytes: Vec<u8> = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(error.to_string()))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(refuse(format!("it is over the limit of {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let text = decode_text(&bytes).map_err(|error| refuse(error.to_string()))?;
        Self::parse(text.into_owned()).map_err(|problem| {
            refuse(format!("{problem}; it must be topology XML as NCCL_TOPO_DUMP_FILE writes it"))
        })
    }

    fn parse(text: String) -> std::result::Result<Self, String> {
        let mut description: Self = xml::parse(&text)?;
        let mut seen: BTreeSet<(BusId, Option<u32>)> = BTreeSet::new();
        for device in description.gpus() {
            if !seen.insert((device.gpu.bus_id, device.index)) {
                return Err(format!("the GPU {} is described twice", device.gpu.bus_id));
            }
        }
        let gpus: BTreeSet<BusId> = seen.into_iter().map(|(bus_id, _)| bus_id).collect();
        for device in &mut description.devices {
            // Some files repeat all of a GPU's switch links once for each GPU behind the switch.
            let add = |sum: u32, &(target, count): &(Option<BusId>, u32)| match target {
                Some(target) if gpus.contains(&target) => sum.max(count),
                _ => sum.saturating_add(count),
            };
            device.gpu.switch_links = device.to_switches.iter().fold(0, add);
        }
        Ok(Self { text, ..description })
    }

    /// Returns the file's content, for the launcher to send to other hosts.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn add_node(&mut self, node: DescribedNode) {
        for cpu in node.cpus {
            self.node_of_cpu.entry(cpu).or_insert(node.number);
        }
    }

    pub(super) fn place_of(&self, bus_id: BusId) -> Option<PciPlace> {
        let device = self.devices.iter().find(|device| device.gpu.bus_id == bus_id)?;
        Some(PciPlace::described(device.switches, device.gpu.numa_node))
    }

    fn gpus(&self) -> impl Iterator<Item = &DescribedDevice> {
        self.devices.iter().filter(|device| device.is_gpu == Some(true))
    }

    /// Returns the described host. Files do not say which CPUs share a core, so each CPU counts as
    /// one.
    pub fn host(&self, variables: &Variables) -> HostTopology {
        let core = |(&cpu, &numa_node): (&u32, &u32)| Core { cpus: vec![cpu], numa_node };
        let mut cores: Vec<Core> = self.node_of_cpu.iter().map(core).collect();
        cores.sort_by_key(|core| core.numa_node);

        let mut devices: Vec<&DescribedDevice> = self.gpus().collect();
        devices.sort_by_key(|device| (device.index.unwrap_or(u32::MAX), device.gpu.bus_id));
        let mut gpus: Vec<Gpu> = devices.iter().map(|device| device.gpu.clone()).collect();
        if gpus.iter().all(|gpu| gpu.vendor == Vendor::Amd) {
            super::number_partitions(&mut gpus);
        }

        let mut notes: Vec<String> = Vec::new();
        let unclassified = self.devices.iter().filter(|device| device.is_gpu.is_none()).count();
        let overlay: &str = "name it in NCCL_TOPO_FILE instead, to have the rest detected";
        if gpus.is_empty() && unclassified > 0 {
            notes.push(format!(
                "the topology file does not say which of its {unclassified} devices are GPUs; {overlay}"
            ));
        } else if gpus.len() > 1 && gpus.iter().all(|gpu| gpu.architecture.is_none()) {
            notes
                .push(format!("the topology file does not say how its GPUs are linked; {overlay}"));
        }
        let gpus: Vec<Gpu> = visible::select(gpus, variables, &mut notes);
        let interfaces: Vec<Interface> = self.interfaces.clone();
        let mut nics: Vec<Nic> = self.nics.clone();
        nics.sort_by_key(|nic| nic.bus_id);
        let mut host =
            HostTopology { cores, interfaces, gpus, nics, notes, ..HostTopology::default() };
        PciMap { sysfs: None, description: Some(self) }.measure(&mut host);
        host
    }

    /// Overrides detected values with the file's. It adds no device, since a host cannot use what
    /// it lacks.
    pub(super) fn overlay(&self, host: &mut HostTopology) {
        for core in &mut host.cores {
            core.numa_node = *self.node_of_cpu.get(&core.cpus[0]).unwrap_or(&core.numa_node);
        }
        host.cores.sort_by_key(|core| (core.numa_node, core.cpus[0]));
        for gpu in &mut host.gpus {
            let at = |bus_id: BusId| self.devices.iter().find(|device| device.gpu.bus_id == bus_id);
            let Some(DescribedDevice { gpu: described, .. }) =
                at(gpu.bus_id).or_else(|| at(gpu.bus_id.card()))
            else {
                continue;
            };
            gpu.numa_node = described.numa_node.or(gpu.numa_node);
            if gpu.partition.is_none()
                && (described.switch_links > 0 || !described.links.is_empty())
            {
                gpu.links.clone_from(&described.links);
                gpu.switch_links = described.switch_links;
            }
        }
        for interface in &mut host.interfaces {
            if let Some(described) = self.interfaces.iter().find(|it| it.name == interface.name) {
                interface.numa_node = described.numa_node.or(interface.numa_node);
                interface.megabits_per_second =
                    described.megabits_per_second.or(interface.megabits_per_second);
            }
        }
    }
}
