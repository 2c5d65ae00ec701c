//! Jobs on several hosts, each with its own sshd.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::*;
use crate::support::{Cluster, Run};

pub fn run_on(cluster: &Cluster, flags: &str) -> Command {
    let mut command = cluster.rcx();
    command.arg("run").args(flags.split_whitespace());
    command
}

#[test]
fn remote_ranks_get_exact_bytes_the_heads_program_and_an_address_that_works() {
    let cluster = Cluster::up(2);
    // host1 thinks of itself as loopback, and lists first an address that leads nowhere.
    cluster.sh(
        1,
        "ip link add early0 type veth peer name early1; ip address add 192.0.2.1/24 dev early0; \
               ip link set early0 up; ip link set early1 up",
    );
    cluster.sh(
        1,
        "sed 's/.* host1$/127.0.1.1 host1/' /etc/hosts > ~/hosts; mount --bind ~/hosts /etc/hosts",
    );
    for node in [1, 2] {
        cluster.sh(node, "ip link add docker0 type bridge; ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up");
        cluster.sh(node, "printf '%s\\n' \"printf '\\033[1mwelcome'\" > ~/.bashrc");
    }
    // Only the head has this directory. host2 has another program at the same path.
    let script = "printf '%s\\n' '#!/bin/sh' 'printf \"<%s>\" \"$@\" \"$VALUE\" $MASTER_ADDR; echo' > ~/work/show";
    cluster.sh(0, &format!("mkdir ~/work; {script}; chmod +x ~/work/show"));
    cluster.sh(2, "mkdir ~/work; cp /bin/false ~/work/show");

    let awkward = ["64(x2)", r#"{"k": "v w"}"#, "it's", "$HOME", "", "two\nlines"];
    let mut command = cluster.on(0, "sh");
    command.args([
        "-c",
        "cd ~/work; exec \"$0\" run -n 2 --hosts host1,host2 ./show \"$@\"",
        crate::support::RCX,
    ]);
    let job = command.args(awkward).env("VALUE", awkward.concat()).finish().success();
    let job = job.says("on host1, so ranks there start in").says("./show differs on host2");
    let expected = format!("<{}><{}><10.77.0.1>\n", awkward.join("><"), awkward.concat());
    let sorted = |text: &str| {
        let mut lines: Vec<String> = text.lines().map(String::from).collect();
        lines.sort();
        lines
    };
    assert_eq!(sorted(&job.stdout), sorted(&expected.repeat(2)));

    let misbehave = cluster.share(&program("misbehave"));
    run_on(&cluster, "-n 2 --hosts host1,host2 --ports 40000-40009")
        .args([&misbehave, "none", "0"])
        .finish()
        .success();
    let job = run_on(&cluster, "-n 4 --hosts host1,host2 /absent").finish().exits(127);
    assert_eq!(job.stderr.matches("cannot run /absent on host1").count(), 1);
    cluster.wait_until_idle();
}

#[test]
fn a_break_of_nearly_the_host_timeout_costs_nothing() {
    let cluster = Cluster::up(2);
    let misbehave = cluster.share(&program("misbehave"));
    let flags = "-n 2 --hosts host1,host2 --host-timeout 4500ms";
    let job = run_on(&cluster, flags).args([&misbehave, "loop", "0"]).start();
    job.wait_for("ready", 2);
    // TCP tries again 3 seconds after a loss, and then only after 6.
    cluster.cut(2);
    thread::sleep(Duration::from_millis(3700));
    cluster.mend(2);
    job.wait_for("warning: host2 has been silent for 2250ms", 1);
    wait_until("host2 answers again", || {
        let status = cluster.rcx().arg("status").finish().success().stdout;
        assert!(status.contains(": running"), "{status}{}", job.stderr());
        !status.contains("unknown")
    });
    job.signal(Signal::SIGTERM);
    let job = job.finish().exits(143).says("rcx stopped ranks 0-1");
    assert!(!job.stderr.contains("lost"), "{}", job.stderr);
    cluster.wait_until_idle();
}

#[test]
fn a_lost_host_is_cleared_and_replaced_or_done_without() {
    let cluster = Cluster::up(3);
    let misbehave = cluster.share(&program("misbehave"));
    let flags = "-n 2 --hosts host1:1,host2:1,host3:1 --restarts 1";
    let job = run_on(&cluster, flags).args([&misbehave, "loop", "0"]).start();
    job.wait_for("ready", 2);
    kill_agent_and_reaper(pid_of(&job, 1));
    job.wait_for("ready", 4);
    job.signal(Signal::SIGTERM);
    job.finish().exits(143).says("lost host2").says("host3 takes the place of host2");
    cluster.wait_until_idle();

    let flags = "-n 3 --hosts host1:2,host3:1 --keep-going --host-timeout 3s";
    let job = run_on(&cluster, flags).args([&misbehave, "outlive", "2"]).start();
    job.wait_for("ready", 3);
    cluster.cut(3);
    let job = job.finish().exits(125).says("lost host3: it has been silent for 3s");
    assert_eq!(job.stdout.matches("survivors 2\n").count(), 2, "{}", job.stderr);
}

#[test]
fn in_a_large_job_the_agents_join_for_their_ranks_and_a_host_holds_one_peer_table() {
    // The root serves its own host and eight others, so the tenth has a parent.
    let cluster = Cluster::up(10);
    let mut command = run_on(&cluster, "--hosts host[1-10]:7 -x RCX_DEBUG=info bash -c");
    let line = "[ $RANK != 0 ] || until [ -e go ]; do sleep 0.1; done; exec $0 hang 0";
    let job = command.args([line, &cluster.share(&program("misbehave"))]).start();
    let callers = || cluster.sh(10, "ss -Htnp state established dst 10.77.0.1");
    wait_until("host10 has joined", || !callers().is_empty());
    assert!(callers().lines().all(|it| it.contains("((\"rcx\",")), "{}", callers());
    cluster.sh(1, "touch go");
    job.wait_for("ready", 70);
    let table = |rank| {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", pid_of(&job, rank))).unwrap();
        let line = maps.lines().find(|it| it.contains("rcx-peers")).unwrap();
        line.split_whitespace().nth(4).unwrap().to_owned()
    };
    let inodes: std::collections::HashSet<String> = (0..70).map(table).collect();
    assert_eq!(inodes.len(), 10);
    job.signal(Signal::SIGTERM);
    let job = job.finish().exits(143);
    assert!(!job.stderr.contains("falls back on the rendezvous"), "{}", job.stderr);
}

#[test]
fn a_job_runs_on_hosts_that_have_only_ipv6() {
    let cluster = Cluster::up(2);
    for node in 0..=2 {
        let enable = "echo 0 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6";
        let address = format!("ip address add fd77::1{node}/64 dev eth0 nodad");
        cluster.sh(node, &format!("{enable}; {address}; ip -4 address flush dev eth0"));
    }
    cluster.sh(0, "sed -i 's/^head,/fd77::*,head,/' ~/.ssh/known_hosts");
    let line = format!("echo $MASTER_ADDR; exec {} none 0", cluster.share(&program("misbehave")));
    let job = run_on(&cluster, "-n 2 --hosts fd77::11,fd77::12 sh -c").arg(line).finish().success();
    assert_eq!(job.stdout.matches("fd77::11\n").count(), 2, "{}", job.stdout);
}
