//! `--bind core` among several jobs.

use nix::sys::signal::Signal;

use crate::support::{Cluster, Run, not_run};

#[test]
fn two_jobs_take_different_cores() {
    // Its head has a network namespace of its own, and so sees no other test's claims.
    let cluster = Cluster::up(1);
    let plan = cluster.rcx().args(["run", "--gpus=none", "--dry-run", "true"]).finish().success();
    if plan.stdout.lines().count() < 4 {
        return not_run("two_jobs_take_different_cores", "this machine has one core");
    }
    let start = || {
        let mut run = cluster.rcx();
        run.args(["run", "-n", "1", "--gpus=none", "--bind", "core", "sh", "-c"]);
        let job = run.arg("grep Cpus_allowed_list /proc/self/status; exec sleep 100").start();
        job.wait_for("Cpus_allowed_list", 1);
        job
    };
    let (first, second) = (start(), start());
    assert_ne!(first.stdout(), second.stdout());
    first.signal(Signal::SIGTERM);
    let freed = first.finish().stdout;
    assert_eq!(start().stdout(), freed);
}
