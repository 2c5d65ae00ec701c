//! The launch tree, with its threshold lowered. On four hosts, host1 relays host2 and host3 relays
//! host4.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};

use super::connections::{GATED, open_gate};
use super::hosts::run_on;
use super::*;
use crate::mpi::Mpi;
use crate::support::{Cluster, Finished, RCX, Run};

/// Prints a rank's host, and the node that logged in there. The head is 254.
const WHO: &str = "set -- $SSH_CLIENT; echo $(hostname) ${1##*.}";
const RELAYED: [&str; 4] = ["host1 254", "host2 1", "host3 254", "host4 3"];
const FLAT: [&str; 4] = ["host1 254", "host2 254", "host3 254", "host4 254"];
/// So long that the head never gives a slow relay up, however busy the machine is.
const PATIENT: &str = "--per-host 1 --host-timeout 30m";

fn in_tree(cluster: &Cluster, flags: &str) -> Command {
    let mut command = run_on(cluster, &format!("{PATIENT} --hosts host[1-4] {flags}"));
    command.env("RCX_TREE_ABOVE", "3");
    command
}

fn shell_in_tree(cluster: &Cluster, flags: &str, line: &str) -> Command {
    let mut command = in_tree(cluster, flags);
    command.args(["sh", "-c", line]);
    command
}

fn on_host(cluster: &Cluster, host: u32) -> Vec<Pid> {
    let start = format!("host{host} ");
    let pid = |line: &String| line.strip_prefix(&start)?.split(' ').next()?.parse().ok();
    cluster.processes().iter().filter_map(pid).map(Pid::from_raw).collect()
}

fn relay_on(cluster: &Cluster, host: u32) -> Pid {
    let name = |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    on_host(cluster, host).into_iter().find(|pid| name(pid) == "job-relay\n").unwrap()
}

/// The job has succeeded, and rcx has said nothing but that a busy machine is slow.
#[track_caller]
fn quiet(run: Finished) -> Finished {
    assert!(run.stderr.lines().all(|it| it.contains("still waiting for")), "{}", run.stderr);
    run.success()
}

#[track_caller]
fn assert_quiet(run: Finished, lines: &[&str]) {
    assert_eq!(quiet(run).sorted_lines(), lines);
}

#[test]
fn relays_start_agents_and_spread_the_binary_and_the_files() {
    const FILE_SIZE: u64 = 3_000_000;
    let cluster = Cluster::up(8);
    cluster.sh(5, "rm -r ~/.cache");
    cluster.sh(0, &format!("mkdir ~/job; cd ~/job; head -c {FILE_SIZE} /dev/urandom >data"));
    // The program is as large as the staged file.
    let program = format!("#!/bin/sh\n{WHO}; cksum data >&2; exit\n");
    fs::write(cluster.home(0).join("job/show"), program).unwrap();
    cluster.sh(0, &format!("cd ~/job; head -c {FILE_SIZE} /dev/urandom >>show; chmod +x show"));
    let launch = |rest: &str| {
        let line = format!("cd ~/job; exec \"$0\" run {PATIENT} -H 'host[1-8]' {rest}");
        cluster.on(0, "sh").args(["-c", &line, RCX]).env("RCX_TREE_ABOVE", "7").finish().success()
    };
    let sent = || -> u64 {
        cluster.sh(0, "cat /sys/class/net/eth0/statistics/tx_bytes").trim().parse().unwrap()
    };
    launch("true");
    let (before, run) = (sent(), launch("--stage data ./show"));
    let logins = [254, 1, 254, 3, 3, 254, 6, 6];
    let expected: Vec<_> = (1..).zip(logins).map(|(host, by)| format!("host{host} {by}")).collect();
    assert_eq!(run.sorted_lines(), expected);
    assert_eq!(run.stderr.matches(&cluster.sh(0, "cd ~/job; cksum data")).count(), 8);
    assert!((1..=8).all(|host| cluster.ssh_clients(host).len() == 2));
    let sent = sent() - before;
    assert!(sent < 2 * 4 * FILE_SIZE, "the head sent {sent} bytes to three relays");
    cluster.wait_until_idle();
}

