//! Ranges on a profiler's timeline.

use std::path::Path;
use std::process::Command;

use crate::support::{REPOSITORY, Run, program, rcx, scratch};

const RANGES: &str = "init
allreduce 1 f32
allreduce 1 f32
allreduce 4096 f32
group
  send 1 f32
  receive 1 f32
destroy
0 left open
";

#[test]
fn every_call_is_a_range_while_nvidias_or_amds_profiler_is_attached() {
    let headers =
        Command::new(Path::new(REPOSITORY).join("scripts/install-nvtx")).finish().success();
    let folder = scratch();
    let nvtx = folder.path().join("profiler.so");
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Werror", "-shared", "-fPIC", "-isystem", headers.stdout.trim(), "-o"]);
    cc.arg(&nvtx).arg(format!("{REPOSITORY}/tests/programs/profiler.c")).finish().success();
    for roctx in ["librocprofiler-sdk-roctx.so.1", "libroctx64.so.4"] {
        std::fs::copy(&nvtx, folder.path().join(roctx)).unwrap();
    }

    for (variable, value, expected) in [
        ("NVTX_INJECTION64_PATH", nvtx.to_str().unwrap(), RANGES),
        ("ROCP_TOOL_LIBRARIES", "librocprofiler-sdk-tool.so", RANGES),
        ("ROCTRACER_DOMAIN", ":roctx:hip", RANGES),
        ("ROCTRACER_DOMAIN", ":hip", ""),
        ("NVTX_INJECTION64_PATH", "/nowhere.so", ""),
    ] {
        let mut job = rcx();
        job.env(variable, value).env("LD_LIBRARY_PATH", folder.path());
        job.args(["run", "-n", "1"]).arg(program("misbehave")).args(["none", "0"]);
        let printed = job.finish().success().stdout.replace("ready\n", "");
        assert_eq!(printed.split_once('\n').unwrap().1, expected, "{variable}={value}");
    }
}
