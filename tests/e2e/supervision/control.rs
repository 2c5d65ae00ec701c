//! Signals, teardown, restarts and detached jobs.

use std::io::Write;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal::*;
use nix::sys::signal::kill;

use super::*;
use crate::support::{RCX, Run, scratch};

const IDLE: &str = "echo rank $RANK pid $$; while sleep 0.02; do :; done";

#[test]
fn no_descendant_survives_whichever_process_is_killed() {
    let bystander = shell("-n 1", IDLE).start();
    for (generation, code, words) in
        [(0, 137, "rank 1 on"), (1, 125, "agent was killed"), (2, 125, "guardian"), (3, 137, "")]
    {
        let mut command = misbehave("-n 2", "loop", 0);
        let mark = Mark::on(&mut command);
        let job = command.start();
        job.wait_for("ready", 2);
        // The rank, its agent, the reaper or the head.
        kill((0..generation).fold(pid_of(&job, 1), |pid, _| parent(pid)), SIGKILL).unwrap();
        job.finish().exits(code).says(words);
        mark.wait_until_gone();
    }
    assert!(is_alive(pid_of(&bystander, 0)));
}

#[test]
fn no_descendant_survives_an_agent_and_its_reaper_that_are_killed_together() {
    let bystander = shell("-n 1", IDLE).start();
    let line = "setsid -f env -i bash -c 'echo rank 1 pid $$; exec sleep 100 >&- 2>&-'; \
                echo rank 0 pid $$; exec sleep 100";
    let job = shell("-n 1", line).start();
    let (rank, stray) = (pid_of(&job, 0), pid_of(&job, 1));
    kill_agent_and_reaper(rank);
    job.finish().exits(125).says("rcx: lost ");
    assert_eq!([rank, stray, pid_of(&bystander, 0)].map(is_alive), [false, false, true]);
}

#[test]
fn what_a_successful_rank_leaves_behind_is_ended_too() {
    let mut command = shell("-n 2", "setsid sleep 100 &");
    let mark = Mark::on(&mut command);
    command.finish().success();
    assert_eq!(mark.processes(), []);
}

#[test]
fn term_reaches_each_rank_once_and_leaves_time_for_a_checkpoint() {
    let line = format!(
        "trap 'echo term; sleep 0.3; saved=1' TERM; {}; echo saved",
        IDLE.replace(":;", "[ $saved ] && break;")
    );
    let job = shell("-n 2 --grace 2m", &line).start();
    job.wait_for("pid", 2);
    job.signal(SIGTERM);
    job.wait_for("term\n", 2);
    job.signal(SIGTERM);
    let job = job.finish().exits(143);
    assert_eq!((job.stdout.matches("term").count(), job.stdout.matches("saved").count()), (2, 2));
}

#[test]
fn a_program_behind_a_wrapper_gets_its_term_too() {
    let job =
        shell("-n 1", &format!("bash -c 'trap \"echo saved; exit\" TERM; {IDLE}'; true")).start();
    job.wait_for("pid", 1);
    job.signal(SIGTERM);
    assert!(job.finish().exits(143).stdout.ends_with("saved\n"));
}

#[test]
fn a_second_interrupt_kills_ranks_that_ignore_the_first() {
    let job = shell("-n 2 --grace off", &format!("trap 'echo term' TERM; {IDLE}")).start();
    job.wait_for("pid", 2);
    job.signal(SIGINT);
    job.wait_for("term\n", 2);
    job.signal(SIGINT);
    job.finish().exits(130).says("ranks 0-1 did not stop in time and were killed");
}

#[test]
fn time_limits_end_the_job_with_124() {
    shell("-n 2 --timeout 300ms --grace 100ms", "trap '' TERM; sleep 100")
        .finish()
        .exits(124)
        .says("timed out after 300ms");
    let job = run("-n 1 --silence-timeout 200ms --stall-timeout 1ms sleep 100").finish();
    job.exits(124)
        .says("no rank has printed anything for 200ms")
        .says("cannot see this job's calls");
}

