//! The ranks' output and input.

use std::io::{Read, Write};
use std::process::Stdio;
use std::thread;

use nix::sys::signal::{Signal, kill};

use super::*;
use crate::support::{Run, scratch};

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(5).fill(&mut bytes);
    bytes
}

#[test]
fn lines_of_many_ranks_arrive_whole_and_in_order() {
    let job =
        shell("-n 6 --tag", "seq -f \"$RANK %g $(printf %0100d 0)\" 20000").finish().success();
    let mut counts = [0; 6];
    for line in job.stdout.lines() {
        let rank: usize = line[1..2].parse().unwrap();
        counts[rank] += 1;
        assert_eq!(line, format!("[{rank}] {rank} {} {:0100}", counts[rank], 0));
    }
    assert_eq!(counts, [20_000; 6]);
}

#[test]
fn rank_0_gets_all_input_and_its_binary_output_is_exact() {
    let input = noise(10 << 20);
    let mut job = shell("-n 3", "[ $RANK = 0 ] && sleep 0.2; exec cat").start_with(Stdio::piped());
    job.child.stdin.take().unwrap().write_all(&input).unwrap();
    assert!(job.finish().success().stdout_bytes == input);
}

#[test]
fn all_that_a_rank_wrote_before_it_aborted_reaches_the_console_and_its_log() {
    let logs = scratch();
    let flags = format!("-n 1 --log-dir {}", logs.path().display());
    let job = shell(&flags, "ulimit -c 0; seq 10000; printf 'no newline' >&2; kill -ABRT $$")
        .finish()
        .exits(134);
    let lines: String = (1..=10_000).map(|number| format!("{number}\n")).collect();
    assert_eq!(job.stdout, lines);
    assert!(job.stderr.starts_with("no newline\nrcx: rank 0 on "), "{}", job.stderr);
    assert_eq!(fs::read_to_string(logs.path().join("rank-0.out")).unwrap(), lines);
    assert_eq!(fs::read_to_string(logs.path().join("rank-0.err")).unwrap(), "no newline");

    let report = json(&logs.path().join("report.json"));
    let expected = serde_json::json!([1, 134, "rank_failed", 0, 6, ["no newline"]]);
    let (cause, rank) = (&report["cause"], &report["ranks"][0]);
    let found = [
        &report["version"],
        &report["exit_code"],
        &cause["kind"],
        &cause["rank"],
        &rank["signal"],
        &rank["last_stderr_lines"],
    ];
    assert_eq!(serde_json::json!(found), expected);
}

#[test]
fn a_progress_bar_is_seen_before_its_line_ends_and_leaves_other_lines_whole() {
    let line = "if [ $RANK = 0 ]; then printf '\\r42%%'; read; else \
                trap 'echo whole; exit' USR1; echo rank 1 pid $$; while sleep 0.02; do :; done; fi";
    let mut job = shell("-n 2", line).start_with(Stdio::piped());
    job.wait_for("\r42%", 1);
    kill(pid_of(&job, 1), Signal::SIGUSR1).unwrap();
    job.wait_for("\nwhole\n", 1);
    job.child.stdin.take().unwrap().write_all(b"\n").unwrap();
    job.finish().success();
}

#[test]
fn lines_can_be_timed_and_filtered_by_rank() {
    let job = shell("-n 4 --tag --timestamps --show-ranks 1,3", "echo hi").finish().success();
    let mut lines: Vec<(&str, &str)> =
        job.stdout.lines().map(|it| it.split_once(' ').unwrap()).collect();
    lines.sort_by_key(|&(_, rest)| rest);
    assert!(lines.iter().all(|(time, _)| humantime::parse_rfc3339(time).is_ok()), "{lines:?}");
    assert_eq!(lines.iter().map(|it| it.1).collect::<Vec<_>>(), ["[1] hi", "[3] hi"]);
}

