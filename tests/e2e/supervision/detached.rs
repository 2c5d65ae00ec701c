//! What a detached job offers once it has started: `rcx logs`, `wait` and `attach`.

use std::io::Write;
use std::process::Stdio;

use super::*;
use crate::support::{RCX, Run, scratch};

/// A job's name, and a place for its files.
pub struct Detached {
    pub name: String,
    pub state: tempfile::TempDir,
}

impl Detached {
    pub fn new() -> Self {
        Self { name: format!("test-{:x}", fastrand::u64(..)), state: scratch() }
    }

    pub fn start(flags: &str, command: &[&str]) -> Self {
        let job = Self::new();
        let mut run = run(&format!("--detach --timeout 3m --name {} {flags}", job.name));
        run.args(command).env("XDG_STATE_HOME", job.state.path()).current_dir(&job.state);
        run.finish().success();
        job
    }

    pub fn ask(&self, words: &str) -> Command {
        let mut command = rcx();
        command.args(words.split(' ')).arg(&self.name).env("XDG_STATE_HOME", self.state.path());
        command
    }

    /// What `rcx logs` prints, with both streams in one.
    pub fn logs(&self, flags: &str) -> String {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("$0 logs {} {flags} 2>&1", self.name), RCX]);
        command.env("XDG_STATE_HOME", self.state.path()).finish().stdout
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        self.ask("stop --kill").finish();
    }
}

pub fn type_into(client: &mut Running, keys: &str) {
    client.child.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
}

#[test]
fn logs_keep_the_order_of_streams_and_ranks_and_can_be_narrowed() {
    // Each line waits until rcx has stored the one before it.
    let line = "after() { until grep -qs $1 rcx/jobs/*/std*; do sleep 0.02; done; }
        if [ $RANK = 0 ]; then echo a; after b; echo c >&2; after d; echo e
        else after a; echo b >&2; after c; echo d; fi";
    let job = Detached::start("-n 2", &["sh", "-c", line]);
    job.ask("wait").finish().success();
    for (flags, expected) in [
        ("", "a\nb\nc\nd\ne\n"),
        ("--tail 3", "c\nd\ne\n"),
        ("--ranks 1", "b\nd\n"),
        ("--ranks 0 -n 2 --follow", "c\ne\n"),
    ] {
        assert_eq!(job.logs(flags), expected, "{flags}");
    }
    assert_eq!(job.ask("logs").finish().stdout, "a\nd\ne\n");
}

#[test]
fn an_unfinished_line_does_not_run_into_the_other_streams_next() {
    let line = "printf open; until [ -e go ]; do sleep 0.02; done; echo whole >&2";
    let job = Detached::start("-n 1", &["sh", "-c", line]);
    wait_until("it is stored", || job.logs("") == "open");
    fs::write(job.state.path().join("go"), "").unwrap();
    job.ask("wait").finish().success();
    assert_eq!(job.logs(""), "open\nwhole\n");
    assert_eq!(job.ask("logs").finish().stdout, "open");
}

#[test]
fn wait_and_follow_exit_with_the_jobs_code_before_and_after_its_end() {
    let line = "echo started; until [ -e go ]; do sleep 0.02; done; echo last; exit 7";
    let job = Detached::start("-n 1", &["sh", "-c", line]);
    let (waiting, following) = (job.ask("wait").start(), job.ask("logs -f").start());
    following.wait_for("started", 1);
    fs::write(job.state.path().join("go"), "").unwrap();
    waiting.finish().exits(7);
    assert_eq!(following.finish().exits(7).stdout, "started\nlast\n");
    job.ask("wait").finish().exits(7);
    job.ask("logs --follow").finish().exits(7);
    job.ask("logs").finish().success();
    job.ask("attach").finish().exits(1).says("rcx logs");
    Detached::new().ask("wait").finish().exits(1).says("no job named");
}

#[test]
fn a_job_in_the_foreground_can_be_attached_to_and_a_killed_one_is_no_success() {
    for (signal, code) in [(Signal::SIGTERM, 143), (Signal::SIGKILL, 125)] {
        let name = Detached::start("-n 1", &["true"]);
        name.ask("wait").finish().success();
        let job = shell(&format!("-n 1 --name {}", name.name), "echo up; exec sleep 100").start();
        job.wait_for("up", 1);
        name.ask("logs").finish().exits(1).says("was not detached");
        let client = name.ask("attach").start();
        client.wait_for("attached", 1);
        job.signal(signal);
        client.finish().exits(code);
    }
}

