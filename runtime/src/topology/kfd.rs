//! Detects AMD GPUs and XGMI links from the kernel's KFD topology.

use std::collections::{BTreeMap, HashMap};

use super::sysfs::Root;
use super::{BusId, Gpu, GpuLink, Vendor};

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
const PROCESSES: &str = "sys/class/kfd/kfd/proc";
const XGMI: u64 = 11;
/// The weights of direct links: between GPUs, between partitions of one, and between partitions of
/// two. Other weights mark routes through a third GPU.
const DIRECT_WEIGHTS: [u64; 3] = [15, 13, 41];

/// Returns the GPUs in ROCm's order, which is that of the KFD nodes and not of the bus.
pub(super) fn gpus(root: &Root<'_>, notes: &mut Vec<String>) -> Vec<Gpu> {
    // In a container, the nodes of other containers are listed but cannot be read.
    let read = |number: u64| Some((number, Properties::read(root, &format!("{NODES}/{number}"))?));
    let numbers = root.names_in(NODES).into_iter().filter_map(|name| name.parse().ok());
    let nodes: BTreeMap<u64, Properties> = numbers.filter_map(read).collect();

    let present = || nodes.iter().filter(|(_, node)| node.get("simd_count") > 0);
    let mut gpus: Vec<Gpu> = present().map(|(_, node)| node.gpu()).collect();
    super::number_partitions(&mut gpus);

    let can_open = |node: &Properties| {
        root.can_use("dev/kfd")
            && root.can_use(&format!("dev/dri/renderD{}", node.get("drm_render_minor")))
    };
    let mut usable: Vec<Gpu> = Vec::new();
    for ((&number, _), mut gpu) in present().zip(gpus).filter(|((_, node), _)| can_open(node)) {
        let links: String = format!("{NODES}/{number}/io_links");
        for name in root.names_in(&links) {
            let Some(link) = Properties::read(root, &format!("{links}/{name}")) else { continue };
            let Some(far_end) = nodes.get(&link.get("node_to")) else { continue };
            if far_end.get("simd_count") == 0 {
                gpu.numa_node = u32::try_from(link.get("node_to")).ok();
            } else if link.is_direct_xgmi() && can_open(far_end) {
                gpu.add_link(GpuLink { peer: far_end.bus_id(), count: link.parallel_links() });
            }
        }
        gpu.numa_node = root.numa_node_of(gpu.bus_id.card()).or(gpu.numa_node);
        gpu.model = root.pci_text(gpu.bus_id.card(), "product_name");
        usable.push(gpu);
    }
    if usable.is_empty() && present().next().is_some() && root.exists("dev/kfd") {
        notes.push(
            "this user may not open the AMD GPUs; join the group of /dev/kfd and /dev/dri/renderD*"
                .to_owned(),
        );
    }
    usable
}

/// Returns the processes that hold memory on a GPU, each with its bytes.
pub(super) fn processes(root: &Root<'_>, gpu: BusId) -> Option<Vec<(u32, Option<u64>)>> {
    let mut nodes = root.names_in(NODES).into_iter().map(|name| format!("{NODES}/{name}"));
    let is_it = |node: Properties| node.get("simd_count") > 0 && node.bus_id() == gpu;
    let node: String = nodes.find(|node| Properties::read(root, node).is_some_and(is_it))?;
    let id: String = root.read(&format!("{node}/gpu_id"))?;
    let held = |pid: String| {
        let bytes: String = root.read(&format!("{PROCESSES}/{pid}/vram_{}", id.trim()))?;
        Some((pid.parse().ok()?, Some(bytes.trim().parse().ok().filter(|&it| it > 0)?)))
    };
    root.exists(PROCESSES).then(|| root.names_in(PROCESSES).into_iter().filter_map(held).collect())
}

/// A KFD `properties` file, with lines of `key number`. Its keys depend on the kernel's version.
struct Properties(HashMap<String, u64>);

impl Properties {
    fn read(root: &Root<'_>, directory: &str) -> Option<Self> {
        let text: String = root.read(&format!("{directory}/properties"))?;
        let pairs = text.lines().filter_map(|line| {
            let (key, value) = line.split_once(' ')?;
            Some((key.to_owned(), value.trim().parse().ok()?))
        });
        Some(Self(pairs.collect()))
    }

    /// The kernel writes 0 for what it does not know, so a missing key is 0 too.
    fn get(&self, key: &str) -> u64 {
        self.0.get(key).copied().unwrap_or(0)
    }

    fn bus_id(&self) -> BusId {
        BusId::new(self.get("domain") as u32, self.get("location_id") as u16)
    }

    fn gpu(&self) -> Gpu {
        let known = |key: &str| Some(self.get(key)).filter(|&value| value != 0);
        Gpu {
            architecture: known("gfx_target_version").map(|version| {
                format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)
            }),
            uuid: known("unique_id").map(|id| format!("GPU-{id:016x}")),
            ..Gpu::at(Vendor::Amd, self.bus_id())
        }
    }

    fn is_direct_xgmi(&self) -> bool {
        self.get("type") == XGMI && DIRECT_WEIGHTS.contains(&self.get("weight"))
    }

    /// Returns the number of parallel links. KFD gives the bandwidth of one as the minimum.
    fn parallel_links(&self) -> u32 {
        let count: Option<u64> = self.get("max_bandwidth").checked_div(self.get("min_bandwidth"));
        count.and_then(|count| u32::try_from(count).ok()).unwrap_or(1).max(1)
    }
}
