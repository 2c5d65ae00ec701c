//! Detects NVIDIA GPUs and NVLinks through NVML. Without NVML it finds only the GPUs, from the
//! driver's files in /proc.

use std::cmp::Reverse;
use std::ffi::OsStr;

use super::nvml::{Device, MAX_LINKS, Nvml};
use super::sysfs::Root;
use super::{BusId, Gpu, GpuLink, NVSWITCH_CLASS, Variables, Vendor};

const DRIVER_FILES: &str = "proc/driver/nvidia/gpus";

/// Returns the GPUs in CUDA's order.
pub(super) fn gpus(
    root: &Root<'_>,
    nvml_library: &OsStr,
    variables: &Variables,
    notes: &mut Vec<String>,
) -> Vec<Gpu> {
    let mut ranked: Vec<(Option<(u32, u32)>, Gpu)> = match Nvml::open(nvml_library) {
        Ok(nvml) => nvml.devices().into_iter().flat_map(|card| from_nvml(root, card)).collect(),
        Err(status) => {
            let gpus: Vec<Gpu> = from_driver_files(root);
            if gpus.len() > 1 || (status.is_some() && !gpus.is_empty()) {
                let cause: String =
                    status.map_or("is missing".into(), |it| format!("gave error {it}"));
                notes.push(format!(
                    "NVLinks are unknown because {} {cause}; check that nvidia-smi works",
                    nvml_library.display()
                ));
            }
            gpus.into_iter().map(|gpu| (None, gpu)).collect()
        }
    };
    // By default CUDA puts the fastest first, by a rule that it does not publish.
    let by_bus: bool = variables.cuda_device_order.as_deref() == Some("PCI_BUS_ID");
    ranked.sort_by_key(|(capability, gpu)| (Reverse(capability.filter(|_| !by_bus)), gpu.bus_id));
    let mut gpus: Vec<Gpu> = ranked.into_iter().map(|(_, gpu)| gpu).collect();

    // Selectors are indices where those are certain, since many programs expect numbers in
    // `CUDA_VISIBLE_DEVICES`.
    let order_is_known: bool = by_bus || gpus.iter().all(|gpu| gpu.model == gpus[0].model);
    let by_index: bool = order_is_known && gpus.iter().all(|gpu| gpu.partition.is_none());
    for gpu in &mut gpus {
        gpu.numa_node = root.numa_node_of(gpu.bus_id);
        gpu.selector = gpu.uuid.clone().filter(|_| !by_index).unwrap_or_default();
    }
    gpus
}

/// Returns the card, or its MIG instances, each with its compute capability.
fn from_nvml(root: &Root<'_>, card: Device<'_>) -> Vec<(Option<(u32, u32)>, Gpu)> {
    let Some(bus_id) = card.bus_id() else { return Vec::new() };
    let capability: Option<(u32, u32)> = card.compute_capability();
    let describe = |device: Device<'_>, partition: Option<u32>| Gpu {
        model: device.name(),
        architecture: capability.map(|(major, minor)| format!("sm_{major}{minor}")),
        uuid: device.uuid(),
        partition,
        ..Gpu::at(Vendor::Nvidia, bus_id)
    };
    if let Some(instances) = card.instances() {
        let numbered = instances.into_iter().zip(0..);
        return numbered.map(|(part, number)| (capability, describe(part, Some(number)))).collect();
    }
    let mut gpu: Gpu = describe(card, None);
    for far_end in (0..MAX_LINKS).filter_map(|link| card.far_end(link)) {
        // A virtual machine does not see the switches that its GPUs are plugged into.
        let looks_like_switch =
            || far_end.bus_id.is_none_or(|peer| root.pci_class(peer) == Some(NVSWITCH_CLASS));
        if far_end.is_switch.unwrap_or_else(looks_like_switch) {
            gpu.switch_links += 1;
        } else if let Some(peer) = far_end.bus_id {
            gpu.add_link(GpuLink { peer, count: 1 });
        }
    }
    vec![(capability, gpu)]
}

fn from_driver_files(root: &Root<'_>) -> Vec<Gpu> {
    let describe = |name: String| {
        let information: String = root.read(&format!("{DRIVER_FILES}/{name}/information"))?;
        let field = |key: &str| {
            let value = information.lines().find_map(|line| line.strip_prefix(key))?;
            Some(value.trim().to_owned())
        };
        // A container is shown all of the host's GPUs here.
        root.can_use(&format!("dev/nvidia{}", field("Device Minor:")?)).then_some(Gpu {
            model: field("Model:"),
            uuid: field("GPU UUID:").filter(|uuid| !uuid.contains('?')),
            ..Gpu::at(Vendor::Nvidia, BusId::parse(&name)?)
        })
    };
    root.names_in(DRIVER_FILES).into_iter().filter_map(describe).collect()
}
