//! Calls on device memory, with the real kernel source on the stand-in driver.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Cluster, RCX, REPOSITORY, Run, compile, not_run};
use crate::train;

fn stand_in() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in")
}

fn check(part: &str) {
    Command::new(Path::new(REPOSITORY).join("tests/gpu/check"))
        .arg("--stand-in")
        .arg(stand_in())
        .arg(Path::new(RCX).parent().unwrap())
        .arg(part)
        .finish()
        .success();
}

#[test]
fn streams_graphs_long_groups_and_every_kind_of_memory_work() {
    not_run("the checks on a real GPU", "run tests/gpu/check on a machine that has one");
    check("behaviour");
}

#[test]
fn mismatches_aborts_and_lost_peers_are_loud() {
    check("failures");
}

#[test]
fn sums_and_averages_round_once_and_keep_their_range() {
    check("rounding");
}

#[test]
fn plans_run_with_ll_and_with_ll128_where_its_test_passes() {
    check("protocols");
}

#[test]
fn the_flag_protocols_have_no_data_race() {
    check("races");
}

#[test]
fn the_python_package_takes_gpu_arrays() {
    check("python");
}

#[test]
fn large_hosts_work_and_a_rank_connects_to_few_peers() {
    check("scale");
}

#[test]
fn gpudirect_on_verbs_is_proven_and_outlasts_its_rails() {
    check("gpudirect");
}

#[test]
fn gpudirect_works_through_a_plug_in() {
    check("plugin_gpudirect");
}

/// Two SSH hosts with eight linked GPUs each, and a way to run rcx on them.
fn gpu_hosts() -> (Cluster, impl Fn(&Cluster, &str) -> Command) {
    let (cluster, root) = (Cluster::up(2), Path::new(REPOSITORY));
    Command::new(root.join("tests/gpu/stand-in/build")).arg(stand_in()).finish().success();
    cluster.share(&stand_in().join("libcuda.so.1"));
    let topology = cluster.share(&root.join("configs/topologies/nvswitch-8.xml"));
    let rcx = move |cluster: &Cluster, arguments: &str| {
        let mut command = cluster.rcx();
        command.env("XDG_DATA_HOME", cluster.shared()).env("LD_LIBRARY_PATH", cluster.shared());
        command.env("RCX_DEBUG", "info").args(arguments.split(' '));
        command.args(["--hosts", "host1,host2", "--topology", &topology]);
        command
    };
    (cluster, rcx)
}

fn train_on_stand_in(cluster: &Cluster) -> String {
    let sources = [Path::new(REPOSITORY).join("tests/gpu/stand-in/train.c")];
    cluster.share(&compile("train-on-stand-in", &sources))
}

#[test]
fn two_hosts_of_eight_gpus_train_with_the_directory_that_topo_prints() {
    let (cluster, rcx) = gpu_hosts();
    let topo = rcx(&cluster, "topo -n 16").finish().success();
    assert!(topo.stdout.contains("for 16 ranks: gpu-2x8"), "{}", topo.stdout);

    let program = train_on_stand_in(&cluster);
    let run = rcx(&cluster, "run -n 16").args([&program, "--epochs=1"]).finish().success();
    let run = run.says("calls on device memory use the bundled directory gpu-2x8");
    let run = run.says("ranks 1-7 by peer access; ranks 8-15 by TCP");
    let run = run.says("in device memory on 16 ranks uses hierarchical");
    assert!(run.stdout.contains("weights are identical on all ranks"), "{}", run.stdout);

    let mut alone = crate::support::rcx();
    let alone = alone.args(["run", "-n", "1"]).arg(train::program()).arg("--epochs=1").finish();
    let (many, one) = (train::losses(&run), train::losses(&alone));
    assert!(many.len() == 1 && (many[0] - one[0]).abs() < 2e-4, "{many:?} {one:?}");
}

#[test]
fn what_tune_saves_on_gpu_hosts_chooses_for_later_jobs() {
    let (cluster, rcx) = gpu_hosts();
    let flags = "tune allreduce -n 4 --per-host 2 -b 1K -e 1K --batch-time 0 --json";
    let tuning = rcx(&cluster, flags).finish().success();
    let tuning: serde_json::Value = serde_json::from_str(&tuning.stdout).unwrap();
    let saved = Path::new(tuning["algorithm_dir"].as_str().unwrap()).join("index.txt");
    assert_eq!(tuning["memory"], "device");
    if tuning["results"][0]["counted"] == true {
        let index = fs::read_to_string(&saved).unwrap();
        assert!(index.contains(" device "), "{index}");
    }

    // Which candidate wins depends on the machine, so this is one that nothing else would choose.
    fs::write(saved, "rcx-index 1\nallreduce 4 device 0 - tree measured\n").unwrap();
    let mut run = rcx(&cluster, "run -n 4 --per-host 2");
    let run = run.args([&train_on_stand_in(&cluster), "--epochs=1"]).finish().success();
    run.says("in device memory on 4 ranks uses tree");
}
