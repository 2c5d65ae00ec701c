//! `rcx topo`, and the directory and pinning that each kind of machine gets.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::{REPOSITORY, Run, corpus, rcx, scratch};

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&command.finish().success().stdout).unwrap()
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn numbers(list: &Value) -> Vec<u32> {
    each(list).map(|number| number.as_u64().unwrap() as u32).collect()
}

fn config(name: &str) -> PathBuf {
    Path::new(REPOSITORY).join("configs/topologies").join(name)
}

/// The machine's own GPUs must not show through.
fn unfiltered() -> Command {
    let mut command = rcx();
    for vendor in ["CUDA", "ROCR", "HIP"] {
        command.env_remove(format!("{vendor}_VISIBLE_DEVICES"));
    }
    command
}

fn topo(file: &Path) -> Command {
    let mut command = unfiltered();
    command.args(["topo", "--topology"]).arg(file);
    command
}

fn dry_run(file: &Path, flags: &[&str]) -> Command {
    let mut command = unfiltered();
    command.args(["run", "--dry-run", "--json", "--topology"]).arg(file).args(flags).arg("true");
    command
}

/// The first CPU of each rank and how many it has, as in `0+8 8+8`.
fn pinning(placement: &Value) -> String {
    let shares = each(&placement["ranks"]).map(|rank| match numbers(&rank["cpus"])[..] {
        [] => "-".to_owned(),
        ref cpus => format!("{}+{}", cpus[0], cpus.len()),
    });
    shares.collect::<Vec<_>>().join(" ")
}

/// The architecture, each GPU's NUMA node, then pairs, links and switch links over all GPUs.
fn outline(host: &Value) -> String {
    let gpus = || each(&host["gpus"]);
    let links = || gpus().flat_map(|gpu| each(&gpu["links"]));
    format!(
        "{} {} {}/{}/{}",
        host["gpus"][0]["architecture"].as_str().unwrap_or("?"),
        gpus().map(|gpu| gpu["numa_node"].to_string()).collect::<String>(),
        links().count(),
        links().map(|link| link["count"].as_u64().unwrap()).sum::<u64>(),
        gpus().map(|gpu| gpu["switch_links"].as_u64().unwrap()).sum::<u64>(),
    )
}

