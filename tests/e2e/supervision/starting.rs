//! What ranks are started with, and what keeps them from starting.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::support::{Run, scratch};

#[test]
fn ranks_get_their_place_and_lose_an_outer_launchers() {
    let line = "echo $RCX_RANK/$RCX_SIZE $RCX_LOCAL_RANK/$RCX_LOCAL_SIZE $RANK/$WORLD_SIZE \
                $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $KEPT $GIVEN ${PMIX_RANK-no} ${SLURM_PROCID-no}";
    let outer =
        [("RANK", "9"), ("PMIX_RANK", "9"), ("SLURM_PROCID", "9"), ("MASTER_ADDR", "elsewhere")];
    let job = shell("-n 2 -x GIVEN=b", line).envs(outer).env("KEPT", "a").finish().success();
    let expected = ["0/2 0/2 0/2 0/2 127.0.0.1 a b no no", "1/2 1/2 1/2 1/2 127.0.0.1 a b no no"];
    assert_eq!(job.sorted_lines(), expected);
}

#[test]
fn ranks_are_pinned_as_the_dry_run_says() {
    let plan = run("-n 2 --bind core --dry-run --json false").finish().success().stdout;
    let plan: serde_json::Value = serde_json::from_str(&plan).unwrap();
    let line =
        "echo $RANK $(python3 -Sc 'import os; print(*sorted(os.sched_getaffinity(0)), sep=\",\")')";
    let job = shell("-n 2 --bind core", line).finish().success();
    let planned =
        |rank: usize| format!("{rank} {}", plan["ranks"][rank]["cpus"]).replace(['[', ']'], "");
    assert_eq!(job.sorted_lines(), [planned(0), planned(1)]);
    assert!(plan.get("algorithm_dir").is_some());
}

#[test]
fn ranks_start_with_no_signal_blocked_and_sigpipe_as_usual() {
    let line = "grep SigBlk /proc/self/status; yes | true; echo $PIPESTATUS";
    let job = shell("-n 1", line).finish().success();
    assert_eq!(job.stdout, "SigBlk:\t0000000000000000\n141\n");
}

#[test]
fn a_python_script_runs_with_python_in_the_given_directory() {
    let folder = scratch();
    fs::write(folder.path().join("train.py"), "import os, sys\nprint(os.getcwd(), sys.argv[1:])")
        .unwrap();
    let job =
        run("-n 1 --wdir").arg(folder.path()).args(["train.py", "-n", "a b"]).finish().success();
    assert_eq!(job.stdout, format!("{} ['-n', 'a b']\n", folder.path().display()));
}

#[test]
fn a_program_that_cannot_run_gets_one_message_and_leaves_no_process() {
    let folder = scratch();
    for (name, mode, text) in [
        ("plain", 0o644, ""),
        ("windows", 0o755, "#!/bin/sh\r\n"),
        ("orphan", 0o755, "#!/no/such\n"),
        ("foreign", 0o755, "\\177ELF\\0"),
        ("bare", 0o755, "echo $1"),
    ] {
        // A child writes it: another test's fork could inherit our descriptor and make it busy.
        Command::new("sh")
            .args(["-c", "printf \"$1\" > $0", name, text])
            .current_dir(&folder)
            .finish()
            .success();
        fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    let cases = [
        ("./absent", 127, "not found in"),
        ("absent", 127, "not found on the PATH"),
        ("plain", 127, "Write ./plain"),
        ("./plain", 126, "chmod +x ./plain"),
        ("./windows", 126, "Unix line endings"),
        ("./orphan", 126, "its interpreter, /no/such, is missing"),
        ("./foreign", 126, "no program for that host"),
        ("/", 126, "it is a directory"),
    ];
    for (name, code, remedy) in cases {
        let mut command = run("-n 8");
        let mark = Mark::on(&mut command);
        let job = command.arg(name).current_dir(&folder).finish().exits(code).says(remedy);
        assert_eq!(
            job.stderr.matches(&format!("cannot run {name} on ")).count(),
            1,
            "{}",
            job.stderr
        );
        assert_eq!(mark.processes(), []);
    }
    assert_eq!(run("-n 1 ./bare word").current_dir(&folder).finish().success().stdout, "word\n");
}

#[test]
fn a_malformed_algorithm_file_is_refused_before_any_host_is_reached() {
    let folder = scratch();
    fs::write(folder.path().join("bad.xml"), "<algo name='x' ngpus='2'><gpu").unwrap();
    // Reaching a host this way would fail with 125.
    let job = run("--hosts a,b --rsh false --algo-dir").arg(folder.path()).arg("true").finish();
    job.exits(2).says("bad.xml").says("rcx algo check");
}

#[test]
fn a_timeout_during_the_start_names_the_hosts_that_are_waited_for() {
    for (hosts, words) in
        [("slow", "slow has not"), ("h[1-6]", "h1, h2, h3, h4 and 2 more have not")]
    {
        let mut job = run(&format!("--hosts {hosts} --per-host 1 --timeout 100ms --rsh"));
        job.args(["sh -c 'exec sleep 100'", "true"]).finish().exits(124).says(words);
    }
}

#[test]
fn a_missing_directory_is_named() {
    run("-n 2 --wdir /no/such true")
        .finish()
        .exits(125)
        .says("cannot enter /no/such on ")
        .says("--wdir");
}

#[test]
fn jobs_that_run_together_get_different_ports_and_a_busy_one_is_refused() {
    let jobs = [(); 2].map(|()| shell("-n 1", "echo port $MASTER_PORT; exec sleep 100").start());
    jobs.iter().for_each(|job| job.wait_for("port ", 1));
    assert_ne!(jobs[0].stdout(), jobs[1].stdout());

    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = busy.local_addr().unwrap().port();
    run(&format!("-n 1 -x MASTER_PORT={port} true"))
        .finish()
        .exits(125)
        .says(&format!("port {port} on "));
}

#[test]
fn an_unknown_interface_is_refused_with_the_choices() {
    run("-n 2 --iface nosuch0 true").finish().exits(2).says("nosuch0").says("choose from");
}

#[test]
fn more_ranks_start_than_the_usual_limit_on_open_files_allows() {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -Sn 64; exec \"$0\" run -n 100 echo up", crate::support::RCX]);
    assert_eq!(command.finish().success().stdout, "up\n".repeat(100));
}

