//! `--head`: node 0 is the user's machine, and host1 supervises.

use nix::sys::signal::Signal::SIGKILL;

use super::*;
use crate::support::{Cluster, Finished, RCX, Run};

const WAITING: &str = "echo $RCX_ATTEMPT $(hostname) rank $RANK pid $$
                       until [ -e go ]; do sleep 0.05; done";

/// Runs a shell line on the user's machine, in which `rcx` is the command under test.
fn user(cluster: &Cluster, line: &str) -> Finished {
    let line = format!("rcx() {{ {RCX} \"$@\"; }}; {line}");
    cluster.on(0, "bash").args(["-euc", &line]).finish()
}

/// Waits until the job's log has a line that starts with `start`, and returns its last word.
fn logged(cluster: &Cluster, start: &str) -> String {
    let file = cluster.home(1).join(".local/state/rcx/jobs/job/stdout");
    let find = || {
        let text = fs::read_to_string(&file).ok()?;
        Some(text.lines().find(|it| it.starts_with(start))?.rsplit(' ').next()?.to_owned())
    };
    wait_until(start, || find().is_some());
    find().unwrap()
}

fn pid(text: String) -> Pid {
    Pid::from_raw(text.parse().unwrap())
}

/// Nothing runs or listens but sshd, and no copy is left.
fn check_nothing_is_left(cluster: &Cluster, hosts: u32) {
    let is_sshds = |line: &String| line.contains("sshd");
    wait_until("only sshd is left", || cluster.processes().iter().all(is_sshds));
    for host in 1..=hosts {
        assert_eq!(cluster.sh(host, "ss -Hltn not sport = :22; find ~ -name 'copies-*'"), "");
    }
}

fn without_trust(hosts: u32) -> Cluster {
    let cluster = Cluster::up(hosts);
    (1..=hosts).for_each(|host| drop(cluster.sh(host, "rm ~/.ssh/id_ed25519")));
    cluster
}

#[test]
fn a_job_under_a_head_gets_its_files_and_outlasts_the_users_machine() {
    let cluster = Cluster::up(2);
    let go = cluster.shared().join("go");
    let script = format!(
        "#!/bin/sh\necho $(hostname) $(cat data/file) $VALUE $(cat) ready
         until [ -e {} ]; do sleep 0.05; done; echo late >&2; echo later; exit $((RANK * 7))",
        go.display()
    );
    user(&cluster, "mkdir -p ~/work/data; echo staged > ~/work/data/file").success();
    fs::write(cluster.home(0).join("work/show"), script).unwrap();
    let flags = "--head host1 --detach --name job --host-timeout 4s --keep-going";
    let line = format!(
        "cd ~/work; chmod +x show; export VALUE=inherited
         echo typed | rcx run {flags} --hosts host1:1,host2:1 --stage data ./show; rm -r ~/work"
    );
    assert_eq!(user(&cluster, &line).success().stdout, "job\n");
    logged(&cluster, "host1 staged inherited typed ready");
    logged(&cluster, "host2 staged inherited ready");
    assert!(user(&cluster, "rcx status").success().stdout.starts_with("job: running"));
    user(&cluster, "rcx run --name job -n 1 true").exits(2).says("supervised from host1");
    assert_eq!(cluster.sh(2, "ss -Hltnp | grep -c job-listener || true"), "0\n");

    let waiting = cluster.rcx().args(["wait", "job"]).start();
    wait_until("it waits on host1", || {
        cluster.processes().iter().any(|it| it.starts_with("host1") && it.ends_with("wait job"))
    });
    cluster.sh(0, "ip route add blackhole 10.77.0.0/25");
    user(&cluster, "rcx logs job").exits(125).says("may still run");
    // This takes longer than an agent's lease.
    waiting.wait_for("trying again", 1);
    fs::write(go, "").unwrap();
    cluster.sh(0, "ip route del blackhole 10.77.0.0/25");
    waiting.finish().exits(7);
    let logs = user(&cluster, "rcx logs job --follow").exits(7).says("rank 1 on host2");
    assert_eq!(logs.stdout.matches("later\n").count(), 2);
    assert!(user(&cluster, "rcx status job").stdout.contains("exit code 7"));
    check_nothing_is_left(&cluster, 2);
}