/// File, outline, directory and pinning, with one rank for each GPU.
#[rustfmt::skip]
const XML_SAMPLES: [[&str; 4]; 21] = [
    ["aws-g5.48xl-topo", "?  0/0/0", "", "-"],
    ["aws-p4d-24xl-topo", "? 00001111 0/0/0", "gpu-pcie-8",
        "0+12 12+12 48+12 60+12 24+12 36+12 72+12 84+12"],
    ["azure-ncv4-topo", "sm_80 0123 0/0/0", "gpu-pcie-4", "0+24 24+24 48+24 72+24"],
    ["azure-ndv4-topo", "? 11003322 0/0/0", "gpu-pcie-8",
        "24+12 36+12 0+12 12+12 72+12 84+12 48+12 60+12"],
    ["azure-ndv5-topo", "? 00001111 0/0/0", "gpu-pcie-8",
        "0+12 12+12 24+12 36+12 48+12 60+12 72+12 84+12"],
    ["modal-nccl_topo", "sm_100 00001111 0/0/144", "gpu-full-8",
        "0+11 22+11 44+11 66+11 88+11 110+11 132+11 154+11"],
    ["nebius-nccl-topo-h100-v1", "? 00001111 0/0/0", "gpu-pcie-8",
        "0+20 20+20 40+20 60+20 80+20 100+20 120+20 140+20"],
    ["rccl-topo_16p1h", "gfx90a 0000111122223333 56/112/0", "gpu-mi250-16",
        "0+16 16+16 128+16 144+16 32+16 48+16 160+16 176+16 64+16 80+16 192+16 208+16 96+16 112+16 224+16 240+16"],
    ["rccl-topo_3p_pcie", "gfx90a 011 0/0/0", "", "0+32 16+16 48+16"],
    ["rccl-topo_4p1h", "gfx906 0000 8/8/0", "gpu-pcie-4", "0+7 7+7 28+7 35+7"],
    ["rccl-topo_4p2h", "gfx906 00000000 16/16/0", "gpu-pcie-8",
        "0+3 3+4 7+3 10+4 28+3 31+4 35+3 38+4"],
    ["rccl-topo_4p3l", "gfx908 0000 12/12/0", "gpu-full-4", "0+8 8+8 32+8 40+8"],
    ["rccl-topo_4p4h", "gfx908 1111111111111111 48/48/0", "",
        "32+4 36+4 40+4 44+4 48+4 52+4 56+4 60+4 96+4 100+4 104+4 108+4 112+4 116+4 120+4 124+4"],
    ["rccl-topo_4p_940", "gfx940 2301 12/12/0", "gpu-full-4", "48+48 72+48 0+48 24+48"],
    ["rccl-topo_8p1h", "gfx90a 11113333 24/52/0", "gpu-pcie-8",
        "24+6 30+6 36+6 42+6 72+6 78+6 84+6 90+6"],
    ["rccl-topo_8p6l", "gfx908 00001111 48/48/0", "gpu-pcie-8",
        "0+12 12+12 48+12 60+12 24+12 36+12 72+12 84+12"],
    ["rccl-topo_8p_90a", "gfx90a 00000000 24/24/0", "gpu-pcie-8",
        "0+16 16+16 32+16 48+16 64+16 80+16 96+16 112+16"],
    ["rccl-topo_8p_940", "gfx942 00001111 56/56/0", "gpu-full-8",
        "0+28 28+28 112+28 140+28 56+28 84+28 168+28 196+28"],
    ["rccl-topo_8p_pcie", "gfx906 00000000 0/0/0", "gpu-pcie-8",
        "0+2 2+2 4+2 6+2 16+2 18+2 20+2 22+2"],
    ["rccl-topo_8p_rome_n4", "gfx906 12235567 16/16/0", "gpu-pcie-8",
        "16+16 32+8 40+8 48+16 80+8 88+8 96+16 112+16"],
    ["rccl-topo_8p_rome_vm1", "gfx908 00112233 24/24/0", "gpu-pcie-8",
        "0+15 15+15 30+15 45+15 60+15 75+15 90+15 105+15"],
];

#[test]
#[ignore = "not run: it needs the corpus, with which scripts/test runs it"]
fn every_corpus_topology_file_gets_its_gpus_links_directory_and_pinning() {
    let corpus = corpus();
    for [name, gpus, directory, pinned] in XML_SAMPLES {
        let file = corpus.join(format!("topology/{name}.xml"));
        let (report, placement) = (json(topo(&file).arg("--json")), json(&mut dry_run(&file, &[])));
        assert_eq!(outline(&report["hosts"][0]), gpus, "{name}");
        assert_eq!(report["algorithm_dir"].as_str().unwrap_or(""), directory, "{name}");
        assert_eq!(placement["algorithm_dir"], report["algorithm_dir"], "{name}");
        assert_eq!(pinning(&placement), pinned, "{name}");
    }
}

/// rcx in a mount namespace whose AMD GPUs are the sample's, with the last usable CPU on node 1
/// and the others on node 0.
fn with_kfd(sample: &Path, cpus: &[u32]) -> Command {
    let script = r#"set -e
        mount -t tmpfs none /sys; mount -t tmpfs none /dev
        kfd=/sys/class/kfd/kfd/topology numa=/sys/devices/system/node
        mkdir -p $kfd $numa/node1 /dev/dri
        tar -xf "$1" -C $kfd --exclude caches
        echo 1 >$numa/online; echo "$2" >$numa/node1/cpulist
        touch /dev/null /dev/kfd $(seq -f /dev/dri/renderD%g 128 191)
        shift 2; exec "$@""#;
    let mut command = Command::new("unshare");
    command.env_clear().envs(std::env::vars_os().filter(|it| it.0 == "PATH" || it.0 == "HOME"));
    command.args(["--map-root-user", "--mount", "sh", "-c", script, "sh"]).arg(sample);
    command.arg(cpus.last().unwrap().to_string()).arg(crate::support::RCX);
    command
}

