//! Restarts go on with the hosts that are left, and tell a bad host from a bad program.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};

use super::connections::{break_connections, relay};
use super::hosts::run_on;
use super::*;
use crate::support::{Cluster, Run};

/// Says where it runs, and fails once the file `fail-ATTEMPT` exists, or succeeds at `go`.
const PLACED: &str = "echo $RCX_ATTEMPT: $RANK/$WORLD_SIZE $(hostname); echo rank $RANK pid $$
                      until [ -e go ]; do [ -e fail-$RCX_ATTEMPT ] && exit 1; sleep 0.05; done";

/// The hosts of an attempt's ranks, in the order of the ranks.
fn hosts_of(output: &str, attempt: u32) -> String {
    let start = format!("{attempt}: ");
    let mut lines: Vec<&str> = output.lines().filter_map(|it| it.strip_prefix(&start)).collect();
    lines.sort_unstable();
    lines.join(", ")
}

#[test]
fn an_elastic_job_goes_on_without_a_host_and_takes_it_back() {
    let cluster = Cluster::up(3);
    let flags = "--hosts absent,host2,host3,host1 --nnodes 2:3 --per-host 1 --restarts 2 \
                 --host-timeout 4s --grace 1s sh -c";
    let job = run_on(&cluster, flags).arg(PLACED).start();
    job.wait_for("pid", 3);
    cluster.cut(1);
    job.wait_for("pid", 5);
    cluster.mend(1);
    fs::write(cluster.shared().join("fail-1"), "").unwrap();
    job.wait_for("pid", 8);
    fs::write(cluster.shared().join("go"), "").unwrap();
    let job = job.finish().success().says("host1 takes the place of absent");
    let job = job.says("host1 is left out").says("host1 has passed its checks");
    assert_eq!(hosts_of(&job.stdout, 0), "0/3 host1, 1/3 host2, 2/3 host3");
    assert_eq!(hosts_of(&job.stdout, 1), "0/2 host3, 1/2 host2");
    assert_eq!(hosts_of(&job.stdout, 2), "0/3 host3, 1/3 host2, 2/3 host1");
}

#[test]
fn a_spare_replaces_a_host_whose_ranks_keep_failing_unless_the_fault_follows_them() {
    let cluster = Cluster::up(4);
    let run = |failure: &str| {
        let line = format!(
            "[ $RANK = 1 ] || {{ until [ -e go ]; do sleep 0.05; done; exit; }}
             hostname; {failure} && exit 3; touch go"
        );
        let flags = "-n 2 --hosts host[1-4]:1 --restarts 3 sh -c";
        run_on(&cluster, flags).arg(line).finish()
    };
    let job = run("true").exits(3).says("the fault follows the program, so host2 is taken back");
    assert_eq!(job.stdout, "host2\nhost2\nhost3\nhost2\n");
    let job = run("[ $(hostname) = host2 ]").success().says("ranks keep failing on host2");
    assert_eq!(job.says("host3 takes the place of host2").stdout, "host2\nhost2\nhost3\n");
    cluster.wait_until_idle();
}

#[test]
fn a_head_that_is_cut_off_or_asleep_says_so() {
    let cluster = Cluster::up(2);
    let start = || {
        let flags = "-n 2 --hosts host1,host2 --host-timeout 3s --grace 1s sh -c";
        let job = run_on(&cluster, flags).arg(PLACED).start();
        job.wait_for("pid", 2);
        job
    };
    let job = start();
    let (rank, frozen) = (pid_of(&job, 1), [job.pid(), relay(&job)]);
    frozen.iter().for_each(|&pid| kill(pid, SIGSTOP).unwrap());
    break_connections(&cluster, 1);
    wait_until("the lease has run out", || !is_alive(rank));
    frozen.iter().for_each(|&pid| kill(pid, SIGCONT).unwrap());
    let asleep = job.finish().exits(125).says("this machine was asleep");

    let job = start();
    cluster.sh(0, "ip route add blackhole 10.77.0.0/25");
    let cut_off = job.finish().exits(125).says("this machine seems to have been cut off");
    for job in [asleep, cut_off] {
        assert!(!job.stderr.contains("lost host"), "{}", job.stderr);
        job.says("--head HOST");
    }
}

#[test]
fn a_restart_on_the_same_hosts_keeps_the_agents_and_needs_no_login() {
    let cluster = Cluster::up(2);
    cluster.sh(0, "mkdir ~/job; echo synced >~/job/file");
    let line = "echo $RCX_ATTEMPT: $RANK $PPID $(cat file); echo pid; [ $RCX_ATTEMPT = 1 ] && exit
                until [ -e ~/go ]; do sleep 0.05; done; exit 1";
    let flags = "run -H host1:1,host2:1 --sync --restarts 1 sh -c";
    let mut job = cluster.on(0, "env");
    job.args(["-C", "/run/cluster/home/job", crate::support::RCX]).args(flags.split(' '));
    let job = job.arg(line).start();
    job.wait_for("pid", 2);
    let logins = [1, 2].map(|host| cluster.ssh_clients(host).len());
    cluster.sh(2, "touch ~/go");
    let job = job.finish().success();
    assert_eq!(hosts_of(&job.stdout, 1), hosts_of(&job.stdout, 0));
    assert_eq!([1, 2].map(|host| cluster.ssh_clients(host).len()), logins);
    cluster.wait_until_idle();
}

#[test]
fn the_first_restart_comes_at_once_and_later_ones_back_off() {
    let line = "[ $RANK = 0 ] && exec sleep 100; echo rank $RCX_ATTEMPT pid $$; exec sleep 100";
    let job = shell("-n 2 --restarts 2", line).start();
    (0..3).for_each(|attempt| kill(pid_of(&job, attempt), SIGKILL).unwrap());
    job.finish().exits(137).says("restart 1 of 2\n").says("restart 2 of 2 in 500ms\n");
}

#[test]
fn a_head_that_slept_past_a_lease_restarts_with_a_new_agent_and_after_the_grace() {
    let cluster = Cluster::up(2);
    let sleep_during = |outage: &dyn Fn()| {
        let flags = "-n 1 --hosts host1,host2 --restarts 2 --host-timeout 3s --grace 20s sh -c";
        let line = format!("[ $RCX_ATTEMPT = 0 ] || exit 0; {PLACED}");
        let job = run_on(&cluster, flags).arg(line).start();
        job.wait_for("pid", 1);
        let (agent, frozen) = (parent(pid_of(&job, 0)), [job.pid(), relay(&job)]);
        frozen.iter().for_each(|&pid| kill(pid, SIGSTOP).unwrap());
        outage();
        wait_until("the agent has exited", || !is_alive(agent));
        frozen.iter().for_each(|&pid| kill(pid, SIGCONT).unwrap());
        job
    };
    // The rank fails by itself, so the agent's last message is that it is ready for a restart.
    let failure = cluster.shared().join("fail-0");
    let job = sleep_during(&|| {
        break_connections(&cluster, 1);
        fs::write(&failure, "").unwrap();
    });
    job.finish().success().says("restart 1 of 2");
    fs::remove_file(failure).unwrap();

    let job = sleep_during(&|| cluster.cut(1));
    wait_until("it waits for the old ranks", || {
        job.stderr().contains("host1 will have been ended")
    });
    job.signal(Signal::SIGTERM);
    job.finish();
}
