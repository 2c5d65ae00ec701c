//! `rcx bench`.

use serde_json::{Value, json};

use crate::support::{Cluster, Run, rcx};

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