#[test]
#[ignore = "not run: it needs the corpus, with which scripts/test runs it"]
fn every_corpus_kfd_sample_gets_its_gpus_links_directory_and_pinning() {
    let corpus = corpus();
    let cpus = rcx_runtime::topology::detect().cpus();
    for (name, architecture, nodes, links, partitions, directory) in [
        ("mi210-two-hives", "gfx90a", [4, 4], 8 * 3, 0, "gpu-pcie-8"),
        ("mi308-partitioned", "gfx942", [16, 16], 32 * 31, 4, "gpu-full-8"),
        ("mi300x-cpx", "gfx942", [32, 31], 63 * 62, 8, "gpu-full-8"),
    ] {
        let machine = || with_kfd(&corpus.join(format!("kfd/{name}.tar.gz")), &cpus);
        let report = json(machine().args(["topo", "--json", "-n", "8"]));
        let homes = "0".repeat(nodes[0]) + &"1".repeat(nodes[1]);
        assert_eq!(
            outline(&report["hosts"][0]),
            format!("{architecture} {homes} {links}/{links}/0")
        );
        let numbered =
            each(&report["hosts"][0]["gpus"]).filter_map(|gpu| gpu["partition"].as_u64());
        assert_eq!(numbered.max().map_or(0, |last| last + 1), partitions, "{name}");
        assert_eq!(report["algorithm_dir"], directory, "{name}");

        let ends = format!("{},0", nodes[0] + nodes[1] - 1);
        let flags = ["run", "--dry-run", "--json", "true"];
        let placement = json(machine().env("ROCR_VISIBLE_DEVICES", ends).args(flags));
        let (last, others) = cpus.split_last().unwrap();
        assert_eq!(numbers(&placement["ranks"][0]["cpus"]), [*last], "{name}");
        let near_first = if others.is_empty() { &cpus[..] } else { others };
        assert_eq!(numbers(&placement["ranks"][1]["cpus"]), near_first, "{name}");
    }
}

#[test]
fn the_directory_follows_the_links_between_the_ranks() {
    for (file, visible, flags, directory) in [
        ("nvswitch-8.xml", "0,1,2,3,4,5,6,7", "", "gpu-full-8"),
        ("nvswitch-8.xml", "0,1,2,3,4,5,6,7", "-n 3", ""),
        ("nvswitch-8.xml", "0,1,2,3,4,5,6,7", "--hosts a,b", "gpu-2x8"),
        ("xgmi-8.xml", "1,3,5,7", "", "gpu-full-4"),
        ("xgmi-8.xml", "0", "-n 4", "gpu-full-4"),
        ("xgmi-8.xml", "0", "-n 16 --hosts a,b,c,d --gpus none", "cpu-4x4"),
        ("xgmi-8.xml", "0", "-n 16 --hosts a,b,c,d --gpus none --map-by node", ""),
        ("xgmi-8.xml", "0", "--hosts a:3,b:5 --gpus none", ""),
        ("bridged-4.xml", "0,1,2,3", "", "gpu-pcie-4"),
        ("bridged-4.xml", "2,3", "", "gpu-full-2"),
        ("bridged-4.xml", "1,2", "", "gpu-pcie-2"),
    ] {
        let mut command = topo(&config(file));
        command.env("CUDA_VISIBLE_DEVICES", visible).args(flags.split_whitespace()).arg("--json");
        assert_eq!(
            json(&mut command)["algorithm_dir"].as_str().unwrap_or(""),
            directory,
            "{flags}"
        );
    }
}

