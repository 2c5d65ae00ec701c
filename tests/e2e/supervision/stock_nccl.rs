//! rcx's profiler plug-in, under a stand-in for NCCL. See tests/programs/nccl_host.c.

use super::*;
use crate::support::{Run, scratch};

/// `arguments` are the interface's version, `eager` or `graph`, and the scenario.
fn job(folder: &Path, flags: &str, arguments: &str) -> Command {
    let mut command = run(&format!("--hosts localhost:4 --grace 0s {flags}"));
    command.current_dir(folder).arg(program("nccl_host")).args(arguments.split(' '));
    command.arg("2").arg(format!("arrivals-{:x}", fastrand::u64(..)));
    command
}

#[test]
fn every_version_records_a_healthy_job_and_raises_no_alarm() {
    let folder = scratch();
    for (version, mode) in (3..=6).flat_map(|it| [(it, "eager"), (it, "graph")]) {
        let arguments = format!("{version} {mode} none");
        let job = job(folder.path(), "--trace trace.json", &arguments).finish().success();
        assert_eq!((job.sorted_lines(), &*job.stderr), (vec!["plug-in rcx"; 4], ""), "{arguments}");
        let trace = json(&folder.path().join("trace.json"));
        let spans = trace.as_array().unwrap().iter().filter(|it| it["pid"] == 1 && it["ph"] == "X");
        let calls: Vec<&str> = spans.filter_map(|it| it["args"]["call"].as_str()).collect();
        let first = ["allreduce 1 (4096 bf16)", "broadcast 2 (5 i8, root 1)"];
        assert_eq!((&calls[..2], calls.len()), (&first[..], 7), "{arguments}");
    }
}

#[test]
fn a_mismatch_ends_the_job_only_where_it_is_certain() {
    let folder = scratch();
    for arguments in ["4 eager mismatch", "5 graph mismatch", "6 eager mismatch"] {
        let job = job(folder.path(), "", arguments).finish().exits(124);
        job.says("mismatched calls: rank 2 on ")
            .says("called allreduce 5 (4094 bf16), but ranks 0-1,3");
    }
    // Version 3 cannot tell a mismatch from a replay that only some ranks announce.
    job(folder.path(), "", "3 eager mismatch").finish().success();
}

#[test]
fn an_absent_rank_a_hung_gpu_and_a_hung_network_are_told_apart() {
    let folder = scratch();
    let cases = [
        ("3 eager absent", "does not take part in allreduce 5"),
        ("6 graph absent", "never entered allreduce 5"),
        ("4 graph gpu", "called allreduce 5 (4096 bf16), but its GPU has not started it"),
        ("5 eager network", "have waited for each other"),
    ];
    for (arguments, words) in cases {
        let job =
            job(folder.path(), "--stall-timeout 2s", arguments).finish().exits(124).says(words);
        let names_victim = job.stderr.contains("stall: rank 2 on ");
        assert_eq!(names_victim, !arguments.ends_with("network"), "{}", job.stderr);
    }
}

#[test]
fn a_gpu_that_is_slow_while_its_cpu_runs_ahead_is_a_straggler() {
    let folder = scratch();
    let job = job(folder.path(), "--bind none", "5 graph slow").start();
    job.wait_for("made every step up to", 1);
    assert!(job.stderr().contains("warning: rank 2 on "), "{}", job.stderr());
    job.signal(Signal::SIGTERM);
    job.finish();
}

#[test]
fn the_users_own_plug_in_comes_first_and_none_loads_nothing() {
    let folder = scratch();
    let source = "static int yes(void* context, void** out) { if (!context) *out = 0; return 0; }\n\
        static int ok(void) { return 0; }\n\
        void* ncclProfiler_v5[] = {\"mine\", ok, yes, ok, ok, ok};";
    fs::write(folder.path().join("mine.c"), source).unwrap();
    let build = |name: &str| {
        let mut cc = Command::new("cc");
        cc.current_dir(&folder).args(["-shared", "-fPIC", "mine.c", "-o", name]).finish().success();
    };
    let loads = |flags: &str, name: &str| {
        let flags = format!("-x LD_LIBRARY_PATH={} {flags}", folder.path().display());
        let job = job(folder.path(), &flags, "5 eager none").finish().success();
        assert_eq!(job.sorted_lines(), [&format!("plug-in {name}"); 4], "{flags}");
    };
    loads("", "rcx");
    loads("--runtime none", "none");
    // NCCL looks into its network plug-in only if it finds no other.
    build("libnccl-net-cloud.so");
    loads("-x NCCL_NET_PLUGIN=cloud", "none");
    loads("-x NCCL_PROFILER_PLUGIN=libnccl-net-cloud.so", "mine");
    build("libnccl-profiler.so");
    loads("", "mine");
}
