//! Reads cores, NUMA nodes and interfaces from sysfs and /proc, as this process sees them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::unistd::{AccessFlags, access};

use super::{BusId, Core, Interface, NumaMap, cpu_list};

/// The file system's root, or a tree that a test built. Any file may be missing: sandboxes and
/// containers leave out different parts.
pub(super) struct Root<'a>(pub &'a Path);

impl Root<'_> {
    pub fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.0.join(path)).ok()
    }

    pub fn names_in(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(directory)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    pub fn exists(&self, path: &str) -> bool {
        self.0.join(path).exists()
    }

    /// Checks permission as `open` would, control groups included, but does not wake the device.
    pub fn can_use(&self, device: &str) -> bool {
        access(&self.0.join(device), AccessFlags::R_OK | AccessFlags::W_OK).is_ok()
    }

    pub fn pci_text(&self, device: BusId, name: &str) -> Option<String> {
        let text: String = self.read(&format!("sys/bus/pci/devices/{device}/{name}"))?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn pci_class(&self, device: BusId) -> Option<u32> {
        u32::from_str_radix(self.pci_text(device, "class")?.strip_prefix("0x")?, 16).ok()
    }

    pub fn numa_node_of(&self, device: BusId) -> Option<u32> {
        self.pci_text(device, "numa_node")?.parse().ok()
    }

    fn number<T: FromStr>(&self, path: &str) -> Option<T> {
        self.read(path)?.trim().parse().ok()
    }

    fn list(&self, path: &str) -> Option<Vec<u32>> {
        cpu_list::parse(&self.read(path)?)
    }

    /// Reads only the first CPU's entry, since the kernel is slow to describe hundreds.
    pub fn cpu_model(&self) -> Option<String> {
        let lines = BufReader::new(fs::File::open(self.0.join("proc/cpuinfo")).ok()?).lines();
        let mut first_cpu = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
        let line: String = first_cpu.find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.trim().to_owned())
    }

    pub fn numa_map(&self) -> NumaMap {
        let mut node_of: BTreeMap<u32, u32> = BTreeMap::new();
        for node in self.list("sys/devices/system/node/online").unwrap_or_default() {
            let cpus = self.list(&format!("sys/devices/system/node/node{node}/cpulist"));
            node_of.extend(cpus.into_iter().flatten().map(|cpu| (cpu, node)));
        }
        NumaMap(node_of)
    }

    pub fn cores(&self, usable: &[u32]) -> Vec<Core> {
        let NumaMap(node_of) = self.numa_map();
        let mut left: BTreeSet<u32> = usable.iter().copied().collect();
        let mut cores: Vec<Core> = Vec::new();
        while let Some(first) = left.pop_first() {
            let siblings = self
                .list(&format!("sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list"));
            let mut cpus: Vec<u32> = vec![first];
            cpus.extend(siblings.into_iter().flatten().filter(|cpu| left.remove(cpu)));
            cores.push(Core { cpus, numa_node: node_of.get(&first).copied().unwrap_or(0) });
        }
        cores.sort_by_key(|core| core.numa_node);
        cores
    }

    /// Returns the tightest CPU limit of this process's control group and its ancestors.
    pub fn cpu_quota(&self) -> Option<u32> {
        let groups: String = self.read("proc/self/cgroup")?;
        let limits = groups.lines().filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let mount: &str = match controllers {
                "" => "sys/fs/cgroup",
                _ if controllers.split(',').any(|name| name == "cpu") => "sys/fs/cgroup/cpu",
                _ => return None,
            };
            let own: PathBuf = Path::new(mount).join(group.trim_start_matches('/'));
            let within = own.ancestors().take_while(|group| group.starts_with(mount));
            within.filter_map(|group| self.quota_of(group.to_str()?)).min()
        });
        limits.min()
    }

    fn quota_of(&self, group: &str) -> Option<u32> {
        let (quota, period): (u64, u64) = match self.read(&format!("{group}/cpu.max")) {
            Some(text) => {
                let (quota, period) = text.trim().split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
            None => (
                self.number(&format!("{group}/cpu.cfs_quota_us"))?,
                self.number(&format!("{group}/cpu.cfs_period_us"))?,
            ),
        };
        u32::try_from(quota.div_ceil(period.max(1))).ok()
    }

    /// Lists interfaces with `getifaddrs`, because sysfs may belong to another network namespace.
    pub fn interfaces(&self) -> Vec<Interface> {
        let mut addresses: BTreeMap<String, Vec<IpAddr>> = BTreeMap::new();
        for entry in getifaddrs().into_iter().flatten() {
            if let Some(address) = routable_address(&entry) {
                addresses.entry(entry.interface_name).or_default().push(address);
            }
        }
        let describe = |(name, addresses): (String, Vec<IpAddr>)| Interface {
            megabits_per_second: self
                .number(&format!("sys/class/net/{name}/speed"))
                .filter(|&speed| speed > 0),
            numa_node: self.number(&format!("sys/class/net/{name}/device/numa_node")),
            name,
            addresses,
        };
        addresses.into_iter().map(describe).collect()
    }
}

fn routable_address(entry: &InterfaceAddress) -> Option<IpAddr> {
    if !entry.flags.contains(InterfaceFlags::IFF_UP)
        || entry.flags.contains(InterfaceFlags::IFF_LOOPBACK)
    {
        return None;
    }
    let address = entry.address.as_ref()?;
    match (address.as_sockaddr_in(), address.as_sockaddr_in6()) {
        (Some(v4), _) => Some(v4.ip().into()),
        (_, Some(v6)) if !v6.ip().is_unicast_link_local() => Some(v6.ip().into()),
        _ => None,
    }
}

/// Returns the CPUs that this thread may run on, which a container's cpuset and `taskset` both
/// narrow.
pub(super) fn usable_cpus() -> Vec<u32> {
    // The mask is wider than `cpu_set_t`, which the kernel refuses on hosts with over 1,024 CPUs.
    let mut mask = [0u64; cpu_list::MAX_CPUS as usize / 64];
    // SAFETY: the call writes at most the given number of bytes, and `mask` has that many.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) } != 0 {
        let count: usize = std::thread::available_parallelism().map_or(1, usize::from);
        return (0..count as u32).collect();
    }
    (0..cpu_list::MAX_CPUS).filter(|cpu| mask[*cpu as usize / 64] >> (cpu % 64) & 1 == 1).collect()
}