#[test]
#[ignore = "not run: it needs the corpus, with which scripts/test runs it"]
fn the_corpus_mi250_dies_in_another_order_get_no_schedule_that_needs_their_links() {
    let corpus = corpus();
    let mut command = topo(&corpus.join("topology/rccl-topo_16p1h.xml"));
    command.env("ROCR_VISIBLE_DEVICES", "15,1,2,3,4,5,6,7,8,9,10,11,12,13,14,0").arg("--json");
    assert_eq!(json(&mut command)["algorithm_dir"], Value::Null);
}

#[test]
fn binding_follows_each_ranks_physical_gpu() {
    let mut command = dry_run(&config("nvswitch-8.xml"), &["-n", "4"]);
    assert_eq!(
        pinning(&json(command.env("CUDA_VISIBLE_DEVICES", "4,5,0,1"))),
        "32+16 48+16 0+16 16+16"
    );
}

#[test]
fn the_published_device_is_valid_in_each_ranks_view() {
    for (mode, expected) in [("auto", ["0 0 3,1", "1 1 3,1"]), ("isolate", ["0 0 3", "1 0 1"])] {
        let mut command = unfiltered();
        command.env("CUDA_VISIBLE_DEVICES", "3,1").args(["run", "--gpus", mode, "--topology"]);
        command.arg(config("bridged-4.xml")).args(["sh", "-c"]);
        command.arg("echo $RCX_LOCAL_RANK $RCX_DEVICE $CUDA_VISIBLE_DEVICES");
        assert_eq!(command.finish().success().sorted_lines(), expected);
    }
}

#[test]
fn hosts_of_one_kind_are_drawn_once_with_the_reason_for_the_directory() {
    let drawing = topo(&config("bridged-4.xml")).args(["--hosts", "a,b"]).finish().success().stdout;
    assert_eq!(
        drawing,
        "\
a, b: 4 GPUs, 32 cores
├─ NUMA node 0: CPUs 0-15
│  ├─ GPU 0: NVIDIA, sm_80, 0000:10:00.0
│  └─ GPU 1: NVIDIA, sm_80, 0000:20:00.0
└─ NUMA node 1: CPUs 16-31
   ├─ GPU 2: NVIDIA, sm_80, 0000:30:00.0
   └─ GPU 3: NVIDIA, sm_80, 0000:40:00.0

Links between GPUs (their number; S: through a switch; a dot: none known)
       0  1  2  3
    0  - 12  .  .
    1 12  -  .  .
    2  .  .  - 12
    3  .  . 12  -

Algorithm directory for 8 ranks: none
  because the ranks span hosts whose GPUs are not fully linked
"
    );
}

#[test]
fn this_machine_is_detected() {
    let report = json(rcx().args(["topo", "--json"]));
    let mut cpus: Vec<u32> =
        each(&report["hosts"][0]["cores"]).flat_map(|core| numbers(&core["cpus"])).collect();
    cpus.sort_unstable();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let expected =
        format!("Cpus_allowed_list:\t{}\n", rcx_runtime::topology::format_cpu_list(&cpus));
    assert!(status.contains(&expected), "{expected}");
}

#[test]
fn a_bad_topology_file_is_a_usage_error() {
    let folder = scratch();
    let file = folder.path().join("host.xml");
    topo(&file).finish().exits(2).says("host.xml: No such file");
    fs::write(&file, "<system>\n<cpu/></system>").unwrap();
    dry_run(&file, &[])
        .finish()
        .exits(2)
        .says("host.xml: line 2: <cpu> needs the attribute numaid");
}

#[test]
fn an_overlay_moves_the_detected_cores_and_adds_none() {
    let folder = scratch();
    let file = folder.path().join("overlay.xml");
    let every_cpu = ["ffffffff"; 256].join(",");
    fs::write(&file, format!(r#"<system><cpu numaid="5" affinity="{every_cpu}"/></system>"#))
        .unwrap();
    let report = json(rcx().env("NCCL_TOPO_FILE", &file).args(["topo", "--json"]));
    let cores = &report["hosts"][0]["cores"];
    assert_eq!(each(cores).count(), rcx_runtime::topology::detect().cores.len());
    assert!(each(cores).all(|core| core["numa_node"] == 5), "{cores}");
}
