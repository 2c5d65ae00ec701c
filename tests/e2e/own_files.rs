//! rcx destroys nothing that the user or a job wrote.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Cluster, RCX, Run, rcx, scratch};

fn run_in(folder: &Path, flags: &str) -> Command {
    let mut command = rcx();
    command.current_dir(folder).arg("run").args(flags.split(' '));
    command
}

#[test]
fn what_a_copied_script_saves_beside_itself_is_kept_and_named() {
    let cluster = Cluster::up(1);
    let script = r#"[ -z "$1" ] || { cd "${0%/*}"; mkdir out; echo weights >out/model; }"#;
    cluster.sh(0, &format!("cd; echo '{script}' >train; chmod +x train"));
    let run = |argument: &str| {
        let line = "cd; exec \"$0\" run -H host1:1 ./train $1";
        cluster.on(0, "sh").args(["-c", line, RCX, argument]).finish().success().stderr
    };
    let left = || cluster.sh(1, "find ~/.cache -path '*/job-*' ! -type d");
    assert_eq!(run("") + &left(), "");

    let note = run("save");
    let (_, place) = note.trim().split_once("is on host1, in ").expect(&note);
    assert_eq!(left(), format!("{place}/model\n"));

    // An agent prunes the cache when its own installation is old.
    cluster.sh(1, "touch -d '2 months ago' ~/.cache/rcx/*");
    run("");
    assert_eq!(cluster.sh(1, &format!("cat {place}/model")), "weights\n");
}

#[test]
fn a_log_directory_keeps_each_jobs_files_apart() {
    let folder = scratch();
    let read = |name: &str| fs::read_to_string(folder.path().join("logs").join(name)).ok();
    let run = |flags: &str, line: &str| {
        run_in(folder.path(), flags).args(["--log-dir", "logs", "sh", "-c", line]).start()
    };
    run("-n 2 --restarts 1 --keep-going", "echo $RCX_ATTEMPT; exit 1").finish().exits(1);
    fs::write(folder.path().join("logs/notes"), "mine").unwrap();
    run("-n 1", "echo second").finish().success().says("logs are now in logs/earlier-1");
    assert_eq!(read("earlier-1/rank-1.out").unwrap(), "0\n");
    assert_eq!(read("earlier-1/attempt-1/rank-0.out").unwrap(), "1\n");
    assert_eq!(
        ["rank-1.out", "report-1.json", "attempt-1/rank-0.out"].map(read),
        [None, None, None]
    );

    let running = run("-n 1", "echo third; exec sleep 100");
    running.wait_for("third", 1);
    run("-n 1", "true").finish().exits(2).says("a running job keeps its logs in logs");
    assert_eq!(read("earlier-2/rank-0.out").unwrap(), "second\n");
    assert_eq!(read("notes").unwrap(), "mine");
}

#[test]
fn an_output_flag_replaces_only_its_own_kind_of_file() {
    let folder = scratch();
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    let run = |line: &str| rcx().current_dir(&folder).args(line.split(' ')).finish();
    fs::write(folder.path().join("train.py"), "work").unwrap();
    let show = "algo show bundled/cpu-2x2/allreduce-hierarchical.xml --svg";
    for line in ["run --trace train.py data", "health --html train.py", &format!("{show} train.py")]
    {
        run(line).exits(2).says("would overwrite train.py");
    }
    assert_eq!(read("train.py"), "work");
    for _ in 0..2 {
        run(&format!("{show} drawing")).success();
    }

    run("run -n 1 --trace trace true").success();
    let empty = read("trace");
    fs::write(folder.path().join("trace"), format!("{empty} ")).unwrap();
    run("run -n 1 --trace trace ./absent").exits(127);
    assert_eq!(read("trace"), format!("{empty} "));
    run("run -n 1 --trace trace true").success();
    assert_eq!(read("trace"), empty);
}

#[test]
fn a_save_in_the_background_gets_the_grace_and_what_is_ended_is_named() {
    let folder = scratch();
    let run =
        |flags: &str, line: &str| run_in(folder.path(), flags).args(["sh", "-c", line]).start();
    let saving = run("-n 1", "for pause in 0.5 3; do sleep $pause; echo $pause; done >model &");
    let idle = run("-n 1 --grace 500s", "sleep 600 | cat & ssh-agent -a socket");
    let endless = run("-n 1 --grace 2s", "while :; do sleep 0.1; done &");
    assert!(!saving.finish().success().stderr.contains("ended"));
    assert_eq!(fs::read_to_string(folder.path().join("model")).unwrap(), "0.5\n3\n");
    idle.finish().success().says("ended what the ranks left running").says("sleep (pid ");
    endless.finish().success().says("what the ranks left running").says("sh (pid ");
}

