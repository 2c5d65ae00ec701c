//! `rcx bench`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::preload::vendors_library;
use crate::support::{Cluster, REPOSITORY, Run, rcx, scratch};

const QUICK: [&str; 5] = ["bench", "--memory", "host", "--batch-time", "0"];

fn report(flags: &str) -> Value {
    let finished = rcx().args(QUICK).arg("--json").args(flags.split(' ')).finish().success();
    serde_json::from_str(&finished.stdout).unwrap()
}

fn column(report: &Value, name: &str) -> Value {
    report["results"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn the_table_has_a_row_for_each_size_in_the_columns_of_nccl_tests() {
    let flags = ["-n", "2", "-b", "8", "-e", "1K", "-f", "8"];
    let table = rcx().args(QUICK).args(flags).env("RCX_ALGO", "ring").finish().success().stdout;
    assert!(table.starts_with("# allreduce on 2 ranks, out of place, host memory\n"), "{table}");
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<&str>> = rows.map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows.len(), 3, "{table}");
    for (row, (bytes, count)) in rows.iter().zip([("8", "2"), ("64", "16"), ("512", "128")]) {
        assert_eq!(row[..5], [bytes, count, "f32", "sum", "-1"]);
        assert!(row[5].parse::<f64>().unwrap() > 0.0);
        assert_eq!(row[8], "0");
        assert!(row[9].starts_with("ring"), "{table}");
    }
}

#[test]
fn json_has_a_version_and_the_bandwidths_follow_from_the_time() {
    let mut report = report("reduce_scatter -n 3 --sizes 64K,4,8 --type bf16 --op max --in-place");
    // Sizes are cut to whole blocks, and two that come to the same are measured once.
    assert_eq!(column(&report, "bytes"), json!([6, 65532]));
    let results = report.as_object_mut().unwrap().remove("results").unwrap();
    let figure = |name: &str| results[1][name].as_f64().unwrap();
    assert!((figure("algbw_gb_s") * figure("time_us") - 65.532).abs() < 1e-6);
    assert!((figure("busbw_gb_s") / figure("algbw_gb_s") - 2.0 / 3.0).abs() < 1e-9);
    assert!(figure("min_time_us") <= figure("time_us"));
    let expected = json!({
        "version": 1, "collective": "reducescatter", "ranks": 3, "type": "bf16", "op": "max",
        "root": null, "in_place": true, "memory": "host", "transport": null,
    });
    assert_eq!(report, expected);
}

#[test]
fn every_collective_and_op_passes_its_check() {
    for flags in [
        "allreduce --type f8e5m2 --op avg",
        "allreduce --type i8 --op avg --in-place",
        "allreduce --type f8e4m3fnuz",
        "allgather --type u8 --in-place",
        "reducescatter --type f64 --op prod",
        "alltoall --type i64",
        "broadcast --root 2",
        "reduce --type f16 --op min --root 1 --in-place",
        "gather --root 1 --in-place",
        "scatter --root 2 --in-place",
    ] {
        let report = report(&format!("{flags} -n 3 --sizes 24,100K"));
        assert_eq!(column(&report, "wrong"), json!([0, 0]), "{flags}");
    }
}

#[test]
fn tcp_rules_out_the_direct_paths() {
    assert_eq!(column(&report("-n 2 --sizes 8"), "algorithm"), json!(["one-shot"]));
    let by_tcp = report("-n 2 --sizes 8 --tcp");
    assert_ne!(column(&by_tcp, "algorithm"), json!(["one-shot"]));
    assert_eq!(by_tcp["transport"], "TCP");
}

#[test]
fn bad_flags_are_refused_with_the_remedy() {
    for (flags, message) in [
        ("allreduse", "use allreduce, allgather"),
        ("-b 1M -e 1K", "lower -b or raise -e"),
        ("-b 0", "a size is from 1 to 1024G"),
        ("-e 1.5M", "not a size such as 8, 64K"),
        ("broadcast -n 2 --root 2", "--root 2 is no rank; use 0 to 1"),
        ("alltoall --in-place", "leave out --in-place"),
        ("--compare nccl", "leave out --memory host"),
        ("--compare mpi", "use nccl, rccl, or the library's path"),
        ("-n 8 -e 1024G", "lower it with -e"),
    ] {
        rcx().args(QUICK).args(flags.split(' ')).finish().exits(2).says(message);
    }
}

#[test]
fn hosts_that_have_only_sshd_can_be_measured() {
    let cluster = Cluster::up(2);
    let flags = ["--hosts", "host1:2,host2:1", "--sizes", "1M", "--json"];
    let finished = cluster.rcx().args(QUICK).args(flags).finish().success();
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!((&report["ranks"], column(&report, "wrong")), (&json!(3), json!([0])));
}

/// `rcx bench` on two ranks of the stand-in driver, with `libraries` on the loader's path too.
fn on_stand_in(libraries: &Path, flags: &str) -> Command {
    let driver = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    let build = Path::new(REPOSITORY).join("tests/gpu/stand-in/build");
    Command::new(build).arg(&driver).finish().success();
    let mut command = rcx();
    command.args(["bench", "-n", "2", "--batch-time", "0"]).args(flags.split(' '));
    command.env("LD_LIBRARY_PATH", format!("{}:{}", libraries.display(), driver.display()));
    command
}

/// Holds a copy of librcx as libnccl.so.2, in which the `renamed` functions have other names.
fn vendors_folder(renamed: &[(&str, &str)]) -> tempfile::TempDir {
    let (folder, mut bytes) = (scratch(), vendors_library());
    for (old, new) in renamed {
        let places: Vec<usize> = memchr::memmem::find_iter(&bytes, old).collect();
        places.into_iter().for_each(|at| bytes[at..][..new.len()].copy_from_slice(new.as_bytes()));
    }
    fs::write(folder.path().join("libnccl.so.2"), bytes).unwrap();
    folder
}

#[test]
fn compare_measures_and_checks_the_vendors_library_too() {
    let folder = vendors_folder(&[]);
    let mut table = on_stand_in(folder.path(), "--compare nccl --sizes 64 --type bf16");
    let table = table.finish().success().stdout;
    let row = table.lines().find(|it| !it.starts_with('#')).unwrap();
    let row: Vec<&str> = row.split_whitespace().collect();
    assert!(row[8] == "0" && row[12] == "0" && row[13].ends_with('x'), "{table}");
    assert!(table.contains(" NCCL 2.") && table.contains("# Speed-up over NCCL"), "{table}");

    // NCCL before 2.28 has none of these three.
    let old = vendors_folder(&[
        ("ncclAlltoAll", "x"),
        ("ncclAllToAll", "x"),
        ("ncclGather", "x"),
        ("ncclScatter", "x"),
    ]);
    let cases =
        ["reducescatter --op max", "reduce --root 1", "broadcast --root 1", "allgather --in-place"];
    let grouped = ["alltoall", "gather --root 1", "scatter --root 1"];
    let all = cases.iter().chain(&grouped[..1]).map(|it| (it, &folder));
    for (case, folder) in all.chain(grouped.iter().map(|it| (it, &old))) {
        let flags =
            format!("{case} --sizes 800 --json --compare {}/libnccl.so.2", folder.path().display());
        let printed = on_stand_in(Path::new("/nowhere"), &flags).finish().success().stdout;
        let report: Value = serde_json::from_str(&printed).unwrap();
        let row = &report["results"][0];
        let ratio = row["compared"]["time_us"].as_f64().unwrap() / row["time_us"].as_f64().unwrap();
        assert!((row["speedup"].as_f64().unwrap() / ratio - 1.0).abs() < 1e-9, "{printed}");
        assert_eq!(
            (&row["compared"]["wrong"], &report["compared_with"]["name"]),
            (&json!(0), &json!("NCCL"))
        );
    }
}

#[test]
fn compare_says_what_is_missing_or_wrong() {
    let folder = scratch();
    let run = |flags: &str| on_stand_in(folder.path(), &format!("--sizes 8 {flags}")).finish();
    run("--compare /nowhere/libnccl.so.2").exits(2).says("cannot load NCCL: /nowhere/libnccl.so.2");

    // This library's allreduce does nothing, and it has a version only if it finds no profiler.
    let source = "void* dlopen(const char*, int);
        int ncclGetVersion(int* it) { *it = dlopen(\"libnccl-profiler.so\", 1) ? 0 : 2708; return 0; }
        int ncclAllReduce() { return 0; }
        int ncclGetUniqueId() { return 0; } int ncclCommInitRank() { return 0; } int ncclCommDestroy() { return 0; }";
    fs::write(folder.path().join("idle.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder.path()).args(["-shared", "-fPIC", "idle.c", "-o", "libnccl.so.2"]);
    cc.finish().success();
    let wrong = run("--compare nccl").exits(1).says("4 elements were wrong: a fault in NCCL");
    assert!(wrong.stdout.contains("NCCL 2.7.8"), "{}", wrong.stdout);
    run("reduce --compare nccl").exits(2).says("undefined symbol: ncclReduce");
    run("--compare nccl --type f8e4m3fnuz").exits(2).says("NCCL has no f8e4m3fnuz on this GPU");

    let mut without_gpu = rcx();
    without_gpu.args(["bench", "-n", "3", "--gpus", "none", "--compare", "nccl"]);
    let said = without_gpu.env("CUDA_VISIBLE_DEVICES", "").finish().exits(2).stderr;
    assert_eq!(said.matches("--compare needs a GPU").count(), 1, "{said}");
}

#[test]
fn a_network_that_a_host_lacks_is_named_once() {
    let cluster = crate::support::Cluster::up(2);
    let flags = "bench -n 4 -H host1,host2 --net verbs --sizes 8";
    let said = cluster.rcx().args(flags.split(' ')).finish().exits(1).stderr;
    assert_eq!(said.matches("has no InfiniBand or RoCE port").count(), 1, "{said}");
}