#[test]
fn a_hard_limit_on_open_files_is_named_whichever_process_meets_it() {
    let limited = |flags: &str| {
        let mut command = Command::new("prlimit");
        command.args(["--nofile=100", crate::support::RCX, "run"]).args(flags.split(' '));
        command
    };
    // Starting the ranks, meeting them, and reaching the hosts.
    limited("-n 40 sleep 100").finish().exits(125).says("ulimit -Hn");
    let job = limited("-n 22").arg(program("misbehave")).args(["none", "0"]).finish();
    assert!(job.code != 0 && job.stderr.contains("(ulimit -"), "{}", job.stderr);
    let mut hosts = limited("--hosts h[1-60] --rsh");
    hosts.args(["sh -c 'exec sleep 100'", "true"]).finish().exits(125).says("ulimit -Hn");
}

#[test]
fn every_algorithm_directory_in_a_variable_is_proven_and_shipped_apart() {
    let folder = scratch();
    for directory in ["a/same", "b/same", "bad"] {
        fs::create_dir_all(folder.path().join(directory)).unwrap();
    }
    fs::write(folder.path().join("bad/bad.xml"), "<algo").unwrap();
    let with = |name, value| {
        let line = "IFS=:; for it in $RCX_ALGO_DIR; do echo $it; done";
        shell("-n 1", line).env(name, value).current_dir(&folder).finish()
    };
    with("RCX_ALGO_DIR", "bad").exits(2).says("bad.xml");
    with("RCX_ALGO_DIR", "a/same:bad").exits(2).says("bad.xml");
    with("RCX_ALGO_DIR", "a/same:typo").exits(2).says("/typo, which RCX_ALGO_DIR names");
    with("MSCCL_ALGO_DIR", "bad").exits(2).says("bad.xml");
    with("MSCCL_ALGO_DIR", "typo").exits(2).says("/typo, which MSCCL_ALGO_DIR names");
    run("--algo-dir /no/such true").finish().exits(2).says("which --algo-dir names");

    let job = with("RCX_ALGO_DIR", "a/same::b/same").success();
    let [first, second] = job.sorted_lines()[..] else { panic!("{}", job.stdout) };
    assert!(first != second && first.contains("/job-"), "{}", job.stdout);
}

#[test]
fn an_earlier_jobs_report_does_not_speak_for_one_that_was_killed() {
    let logs = scratch();
    let flags = format!("-n 1 --log-dir {}", logs.path().display());
    shell(&flags, "true").finish().success();
    let job = shell(&flags, "echo up; exec sleep 100").start();
    job.wait_for("up", 1);
    job.signal(nix::sys::signal::SIGKILL);
    job.finish().exits(137);
    assert!(!logs.path().join("report.json").exists());
}
