//! What communicators cost, and that they give it back.

use super::scenario;
use crate::support::{Cluster, RCX, Run, program};

#[test]
fn a_thousand_communicators_leak_no_descriptor_thread_or_memory() {
    // Blocks in the allocator's per-thread cache would count as used.
    let finished = scenario(1, 1, &["leaks"])
        .env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
        .finish()
        .success();
    let growth: i64 = finished.stdout.trim().parse().unwrap();
    assert!(growth < 8000, "the heap grew by {growth} bytes");
}

#[test]
fn unused_ids_cost_no_thread_or_port_each() {
    scenario(1, 1, &["unused_ids"]).finish().success();
}

#[test]
fn a_communicator_of_16_ranks_adds_at_most_32_mb_to_a_rank() {
    for hosts in [1, 4] {
        let finished = scenario(16, hosts, &["footprint"]).finish().success();
        let most = finished.stdout.lines().map(|line| line.parse::<u64>().unwrap()).max().unwrap();
        assert!(most * 1024 <= 32_000_000, "{most} KiB on {hosts} hosts");
    }
}

#[test]
fn a_tiny_dev_shm_does_not_matter_and_stays_empty() {
    let cluster = Cluster::up(1);
    let library = program("library");
    let line = format!(
        "mount -o remount,size=4k /dev/shm
         LD_LIBRARY_PATH=$({RCX:?} cc --prefix)/lib RANKS=8 {library:?} footprint >/dev/null
         ls -A /dev/shm"
    );
    assert_eq!(cluster.sh(0, &line), "");
}
