//! Reads the host's load, memory, disks, limits and interfaces from the kernel, for `rcx health`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{env, fs};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::sys::utsname::uname;
use nix::unistd::{SysconfVar, sysconf};
use rcx_runtime::{SocketConfig, topology};

use super::deadline;
use crate::base::os;
use crate::protocol::checks::CheckConfig;
use crate::protocol::readings::{Capacity, Disk, HostInfo, Interface};

/// `statvfs` never returns on a network file system whose server is down.
const DISK_LIMIT: Duration = Duration::from_secs(8);

pub fn info(config: &CheckConfig) -> HostInfo {
    let soft_limit = |resource| getrlimit(resource).map_or(RLIM_INFINITY, |(soft, _)| soft);
    HostInfo {
        kernel: uname().map(|it| it.release().to_string_lossy().into()).unwrap_or_default(),
        cpus: cpus(),
        load: load_field(0).unwrap_or(0.0),
        memory: memory(),
        disks: disks(config.wdir.as_ref()),
        open_files: soft_limit(Resource::RLIMIT_NOFILE),
        locked_memory: Some(soft_limit(Resource::RLIMIT_MEMLOCK)).filter(|&it| it != RLIM_INFINITY),
        interfaces: interfaces(&config.network),
        ports: topology::rdma_ports(),
        rails: rcx_runtime::verbs_ports(|name| {
            let given = config.environment.iter().rfind(|(key, _)| key == name);
            given.map(|(_, value)| value.clone()).or_else(|| std::env::var_os(name))
        }),
    }
}

/// Whether threads are waiting for a CPU at this moment.
pub fn is_crowded() -> bool {
    load_field(3).is_some_and(|runnable: u32| runnable > cpus())
}

fn cpus() -> u32 {
    sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1) as u32
}

fn load_field<T: FromStr>(index: usize) -> Option<T> {
    fs::read_to_string("/proc/loadavg").ok()?.split([' ', '/']).nth(index)?.parse().ok()
}

/// The host's memory, or the control group's if that has less free.
pub fn memory() -> Capacity {
    let of_host = |key| os::keyed_number("/proc/meminfo", key).unwrap_or(0) << 10;
    let host = Capacity { free: of_host("MemAvailable:"), total: of_host("MemTotal:") };
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let rooms = group_rooms(&groups, Path::new("/sys/fs/cgroup"));
    rooms.into_iter().fold(host, |least, room| if room.free < least.free { room } else { least })
}

/// The memory of each control group that `groups`, as in /proc/self/cgroup, puts this process in.
fn group_rooms(groups: &str, root: &Path) -> Vec<Capacity> {
    let mut rooms = Vec::new();
    for line in groups.lines() {
        let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        // The group's other memory is page cache, which the kernel can reclaim.
        let (mount, limit, held) = match controllers {
            "" => (root.into(), "memory.max", ["anon ", "shmem "]),
            _ if controllers.split(',').any(|it| it == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes", ["total_rss ", "total_shmem "])
            }
            _ => continue,
        };
        for group in Path::new(own.trim_start_matches('/')).ancestors().map(|it| mount.join(it)) {
            let Some(total): Option<u64> = first_word(&group.join(limit)) else { continue };
            let held = held.map(|key| os::keyed_number(group.join("memory.stat"), key));
            rooms.push(Capacity {
                free: total.saturating_sub(held.into_iter().flatten().sum()),
                total,
            });
        }
    }
    rooms
}

/// The writable file systems that a job is likely to need, each once.
fn disks(wdir: &Path) -> Vec<Disk> {
    let named = ["HOME", "TMPDIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let places = [wdir.into()].into_iter().chain(named).chain(["/tmp", "/dev/shm"].map(Into::into));
    let ask = |path: PathBuf| {
        let name = path.display().to_string();
        (
            name,
            deadline::start(move || Some((fs::metadata(&path).ok()?.dev(), statvfs(&path).ok()?))),
        )
    };
    let asked: Vec<_> = places.map(ask).collect();
    let (deadline, mut seen) = (deadline::after(Some(DISK_LIMIT)), HashSet::new());
    let disks = asked.into_iter().filter_map(|(path, asked)| {
        let Some(answer) = asked.wait(deadline) else {
            return Some(Disk { path, room: None, is_out_of_inodes: false });
        };
        let (device, state) = answer?;
        let bytes = |blocks: u64| blocks.saturating_mul(state.fragment_size());
        let room = Capacity { free: bytes(state.blocks_available()), total: bytes(state.blocks()) };
        // Some file systems report 0 inodes in total, and some 0 blocks.
        let is_out_of_inodes = state.files() > 0 && state.files_available() == 0;
        (room.total > 0 && !state.flags().contains(FsFlags::ST_RDONLY) && seen.insert(device))
            .then_some(Disk { path, room: Some(room), is_out_of_inodes })
    });
    disks.collect()
}

fn interfaces(network: &SocketConfig) -> Vec<Interface> {
    let offered = network.addresses().unwrap_or_default();
    let position =
        |it: &topology::Interface| offered.iter().position(|at| it.addresses.contains(at));
    let mut all = topology::interfaces();
    all.retain(|it| position(it).is_some());
    all.sort_by_key(position);
    let describe = |topology::Interface { name, addresses, megabits_per_second, .. }| {
        let directory = Path::new("/sys/class/net").join(&name);
        let both_directions = |what: &str| {
            let count = |direction| {
                first_word::<u64>(&directory.join(format!("statistics/{direction}_{what}")))
            };
            ["rx", "tx"].into_iter().filter_map(count).sum()
        };
        let (packets, errors) = (both_directions("packets"), both_directions("errors"));
        let mtu = first_word(&directory.join("mtu"));
        Interface { name, addresses, megabits_per_second, mtu, packets, errors }
    };
    all.into_iter().map(describe).collect()
}

fn first_word<T: FromStr>(file: &Path) -> Option<T> {
    fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_of_control_groups_limit_the_memory() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("job/memory.max", "900"),
            ("job/memory.stat", "anon 100\nshmem 20"),
            ("memory/job/memory.limit_in_bytes", "500"),
            ("memory/job/memory.stat", "rss 1\ntotal_rss 100\ntotal_shmem 20"),
        ] {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        let rooms = |groups| {
            group_rooms(groups, root.path())
                .iter()
                .map(|it| (it.free, it.total))
                .collect::<Vec<_>>()
        };
        assert_eq!(rooms("0::/job/step"), [(780, 900)]);
        assert_eq!(rooms("5:cpu:/job\n4:memory:/job/step"), [(380, 500)]);
    }
}
