//! Real ranks that go wrong, and what rcx says of them.

use std::process::Stdio;

use super::*;
use crate::support::{Cluster, REPOSITORY, Run, not_run, scratch};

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
    let job = job.exits(124).says("stall: rank 2 on ").says("never entered allreduce 3 (4096 ");
    let job = job.says("ranks 0-1 have waited").says("is at misbehave.c:");
    job.says(" in hang; the other 2 wait at misbehave.c:").says("main (misbehave.c:");
}

#[test]
fn a_stall_in_init_is_named_too() {
    let job = misbehave("-n 2 --stall-timeout 300ms", "hang-before-init", 0).finish();
    job.exits(124).says("stall: rank 0 on ").says("never entered init");
}

#[test]
fn a_rank_that_moves_data_in_any_way_may_outlast_the_stall_timeout() {
    let jobs = ["checkpoint", "mapped-checkpoint", "upload", "evaluate"]
        .map(|mode| misbehave("-n 2 --stall-timeout 1s", mode, 0).start());
    jobs.into_iter().for_each(|job| _ = job.finish().success());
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
fn deadlocks_of_threads_and_gpus_end_the_job_too_but_not_one_that_a_thread_will_break() {
    let driver = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    Command::new(format!("{REPOSITORY}/tests/gpu/stand-in/build")).arg(&driver).finish().success();
    let on_host = |mode| misbehave("-n 2 --stall-timeout off", mode, 0).start();
    let on_gpu = |mode| {
        let mut command = run("-n 2 --stall-timeout off");
        command.env("LD_LIBRARY_PATH", &driver).arg(program("gpu_deadlock")).arg(mode).start()
    };
    // Threads take their program's name, which must not make them pass for the library's own.
    let folder = scratch();
    let namesake = folder.path().join("rcx-user");
    std::os::unix::fs::symlink(program("misbehave"), &namesake).unwrap();
    let rescued = run("-n 2 --stall-timeout off").arg(namesake).args(["cross-late", "0"]).start();
    let jobs = [
        (on_host("busy-deadlock"), "waits in message 1"),
        (on_gpu("messages"), "waits in message 1"),
        (on_gpu("communicators"), "whose stream has another communicator's call first"),
    ];
    for (job, words) in jobs {
        job.finish().exits(124).says("deadlock: ranks 0-1 on ").says(words);
    }
    rescued.finish().success();
}

/// A control group below this process's own, with 32 MiB of memory.
fn small_control_group() -> Option<std::path::PathBuf> {
    let own = fs::read_to_string("/proc/self/cgroup").ok()?;
    let under = |start: &str| own.lines().find_map(|line| Some(line.split_once(start)?.1));
    let (parent, limits) = match under(":memory:") {
        Some(path) => (format!("/memory{path}"), ["limit_in_bytes", "memsw.limit_in_bytes"]),
        None => (under("0::")?.to_owned(), ["max", "swap.max"]),
    };
    let group = Path::new(&format!("/sys/fs/cgroup{parent}"))
        .join(format!("rcx-test-{:x}", fastrand::u64(..)));
    fs::create_dir(&group).ok()?;
    // There may be no swap to limit.
    let [memory, _] = limits.map(|name| fs::write(group.join(format!("memory.{name}")), "32M"));
    memory.inspect_err(|_| fs::remove_dir(&group).unwrap()).ok().map(|()| group)
}

#[test]
fn a_rank_that_the_kernel_kills_for_memory_is_reported_as_such() {
    let Some(group) = small_control_group() else {
        return not_run("a real out-of-memory kill", "it needs a memory control group of its own");
    };
    // tail keeps a whole line, and this one has 256 MiB.
    let line = "[ $RANK = 0 ] && exec sleep 100; \
                echo $$ > $0/cgroup.procs; exec tail < <(head -c 256M /dev/zero)";
    let job = shell("-n 2", line).arg(&group).finish();
    wait_until("the group is empty", || fs::remove_dir(&group).is_ok());
    job.exits(137).says("rcx: rank 1 on ").says("just as the kernel ran out of memory");
}

#[test]
fn mismatched_calls_end_a_job_that_ignores_the_error() {
    let job = misbehave("-n 2", "mismatch", 0).finish().exits(124);
    let report =
        job.stderr.lines().find(|line| line.starts_with("rcx: mismatched calls: ")).unwrap();
    assert!(report.contains("4096") && report.contains("4094"), "{report}");
}

#[test]
fn a_mismatched_last_call_fails_the_job_though_no_rank_destroys_its_communicator() {
    misbehave("-n 2", "two-roots", 0).finish().exits(124).says("mismatched calls: call 3 ");
}

#[test]
fn a_rank_that_exits_without_finalize_stays_until_its_data_has_left() {
    let cluster = Cluster::up(2);
    // The message then fits the sender's socket, but not the receiver's.
    cluster.sh(1, "echo 4096 4096 4096 > /proc/sys/net/ipv4/tcp_rmem");
    cluster.sh(2, "echo 1048576 1048576 1048576 > /proc/sys/net/ipv4/tcp_wmem");
    let mut job = super::hosts::run_on(&cluster, "-n 2 --hosts host1,host2")
        .args([&cluster.share(&program("misbehave")), "last-words", "0"])
        .start_with(Stdio::piped());
    job.wait_for("sent", 1);
    let threads = format!("/proc/{}/task", pid_of(&job, 1));
    wait_until("the sender waits in its exit", || {
        let mut threads = fs::read_dir(&threads).expect("the sender has gone").flatten();
        threads.any(|it| fs::read(it.path().join("comm")).is_ok_and(|it| it == b"rcx/exit\n"))
    });
    drop(job.child.stdin.take());
    assert!(job.finish().success().stdout.contains("received 7"));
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
        // As Perfetto reads them, the receive must lie within the send of its group.
        let nanoseconds = |value: &serde_json::Value| (value.as_f64().unwrap() * 1000.0) as u64;
        let end = |span: &serde_json::Value| nanoseconds(&span["ts"]) + nanoseconds(&span["dur"]);
        assert_eq!(end(spans[4]), end(spans[5]));
        assert_eq!(spans[4]["args"]["peer"], process % 2);
    }
}
