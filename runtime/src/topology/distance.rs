//! How far apart two devices of a host are, in NCCL's terms. That decides whether GPUs use peer
//! access, and which adapters they use.

use std::path::Path;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::{BusId, RankLocality};

/// The path between two devices, ordered from nearest to farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Distance {
    /// The same GPU.
    Loc,
    /// NVLink or XGMI.
    Nvl,
    /// One PCIe switch.
    Pix,
    /// Several PCIe switches.
    Pxb,
    /// A CPU's host bridge.
    Phb,
    /// The link between two CPUs.
    Sys,
}

impl fmt::Display for Distance {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_uppercase())
    }
}

impl Distance {
    /// Parses a value of `NCCL_P2P_LEVEL`. A level that rcx does not model counts as the next
    /// nearer.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        const BY_NUMBER: [Distance; 4] =
            [Distance::Loc, Distance::Pix, Distance::Pxb, Distance::Phb];
        Some(match text.to_ascii_uppercase().as_str() {
            "LOC" => Self::Loc,
            "NVL" | "NVB" | "C2C" | "XGMI" => Self::Nvl,
            "PIX" => Self::Pix,
            "PXB" | "P2C" | "PXN" => Self::Pxb,
            "PHB" => Self::Phb,
            "SYS" => Self::Sys,
            number => *BY_NUMBER.get(number.parse::<usize>().ok()?).unwrap_or(&Self::Sys),
        })
    }

    /// Returns the greatest distance at which NCCL uses peer access by default. Beyond a PCIe
    /// switch, many CPUs forward such traffic slowly. AMD's do well with two GPUs, and RCCL allows
    /// any distance.
    pub(crate) fn default_for_peer_access(has_amd_gpus: bool, gpus_on_host: usize) -> Self {
        let has_amd_cpu =
            || fs::read_to_string("/proc/cpuinfo").is_ok_and(|it| it.contains("AuthenticAMD"));
        if has_amd_gpus || (gpus_on_host <= 2 && has_amd_cpu()) { Self::Sys } else { Self::Pxb }
    }

    /// Returns the distance between two GPUs, or `None` if sysfs does not show one of them.
    pub(crate) fn between(
        [a, b]: [&RankLocality; 2],
        [a_pci, b_pci]: [Option<&PciPlace>; 2],
    ) -> Option<Self> {
        let (a, b) = (a.gpu.as_ref()?, b.gpu.as_ref()?);
        if a.is_linked_to(b) {
            return Some(if a.bus_id == b.bus_id { Self::Loc } else { Self::Nvl });
        }
        Some(a_pci?.distance_to(b_pci?))
    }
}

/// Where a device lies in the PCI tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PciPlace {
    /// The root port that leads to the device, and the upstream port of its PCIe switch.
    root_port: Option<BusId>,
    switch: Option<BusId>,
    numa_node: String,
}

impl PciPlace {
    pub(crate) fn of(bus_id: &str) -> Option<Self> {
        Self::under(Path::new("/sys"), BusId::parse(bus_id)?.card())
    }

    pub(super) fn under(sysfs: &Path, bus_id: BusId) -> Option<Self> {
        let path = fs::canonicalize(sysfs.join(format!("bus/pci/devices/{bus_id}"))).ok()?;
        let bridges = path.parent()?.iter().filter_map(|it| BusId::parse(it.to_str()?));
        let bridges: Vec<BusId> = bridges.collect();
        let switch = bridges.len().checked_sub(2).filter(|&it| it > 0).map(|it| bridges[it]);
        let numa_node = fs::read_to_string(path.join("numa_node")).unwrap_or_default();
        Some(Self { root_port: bridges.first().copied(), switch, numa_node })
    }

    /// A topology file has one element for each switch, and leaves out root ports.
    pub(super) fn described(switches: Option<[BusId; 2]>, numa_node: Option<u32>) -> Self {
        let [root_port, switch] = [0, 1].map(|end| switches.map(|it| it[end]));
        Self { root_port, switch, numa_node: format!("{numa_node:?}") }
    }

    pub(super) fn distance_to(&self, other: &Self) -> Distance {
        match self {
            Self { switch: Some(_), .. } if self.switch == other.switch => Distance::Pix,
            Self { root_port: Some(_), .. } if self.root_port == other.root_port => Distance::Pxb,
            _ if self.numa_node == other.numa_node => Distance::Phb,
            _ => Distance::Sys,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pci_tree_gives_the_distances_that_nccl_finds() {
        let sysfs = tempfile::tempdir().unwrap();
        fs::create_dir_all(sysfs.path().join("bus/pci/devices")).unwrap();
        let place = |path: &str, numa_node: &str| {
            let ids: Vec<String> = path.split(' ').map(|it| format!("0000:{it}.0")).collect();
            let device = sysfs.path().join("devices/pci0000:00").join(ids.join("/"));
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("numa_node"), numa_node).unwrap();
            let name = ids.last().unwrap();
            std::os::unix::fs::symlink(device, sysfs.path().join("bus/pci/devices").join(name))
                .unwrap();
            PciPlace::under(sysfs.path(), BusId::parse(name).unwrap()).unwrap()
        };
        let first = place("00:01 01:00 02:00 03:00 04:00 05:00", "0");
        for (path, numa_node, distance) in [
            ("00:01 01:00 02:00 03:00 04:01 06:00", "0", Distance::Pix),
            ("00:01 01:00 02:01 07:00 08:00 09:00", "0", Distance::Pxb),
            ("00:02 0a:00", "0", Distance::Phb),
            ("00:03 0b:00", "1", Distance::Sys),
        ] {
            assert_eq!(first.distance_to(&place(path, numa_node)), distance, "{path}");
        }
        // A virtual machine puts its devices straight on the root bus.
        assert_eq!(place("00:10", "-1").distance_to(&place("00:11", "-1")), Distance::Phb);
    }

    #[test]
    fn levels_are_read_by_name_and_by_nccls_old_numbers() {
        let levels = ["LOC", "nvl", "PXB", "0", "1", "3", "5", "far"].map(Distance::parse);
        let [loc, nvl, pix, pxb] =
            [Distance::Loc, Distance::Nvl, Distance::Pix, Distance::Pxb].map(Some);
        assert_eq!(
            levels,
            [loc, nvl, pxb, loc, pix, Some(Distance::Phb), Some(Distance::Sys), None]
        );
    }
}