#[test]
fn a_full_disk_under_the_logs_warns_and_the_job_goes_on() {
    let logs = scratch();
    std::os::unix::fs::symlink("/dev/full", logs.path().join("rank-0.out")).unwrap();
    let job = run("-n 1 --log-dir").arg(logs.path()).args(["seq", "50000"]).finish().success();
    assert_eq!(
        (job.stdout.lines().count(), job.stderr.matches("No space left").count()),
        (50_000, 1)
    );
}

#[test]
fn a_reader_that_leaves_ends_the_job_as_it_would_any_command() {
    let mut command = run("-n 2 yes");
    let mark = Mark::on(&mut command);
    let mut job =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    job.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    wait_until("rcx has exited", || job.try_wait().unwrap().is_some());
    assert_eq!((job.wait().unwrap().code(), mark.processes()), (Some(141), vec![]));
}

#[test]
fn a_reader_that_reads_nothing_delays_no_kill_and_costs_little_memory() {
    let mut command = run("-n 4 --timeout 1s yes");
    let mark = Mark::on(&mut command);
    let mut job =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let is_rank =
        |pid: &Pid| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "yes\n");
    thread::sleep(std::time::Duration::from_secs(1));
    wait_until("the ranks have been stopped", || !mark.processes().iter().any(is_rank));

    assert_small(job.id());
    std::io::copy(&mut job.stdout.take().unwrap(), &mut std::io::sink()).unwrap();
    assert_eq!(job.wait().unwrap().code(), Some(124));
}

#[track_caller]
fn assert_small(head: u32) {
    let status = fs::read_to_string(format!("/proc/{head}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak.trim_end_matches("kB").trim().parse::<u32>().unwrap() < 64_000, "{peak}");
}

#[test]
fn endless_lines_from_many_hosts_to_a_blocked_reader_cost_little_memory() {
    let (cache, notes) = (scratch(), scratch());
    let on_hosts = |count: usize| {
        let mut command = run(&format!("--hosts h[1-{count}] --per-host 1 --grace 0 --rsh"));
        command.arg("sh -c 'exec sh'").env("RCX_CACHE_DIR", cache.path());
        command
    };
    on_hosts(1).arg("true").finish().success();
    // The first part fits a pipe, and from all ranks it is more than the head holds back.
    let line =
        "head -c 60000 /dev/zero | tee /dev/stderr; : > $0/$RANK; exec tee /dev/stderr < /dev/zero";
    let mut job = on_hosts(200);
    job.args(["sh", "-c", line]).arg(notes.path());
    let mut job =
        job.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("all ranks have written", || fs::read_dir(&notes).unwrap().count() == 200);
    thread::sleep(std::time::Duration::from_millis(500));
    assert_small(job.id());
    drop((job.stdout.take(), job.stderr.take()));
    assert_eq!(job.wait().unwrap().code(), Some(141));
}

#[test]
fn a_slow_reader_costs_no_line_of_what_a_rank_left_behind() {
    // More than may be on its way to the reader, which sleeps past the writer's KILL.
    let line = "$0 run -n 1 sh -c \"trap '' TERM; yes | head -c 1400K &\" | (sleep 2; wc -c)";
    let job = Command::new("sh").args(["-c", line, crate::support::RCX]).finish().success();
    assert_eq!(job.stdout, format!("{}\n", 1400 << 10));
}

#[test]
fn a_full_disk_under_the_output_lets_the_job_finish_and_then_is_an_error() {
    let line = "$0 run -n 1 --restarts 1 sh -c 'seq 1000000 && echo finished >&2' >/dev/full";
    let (mut command, spare) = (Command::new("sh"), scratch());
    command.args(["-c", line, crate::support::RCX]).env("TMPDIR", spare.path());
    let job = command.finish().exits(125).says("cannot write the job's output");
    assert_eq!(job.stderr.matches("finished").count(), 1);
    let kept = job.stderr.trim_end().rsplit_once("could not be written is in ").unwrap().1;
    assert_eq!(fs::read_to_string(kept).unwrap().lines().count(), 1_000_000);
}
