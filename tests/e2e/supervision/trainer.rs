//! A real Hugging Face Trainer job, supervised from the cluster, that meets one fault after another.

use nix::sys::signal::Signal::SIGKILL;

use super::connections::break_connections;
use super::hosts::run_on;
use super::*;
use crate::support::{Cluster, REPOSITORY, Run};

#[test]
#[ignore = "it installs transformers, and takes minutes"]
fn a_trainer_job_loses_a_connection_a_rank_and_a_host_and_completes() {
    let installer = Command::new(Path::new(REPOSITORY).join("scripts/install-trainer")).output();
    let python = String::from_utf8(installer.unwrap().stdout).unwrap();
    let cluster = Cluster::up(3);
    let script = cluster.share(&Path::new(REPOSITORY).join("tests/programs/trainer.py"));
    let hold = |step: u32| cluster.shared().join(format!("hold-{step}"));
    [7, 12, 23].into_iter().for_each(|step| fs::write(hold(step), "").unwrap());
    let flags = "--head host1 --detach --name fit --hosts host[1-3]:1 --nnodes 2:3 --restarts 2 \
                 --host-timeout 10s -x HF_HUB_OFFLINE=1";
    run_on(&cluster, flags).args([python.trim(), &script]).finish().success();
    let job = cluster.rcx().args(["logs", "fit", "--follow"]).start();
    let reach = |step: u32| job.wait_for(&format!("did step {step}."), 3);

    reach(7);
    let logins = cluster.ssh_clients(2).len();
    break_connections(&cluster, 2);
    wait_until("host2 is connected again", || cluster.ssh_clients(2).len() > logins);
    fs::remove_file(hold(7)).unwrap();

    reach(12);
    let output = job.stdout();
    let line = output.lines().find(|it| it.starts_with("attempt 0 rank 1 starts")).unwrap();
    kill(Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap()), SIGKILL).unwrap();
    job.wait_for("restart 1 of 2", 1);
    fs::remove_file(hold(12)).unwrap();

    reach(23);
    cluster.cut(3);
    job.wait_for("the job goes on with 2 hosts", 1);
    fs::remove_file(hold(23)).unwrap();

    job.wait_for("ends at", 2);
    let job = job.finish().success().says("rank 1 on host2").says("lost host3");
    for start in
        ["attempt 1 rank 2 starts from 10 on host3", "attempt 2 rank 1 starts from 20 on host2"]
    {
        assert!(job.stdout.contains(start), "{}", job.stdout);
    }
    let ends: Vec<&str> =
        job.stdout.lines().filter_map(|it| Some(it.split_once("ends at ")?.1)).collect();
    assert!(ends[0].starts_with("40, can count: True") && ends == [ends[0]; 2], "{ends:?}");
}
