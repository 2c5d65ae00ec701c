//! The resource limits that rcx inherits.

use std::fs;
use std::os::unix::fs::chown;
use std::process::Command;

use crate::support::{Cluster, RCX, Run, program, rcx, scratch, without_settings};

fn limited(limit: &str) -> Command {
    let mut command = without_settings("prlimit");
    command.args([limit, RCX, "run"]);
    command
}

#[test]
fn a_limit_that_is_too_low_is_named() {
    for (limit, flag) in [("--stack=200000", "-s"), ("--data=4000000", "-d"), ("--nofile=8", "-Hn")]
    {
        limited(limit).args(["-n1", "true"]).finish().exits(125).says(&format!("ulimit {flag}"));
    }
    let program = program("exact_sums");
    limited("--as=200000000").arg("-n2").arg(&program).arg("1").finish().success();
    limited("--as=200000000").arg("-n16").arg(&program).arg("1").finish().says("ulimit -v");
    let job =
        limited("--fsize=2000000").arg("-n2").arg(program).arg("1").finish().says("ulimit -f");
    assert!(job.code != 0 && !job.stderr.contains("same user"), "{}", job.stderr);
}

#[test]
fn a_rank_that_has_no_descriptor_for_a_connection_is_the_cause() {
    // With no descriptor it cannot accept the socket, and with one not the memory that follows.
    let script = "import os, rcx, resource, sys
world = rcx.world()
world.barrier()
if world.rank == 1:
    os.close(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]),) * 2)
world.barrier()
world.recv(bytearray(1), 0) if world.rank else world.send(b'1', 1)";
    for free in ["0", "1"] {
        let job =
            rcx().args(["run", "-n2", "/usr/bin/python3", "-c", script, free]).finish().exits(1);
        let summary = job.stderr.split_once("\nrcx: rank 1 on ").expect(&job.stderr).1;
        let summary = summary.split_once(") exited with code 1").expect(&job.stderr).1;
        assert!(summary.contains("(ulimit -n)"), "{}", job.stderr);
        assert!(!job.stderr.contains("its connection"), "{}", job.stderr);
    }
}

#[test]
fn a_limit_on_processes_is_named_wherever_it_is_met() {
    // The limit does not bind root, and counts all processes of a user.
    let (home, user) = (scratch(), fastrand::u32(1 << 20..1 << 30));
    fs::copy(RCX, home.path().join("rcx")).unwrap();
    chown(&home, Some(user), None).unwrap();
    let is_enough = |processes: &u32| {
        let mut run = without_settings("setpriv");
        run.current_dir(&home).env("RCX_CACHE_DIR", home.path()).arg(format!("--reuid={user}"));
        run.args(["prlimit", &format!("--nproc={processes}"), "./rcx", "run", "-n1", "true"]);
        let job = run.finish();
        job.code == 0 || job.exits(125).says("ulimit -u").code == 0
    };
    assert!((1..40).find(is_enough).unwrap() > 3);
}

#[test]
fn a_log_that_reaches_the_limit_on_files_does_not_end_the_job() {
    let logs = scratch();
    // The library is unpacked before the limit could be in its way.
    program("exact_sums");
    let mut run = limited("--fsize=10000");
    run.args(["-n1", "--log-dir"]).arg(logs.path()).args(["seq", "50000"]);
    let job = run.finish().success().says("the job goes on without its logs");
    assert_eq!(job.stdout.lines().count(), 50_000);
}

#[test]
fn soft_limits_reach_other_hosts_but_never_lower_theirs() {
    let cluster = Cluster::up(1);
    fs::write(cluster.home(1).join(".bashrc"), "ulimit -Ss 8192 -Sq 5000; ulimit -t 700").unwrap();
    let mut run = cluster.on(0, "prlimit");
    run.args(["--stack=33554432:", "--msgqueue=100:", RCX, "run", "-H", "host1:1", "bash"]);
    let job = run.args(["--norc", "-c", "ulimit -Ss; ulimit -Sq; ulimit -St"]).finish();
    assert_eq!(job.success().stdout, "32768\n5000\n700\n");
}
