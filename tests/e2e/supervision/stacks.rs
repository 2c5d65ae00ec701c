//! Reading the ranks' stacks from outside, and what rcx says when the network is at fault.

use std::env;
use std::ffi::OsString;

use serde_json::json;

use super::hosts::run_on;
use super::*;
use crate::support::{Cluster, Finished, RCX, REPOSITORY, Run, scratch, without_settings};

const TRAIN: &str = r#"
import multiprocessing, os, queue, time

def load():
    print("ready", flush=True); time.sleep(1000)

def next_batch():
    multiprocessing.get_context("fork").Process(target=load).start()
    queue.Queue().get()

def step():
    print("ready", flush=True); time.sleep(1000)

next_batch() if os.environ["RANK"] == "2" else step()
"#;

fn job_name() -> String {
    format!("stacks-{:x}", fastrand::u64(..))
}

fn status(name: &str, flags: &str) -> Finished {
    rcx().args(["status", name]).args(flags.split(' ')).finish().success()
}

/// `RCX_TEST_PYTHONS` names other interpreters, as `PATH` names directories.
#[test]
fn python_stacks_are_read_through_a_wrapper_and_from_children_and_the_odd_rank_comes_first() {
    let pythons = env::var_os("RCX_TEST_PYTHONS").unwrap_or(OsString::from("/usr/bin/python3"));
    for python in env::split_paths(&pythons) {
        let (folder, name) = (scratch(), job_name());
        fs::write(folder.path().join("train.py"), TRAIN).unwrap();
        let flags = format!("-n 4 --name {name} -x PATH=/nowhere /bin/sh -c");
        let job = run(&flags).arg("$0 train.py; exit").arg(&python).current_dir(&folder).start();
        job.wait_for("ready", 4);
        let (odd, usual) = (
            "is at train.py:9 in next_batch, with a child process at train.py:5 in load",
            "; the other 3 are at train.py:12 in step",
        );
        // The ranks may still be on their way from the line that printed.
        wait_until(&format!("{} is read", python.display()), || {
            let text = status(&name, "--stacks").stdout;
            assert!(!text.contains("cannot be read"), "{text}");
            let headline = text.lines().nth(1).unwrap();
            headline.starts_with("rank 2 on ") && headline.ends_with(&format!("{odd}{usual}"))
        });
        let stacks = |flags| {
            let overview: serde_json::Value = status(&name, flags).stdout.parse().unwrap();
            overview["jobs"][0]["stacks"].clone()
        };
        assert_eq!(stacks("--json"), json!([]));
        let stacks = stacks("--json --stacks");
        assert_eq!([&stacks[0]["ranks"], &stacks[1]["ranks"]], [&json!([2]), &json!([0, 1, 3])]);
        let frame = &stacks[1]["frames"][0];
        assert_eq!([&frame["line"], &frame["function"]], [&json!(12), &json!("step")]);
        assert!(frame["file"].as_str().unwrap().ends_with("train.py"));
        job.signal(Signal::SIGQUIT);
        job.finish().exits(131);
    }
}

#[test]
fn every_limit_shows_the_stacks_and_the_report_of_another_end_has_none() {
    let logs = scratch();
    let report = || json(&logs.path().join("report.json"))["stacks"].clone();
    for limit in ["--timeout", "--silence-timeout"] {
        let flags = format!("-n 3 {limit} 4s --log-dir {}", logs.path().display());
        let job = misbehave(&flags, "hang", 1).finish().exits(124).says("rcx: rank 1 on ");
        job.says("; the other 2 wait in ncclAllReduce, called from ");
        assert_eq!(report()[0]["ranks"], json!([1]));
    }
    shell(&format!("-n 2 --log-dir {}", logs.path().display()), "exit 3").finish().exits(3);
    assert_eq!(report(), json!([]));
}

#[test]
fn a_running_rank_loses_no_signal_and_is_not_left_stopped() {
    let (folder, name) = (scratch(), job_name());
    let mut command = run(&format!("-n 1 --name {name}"));
    let job = command.arg(program("signalled")).current_dir(&folder).start();
    job.wait_for("ready", 1);
    let readings: Vec<String> = (0..20).map(|_| status(&name, "--stacks").stdout).collect();
    assert!(readings.iter().any(|it| it.contains("main (signalled)")), "{readings:?}");
    fs::write(folder.path().join("enough"), "").unwrap();
    assert_eq!(job.finish().success().stdout, "ready\n0 lost\n");
}

#[test]
fn the_periodic_check_of_a_silent_job_cuts_no_system_call_short() {
    run("-n 4 --stall-timeout 10s").arg(program("no_retries")).arg("6").finish().success();
}

#[test]
fn neither_a_stalls_warning_nor_a_request_for_stacks_cuts_a_system_call_short() {
    let (folder, name) = (scratch(), job_name());
    let mut command = run(&format!("-n 4 --stall-timeout 20s --name {name}"));
    let job =
        command.arg(program("no_retries")).args(["600", "awaited"]).current_dir(&folder).start();
    job.wait_for("The job ends if this lasts", 1);
    (0..10).for_each(|_| _ = status(&name, "--stacks"));
    fs::write(folder.path().join("enough"), "").unwrap();
    job.finish().success();
}

