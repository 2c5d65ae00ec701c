//! Real ranks that go wrong, and what rcx says of them.

use super::*;
use crate::support::{REPOSITORY, Run, scratch};

#[test]
fn ranks_that_exit_right_after_init_give_their_own_code_every_time() {
    let rounds = std::env::var("RCX_FAULT_ROUNDS").map_or(10, |it| it.parse().unwrap());
    (0..rounds).for_each(|_| _ = misbehave("-n 2", "exit-after-init", 0).finish().exits(3));
}

#[test]
fn the_rank_that_failed_is_blamed_though_the_others_exit_first() {
    misbehave("-n 4", "die-slowly", 2)
        .finish()
        .exits(7)
        .says("rcx: rank 2 on ")
        .says("| bad batch");
}

#[test]
fn a_rank_that_exits_0_while_others_need_it_ends_the_job() {
    misbehave("-n 3", "leave", 1)
        .finish()
        .exits(124)
        .says("rcx: rank 1 on ")
        .says("still needed it");
    // An earlier program's communicator must not pass for the later one's.
    let mut command = shell("-n 3", "$0 none 0; exec $0 exit-before-init 1");
    let job = command.arg(program("misbehave")).finish().exits(124);
    job.says("deadlock: rank 1 on ").says("never entered init").says("exited with code 0");
}

#[test]
fn a_stall_names_the_absent_rank_the_call_and_the_stack() {
    let folder = scratch();
    let source = format!("{REPOSITORY}/tests/programs/misbehave.c");
    rcx().args(["cc", "-g", &source]).current_dir(&folder).finish().success();
    let job = run("-n 3 --stall-timeout 1500ms ./a.out hang 2").current_dir(&folder).finish();
    // Arguments may be secrets.
    let job = job.exits(124).says("stall: rank 2 on ").says("main (argc=..., argv=...)");
    job.says("never entered allreduce 3 (4096 ").says("ranks 0-1 have waited").says("in hang (");
}

#[test]
fn a_stall_in_init_is_named_too() {
    let job = misbehave("-n 2 --stall-timeout 300ms", "hang-before-init", 0).finish();
    job.exits(124).says("stall: rank 0 on ").says("never entered init");
}

#[test]
fn a_rank_that_writes_a_checkpoint_may_outlast_the_stall_timeout() {
    misbehave("-n 2 --stall-timeout 1s", "checkpoint", 0).finish().success();
}

#[test]
fn a_deadlock_ends_the_job_without_any_timeout() {
    // As two hosts, so that the proof also has to rule out data on its way.
    let mut command = shell("-n 2 --stall-timeout off", "RCX_HOST_ID=$RANK exec $0 deadlock 0");
    command
        .arg(program("misbehave"))
        .finish()
        .exits(124)
        .says("deadlock: ranks 0-1 on ")
        .says("waited for each other");
}

#[test]
fn mismatched_calls_end_a_job_that_ignores_the_error() {
    let job = misbehave("-n 2", "mismatch", 0).finish().exits(124);
    let report =
        job.stderr.lines().find(|line| line.starts_with("rcx: mismatched calls: ")).unwrap();
    assert!(report.contains("4096") && report.contains("4094"), "{report}");
}

#[test]
fn a_trace_has_every_call_of_every_rank() {
    let folder = scratch();
    let file = folder.path().join("trace.json");
    misbehave(&format!("-n 2 --trace {}", file.display()), "none", 0).finish().success();
    let trace = json(&file);
    for process in [1, 2] {
        let spans =
            trace.as_array().unwrap().iter().filter(|it| it["pid"] == process && it["ph"] == "X");
        let spans: Vec<&serde_json::Value> = spans.collect();
        let names: Vec<&str> = spans.iter().map(|span| span["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["init", "allreduce", "allreduce", "allreduce", "send", "recv"]);
        assert!(spans.is_sorted_by_key(|span| span["ts"].as_f64()));
        assert_eq!(spans[4]["args"]["peer"], process % 2);
    }
}
