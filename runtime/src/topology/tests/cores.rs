//! Tests the detection of cores and NUMA nodes, on made-up sysfs trees.

use super::*;

fn cores(host: &HostTopology) -> Vec<(u32, &[u32])> {
    host.cores.iter().map(|core| (core.numa_node, core.cpus.as_slice())).collect()
}

#[test]
fn only_usable_cpus_are_grouped_into_cores_and_nodes() {
    let machine = Machine { cpus: vec![0, 1, 2, 4, 7], ..Machine::new() };
    machine.write("sys/devices/system/node/online", "0,2\n");
    machine.write("sys/devices/system/node/node0/cpulist", "0,2,4,6\n");
    machine.write("sys/devices/system/node/node2/cpulist", "1,3,5,7\n");
    for cpu in 0..8 {
        let siblings = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        machine.write(&siblings, format!("{},{}\n", cpu % 4, cpu % 4 + 4));
    }
    let host = machine.detect(&[]);
    assert_eq!(cores(&host), [(0, &[0, 4][..]), (0, &[2]), (2, &[1]), (2, &[7])]);
    assert_eq!(host.numa_nodes(), [0, 2]);
}

#[test]
fn a_rank_has_a_home_node_only_if_it_is_bound_within_one_of_several() {
    let machine = Machine::new();
    let home = |mask: &[u64]| Root(machine.root.path()).numa_map().home_node(mask);
    assert_eq!(home(&[1]), None);
    machine.write("sys/devices/system/node/online", "0-1\n");
    machine.write("sys/devices/system/node/node0/cpulist", "0-3,64-67\n");
    // A node of memory alone, such as a GPU's, is no choice.
    machine.write("sys/devices/system/node/node1/cpulist", "\n");
    assert_eq!(home(&[1]), None);
    machine.write("sys/devices/system/node/online", "0-1,8\n");
    machine.write("sys/devices/system/node/node8/cpulist", "4-7,68-71\n");
    assert_eq!([home(&[0x03]), home(&[0x0f, 0x0f])], [Some(0); 2]);
    assert_eq!([home(&[0x10]), home(&[0, 0x80])], [Some(8); 2]);
    assert_eq!([home(&[0x18]), home(&[0x01, 0x10]), home(&[])], [None; 3]);
}

#[test]
fn without_sysfs_each_cpu_is_a_core() {
    let host = Machine { cpus: vec![3, 5], ..Machine::new() }.detect(&[]);
    assert_eq!(cores(&host), [(0, &[3][..]), (0, &[5])]);
    assert_eq!((host.cpu_quota, host.gpus, host.notes), (None, vec![], vec![]));
}

#[test]
fn the_tightest_cpu_quota_above_the_process_counts() {
    let machine = Machine::new();
    machine.write("proc/self/cgroup", "0::/pods/one/main\n");
    machine.write("sys/fs/cgroup/pods/one/main/cpu.max", "max 100000\n");
    assert_eq!(machine.detect(&[]).cpu_quota, None);
    machine.write("sys/fs/cgroup/pods/one/cpu.max", "250000 100000\n");
    machine.write("sys/fs/cgroup/pods/cpu.max", "600000 100000\n");
    assert_eq!(machine.detect(&[]).cpu_quota, Some(3));
}

#[test]
fn a_version_1_quota_is_found_where_a_container_mounts_it() {
    let machine = Machine::new();
    machine.write("proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n");
    machine.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    machine.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    assert_eq!(machine.detect(&[]).cpu_quota, None);
    machine.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
    assert_eq!(machine.detect(&[]).cpu_quota, Some(2));
}

#[test]
fn the_real_host_is_seen_through_the_threads_affinity() {
    let last = *detect().cpus().last().unwrap();
    let narrowed = std::thread::spawn(move || {
        let mut set = nix::sched::CpuSet::new();
        set.set(last as usize).unwrap();
        nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &set).unwrap();
        detect().cpus()
    });
    assert_eq!(narrowed.join().unwrap(), [last]);
}
