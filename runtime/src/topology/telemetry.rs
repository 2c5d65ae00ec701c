//! Reads a GPU's errors, throttling, links and processes for `rcx health`, from NVML or from
//! amdgpu's files. `None` means that the driver does not report the value.
//!
//! Any of these calls may hang on a faulty GPU, so a caller that must continue gives each a thread.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::nvml::{Device, Nvml};
use super::sysfs::Root;
use super::{Gpu, NVML_LIBRARY, Vendor, kfd};

/// NVML's reasons for low clocks that point to a fault. A power cap or an idle GPU does not.
const SLOWDOWNS: [(u64, &str); 3] =
    [(0x20 | 0x40, "heat"), (0x80, "the power brake"), (0x08, "a hardware slowdown")];

pub struct GpuTelemetry {
    root: PathBuf,
    nvml: Option<Nvml>,
}

/// The ECC errors since the driver was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryErrors {
    pub corrected: u64,
    pub uncorrected: u64,
    /// A bad row will be replaced at the next reset.
    pub awaits_repair: bool,
    /// A bad row could not be replaced.
    pub is_beyond_repair: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Throttling {
    pub celsius: Option<u32>,
    /// The fault that lowers the clocks, if there is one.
    pub cause: Option<String>,
}

/// How many PCIe lanes, or links to other GPUs, are up and how many exist.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lanes {
    pub up: u32,
    pub all: u32,
}

/// A process that holds a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    pub name: Option<String>,
    pub bytes: Option<u64>,
}

impl GpuTelemetry {
    pub fn open(vendor: Vendor) -> Self {
        Self::under(Path::new("/"), NVML_LIBRARY.as_ref(), vendor)
    }

    pub(super) fn under(root: &Path, nvml_library: &OsStr, vendor: Vendor) -> Self {
        let nvml = (vendor == Vendor::Nvidia).then(|| Nvml::open(nvml_library).ok()).flatten();
        Self { root: root.into(), nvml }
    }

    pub fn driver_version(&self, vendor: Vendor) -> Option<String> {
        let module = if vendor == Vendor::Nvidia { "nvidia" } else { "amdgpu" };
        let of_module = || self.root().read(&format!("sys/module/{module}/version"));
        self.nvml
            .as_ref()
            .and_then(Nvml::driver_version)
            .or_else(|| Some(of_module()?.trim().into()))
    }

    pub fn memory_errors(&self, gpu: &Gpu) -> Option<MemoryErrors> {
        if gpu.vendor == Vendor::Amd {
            let counts = self.root().pci_text(gpu.bus_id.card(), "ras/umc_err_count")?;
            let count =
                |key| counts.lines().find_map(|it| it.strip_prefix(key)?.trim().parse().ok());
            let (corrected, uncorrected) = (count("ce:")?, count("ue:")?);
            return Some(MemoryErrors { corrected, uncorrected, ..MemoryErrors::default() });
        }
        let device = self.device(gpu)?;
        let (corrected, uncorrected) = device.ecc_errors()?;
        let (awaits_repair, is_beyond_repair) = device.row_repair().unwrap_or_default();
        Some(MemoryErrors { corrected, uncorrected, awaits_repair, is_beyond_repair })
    }

    pub fn throttling(&self, gpu: &Gpu) -> Option<Throttling> {
        if gpu.vendor == Vendor::Amd {
            return self.amd_throttling(gpu);
        }
        let device = self.device(gpu)?;
        let reasons = device.clock_reasons()?;
        let cause = SLOWDOWNS.iter().find(|(bits, _)| reasons & bits != 0);
        Some(Throttling { celsius: device.celsius(), cause: cause.map(|(_, it)| (*it).into()) })
    }

    /// Reads the sensors of the edge, the hottest spot and the memory, each of which has its own
    /// limit.
    fn amd_throttling(&self, gpu: &Gpu) -> Option<Throttling> {
        let (root, card) = (self.root(), gpu.bus_id.card());
        let monitor = root.names_in(&format!("sys/bus/pci/devices/{card}/hwmon")).pop()?;
        let degrees = |sensor: u32, kind: &str| {
            let text = root.pci_text(card, &format!("hwmon/{monitor}/temp{sensor}_{kind}"))?;
            text.parse::<u32>().ok().map(|thousandths| thousandths / 1000)
        };
        let is_hot = (1..=3).any(|sensor| {
            let limit = degrees(sensor, "crit").filter(|&it| it > 0);
            limit.is_some() && degrees(sensor, "input") >= limit
        });
        let celsius = (1..=3).filter_map(|sensor| degrees(sensor, "input")).max()?;
        Some(Throttling { celsius: Some(celsius), cause: is_hot.then(|| "heat".into()) })
    }

    /// Returns the PCIe width. The generation is not checked, because an idle GPU lowers it to save
    /// power.
    pub fn pcie_lanes(&self, gpu: &Gpu) -> Option<Lanes> {
        let width = |name| self.root().pci_text(gpu.bus_id.card(), name)?.parse::<u32>().ok();
        let from_files = || Some((width("current_link_width")?, width("max_link_width")?));
        let (up, all) = self.device(gpu).and_then(Device::pcie_width).or_else(from_files)?;
        // A virtual machine may show 0, or 63 or 255 for "unknown".
        [up, all].iter().all(|it| (1..=32).contains(it)).then_some(Lanes { up, all })
    }

    /// Returns the NVLinks or XGMI links. AMD's driver lists only those that are up.
    pub fn links(&self, gpu: &Gpu) -> Option<Lanes> {
        let up = gpu.switch_links + gpu.links.iter().map(|link| link.count).sum::<u32>();
        match gpu.vendor {
            _ if gpu.partition.is_some() => None,
            Vendor::Amd => Some(Lanes { up, all: up }),
            Vendor::Nvidia => {
                self.device(gpu).map(Device::nvlinks).map(|(up, all)| Lanes { up, all })
            }
        }
    }

    pub fn processes(&self, gpu: &Gpu) -> Option<Vec<GpuProcess>> {
        let processes = match gpu.vendor {
            // The card's list would have the users of its other partitions too.
            Vendor::Nvidia if gpu.partition.is_some() => return None,
            Vendor::Nvidia => self.device(gpu)?.processes()?,
            Vendor::Amd => kfd::processes(&self.root(), gpu.bus_id)?,
        };
        let name = |pid| Some(self.root().read(&format!("proc/{pid}/comm"))?.trim().to_owned());
        Some(
            processes
                .into_iter()
                .map(|(pid, bytes)| GpuProcess { pid, name: name(pid), bytes })
                .collect(),
        )
    }

    fn root(&self) -> Root<'_> {
        Root(&self.root)
    }

    fn device(&self, gpu: &Gpu) -> Option<Device<'_>> {
        self.nvml.as_ref()?.device_at(gpu.bus_id)
    }
}