#[test]
fn user_signals_are_forwarded_and_hangup_is_ignored_under_nohup() {
    let line = format!("trap 'echo one' USR1; trap 'echo two; exit' USR2; {IDLE}");
    let job = Command::new("nohup").args([RCX, "run", "-n", "2", "bash", "-c", &line]).start();
    job.wait_for("pid", 2);
    job.signal(SIGHUP);
    job.signal(SIGUSR1);
    job.wait_for("one\n", 2);
    job.signal(SIGUSR2);
    assert_eq!(job.finish().success().stdout.matches("two").count(), 2);
}

#[test]
fn suspending_rcx_suspends_the_ranks_and_the_time_limit() {
    let mut job = shell("-n 1 --timeout 2s", "echo rank 0 pid $$; read").start_with(Stdio::piped());
    let rank = pid_of(&job, 0);
    job.signal(SIGTSTP);
    wait_until("both have stopped", || {
        [job.pid(), rank].iter().all(|&it| stat(it).unwrap()[0] == "T")
    });
    thread::sleep(Duration::from_secs(2));
    job.signal(SIGCONT);
    job.child.stdin.take().unwrap().write_all(b"\n").unwrap();
    job.finish().success();
}

#[test]
fn a_failed_job_is_restarted_with_its_attempt_and_logs_of_its_own() {
    let logs = scratch();
    let flags = format!("-n 1 --restarts 3 --log-dir {}", logs.path().display());
    let job = shell(&flags, "echo $RCX_ATTEMPT $TORCHELASTIC_RESTART_COUNT; [ $RCX_ATTEMPT = 1 ]")
        .finish();
    assert_eq!(job.success().says("restart 1 of 3").stdout, "0 0\n1 1\n");
    let read = |name: &str| fs::read_to_string(logs.path().join(name)).unwrap();
    assert_eq!([read("rank-0.out"), read("attempt-1/rank-0.out")], ["0 0\n", "1 1\n"]);
    let code = |name: &str| json(&logs.path().join(name))["exit_code"].clone();
    assert_eq!([code("report-0.json"), code("report.json")], [1, 0]);
}

#[test]
fn with_keep_going_the_survivors_shrink_their_communicator() {
    let job = misbehave("-n 4 --keep-going", "shrink", 2)
        .finish()
        .exits(137)
        .says("the other ranks go on");
    assert_eq!(job.stdout.matches("survivors 3\n").count(), 3, "{}", job.stderr);
}

#[test]
fn no_rank_is_the_slowest_until_another_has_waited_for_a_second() {
    let name = format!("test-{:x}", fastrand::u64(..));
    let job = misbehave(&format!("-n 4 --name {name}"), "loop", 0).start();
    job.wait_for("ready", 4);
    for _ in 0..10 {
        let status = rcx().args(["status", "--json", &name]).finish().success().stdout;
        let status: serde_json::Value = status.parse().unwrap();
        let ranks = || status["jobs"][0]["ranks"].as_array().unwrap().iter();
        let has_waited = ranks().any(|it| it["idle_seconds"].as_f64() >= Some(1.0));
        assert!(has_waited || ranks().all(|it| it["slowest"] == false), "{status}");
    }
    job.signal(Signal::SIGQUIT);
    job.finish();
}

#[test]
fn a_detached_job_can_be_watched_read_and_stopped() {
    let (state, name) = (scratch(), format!("test-{:x}", fastrand::u64(..)));
    let ask =
        |words: &[&str]| rcx().args(words).arg(&name).env("XDG_STATE_HOME", state.path()).finish();
    let flags = format!("-n 3 --timeout 2m --detach --name {name}");
    let detach = || misbehave(&flags, "hang", 1).env("XDG_STATE_HOME", state.path()).finish();
    assert_eq!(detach().success().stdout, format!("{name}\n"));
    detach().exits(2).says("is running");

    let mut table = String::new();
    wait_until("two ranks wait for the third", || {
        table = ask(&["status"]).success().stdout;
        table.matches("in allreduce 3").count() == 2
            && table.contains("after allreduce 2")
            && table.contains("slowest")
    });
    let marked: Vec<&str> =
        table.lines().filter(|it| it.ends_with("slowest")).map(|it| &it[..1]).collect();
    assert_eq!(marked, ["1"], "{table}");

    ask(&["stop"]).success();
    let ended = ask(&["status"]).stdout;
    assert!(
        ended.contains("ended with exit code 143\n  the job was stopped by SIGTERM"),
        "{ended}"
    );
    assert_eq!(
        ask(&["logs", "--follow"]).says("stopped by SIGTERM").stdout.matches("ready").count(),
        3
    );
    let status: serde_json::Value =
        serde_json::from_str(&ask(&["status", "--json"]).stdout).unwrap();
    assert_eq!(status["jobs"][0]["exit_code"], 143);
}

