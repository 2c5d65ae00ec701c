//! rcx's profiler plug-in, under a stand-in for NCCL. See tests/programs/nccl_host.c.

use super::*;
use crate::support::{Run, scratch};

const OPT_IN: &str = "-x RCX_NCCL_KERNEL_EVENTS=1";

/// Builds the part of the library that tells its version. Returns the flag that selects it.
fn library(folder: &Path, name: &str, more: &str) -> String {
    let source = "int version; void logger(void) {}\n\
        int ncclGetVersion(int* out) { *out = version; return 0; }\n";
    fs::write(folder.join("version.c"), format!("{source}{more}")).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args(["-shared", "-fPIC", "version.c", "-o", name]).finish().success();
    format!("-x STAND_IN_LIBRARY=./{name}")
}

#[test]
fn kernel_events_are_asked_only_of_nccl_2_31_and_later_unless_the_user_says_so() {
    let folder = scratch();
    let nccl = library(folder.path(), "libnccl.so.2", "");
    let cases = [
        ("2.27", nccl.clone(), "calls"),
        ("2.30", nccl.clone(), "calls"),
        ("2.31", nccl.clone(), "kernels"),
        ("2.32", nccl.clone(), "kernels"),
        ("2.31", String::new(), "calls"),
        ("2.31", library(folder.path(), "librccl.so.1", ""), "calls"),
        ("2.31", library(folder.path(), "libtorch.so", "void hipMalloc(void) {}"), "calls"),
        ("2.26", format!("{nccl} {OPT_IN}"), "calls"),
        ("2.27", format!("{nccl} {OPT_IN}"), "kernels"),
        ("2.31", format!("{nccl} -x RCX_NCCL_KERNEL_EVENTS=0"), "calls"),
        ("2.31", format!("{nccl} -x RCX_NCCL_KERNEL_EVENTS=off"), "calls"),
        ("2.31", format!("{nccl} {OPT_IN} -x NCCL_GRAPH_MIXING_SUPPORT=0"), "calls"),
    ];
    for (release, flags, events) in cases {
        let job = job(folder.path(), &flags, &format!("{release} eager events")).finish().success();
        assert_eq!(job.sorted_lines()[..4], [events; 4], "{release} {flags}");
        assert_eq!(job.stderr.contains("set it to 0 or 1"), flags.ends_with("=off"));
    }
}

/// `arguments` are NCCL's release, `eager`, `graph` or `mixed`, and the scenario.
fn job(folder: &Path, flags: &str, arguments: &str) -> Command {
    let mut command = run(&format!("--hosts localhost:4 --grace 0s {flags}"));
    command.current_dir(folder).arg(program("nccl_host")).args(arguments.split(' '));
    command.arg("2").arg(format!("arrivals-{:x}", fastrand::u64(..)));
    command
}

#[test]
fn every_version_records_a_healthy_job_and_raises_no_alarm() {
    let folder = scratch();
    let nccl = library(folder.path(), "libnccl.so.2", "");
    let releases = [
        ("2.26", ""),
        ("2.27", ""),
        ("2.27", OPT_IN),
        ("2.28", OPT_IN),
        ("2.30", ""),
        ("2.31", ""),
    ];
    for ((release, flag), mode) in
        releases.into_iter().flat_map(|it| [(it, "eager"), (it, "graph")])
    {
        let arguments = format!("{release} {mode} none");
        let flags = format!("--trace trace.json {nccl} {flag}");
        let job = job(folder.path(), &flags, &arguments).finish().success();
        assert_eq!((job.sorted_lines(), &*job.stderr), (vec!["plug-in rcx"; 4], ""), "{arguments}");
        let trace = json(&folder.path().join("trace.json"));
        let spans = trace.as_array().unwrap().iter().filter(|it| it["pid"] == 1 && it["ph"] == "X");
        let calls: Vec<&str> = spans.filter_map(|it| it["args"]["call"].as_str()).collect();
        let (second, count) = match release {
            "2.30" => ("allreduce 2 (4096 bf16)", 6),
            _ => ("broadcast 2 (5 i8, root 1)", 7),
        };
        let first = ["allreduce 1 (4096 bf16)", second];
        assert_eq!((&calls[..2], calls.len()), (&first[..], count), "{arguments}");
    }
}

#[test]
fn a_mismatch_ends_the_job_only_where_it_is_certain() {
    let folder = scratch();
    let nccl = library(folder.path(), "libnccl.so.2", "");
    for (flag, arguments) in [
        (OPT_IN, "2.27 eager mismatch"),
        (OPT_IN, "2.28 graph mismatch"),
        ("", "2.31 eager mismatch"),
    ] {
        let job = job(folder.path(), &format!("{nccl} {flag}"), arguments).finish().exits(124);
        job.says("mismatched calls: rank 2 on ")
            .says("called allreduce 5 (4094 bf16), but ranks 0-1,3");
    }
    // Without kernel events, a mismatch looks like a replay that only some ranks announce.
    for (flag, arguments) in [
        ("", "2.26 eager mismatch"),
        ("", "2.30 eager mismatch"),
        ("", "2.30 eager reordered"),
        ("", "2.31 eager reordered"),
        ("-x NCCL_GRAPH_MIXING_SUPPORT=0", "2.31 eager mismatch"),
    ] {
        job(folder.path(), &format!("{nccl} {flag}"), arguments).finish().success();
    }
}

#[test]
fn an_absent_rank_a_hung_gpu_and_a_hung_network_are_told_apart() {
    let folder = scratch();
    let flags = format!("--stall-timeout 2s {}", library(folder.path(), "libnccl.so.2", ""));
    let cases = [
        ("2.26 eager absent", "does not take part in allreduce 5"),
        ("2.30 eager absent", "does not take part in allreduce 4"),
        ("2.31 graph absent", "never entered allreduce 5"),
        ("2.31 mixed absent", "does not take part in allreduce 5"),
        ("2.31 graph gpu", "called allreduce 5 (4096 bf16), but its GPU has not started it"),
        ("2.31 eager network", "have waited for each other"),
    ];
    for (arguments, words) in cases {
        let job = job(folder.path(), &flags, arguments).finish().exits(124).says(words);
        let names_victim = job.stderr.contains("stall: rank 2 on ");
        assert_eq!(names_victim, !arguments.ends_with("network"), "{}", job.stderr);
    }
}

#[test]
fn a_gpu_that_is_slow_while_its_cpu_runs_ahead_is_a_straggler() {
    let folder = scratch();
    let job = job(folder.path(), &format!("--bind none {OPT_IN}"), "2.28 graph slow").start();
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
        let job = job(folder.path(), &flags, "2.28 eager none").finish().success();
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
