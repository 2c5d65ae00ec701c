//! The HIP back end, on the stand-in for HIP's library.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Finished, RCX, REPOSITORY, Run, not_run, program, rcx};

fn stand_in() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip-stand-in")
}

fn built_stand_in() -> PathBuf {
    let build = Path::new(REPOSITORY).join("tests/gpu/stand-in/build");
    Command::new(build).arg("--hip").arg(stand_in()).finish().success();
    stand_in().join("libamdhip64.so.7")
}

fn sum_fp8_on(architecture: &str) -> Finished {
    rcx()
        .args(["run", "-n", "2"])
        .arg(program("fp8"))
        .env("LD_PRELOAD", built_stand_in())
        .env("STAND_IN_ARCHITECTURE", architecture)
        .finish()
}

fn check(part: &str) {
    Command::new(Path::new(REPOSITORY).join("tests/gpu/check"))
        .arg("--hip-stand-in")
        .arg(stand_in())
        .arg(Path::new(RCX).parent().unwrap())
        .arg(part)
        .finish()
        .success();
}

#[test]
fn gpudirect_works_on_verbs() {
    check("gpudirect");
}

#[test]
fn streams_graphs_long_groups_and_every_kind_of_memory_work() {
    not_run("the checks on an AMD GPU", "run tests/gpu/check on a machine that has one");
    check("behaviour");
}

#[test]
fn mismatches_aborts_and_lost_peers_are_loud() {
    check("failures");
}

#[test]
fn eight_bit_floats_have_the_format_of_the_gpu() {
    // The first sum overflows, and so gives the format's largest number.
    for architecture in ["gfx90a", "gfx942"] {
        assert_eq!(sum_fp8_on(architecture).success().stdout, "7f 80 48\n7f 80 44\n");
    }
    assert_eq!(sum_fp8_on("gfx950").success().stdout, "7e 80 48\n7b 80 44\n");
}

#[test]
fn a_gpu_without_a_kernel_is_named() {
    sum_fp8_on("gfx1100").exits(1).says("no kernel for the gfx1100 GPU, only for gfx90a");
}

#[test]
fn hip_is_found_in_rocms_folder_without_the_loaders_help() {
    let rocm = crate::support::scratch();
    std::os::unix::fs::symlink(built_stand_in().parent().unwrap(), rocm.path().join("lib"))
        .unwrap();
    let arguments =
        ["bench", "-n", "2", "--memory", "device", "-b", "1K", "-e", "1K", "--batch-time", "1ms"];
    rcx().args(arguments).env("ROCM_PATH", rocm.path()).finish().success();
}