#[test]
fn a_head_that_cannot_log_in_resumes_and_restarts_through_listeners() {
    let cluster = without_trust(3);
    let flags = "--head host1 --detach --name job --hosts host[1-3]:1 -n 2 --restarts 1 \
                 --host-timeout 4s --ports 41000-41099";
    let flags = format!("{flags} --wdir {}", cluster.shared().display());
    user(&cluster, &format!("rcx run {flags} sh -c '{WAITING}'")).success();
    let rank = pid(logged(&cluster, "0 host2 rank 1"));
    let ports = || cluster.sh(2, "ss -Htn state established sport = :41000 | sed 's/.*://'");
    let old = ports();
    old.lines().for_each(|it| {
        cluster.sh(2, &format!("ip rule add blackhole ipproto tcp dport {it}"));
    });
    wait_until("the new connection is in use", || {
        let status = user(&cluster, "rcx status job").success().stdout;
        assert!(status.contains(": running"), "{status}");
        !status.contains("unknown")
    });
    assert!(is_alive(rank) && ports() != old);

    kill_agent_and_reaper(rank);
    logged(&cluster, "1 host3 rank 1");
    user(&cluster, "rcx stop job; rcx wait job").exits(143);
    user(&cluster, "rcx logs job").says("host3 takes the place of host2");
    check_nothing_is_left(&cluster, 3);
    for host in 1..=3 {
        assert_eq!(cluster.sh(host, "grep -rlI 'PRIVATE KEY' ~ /var/tmp || true"), "");
    }
}

#[test]
fn a_spare_gets_synced_and_staged_files_from_the_head() {
    let cluster = without_trust(3);
    let script = "[ $(hostname) = host2 ] && kill -9 $PPID && sleep 100; echo $(hostname) $(cat code ~/data)";
    user(&cluster, "mkdir ~/work; echo synced >~/work/code; echo staged >~/data").success();
    fs::write(cluster.home(0).join("work/job.sh"), script).unwrap();
    let flags = "--head host1 --detach --name job --hosts host[2-3]:1 -n 1 --restarts 2";
    let line =
        format!("cd ~/work; rcx run {flags} --sync --stage ~/data sh job.sh; cd; rm -r work data");
    user(&cluster, &line).success();
    assert_eq!(user(&cluster, "rcx logs job --follow").success().stdout, "host3 synced staged\n");
    check_nothing_is_left(&cluster, 3);
}

#[test]
fn listeners_and_ranks_end_when_their_head_is_killed_or_its_host_dies() {
    let cluster = without_trust(3);
    let start = |timeout: &str| {
        let flags = "--head host1 --detach --name job --hosts host[2-3]:1 -n 1 --grace 1s";
        user(&cluster, &format!("rcx run {flags} --host-timeout {timeout} sh -c '{WAITING}'"))
            .success();
        logged(&cluster, "0 host2 rank 0");
        assert_eq!(cluster.sh(3, "ss -Hltnp | grep -c job-listener"), "1\n");
        let lines = cluster.processes().into_iter().filter(|it| it.starts_with("host1 "));
        lines.map(|it| pid(it.split(' ').nth(1).unwrap().into())).collect::<Vec<Pid>>()
    };
    let is_named_rcx =
        |it: &Pid| fs::read(format!("/proc/{it}/comm")).is_ok_and(|it| it == b"rcx\n");
    start("1h").into_iter().filter(is_named_rcx).for_each(|it| _ = kill(it, SIGKILL));
    check_nothing_is_left(&cluster, 3);

    let processes = start("2s");
    cluster.cut(1);
    processes.iter().for_each(|&it| _ = kill(it, Signal::SIGSTOP));
    processes.iter().for_each(|&it| _ = kill(it, SIGKILL));
    cluster.wait_until_idle();
}

#[test]
fn attach_types_to_a_job_under_a_head_and_mistakes_are_refused() {
    let cluster = Cluster::up(1);
    let run = "rcx run --head host1 --detach --name job";
    user(
        &cluster,
        &format!("{run} -n 1 --stdin 0 sh -c 'read a; echo $(hostname) got $a; exit 4'"),
    )
    .success();
    assert_eq!(user(&cluster, "echo this | rcx attach job").exits(4).stdout, "host1 got this\n");
    user(&cluster, &format!("{run} -n 1 /absent")).exits(127).says("cannot run /absent on host1");
    user(&cluster, &format!("{run} --hosts head,host1 true"))
        .exits(2)
        .says("among the job's hosts");
    user(&cluster, "rcx run --head host1 true").exits(2).says("--detach");
    user(&cluster, "rcx run --head absent --detach true").exits(125).says("cannot reach absent");
}
