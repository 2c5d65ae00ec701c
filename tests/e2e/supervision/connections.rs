//! A job outlives its connections, and its outcome does not depend on them.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTSTP};

use super::hosts::run_on;
use super::*;
use crate::support::{Cluster, Run};

/// Prints its pid, and exits once the file `go` exists.
pub const GATED: &str =
    "echo rank $RANK pid $$; until [ -e go ]; do sleep 0.02; done; echo done $RANK";

pub fn open_gate(cluster: &Cluster) {
    fs::write(cluster.shared().join("go"), "").unwrap();
}

pub fn relay(job: &Running) -> Pid {
    let is_child = |&pid: &Pid| stat(pid).is_some_and(|it| it[1] == job.pid().to_string());
    all_processes().find(is_child).unwrap()
}

/// Kills the SSH server's process for each session on the host, which breaks its connection.
pub fn break_connections(cluster: &Cluster, host: u32) {
    let start = format!("host{host} ");
    for line in cluster.processes().iter().filter(|it| it.contains("sshd") && it.contains("@notty"))
    {
        let pid = line.strip_prefix(&start).and_then(|it| it.split(' ').next()?.parse().ok());
        pid.map(|pid| kill(Pid::from_raw(pid), SIGKILL));
    }
}

#[test]
fn broken_connections_are_resumed_with_no_byte_lost_or_doubled() {
    let cluster = Cluster::up(1);
    let mut numbers = Command::new("sh")
        .args(["-c", "n=0; until [ -e go ]; do seq $((n + 1)) $((n += 5000)); done"])
        .current_dir(cluster.shared())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let job = run_on(&cluster, "-n 1 --hosts host1 cat").start_with(numbers.stdout.take().unwrap());
    for breaks in 0..3 {
        wait_until("it has connected", || cluster.ssh_clients(1).len() > breaks);
        let before = job.stdout().len();
        wait_until("output flows", || job.stdout().len() > before);
        break_connections(&cluster, 1);
    }
    open_gate(&cluster);
    let job = job.finish().success();
    assert!(numbers.wait().unwrap().success() && job.stderr.is_empty(), "{}", job.stderr);
    let count = job.stdout.lines().count();
    assert!(
        count.is_multiple_of(5000)
            && job.stdout.lines().map(|it| it.parse()).eq((1..=count).map(Ok))
    );
    cluster.wait_until_idle();
}

#[test]
fn a_connection_that_a_firewall_drops_in_either_direction_is_replaced() {
    let cluster = Cluster::up(2);
    let job =
        run_on(&cluster, "-n 2 --hosts host1,host2 --host-timeout 3s sh -c").arg(GATED).start();
    job.wait_for("pid", 2);
    let port = "$(ss -Htn state established sport = :22 | sed 's/.*://')";
    cluster.sh(1, &format!("ip rule add blackhole ipproto tcp dport {port}"));
    let port = "$(ss -Htn state established dst host2 | sed -E 's/[^:]*:([0-9]+).*/\\1/')";
    cluster.sh(0, &format!("ip rule add blackhole ipproto tcp sport {port}"));
    wait_until("both are new", || [1, 2].iter().all(|&it| cluster.ssh_clients(it).len() > 1));
    open_gate(&cluster);
    assert_eq!(job.finish().success().stdout.matches("done").count(), 2);
}

#[test]
fn a_stopped_head_keeps_its_connections_answered_in_every_phase() {
    let cluster = Cluster::up(2);
    cluster.sshd(1, &["-p2222", "-oClientAliveInterval=1", "-oClientAliveCountMax=1"]);
    cluster.sh(2, "echo 'touch ~/entered; until [ -e ~/leave ]; do sleep 0.02; done' > ~/.bashrc");
    let launch = |flags: &str, hosts: &str| {
        run_on(&cluster, &format!("--per-host 1 {flags} --hosts"))
            .args([hosts, "sh", "-c", GATED])
            .start()
    };
    let running = [SIGTSTP, SIGSTOP].map(|signal| {
        let job = launch("--host-timeout 2s", "host1 port=2222");
        job.wait_for("pid", 1);
        job.signal(signal);
        job
    });
    let starting = launch("--host-timeout 2s", "head,host1 port=2222,host2");
    wait_until("host2 logs in", || cluster.home(2).join("entered").exists());
    starting.signal(SIGTSTP);
    fs::write(cluster.home(2).join("leave"), "").unwrap();
    // Longer than the agents' lease, and than the SSH server's patience.
    sleep(Duration::from_secs(5));
    open_gate(&cluster);
    for job in running.into_iter().chain([starting]) {
        job.signal(SIGCONT);
        assert_eq!(job.finish().success().stderr, "");
    }
    assert_eq!(cluster.ssh_clients(1).len(), 3);
}