#[test]
fn the_files_of_a_job_of_the_first_release_still_open() {
    let job = Detached::new();
    let directory = job.state.path().join("rcx/jobs").join(&job.name);
    fs::create_dir_all(&directory).unwrap();
    for (name, text) in [("stdout", "1\n2\n"), ("stderr", "rcx: failed\n"), ("exit-code", "3\n")] {
        fs::write(directory.join(name), text).unwrap();
    }
    let logs = job.ask("logs -f").finish().exits(3);
    assert_eq!((&*logs.stdout, &*logs.stderr), ("1\n2\n", "rcx: failed\n"));
    assert_eq!(job.logs("--tail 2"), "2\nrcx: failed\n");
    job.ask("logs --ranks 0").finish().exits(2).says("earlier rcx");
    job.ask("wait").finish().exits(3);
}

#[test]
fn output_for_which_the_disk_never_has_room_is_kept_elsewhere() {
    let (job, spare) = (Detached::new(), scratch());
    let script = r#"mount -t tmpfs -o size=1m small $2; export XDG_STATE_HOME=$2
        $0 logs --follow $($0 run -n 1 --detach --name $1 seq 4000000) | cksum; seq 4000000 | cksum
        $0 logs $1 --tail 1"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, RCX, &job.name]).arg(job.state.path());
    let printed = command.env("TMPDIR", spare.path()).finish().success().stdout;
    let lines: Vec<&str> = printed.lines().collect();
    assert_eq!((lines[0], lines[2]), (lines[1], "4000000"));

    let script = r#"mount -t tmpfs -o size=1m small $2; export XDG_STATE_HOME=$2 TMPDIR=$2
        $0 logs --follow $($0 run -n 1 --detach --name $1 seq 400000) >/dev/null"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, RCX, &job.name]).arg(job.state.path());
    command.finish().success().says("the end of the job's stdout is missing");
}

#[test]
fn attach_types_to_the_rank_of_stdin_and_leaving_does_not_end_its_input() {
    let line = "while read it; do echo $RANK got $it; done; echo $RANK ended";
    let job = Detached::start("-n 2 --stdin 1", &["sh", "-c", line]);
    job.ask("attach --rank 2").finish().exits(2).says("0 to 1");
    let mut first = job.ask("attach").start_with(Stdio::piped());
    type_into(&mut first, "one\n");
    first.wait_for("1 got one", 1);
    drop(first);

    let mut second = job.ask("attach --rank 1").start_with(Stdio::piped());
    type_into(&mut second, "two\n");
    second.child.stdin.take();
    let shown = second.finish().success().stdout;
    assert!(shown.contains("1 got two\n") && !shown.contains("one"), "{shown}");
    assert_eq!(job.logs("--ranks 1"), "1 got one\n1 got two\n1 ended\n");
}

#[test]
fn limits_stand_still_while_someone_is_attached_but_the_timeout_does_not() {
    let program = program("misbehave");
    let late = "until [ -e go ]; do sleep 0.02; done; exec $0 hang 1";
    let command = ["sh", "-c", late, program.to_str().unwrap()];
    let job = Detached::start("-n 2 --stall-timeout 1s", &command);
    let client = job.ask("attach").start();
    client.wait_for("attached", 1);
    fs::write(job.state.path().join("go"), "").unwrap();
    client.wait_for("ready", 2);
    let age = || {
        let status = job.ask("status --json").finish().stdout;
        serde_json::from_str::<serde_json::Value>(&status).unwrap()["jobs"][0]["seconds"].as_f64()
    };
    let start = age().unwrap();
    wait_until("three limits have passed", || age().expect("the job runs") > start + 3.0);
    drop(client);
    job.ask("logs -f").finish().exits(124).says("--stall-timeout");

    let job = Detached::start("-n 1 --timeout 6s --silence-timeout 4s", &["sleep", "100"]);
    job.ask("attach").finish().exits(124).says("--timeout");
}