#[test]
fn mpi_fences_and_restarts_pass_through_relays() {
    let cluster = Cluster::up(4);
    let mut run = in_tree(&cluster, "--mca pml ob1");
    let run = run.arg(Mpi::OpenMpi5.compile("mpi_sum", &cluster.shared())).finish().success();
    assert_eq!(run.stdout.matches("of 4, program 0, sum 6").count(), 4, "{}", run.stdout);

    let line = format!("[ $RCX_ATTEMPT = 1 ] || exit 1; {WHO}");
    let run = shell_in_tree(&cluster, "--restarts 1", &line).finish().success();
    assert_eq!(run.sorted_lines(), RELAYED);
    assert!((1..=4).all(|host| cluster.ssh_clients(host).len() == 2));
    in_tree(&cluster, "true")
        .env("RCX_TREE_ABOVE", "few")
        .finish()
        .exits(2)
        .says("number of hosts");
}

#[test]
fn a_relay_that_is_killed_or_frozen_costs_no_byte() {
    let cluster = Cluster::up(4);
    let count =
        "n=0; until [ -e go ]; do seq $((n + 1)) $((n += 200)); sleep 0.02; done; echo end $n";
    let job = shell_in_tree(&cluster, "--tag", count).start();
    job.wait_for("] 200\n", 4);
    let frozen = relay_on(&cluster, 3);
    kill(relay_on(&cluster, 1), SIGKILL).unwrap();
    kill(frozen, SIGSTOP).unwrap();
    wait_until("all are new", || (1..=4).all(|host| cluster.ssh_clients(host).len() > 1));
    open_gate(&cluster);
    let job = quiet(job.finish());
    for rank in 0..4 {
        let tag = format!("[{rank}] ");
        let mut lines: Vec<_> = job.stdout.lines().filter_map(|it| it.strip_prefix(&tag)).collect();
        let last: u32 = lines.pop().unwrap().strip_prefix("end ").unwrap().parse().unwrap();
        assert!(lines.iter().map(|it| it.parse()).eq((1..=last).map(Ok)), "rank {rank}");
    }
    kill(frozen, SIGCONT).unwrap();
    cluster.wait_until_idle();
}

#[test]
fn the_loss_of_a_relays_host_loses_no_other_host() {
    let cluster = Cluster::up(4);
    let job = shell_in_tree(&cluster, "", GATED).start();
    job.wait_for("pid", 4);
    cluster.cut(3);
    open_gate(&cluster);
    job.wait_for("done 3", 1);
    assert!(!job.stdout().contains("done 2"));
    cluster.mend(3);
    assert_eq!(job.finish().success().stdout.matches("done").count(), 4);
    cluster.wait_until_idle();

    // As in a crash, nothing on host3 sees anything else there end.
    let line = format!("[ $RCX_ATTEMPT = 1 ] || {{ echo first; exec sleep 600; }}; {WHO}");
    let job = shell_in_tree(&cluster, "--restarts 1", &line).start();
    job.wait_for("first", 4);
    let processes = on_host(&cluster, 3);
    for signal in [SIGSTOP, SIGKILL] {
        processes.iter().for_each(|&pid| _ = kill(pid, signal));
    }
    let job = job.finish().success().says("lost host3");
    assert_eq!(job.stderr.matches("lost host").count(), job.stderr.matches("lost host3").count());
    assert_eq!(job.sorted_lines()[4..], RELAYED);
    cluster.wait_until_idle();
}