#[test]
fn a_job_that_finishes_while_this_machine_sleeps_has_succeeded() {
    let cluster = Cluster::up(2);
    let flags = "-n 2 --hosts host1,host2 --host-timeout 2s --restarts 1 sh -c";
    let job = run_on(&cluster, flags).arg(GATED).start();
    let ranks = [pid_of(&job, 0), pid_of(&job, 1)];
    let (agent, frozen) = (parent(ranks[1]), [job.pid(), relay(&job)]);
    frozen.iter().for_each(|&pid| kill(pid, SIGSTOP).unwrap());
    break_connections(&cluster, 2);
    open_gate(&cluster);
    wait_until("the agent without a connection has left", || !is_alive(agent));
    frozen.iter().for_each(|&pid| kill(pid, SIGCONT).unwrap());
    let job = job.finish().success();
    assert_eq!((job.stdout.matches("done").count(), &*job.stderr), (2, ""));
    cluster.wait_until_idle();
    assert_eq!(cluster.sh(2, "find ~ -name 'job-*'"), "");
}

#[test]
fn a_restart_waits_until_the_ranks_of_a_cut_off_or_frozen_agent_are_dead() {
    let cluster = Cluster::up(3);
    let line = "[ $RCX_ATTEMPT = 1 ] && exec flock -n $0 true; \
                exec 3>$0; flock 3; trap '' TERM; echo rank 0 pid $$; exec sleep 100";
    let jobs = ["host1", "host2"].map(|host| {
        let flags =
            format!("-n 1 --hosts {host}:1,host3:1 --restarts 1 --host-timeout 2s --grace 1s");
        run_on(&cluster, &flags).args(["sh", "-c", line, host]).start()
    });
    let ranks = jobs.each_ref().map(|job| pid_of(job, 0));
    cluster.cut(1);
    kill(parent(ranks[1]), SIGSTOP).unwrap();
    let [cut, frozen] = jobs.map(|job| job.finish().success().says("host3 takes the place of"));
    cut.says("when the ranks on host1 will have been ended");
    frozen.says("lost host2: it has been silent for 2s");
}

#[test]
fn a_host_that_thaws_after_a_restart_kills_its_ranks_before_they_can_save() {
    let cluster = Cluster::up(2);
    let line = "[ $RCX_ATTEMPT = 1 ] && exit; trap 'echo stale >saved; exit' TERM; \
                echo rank 0 pid $$; sleep 100 & wait";
    let flags = "-n 1 --hosts host1:1,host2:1 --restarts 1 --host-timeout 2s --grace 1s sh -c";
    let job = run_on(&cluster, flags).arg(line).start();
    let rank = pid_of(&job, 0);
    let host = [parent(parent(rank)), parent(rank), rank];
    cluster.cut(1);
    host.iter().for_each(|&pid| kill(pid, SIGSTOP).unwrap());
    job.finish().success().says("host2 takes the place of");
    host.iter().rev().for_each(|&pid| kill(pid, Signal::SIGCONT).unwrap());
    wait_until("the old rank has gone", || !is_alive(rank));
    assert!(!cluster.shared().join("saved").exists());
}

#[test]
fn ranks_that_succeeded_while_their_agent_was_frozen_keep_their_result() {
    let cluster = Cluster::up(1);
    let flags = "-n 1 --hosts host1:1 --restarts 1 --host-timeout 2s --grace 5s sh -c";
    let job = run_on(&cluster, flags).arg(format!("{GATED}; echo $RCX_ATTEMPT >>attempts")).start();
    let rank = pid_of(&job, 0);
    let agent = parent(rank);
    cluster.cut(1);
    kill(agent, SIGSTOP).unwrap();
    open_gate(&cluster);
    job.wait_for("restart 1 of 1", 1);
    wait_until("the rank has exited", || !is_alive(rank));
    kill(agent, Signal::SIGCONT).unwrap();
    cluster.mend(1);
    job.finish().success();
    assert_eq!(fs::read_to_string(cluster.shared().join("attempts")).unwrap(), "0\n");
}