#[test]
fn a_detached_job_outlives_a_full_disk_and_keeps_an_earlier_jobs_output() {
    let (state, name) = (scratch(), format!("test-{:x}", fastrand::u64(..)));
    let script = r#"mount -t tmpfs -o size=4m small $2; cd $2; export XDG_STATE_HOME=$2
        $0 logs --follow $($0 run -n 1 --detach --name $1 echo first)
        $0 run -n 1 --detach --name $1 sh -c 'cat /dev/zero >full; seq 400000; rm full; exit 3' >&2
        $0 logs --follow $1 | tail -n 1; rm rcx/jobs/$1/stdout
        $0 logs --follow $($0 run -n 1 --detach --name $1 sh -c 'cat /dev/zero >full; seq 9999; exit 4') >&2
        $0 status $1; cat rcx/jobs/$1/earlier-1/stdout rcx/jobs/$1/earlier-2/exit-code"#;
    let mut command = Command::new("unshare");
    let job = command.args(["--mount", "sh", "-c", script, RCX, &name]).arg(state.path());
    let spare = scratch();
    let job = job.env("TMPDIR", spare.path()).finish();
    assert_eq!(
        job.stdout,
        format!("first\n400000\n{name}: ended with exit code 4\nfirst\n3  \n"),
        "{}",
        job.stderr
    );
}

#[test]
fn signals_that_rcxs_parent_blocked_and_an_ignored_sigchld_do_no_harm() {
    let cache = scratch();
    let hosts = ["--hosts", "localhost:1,elsewhere:1", "--rsh", "sh -c 'exec sh'"];
    for state in ["--ignore-signal=CHLD", "--block-signal"] {
        let start = |line: &str| {
            let mut command = Command::new("env");
            command.env("RCX_CACHE_DIR", cache.path()).args([
                "--default-signal",
                state,
                RCX,
                "run",
            ]);
            command.args(hosts).args(["sh", "-c", line]).start()
        };
        let job = start("exec grep -E '^Sig(Blk|Ign)' /proc/self/status").finish().success();
        assert_eq!(job.stdout.matches("0000000\n").count(), 4, "{}", job.stdout);
        let job = start(IDLE);
        job.wait_for("pid", 2);
        job.signal(SIGTERM);
        job.finish().exits(143);
    }
}

#[test]
fn a_detached_job_that_cannot_start_says_so_in_the_foreground() {
    let state = scratch();
    run("--detach absent")
        .env("XDG_STATE_HOME", state.path())
        .finish()
        .exits(127)
        .says("cannot run absent");
    rcx().args(["stop", "no-such-job"]).finish().exits(1).says("rcx status");
}

#[test]
fn stop_works_on_a_job_that_was_started_ignoring_signals() {
    for (flags, code) in [(&[][..], 143), (&["--kill"], 131)] {
        let name = format!("test-{:x}", fastrand::u64(..));
        // A script's `&` ignores QUIT in this way.
        let line = "trap '' QUIT TERM; exec $0 run -n 1 --grace 0 --name $1 bash -c \"$2\"";
        let job = Command::new("sh").args(["-c", line, RCX, &name, IDLE]).start();
        job.wait_for("pid", 1);
        rcx().args(["stop", &name]).args(flags).finish().success();
        job.finish().exits(code);
    }
}
