//! The GPU checks, on stand-ins for the driver and for NVML.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::*;
use crate::support::REPOSITORY;

static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    let build = Path::new(REPOSITORY).join("tests/gpu/stand-in/build");
    Command::new(build).arg(&folder).finish().success();
    folder
});
pub static NVML: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sick-nvml");
    fs::create_dir_all(&folder).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"]);
    compile.arg(folder.join("libnvidia-ml.so.1"));
    compile.arg(Path::new(REPOSITORY).join("tests/programs/sick_nvml.c")).finish().success();
    folder
});

fn health(faults: &str) -> Command {
    let mut command = rcx();
    command.env("LD_LIBRARY_PATH", std::env::join_paths([&*NVML, &*DRIVER]).unwrap());
    command
        .env("NVML_FAULTS", faults)
        .env_remove("CUDA_VISIBLE_DEVICES")
        .args(["health", "--json"]);
    command
}

fn failed_gpu_checks(report: &Report) -> Vec<String> {
    report.failed_checks().iter().map(|it| it.split_once(' ').unwrap().1.into()).collect()
}

#[test]
fn each_fault_of_a_gpu_shows_in_its_own_check() {
    let mut command = health("1:ecc 1:hot 1:busy 2:nvlink 2:pcie 2:row");
    let report = Report::of(command.env("STAND_IN_CORRUPTS", "2").finish().exits(1));
    for (title, expected) in [
        ("gpus", "ok: 3 x NVIDIA H100"),
        ("driver", "ok: 580.1"),
        ("GPU 0 processes", "ok: none"),
        ("GPU 0 ecc", "ok: 0 corrected, 0 uncorrected"),
        ("GPU 0 throttling", "ok: none at 35 C"),
        ("GPU 0 pcie", "ok: x16"),
        ("GPU 0 nvlink", "ok: 18 of 18 links up"),
        ("GPU 0 copies", "B/s within"),
        ("GPU 0 compute", "ok: 2162193 results checked"),
        ("GPU 1 ecc", "fail: 0 corrected, 4 uncorrected"),
        ("GPU 1 throttling", "warn: slowed at 91 C; its clocks are held down by heat"),
        ("GPU 1 processes", "(pid 1, 3.0 GiB), a process (pid 4294967294); a job would share"),
        ("GPU 2 nvlink", "fail: 16 of 18 links up; most GPUs of this model have 18 up"),
        ("GPU 2 pcie", "warn: x4; it can do x16"),
        ("GPU 2 ecc", "warn: 0 corrected, 0 uncorrected; a bad row waits"),
        ("GPU 2 copies", "1 byte came back wrong"),
    ] {
        assert_has(&report.check(title), &[expected]);
    }
    assert_eq!(
        failed_gpu_checks(&report),
        ["GPU 1 ecc", "GPU 2 nvlink", "GPU 2 copies", "GPU 2 compute"]
    );
}

#[test]
fn a_call_that_hangs_fails_only_its_check() {
    let mut command = health("1:query-hangs");
    command.env("CUDA_VISIBLE_DEVICES", "0,1").env("STAND_IN_HANGS", "0").arg("--gpu-timeout=4s");
    let report = Report::of(command.finish().exits(1));
    assert_eq!(failed_gpu_checks(&report), ["GPU 0 compute", "GPU 1 ecc"]);
    assert_has(&report.check("GPU 0 compute"), &["the kernel did not return within 4s"]);
    assert_has(&report.check("GPU 1 compute"), &["ok"]);
}

#[test]
fn a_driver_that_never_starts_leaves_the_hosts_other_checks_whole() {
    let report = Report::of(health("0:init-hangs").arg("--gpu-timeout=300ms").finish().exits(1));
    assert_eq!(failed_gpu_checks(&report), ["gpus"]);
    assert_has(&report.check("memory-test"), &["ok"]);
    health("0:init-hangs").arg("--no-gpus").finish().success();
}

#[test]
fn what_a_host_says_stays_text_in_the_report_and_on_the_page() {
    let folder = scratch();
    let page = folder.path().join("page.html");
    let mut command = rcx();
    command.env("LD_LIBRARY_PATH", &*NVML).env("NVML_FAULTS", "0:hostile");
    let report = command.args(["health", "--html"]).arg(&page).finish().stdout;
    assert_has(&report, &[r"3 x \u{1b}[2J\u{1b}]0;title\u{7}<script>"]);
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains('\x1b'));
}