#[test]
fn a_save_in_the_background_may_block_or_sleep_for_all_of_the_grace() {
    let folder = scratch();
    nix::unistd::mkfifo(&folder.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let open = |name: &str| {
        fs::File::options().read(true).append(true).create(true).open(folder.path().join(name))
    };
    let (lock, mut pipe) = (open("lock").unwrap(), open("pipe").unwrap());
    lock.lock().unwrap();
    let waits = ["flock lock true", "head -n1 pipe", "sleep 25 & echo $! >sleeper; wait"];
    let jobs = waits.map(|wait| {
        let line = format!("({wait}; echo saved >>model) &");
        run_in(folder.path(), "-n 1 --grace 60s sh -c").arg(line).start()
    });
    jobs.iter().for_each(|job| job.wait_for("waiting up to", 1));
    drop(lock);
    std::io::Write::write_all(&mut pipe, b"\n").unwrap();
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    let sleeper = nix::unistd::Pid::from_raw(read("sleeper").trim().parse().unwrap());
    nix::sys::signal::kill(sleeper, nix::sys::signal::SIGTERM).unwrap();
    jobs.into_iter().for_each(|job| assert!(!job.finish().success().stderr.contains("ended")));
    assert_eq!(read("model"), "saved\n".repeat(3));
}

#[test]
fn a_programs_own_report_in_the_log_directory_is_neither_replaced_nor_moved() {
    let folder = scratch();
    let read = |name: &str| fs::read_to_string(folder.path().join(name)).unwrap();
    fs::write(folder.path().join("report-2024.json"), "input").unwrap();
    for line in ["echo scores >report.json", "cat report-2024.json report.json"] {
        let job = run_in(folder.path(), "-n 1 --log-dir . sh -c").arg(line).finish();
        job.success().says("the report is in ./rcx-report.json");
    }
    assert_eq!(read("rank-0.out"), "inputscores\n");
    assert!(read("earlier-1/rcx-report.json").contains("\"exit_code\": 0"));
}

#[test]
fn what_a_job_saved_is_named_even_if_its_agent_is_killed() {
    let cluster = Cluster::up(1);
    let script = r#"echo weights >"${0%/*}/model"; reaper=$(ps -o ppid= $PPID)
        [ -z "$1" ] || kill -STOP $reaper; kill -KILL $PPID ${1:+$reaper}; exec sleep 100"#;
    cluster.sh(0, &format!("cd; echo '{script}' >train; chmod +x train"));
    for argument in ["", "with-its-reaper"] {
        let line = "cd; exec \"$0\" run -H host1:1 ./train $1";
        let job = cluster.on(0, "sh").args(["-c", line, RCX, argument]).finish();
        job.exits(125).says("beside its copied program is on host1, in /");
    }
}

#[test]
fn a_trace_may_lie_in_a_new_log_directory_and_gives_way_to_the_jobs_own_file() {
    let folder = scratch();
    let mut job = run_in(folder.path(), "-n 1 --log-dir new --trace new/t sh -c");
    job.arg("echo results >new/t").finish().success().says("another program has written to it");
    assert_eq!(fs::read_to_string(folder.path().join("new/t")).unwrap(), "results\n");
}

#[test]
fn a_copied_script_finds_its_checkpoint_after_a_restart_and_keeps_it_private() {
    let cluster = Cluster::up(1);
    let script = r#"cd "${0%/*}"; echo $RCX_ATTEMPT >>steps; [ $RCX_ATTEMPT = 2 ] && stat -c %a steps && cat steps"#;
    cluster.sh(0, &format!("cd; echo '{script}' >train; chmod +x train"));
    let line = "cd; umask 077; exec \"$0\" run -H host1:1 --restarts 2 ./train";
    let job = cluster.on(0, "sh").args(["-c", line, RCX]).finish().success();
    assert_eq!(job.stdout, "600\n0\n1\n2\n");
}