#[test]
fn a_job_that_was_frozen_as_a_whole_goes_on() {
    let cluster = Cluster::up(1);
    let flags = "-n 1 --hosts host1:1 --restarts 1 --host-timeout 3s sh -c";
    let job = run_on(&cluster, flags).arg(format!("{GATED}; echo attempt $RCX_ATTEMPT")).start();
    let all = [parent(pid_of(&job, 0)), job.pid(), relay(&job)];
    all.iter().for_each(|&pid| kill(pid, SIGSTOP).unwrap());
    // The length of the freeze is what is tested.
    std::thread::sleep(std::time::Duration::from_secs(4));
    all.iter().for_each(|&pid| kill(pid, Signal::SIGCONT).unwrap());
    job.wait_for("host1 was frozen or asleep", 1);
    open_gate(&cluster);
    assert!(job.finish().success().stdout.contains("attempt 0"));
}

#[test]
fn a_job_that_succeeded_while_its_host_was_cut_off_is_not_restarted() {
    let cluster = Cluster::up(3);
    let jobs = ["host1:1", "host2:1,host3:1"].map(|hosts| {
        let flags = format!("-n 1 --hosts {hosts} --restarts 1 --host-timeout 2s --grace 1s sh -c");
        run_on(&cluster, &flags).arg(format!("{GATED}; echo $RCX_ATTEMPT >>attempts")).start()
    });
    jobs.iter().for_each(|job| job.wait_for("pid", 1));
    [1, 2].into_iter().for_each(|host| cluster.cut(host));
    open_gate(&cluster);
    for (job, host) in jobs.iter().zip(1..) {
        job.wait_for("restart 1 of 1", 1);
        cluster.mend(host);
    }
    for job in jobs {
        job.finish().success().says("all its ranks had succeeded").says("output may be missing");
    }
    assert_eq!(fs::read_to_string(cluster.shared().join("attempts")).unwrap(), "0\n0\n");
    cluster.wait_until_idle();
    assert_eq!(cluster.sh(1, "find ~ -name 'job-*'"), "");
}

#[test]
fn without_a_host_timeout_a_restart_needs_proof_that_the_old_ranks_are_dead() {
    let folder = crate::support::scratch();
    let line = "[ $RCX_ATTEMPT = 1 ] && exec flock -n lock true; \
                exec 3>lock; flock 3; echo rank 0 pid $$; exec sleep 100";
    let lose_host = |later_logins: &str| {
        fs::write(folder.path().join("rsh"), "exec sh").unwrap();
        let mut job = run("-n 1 --hosts elsewhere --host-timeout off --restarts 1 --rsh");
        let job = job.args(["sh rsh", "sh", "-c", line]).current_dir(&folder).start();
        let agent = parent(pid_of(&job, 0));
        fs::write(folder.path().join("rsh"), later_logins).unwrap();
        kill(relay(&job), SIGKILL).unwrap();
        (job.finish(), agent)
    };
    lose_host("exec sh").0.success().says("restart 1 of 1");
    let (job, agent) = lose_host("echo no route >&2; exit 1");
    kill(agent, SIGKILL).unwrap();
    job.exits(125).says("not restarted, since its ranks may still run on elsewhere");
}