#[test]
fn a_rank_that_waits_in_the_python_package_is_shown_at_its_own_line() {
    let folder = scratch();
    let script =
        "import rcx, time\nworld = rcx.world()\nif world.rank: time.sleep(1000)\nworld.barrier()";
    fs::write(folder.path().join("train.py"), script).unwrap();
    let job =
        run("-n 2 --stall-timeout 2s /usr/bin/python3 train.py").current_dir(&folder).finish();
    job.exits(124)
        .says("is at train.py:3 in <module>; rank 0 on ")
        .says("waits at train.py:4 in Communicator.barrier");
}

#[test]
fn a_stack_that_cannot_be_read_comes_with_the_reason() {
    let (folder, name) = (scratch(), job_name());
    let mut command = run(&format!("-n 1 --name {name}"));
    let job = command.arg(program("signalled")).current_dir(&folder).start();
    job.wait_for("ready", 1);
    let overview: serde_json::Value = status(&name, "--json").stdout.parse().unwrap();
    let pid = overview["jobs"][0]["ranks"][0]["pid"].as_i64().unwrap() as i32;
    // With the child, and its signals, gone, the rank spins for ever.
    let child = all_processes().find(|&it| stat(it).is_some_and(|it| it[1] == pid.to_string()));
    kill(child.unwrap(), Signal::SIGKILL).unwrap();
    wait_until("the child has gone", || !is_alive(child.unwrap()));
    status(&name, "--stacks");
    // SAFETY: this request takes no pointers.
    let seize = || unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, 0_usize, 0_usize) };
    // The end of this thread detaches it.
    let debugger = || {
        assert_eq!(seize(), 0);
        status(&name, "--stacks").stdout
    };
    let text = std::thread::scope(|scope| scope.spawn(debugger).join().unwrap());
    assert!(text.contains("cannot be read: a debugger (pid "), "{text}");
    job.signal(Signal::SIGQUIT);
    job.finish().exits(131);
}

#[test]
fn a_path_that_drops_large_packets_is_named_by_both_its_ends() {
    let cluster = Cluster::up(2);
    let program = cluster.share(&program("misbehave"));
    // The switch between the hosts keeps the usual size.
    (1..=2).for_each(|host| _ = cluster.sh(host, "ip link set eth0 mtu 9000 gso_max_segs 1"));
    let mut job = run_on(&cluster, "--hosts host1:1,host2:1 --stall-timeout 4s");
    let job = job.args([&program, "loop", "0"]).finish().exits(124).says(" loses packets: rank ");
    let job = job.says("the network between host1 and host2").says("MTU");
    assert!(!job.stderr.contains("raise --stall-timeout"), "{}", job.stderr);
}

#[test]
fn a_connection_that_is_reset_is_blamed_on_the_network_and_no_rank_loses_itself() {
    let cluster = Cluster::up(2);
    let program = cluster.share(&program("misbehave"));
    let job = run_on(&cluster, "--hosts host1:1,host2:1").args([&program, "loop", "0"]).start();
    job.wait_for("ready", 2);
    cluster.sh(2, "ss --kill state established dst 10.77.0.1");
    let job = job.finish().exits(1).says("failed while both were running");
    let job = job.says("Check the network between them; `rcx health --hosts host");
    for rank in 0..2 {
        let itself = format!("rank {rank} on host{}: lost rank {rank} ", rank + 1);
        assert!(!job.stderr.contains(&itself), "{}", job.stderr);
    }
}

/// This machine's kernel may lack Yama, and its setting is not the tests' to change.
#[test]
fn yama_allows_stacks_by_default_and_is_named_where_it_does_not() {
    let script = r#"set -e; mkdir -m 777 /tmp/yama; cd /tmp/yama; cp "$0" rcx
        printf 'import time\ndef step():\n    print("ready", flush=True); time.sleep(999)\nstep()\n' >train.py
        rcx() { setpriv --reuid 4243 --regid 4243 --clear-groups env -i PATH=/usr/bin:/bin HOME=$PWD TMPDIR=$PWD ./rcx "$@"; }
        echo 1 >/proc/sys/kernel/yama/ptrace_scope
        rcx run -n 1 --name job --host-timeout off sh -c 'python3 train.py; exit' >out 2>&1 &
        until grep -q ready out; do kill -0 $!; sleep 0.2; done
        for words in 'train.py:3 in step' 'ptrace_scope = 2'; do
            # The emulated processor may miss the time limit for a reading.
            for try in 1 2 3 4 5; do rcx status job --stacks | tee /dev/stderr | grep -m 1 "$words" && break; done
            echo 2 >/proc/sys/kernel/yama/ptrace_scope
        done"#;
    let mut vm = without_settings(Path::new(REPOSITORY).join("tests/rdma/vm"));
    let output = vm.args(["bash", "-c", script, RCX]).output().unwrap();
    let [found, all] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(found.contains("in step") && found.contains("= 2; 1 allows it"), "{all}");
}
