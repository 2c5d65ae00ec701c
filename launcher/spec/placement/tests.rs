//! Placement of ranks on hosts, GPUs and cores, from flags and a fake topology.

use clap::Parser;
use rcx_runtime::topology::{BusId, Core, Gpu, Vendor};

use super::*;
use crate::spec::Options;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: Options,
}

fn job(flags: &str) -> Result<Job> {
    Flags::parse_from(format!("rcx {flags} true").split_whitespace()).options.into_job()
}

/// Two NUMA nodes of four cores, each core with CPUs `c` and `c + 8`. GPUs 0-3 are on node 0.
fn machine(visible: &[u32]) -> HostTopology {
    let gpu = |&index: &u32| Gpu {
        numa_node: Some(index / 4),
        selector: index.to_string(),
        ..Gpu::at(Vendor::Nvidia, BusId::parse(&format!("0000:0{index}:00.0")).unwrap())
    };
    HostTopology {
        cores: (0..8)
            .map(|core| Core { cpus: vec![core, core + 8], numa_node: core / 4 })
            .collect(),
        gpus: visible.iter().map(gpu).collect(),
        ..HostTopology::default()
    }
}

fn placed(flags: &str, visible: &[u32]) -> Placement {
    let job = job(flags).unwrap();
    place(&job, &vec![machine(visible); job.hosts.len()]).unwrap()
}

/// The host of each rank, as letters.
fn hosts(flags: &str, visible: &[u32]) -> String {
    placed(flags, visible).ranks.iter().map(|it| char::from(b'a' + it.host as u8)).collect()
}

fn cpus(flags: &str, visible: &[u32]) -> Vec<Vec<u32>> {
    placed(flags, visible).ranks.into_iter().map(|it| it.cpus).collect()
}

#[test]
fn counts_fill_in_order_and_bare_names_share_evenly() {
    assert_eq!(hosts("-n 5 --hosts a:4,b:4", &[]), "aaaab");
    assert_eq!(hosts("-n 5 --hosts a,b", &[]), "aaabb");
    assert_eq!(hosts("-n 5 --hosts a:1,b,c", &[0, 1]), "abbcc");
    assert_eq!(hosts("-n 3 --per-host 2 --hosts a:8,b", &[]), "aab");
    assert_eq!(hosts("-n 4 --map-by node --hosts a:1,b:4,c:4", &[]), "abcb");
}

#[test]
fn a_bare_name_has_a_slot_for_each_gpu_or_else_each_core() {
    assert_eq!(hosts("--hosts a,b", &[0, 1]), "aabb");
    assert_eq!(hosts("--hosts a", &[]), "aaaaaaaa");
    assert_eq!(hosts("--hosts a --gpus none", &[0, 1]), "aaaaaaaa");

    let uneven = place(&job("-n 5 --hosts a,b").unwrap(), &[machine(&[0]), machine(&[0, 1, 2, 3])]);
    assert_eq!(uneven.unwrap().ranks.iter().map(|it| it.host).collect::<Vec<_>>(), [0, 1, 1, 1, 1]);
}

#[test]
fn surplus_ranks_are_spread_with_a_note_and_a_warning_about_shared_gpus() {
    assert_eq!(hosts("-n 7 --hosts a:3,b:1", &[]), "aaaaabb");
    let placement = placed("-n 6 --hosts a,b", &[0, 1]);
    assert_eq!(placement.notes, ["6 ranks share 4 slots; the surplus is spread evenly"]);
    assert_eq!(placement.warnings, ["3 ranks share 2 GPUs on a, and likewise on 1 more host"]);
    let fitting = placed("-n 4 --hosts a,b", &[0, 1]);
    assert!(fitting.notes.is_empty() && fitting.warnings.is_empty());
}

#[test]
fn hosts_that_get_no_rank_are_kept_as_spares() {
    let job = job("-n 5 --hosts a:4,b:4,c:4,d:4 --exclude B").unwrap();
    let names = |hosts: &[Host]| hosts.iter().map(Host::to_string).collect::<String>();
    assert_eq!((names(&job.hosts), names(&job.spares)), ("ac".into(), "d".into()));
}

#[test]
fn more_ranks_than_the_stated_room_are_refused() {
    let error = job("-n 5 --per-host 2 --hosts a,b").err().unwrap();
    assert!(error.to_string().contains("leaves room for 4 on 2 hosts"), "{error}");
    assert!(job("--per-host 17 --hosts n[1-65536]").is_err());
}

#[test]
fn binding_follows_each_ranks_own_gpu() {
    let expected = [[4, 5, 12, 13], [6, 7, 14, 15], [0, 1, 8, 9], [2, 3, 10, 11]];
    assert_eq!(cpus("-n 4", &[4, 5, 0, 1]), expected);
    assert_eq!(cpus("-n 3 --bind core", &[4, 5, 0, 1]), [[4, 12], [5, 13], [0, 8]]);
    assert_eq!(cpus("-n 1 --bind numa", &[4]), [[4, 5, 6, 7, 12, 13, 14, 15]]);
}

#[test]
fn without_gpus_ranks_share_all_cores_fairly() {
    assert_eq!(
        cpus("-n 3", &[]),
        [&[0, 1, 8, 9][..], &[2, 3, 4, 10, 11, 12], &[5, 6, 7, 13, 14, 15]]
    );
    assert!(cpus("-n 9", &[]).iter().all(|cpus| cpus.len() == 16));
    assert!(cpus("-n 2 --bind none", &[]).iter().all(Vec::is_empty));
}

#[test]
fn a_rank_sees_all_gpus_or_only_its_own() {
    let second = |flags: &str| placed(flags, &[4, 5]).ranks[1].visible_gpus.clone();
    assert_eq!(second("-n 2"), [0, 1]);
    assert_eq!(second("-n 2 --gpus isolate"), [1]);
    assert_eq!(second("-n 2 --gpus none"), [0; 0]);
}