#[test]
fn a_job_is_not_restarted_beside_a_process_that_it_may_not_kill() {
    let folder = crate::support::scratch();
    let library = folder.path().join("unkillable.so");
    let source = Path::new(crate::support::REPOSITORY).join("tests/programs/unkillable.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).finish().success();
    let line =
        "sleep 20 & until grep -q sleep /proc/$!/comm; do :; done; echo rank 1 pid $!; exit 3";
    let job = shell("-n 1 --restarts 1 --grace 100ms", line).env("LD_PRELOAD", library).start();
    let survivor = pid_of(&job, 1);
    job.wait_for("not restarted, since a process of it still runs", 1);
    kill(survivor, SIGKILL).unwrap();
    job.finish().exits(3);
}

#[test]
fn a_killed_reaper_or_relay_is_named() {
    let cluster = Cluster::up(1);
    let start =
        || run_on(&cluster, "-n 1 --hosts host1 --host-timeout 2s sh -c").arg(GATED).start();
    let (first, second) = (start(), start());
    let ranks = [pid_of(&first, 0), pid_of(&second, 0)];
    for pid in [parent(parent(ranks[0])), relay(&second)] {
        kill(pid, SIGKILL).unwrap();
    }
    first.finish().exits(125).says("guardian was killed").says("rcx stopped rank 0");
    second.finish().exits(125).says("relay on this machine was killed");
    cluster.wait_until_idle();
    assert_eq!(cluster.ssh_clients(1).len(), 2);
}

#[test]
fn a_file_system_that_hangs_on_either_side_only_delays_the_job() {
    let cluster = Cluster::up(1);
    let library = cluster.shared().join("slow_open.so");
    let source = Path::new(crate::support::REPOSITORY).join("tests/programs/slow_open.c");
    Command::new("cc")
        .args(["-shared", "-fPIC", "-o"])
        .args([&library, &source])
        .finish()
        .success();
    cluster.sh(
        1,
        &format!("echo 'export LD_PRELOAD={} SLOW_FILE=program' > ~/.bashrc", library.display()),
    );
    fs::copy("/bin/true", cluster.shared().join("program")).unwrap();
    let slow_here = run_on(&cluster, "-n 1 --hosts host1 --host-timeout 2s --log-dir logs true")
        .env("LD_PRELOAD", &library)
        .env("SLOW_FILE", "rank-0.out")
        .start();
    let slow_there = run_on(&cluster, "-n 1 --hosts host1 --host-timeout 2s ./program").start();
    for job in [slow_here, slow_there] {
        assert_eq!(job.finish().success().stderr, "");
    }
    for name in ["rank-0.out", "program"] {
        assert!(
            Path::new(&format!("{}.{name}", library.display())).exists(),
            "{name} was not slow"
        );
    }
}

#[test]
fn a_new_connection_that_reaches_another_machine_does_not_prove_the_agent_dead() {
    let folder = crate::support::scratch();
    // The second login lands in another network namespace, as behind a load balancer.
    let rsh = "echo >>logins; case $(wc -l <logins) in
               1) mkfifo in; exec 3<&0; cat <&3 >in & echo $! >carrier; sh <in | cat;;
               2) exec unshare --net sh;;
               *) exec sh;; esac";
    fs::write(folder.path().join("rsh"), rsh).unwrap();
    let mut job = run("-n 1 --hosts elsewhere --host-timeout 4s --rsh");
    let job = job.args(["sh rsh", "sh", "-c", GATED]).current_dir(&folder).start();
    job.wait_for("pid", 1);
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    kill(Pid::from_raw(read("carrier").trim().parse().unwrap()), SIGKILL).unwrap();
    wait_until("the second login is over", || read("logins").len() > 2 || !is_alive(job.pid()));
    fs::write(folder.path().join("go"), "").unwrap();
    assert!(job.finish().success().stdout.ends_with("done 0\n"));
}

#[test]
fn a_reset_before_the_agent_has_started_is_tried_again() {
    let cluster = Cluster::up(1);
    cluster
        .sh(1, "echo '[ -e ~/entered ] || { touch ~/entered; cat >/dev/null; exit; }' >~/.bashrc");
    let job = run_on(&cluster, "-n 1 --hosts host1 echo started").start();
    wait_until("it logs in", || cluster.home(1).join("entered").exists());
    break_connections(&cluster, 1);
    assert_eq!(job.finish().success().stdout, "started\n");
}

#[test]
fn an_agent_whose_connection_breaks_before_its_first_answer_is_started_again() {
    let folder = crate::support::scratch();
    let run = |breaks: u32| {
        let rsh = format!(
            "echo >>logins{breaks}; [ $(wc -l <logins{breaks}) -gt {breaks} ] && exec sh
             echo 'rcx-agent: ready'; echo cut off >&2"
        );
        fs::write(folder.path().join("rsh"), rsh).unwrap();
        let mut job = run("-n 1 --hosts elsewhere --rsh");
        job.args(["sh rsh", "echo", "started"]).current_dir(&folder).finish()
    };
    assert_eq!(run(2).success().stdout, "started\n");
    run(1000).exits(125).says("lost elsewhere: cut off");
}
