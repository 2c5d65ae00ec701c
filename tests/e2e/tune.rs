//! `rcx tune`. How fast anything is depends on the machine, so these tests compare the times that
//! it reports with what later jobs are given.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Cluster, Run, rcx, scratch};

const QUICK: [&str; 3] = ["--batch-time", "0", "--json"];

fn with_data(folder: &Path) -> Command {
    let mut command = rcx();
    command.env("XDG_DATA_HOME", folder);
    command
}

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn results(report: &Value) -> &[Value] {
    report["results"].as_array().unwrap()
}

/// The name of a file before tuning copied it.
fn original(algorithm: &Value) -> &str {
    let name = algorithm["algorithm"].as_str().unwrap();
    name.strip_prefix("tuned-").map_or(name, |rest| &rest[9..])
}

fn tolerance(result: &Value) -> f64 {
    if result["noisy"] == true { 1.5 } else { 1.1 }
}

/// What `later` was given, by the times that `tuning` measured.
fn assert_the_best_is_selected(tuning: &Value, later: &Value) {
    assert_eq!(results(tuning).len(), results(later).len());
    for (measured, later) in results(tuning).iter().zip(results(later)) {
        let mut candidates = measured["candidates"].as_array().unwrap().iter();
        let given = candidates.find(|it| original(it) == original(&later["selected"])).unwrap();
        let time = |it: &Value| it["time_us"].as_f64().unwrap();
        let limit = tolerance(measured) * time(&measured["best"]);
        assert!(time(given) <= limit, "{later} after {measured}");
    }
}

#[test]
fn later_jobs_on_the_same_topology_get_the_fastest_candidates() {
    let data = scratch();
    let tune = |extra: &[&str]| {
        let flags = ["tune", "-n", "2", "-e", "64K", "-f", "64"];
        with_data(data.path()).args(flags).args(QUICK).args(extra).finish()
    };
    let tuning = json(&tune(&[]).success().says("later jobs").stdout);
    assert_eq!((results(&tuning).len(), tuning["type"].as_str()), (8 * 3, Some("f32")));
    assert!(results(&tuning).iter().all(|it| it["candidates"].as_array().unwrap().len() > 1));
    let saved = Path::new(tuning["algorithm_dir"].as_str().unwrap()).join("index.txt");
    let index = fs::read_to_string(&saved).unwrap();

    let check = tune(&["--check"]);
    let later = json(&check.stdout);
    assert_the_best_is_selected(&tuning, &later);
    let time = |result: &Value, which: &str| result[which]["time_us"].as_f64().unwrap();
    let is_slow = |it| time(it, "selected") > tolerance(it) * time(it, "best");
    check.exits(results(&later).iter().any(is_slow).into());
    assert_eq!(fs::read_to_string(&saved).unwrap(), index);

    let directory = |flags: &str| {
        let run = with_data(data.path()).args(flags.split(' ')).finish().success();
        json(&run.stdout)["algorithm_dir"].clone()
    };
    assert_eq!(directory("run -n 2 --dry-run --json true"), tuning["algorithm_dir"]);
    assert_eq!(directory("topo -n 2 --json"), tuning["algorithm_dir"]);
    assert_eq!(directory("topo -n 3 --json"), Value::Null);
}

#[test]
fn it_measures_the_type_that_is_named() {
    let data = scratch();
    // A call has at least one element, so its size shows which type the ranks used.
    for (name, bytes) in [("bf16", 2), ("f64", 8)] {
        let flags = ["tune", "allreduce", "-n", "2", "-b", "1", "-e", "1", "--type", name];
        let report =
            json(&with_data(data.path()).args(flags).args(QUICK).finish().success().stdout);
        assert_eq!((&report["type"], &results(&report)[0]["bytes"]), (&name.into(), &bytes.into()));
    }
}

#[test]
fn tuning_a_directory_again_compares_with_its_own_rules() {
    let data = scratch();
    fs::write(data.path().join("index.txt"), "rcx-index 1\nallreduce 2 host 0 - tree measured\n")
        .unwrap();
    let mut command = with_data(data.path());
    command.args(["tune", "allreduce", "-n", "2", "-e", "8", "--out"]).arg(data.path());
    let report = json(&command.args(QUICK).finish().success().stdout);
    assert_eq!(results(&report)[0]["selected"]["algorithm"], "tree/simple");
}

#[test]
fn remote_ranks_get_the_tuned_directory_with_its_files() {
    let cluster = Cluster::up(2);
    let tune = |extra: &[&str]| {
        let mut command = cluster.rcx();
        command.env_remove("XDG_DATA_HOME");
        command.args(["tune", "allreduce", "--hosts", "host1:2,host2:2", "-b", "4K", "-e", "1M"]);
        json(&command.args(["-f", "16"]).args(QUICK).args(extra).finish().stdout)
    };
    let tuning = tune(&[]);
    let candidates = results(&tuning)[0]["candidates"].as_array().unwrap();
    assert!(candidates.iter().any(|it| original(it).ends_with(".xml")), "{candidates:?}");
    assert_the_best_is_selected(&tuning, &tune(&["--check"]));
    cluster.wait_until_idle();
}

#[test]
fn the_users_directory_comes_first_and_a_damaged_tuned_one_is_left_out() {
    let data = scratch();
    let rcx = |flags: &str| {
        let mut command = with_data(data.path());
        command.current_dir(data.path()).env("RCX_DEBUG", "info").args(flags.split(' '));
        command
    };
    let tuning = json(&rcx("tune allreduce -n 2 -e 8").args(QUICK).finish().success().stdout);
    let saved = Path::new(tuning["algorithm_dir"].as_str().unwrap()).join("index.txt");
    let rule = |collective, algorithm| format!("{collective} 2 host 0 - {algorithm} measured\n");
    let index = |rules: &[String]| format!("rcx-index 1\n{}", rules.concat());
    fs::write(&saved, index(&[rule("allreduce", "ring"), rule("allgather", "ring")])).unwrap();
    fs::create_dir(data.path().join("mine")).unwrap();
    fs::write(data.path().join("mine/index.txt"), index(&[rule("allreduce", "pairwise")])).unwrap();

    let train = |flags: &str| rcx(flags).arg(crate::train::program()).arg("--epochs=1").finish();
    let run = train("run -n 2 --algo-dir mine").success();
    for (collective, algorithm) in [("allreduce", "uses pairwise"), ("allgather", "uses ring")] {
        let line = run.stderr.lines().find(|line| line.contains(collective));
        assert!(line.unwrap().ends_with(algorithm), "{}", run.stderr);
    }
    fs::write(&saved, "rcx-index 99\n").unwrap();
    train("run -n 2").success().says("going on without what rcx tune saved");
}

#[test]
fn what_could_not_be_saved_is_refused_before_measuring() {
    let folder = scratch();
    fs::write(folder.path().join("index.txt"), "my notes").unwrap();
    for (flags, message) in [
        ("-n 1", "tune two or more"),
        ("-n 2 -b 1M -e 1K", "lower -b or raise -e"),
        ("-n 2 --out index.txt", "index.txt is a file; name a directory"),
        ("-n 2 --out index.txt/below", "cannot write in index.txt/below"),
        ("-n 2 --out .", "index.txt has no rules, and would be overwritten"),
    ] {
        let mut command = with_data(folder.path());
        command.current_dir(folder.path()).arg("tune").args(flags.split(' '));
        assert_eq!(command.finish().exits(2).says(message).stdout, "");
    }
    assert_eq!(fs::read_to_string(folder.path().join("index.txt")).unwrap(), "my notes");
}
