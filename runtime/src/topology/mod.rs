//! Detects a host's cores, NUMA nodes, interfaces, GPUs and GPU links, for the launcher's placement
//! and for the choice of algorithms. Detection never fails: what cannot be read is left out, with a
//! note.

mod bus_id;
mod cpu_list;
mod description;
mod directory;
mod distance;
mod host;
mod kfd;
mod locality;
mod nic;
mod numa;
mod nvidia;
mod nvml;
mod rdma;
mod sysfs;
mod telemetry;
#[cfg(test)]
mod tests;
mod variables;
mod visible;
mod xml;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub use bus_id::BusId;
pub use cpu_list::format_cpu_list;
pub use description::Description;
pub use directory::{DirectoryChoice, choose_directory, directory_name};
pub use distance::Distance;
pub(crate) use distance::PciPlace;
pub use host::{Core, Gpu, GpuLink, HostTopology, Interface, Vendor};
pub use locality::RankLocality;
pub use nic::{Nic, NicChoice};
pub(crate) use numa::NumaMap;
pub use rdma::{RdmaPort, rdma_ports};
pub use telemetry::{GpuProcess, GpuTelemetry, Lanes, MemoryErrors, Throttling};
pub use variables::Variables;

use self::nic::PciMap;
use self::sysfs::Root;
use crate::Result;

const NVML_LIBRARY: &str = "libnvidia-ml.so.1";
const NVSWITCH_CLASS: u32 = 0x06_8000;
/// The file in which NVIDIA's daemon describes a virtual machine.
const DEFAULT_OVERLAY: &str = "var/run/nvidia-topologyd/virtualTopology.xml";

/// Detects this host as this process sees it.
pub fn detect() -> HostTopology {
    detect_with(&Variables::from_environment())
}

/// Detects this host as a child with these variables would see it.
pub fn detect_with(variables: &Variables) -> HostTopology {
    detect_under(&Root(Path::new("/")), NVML_LIBRARY.as_ref(), &sysfs::usable_cpus(), variables)
}

/// Detects only the interfaces, which needs no GPU driver.
pub fn interfaces() -> Vec<Interface> {
    Root(Path::new("/")).interfaces()
}

/// Returns the host that a topology XML file describes, without the GPUs that this process's
/// variables hide.
pub fn from_file(path: &Path) -> Result<HostTopology> {
    Ok(Description::read(path)?.host(&Variables::from_environment()))
}

fn detect_under(
    root: &Root<'_>,
    nvml_library: &OsStr,
    usable_cpus: &[u32],
    variables: &Variables,
) -> HostTopology {
    let mut host = HostTopology {
        cpu_model: root.cpu_model(),
        cores: root.cores(usable_cpus),
        cpu_quota: root.cpu_quota(),
        interfaces: root.interfaces(),
        nics: rdma::ports_under(&Root(&root.0.join("sys/class/infiniband")))
            .into_iter()
            .map(Nic::from)
            .collect(),
        ..HostTopology::default()
    };
    // A job uses one vendor's GPUs, and an AMD GPU beside NVIDIA's is usually integrated graphics.
    let mut gpus: Vec<Gpu> = nvidia::gpus(root, nvml_library, variables, &mut host.notes);
    if gpus.is_empty() {
        gpus = kfd::gpus(root, &mut host.notes);
    }
    host.gpus = visible::select(gpus, variables, &mut host.notes);

    let overlay = overlay_path(root, variables).map(|path| Description::read(&path));
    match &overlay {
        Some(Ok(description)) => description.overlay(&mut host),
        // Cloud images set the variable for everyone, also in containers that lack the file.
        Some(Err(error)) => {
            host.notes.push(format!("going on without the overlay (NCCL_TOPO_FILE): {error}"))
        }
        None => {}
    }
    let description = overlay.as_ref().and_then(|it| it.as_ref().ok());
    PciMap { sysfs: Some(&root.0.join("sys")), description }.measure(&mut host);
    host
}

fn overlay_path(root: &Root<'_>, variables: &Variables) -> Option<PathBuf> {
    let default = || Some(root.0.join(DEFAULT_OVERLAY)).filter(|path| path.exists());
    variables.overlay.clone().or_else(default)
}

/// Returns whether the class is that of a display controller or a processing accelerator.
fn is_gpu_class(pci_class: u32) -> bool {
    matches!(pci_class >> 16, 0x03 | 0x12)
}

/// Marks AMD devices that share a card as its partitions.
fn number_partitions(gpus: &mut [Gpu]) {
    let cards: Vec<BusId> = gpus.iter().map(|gpu| gpu.bus_id.card()).collect();
    for (index, gpu) in gpus.iter_mut().enumerate() {
        let on_card = |cards: &[BusId]| cards.iter().filter(|&&it| it == gpu.bus_id.card()).count();
        gpu.partition = (on_card(&cards) > 1).then_some(on_card(&cards[..index]) as u32);
    }
}
