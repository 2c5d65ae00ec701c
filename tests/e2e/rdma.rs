//! The transports for RDMA networks.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{RCX, REPOSITORY, Run, program, rcx, scratch, without_settings};

#[test]
fn verbs_work_on_soft_roce_and_outlast_its_faults() {
    let mut check = without_settings(Path::new(REPOSITORY).join("tests/rdma/check"));
    let output = check.arg(Path::new(RCX).parent().unwrap()).output().unwrap();
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && printed.starts_with("ok"), "{printed}{errors}");
}

/// The made-up fabric reads a source long after its send was posted, and reorders.
#[test]
fn a_sample_of_the_matrix_matches_the_reference_on_registered_buffers() {
    let folder = scratch();
    let mut matrix = without_settings(Path::new(REPOSITORY).join("tests/gpu/fabric/run"));
    matrix.arg(folder.path()).arg(Path::new(RCX).with_file_name("rcx-matrix"));
    matrix.args(["--ranks", "2,3,4,5", "--hosts", "each,alternating,unequal", "--jobs", "12"]);
    matrix.args(["--buffers", "registered", "--calls", "14", "--count", "9000,40000,100001"]);
    matrix.args(["--type", "u32,f32", "--communicators", "1", "--verbose"]);
    let job = matrix.env("RCX_NET", "verbs").env("RCX_DEBUG", "info").finish().success();
    assert!(job.stdout.contains("by verbs on ib0") && !job.stdout.contains("is copied"));
}

/// Builds the test's plug-in as `libnccl-net-awkward.so` in the folder.
fn plugin(folder: &Path, version: u32) -> PathBuf {
    let (source, library) = (
        Path::new(REPOSITORY).join("tests/programs/net_plugin.c"),
        folder.join("libnccl-net-awkward.so"),
    );
    let flags = ["-shared", "-fPIC", "-Wall", "-Werror", &format!("-DVERSION={version}"), "-o"];
    Command::new("cc").args(flags).arg(&library).arg(source).finish().success();
    library
}

/// A job whose ranks each have a made-up host.
fn job(ranks: &str, flags: &[&str], program: &Path) -> Command {
    let mut command = rcx();
    command.args(["run", "-n", ranks]).args(flags);
    command.args(["sh", "-c", "RCX_HOST_ID=$RCX_RANK exec \"$0\" \"$@\""]).arg(program);
    command
}

#[test]
fn a_plug_in_of_each_version_carries_calls_by_its_rules() {
    let (folder, traffic) = (scratch(), program("traffic"));
    for version in 8..=12 {
        plugin(folder.path(), version);
        let mut job = job("3", &[], &traffic);
        job.arg("/").env("LD_LIBRARY_PATH", folder.path()).env("NCCL_NET_PLUGIN", "absent,awkward");
        let job = job.env("RCX_DEBUG", "info").finish().success();
        job.says(&format!("by the plug-in Awkward (v{version}) on nic0 and nic1"));
    }
}

#[test]
fn a_plug_in_uses_registered_buffers_and_gives_them_back() {
    let folder = scratch();
    let mut job = job("2", &["--net", "plugin"], &program("registered"));
    job.arg(folder.path())
        .args(["eager", "reuse", "forgotten", "plug-in", "mismatch", "aborted"])
        .env("NCCL_NET_PLUGIN", plugin(folder.path(), 11));
    job.finish().success();
}

#[test]
fn large_tagged_messages_are_not_copied() {
    let folder = scratch();
    let mut job = job("2", &["--net", "plugin"], Path::new("/usr/bin/python3"));
    job.arg(Path::new(REPOSITORY).join("tests/programs/tagged_buffers.py"));
    job.env("NCCL_NET_PLUGIN", plugin(folder.path(), 12)).finish().success();
}

/// The ranks' waits would look the same while an adapter retried a message on a silent rail.
#[test]
fn a_cycle_of_waits_on_rdma_gets_the_stall_timeout() {
    let folder = scratch();
    let mut job = job("2", &["--net", "plugin", "--stall-timeout", "8s"], &program("misbehave"));
    job.args(["deadlock", "0"]).env("NCCL_NET_PLUGIN", plugin(folder.path(), 11));
    let job = job.finish().exits(124).says("--stall-timeout");
    assert!(!job.stderr.contains("deadlock:"), "{}", job.stderr);
}

#[test]
fn a_plug_in_that_fails_gives_way_to_tcp_unless_it_is_asked_for() {
    let (folder, traffic) = (scratch(), program("traffic"));
    let library = plugin(folder.path(), 11);
    for (fault, message) in [
        (
            "init",
            "Awkward does not start: the plug-in's Init gave error 2 (no provider among 3 of 4 devices)",
        ),
        ("connect", "the plug-in's Connect gave error 2"),
        ("corrupt", "a message arrived with wrong bytes"),
    ] {
        let run = |net| {
            let mut job = job("2", &["--net", net], &traffic);
            job.arg("/").env("NCCL_NET_PLUGIN", &library).env("PLUGIN_FAULT", fault).finish()
        };
        let fallen_back = run("auto").success();
        assert_eq!(fallen_back.stderr.matches("Between hosts rcx uses TCP").count(), 1, "{fault}");
        fallen_back.says(message);
        run("plugin").exits(1).says(message);
    }
}

#[test]
fn a_named_transport_that_is_missing_is_an_error() {
    let mut job = job("2", &["--net", "plugin"], &program("traffic"));
    job.arg("/")
        .env("NCCL_NET_PLUGIN", "absent")
        .finish()
        .exits(1)
        .says("NCCL_NET_PLUGIN names absent");
}

#[test]
fn a_sample_of_the_matrix_matches_the_reference_through_a_plug_in() {
    let folder = scratch();
    let mut matrix = without_settings(Path::new(RCX).with_file_name("rcx-matrix"));
    matrix.args(["--ranks", "2,3,4", "--hosts", "each,unequal", "--jobs", "3", "--calls", "12"]);
    matrix.env("RCX_NET", "plugin").env("NCCL_NET_PLUGIN", plugin(folder.path(), 10));
    matrix.finish().success();
    matrix.args(["--buffers", "registered", "--count", "9000,40000,100001", "--type", "u32,f32"]);
    matrix.finish().success();
}

#[test]
fn a_plug_in_carries_the_gpu_path() {
    let folder = scratch();
    let mut check = without_settings(Path::new(REPOSITORY).join("tests/gpu/check"));
    check.arg("--stand-in").arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in"));
    check.arg(Path::new(RCX).parent().unwrap()).arg("plugin");
    check.env("NCCL_NET_PLUGIN", plugin(folder.path(), 12)).finish().success();
}