#[test]
fn a_relay_that_is_lost_before_its_agents_have_answered_loses_no_host() {
    let cluster = Cluster::up(4);
    let first_login = |host, line: &str| {
        let script = format!("[ -e ~/reached ] || {{ {line}; }}");
        fs::write(cluster.home(host).join(".bashrc"), script).unwrap();
    };
    // host2's first agent greets its relay, and its answer to the head goes no further.
    let hold = "sed -u '/rcx-agent: ready/q'; head -c1 >~/answer; touch ~/reached; cat >/dev/null";
    first_login(2, &format!("exec > >({hold})"));
    // host4 never gets as far as an agent, and admits only a relay.
    first_login(4, "touch ~/reached; cat >/dev/null; exit");
    cluster.sh(4, r#"sed -i 's/^/from="10.77.0.3" /' ~/.ssh/authorized_keys"#);
    let job = shell_in_tree(&cluster, "", "hostname").start();
    let has_reached = |host| cluster.home(host).join("reached").exists();
    wait_until("both relays have logged in", || has_reached(2) && has_reached(4));
    let frozen = relay_on(&cluster, 1);
    kill(frozen, SIGSTOP).unwrap();
    kill(relay_on(&cluster, 3), SIGKILL).unwrap();
    assert_quiet(job.finish(), &["host1", "host2", "host3", "host4"]);
    kill(frozen, SIGCONT).unwrap();
    wait_until("host2's first agent has gone", || on_host(&cluster, 2).is_empty());
}

/// How many TCP segments with data the host's SSH server has sent and received.
fn segments(cluster: &Cluster, host: u32) -> [u64; 2] {
    let counters = cluster.sh(host, "ss -Htni state established sport = :22");
    ["data_segs_out:", "data_segs_in:"].map(|name| {
        let counts = counters.split_whitespace().filter_map(|it| it.strip_prefix(name));
        counts.map(|it| it.parse::<u64>().unwrap()).sum()
    })
}

#[test]
fn an_idle_group_costs_the_head_no_more_than_one_host_and_a_silent_member_is_still_lost() {
    let cluster = Cluster::up(8);
    let mut job = run_on(&cluster, "--per-host 1 --hosts host[1-8] --host-timeout 10s --grace 0");
    let job =
        job.env("RCX_TREE_ABOVE", "7").args(["sh", "-c", "echo pid $$; exec sleep 600"]).start();
    job.wait_for("pid", 8);
    // host6 relays host7 and host8. A busy machine may spoil some of the counts.
    let count = || [6, 7].map(|host| segments(&cluster, host));
    wait_until("the link carries only its own heartbeats", || {
        let [link, agent] = count();
        wait_until("six heartbeats have passed", || segments(&cluster, 7)[1] >= agent[1] + 6);
        let [link_now, agent_now] = count();
        (0..2).all(|way| link_now[way] - link[way] <= agent_now[1] - agent[1] + 1)
    });
    cluster.cut(7);
    let job = job.finish().exits(125).says("lost host7: it has been silent for 10s");
    assert_eq!(job.stderr.matches("lost host").count(), 1, "{}", job.stderr);
}

#[test]
fn hosts_without_keys_stay_flat_unless_the_user_forwards_an_agent() {
    let cluster = Cluster::up(4);
    let agent = cluster.on(0, "ssh-agent").args(["-D", "-a", "/run/agent"]).start();
    agent.wait_for("SSH_AUTH_SOCK", 1);
    cluster.sh(
        0,
        "SSH_AUTH_SOCK=/run/agent ssh-add -q; echo IdentityAgent /run/agent >>~/.ssh/config",
    );
    for host in 1..=4 {
        cluster.sh(host, "rm ~/.ssh/id_ed25519*; echo ForwardAgent yes >>~/.ssh/config");
    }
    let line = format!("{WHO}$(ssh-add -l >/dev/null 2>&1 && echo +agent)");
    assert_quiet(shell_in_tree(&cluster, "", &line).finish(), &FLAT);

    cluster.sh(0, "printf 'Host host1 host2 host3\\nForwardAgent yes\\n' >>~/.ssh/config");
    let expected = ["host1 254+agent", "host2 1+agent", "host3 254+agent", "host4 3"];
    assert_quiet(shell_in_tree(&cluster, "", &line).finish(), &expected);
}

#[test]
fn the_heads_configuration_says_where_a_relay_logs_in_and_which_key_counts() {
    let cluster = Cluster::up(4);
    // host3 then needs the ssh command.
    cluster.sh(3, "echo BindAddress 10.77.0.3 >>~/.ssh/config");
    for host in [1, 3] {
        let misleading = "HostName head\nPort 9\nUser nobody\nProxyJump nowhere\n";
        cluster.sh(host, &format!("rm ~/.ssh/known_hosts; printf '{misleading}' >>~/.ssh/config"));
    }
    assert_quiet(shell_in_tree(&cluster, "", WHO).finish(), &RELAYED);
    assert!(cluster.ssh_clients(4)[0].starts_with("OpenSSH"));

    // The relays would take any key.
    for host in [1, 3] {
        cluster.sh(host, "sed -i 's/Checking yes/Checking no/' ~/.ssh/config");
    }
    cluster.sh(0, "cp ~/.ssh/known_hosts ~/known");
    for host in ["host2", "host4"] {
        let other_key = format!("echo {host} $(<~/.ssh/id_ed25519.pub)");
        let edit = format!("{{ sed 's/^/!{host},/' ~/known; {other_key}; }} >~/.ssh/known_hosts");
        cluster.sh(0, &edit);
        let run = shell_in_tree(&cluster, "", WHO).finish();
        run.exits(125).says(&format!("cannot reach {host}: its host key has changed"));
    }
}

#[test]
fn a_relay_accepts_no_host_certificate_that_the_head_would_refuse() {
    let cluster = Cluster::up(4);
    cluster.sh(
        0,
        "for key in authority server; do ssh-keygen -q -t ed25519 -N '' -f $key; done
         ssh-keygen -q -s authority -I other -h -n other server.pub
         sed -i 's/^/!host2,/' ~/.ssh/known_hosts
         echo '@cert-authority host2,*host2*,other' $(cat authority.pub) >>~/.ssh/known_hosts",
    );
    let at = |name: &str| cluster.shared().join(name).display().to_string();
    cluster.sshd(2, &["-p2222", "-h", &at("server"), "-c", &at("server-cert.pub")]);
    let run = |heads: &str, relays: &str| {
        for (node, lines) in [(0, heads), (1, relays)] {
            let config = format!("BatchMode yes\nHost host2\nPort 2222\n{lines}\n");
            fs::write(cluster.home(node).join(".ssh/config"), config).unwrap();
        }
        shell_in_tree(&cluster, "", WHO).finish()
    };
    const ALIAS: &str = "HostKeyAlias other";
    assert_quiet(run(ALIAS, "HostKeyAlias third"), &RELAYED);
    // This applies only once the relay has put in the head's HostName.
    let late = "HostName elsewhere\nMatch host host2\nKnownHostsCommand /bin/echo * %t %K";
    for (heads, relays) in [
        ("", ALIAS),
        ("", late),
        ("HostKeyAlias other\nCASignatureAlgorithms rsa-sha2-512", ""),
        ("HostKeyAlias other\nHostKeyAlgorithms ssh-ed25519", ""),
    ] {
        run(heads, relays).exits(125).says("cannot reach host2: a host key is not trusted");
    }
}

#[test]
fn a_stalled_launch_names_the_host_that_is_missing() {
    let cluster = Cluster::up(4);
    cluster.sh(4, "echo 'until [ -e ~/leave ]; do sleep 0.1; done' >~/.bashrc");
    let job = shell_in_tree(&cluster, "", WHO).start();
    // A busy machine may make others late too.
    job.wait_for("host4 to answer", 1);
    fs::write(cluster.home(4).join("leave"), "").unwrap();
    assert_eq!(job.finish().success().says("still waiting for ").sorted_lines(), RELAYED);

    cluster.sh(3, "echo 'echo closed for repair; exit' >~/.bashrc");
    let run = shell_in_tree(&cluster, "", WHO).finish();
    let run = run.exits(125).says("cannot reach host3").says("closed for repair");
    assert!(!run.stderr.contains("host4"), "{}", run.stderr);
}
