//! `--sync` and `--fetch` between SSH hosts. `launcher/files/tests.rs` has the rules for single files.

use std::process::Command;

use crate::support::{Cluster, RCX, Run, wait_until};

/// Runs a shell line in the head's ~/job, where `rcx` is the command under test.
fn in_job(cluster: &Cluster, line: &str) -> Command {
    let mut shell = cluster.on(0, "bash");
    let start = "mkdir -p ~/job; cd ~/job; PATH=/usr/bin:/bin; unset PYTHONDONTWRITEBYTECODE; rcx() { \"$0\" \"$@\"; }";
    shell.args(["-ec", &format!("{start}\n{line}"), RCX]);
    shell
}

fn python_project(cluster: &Cluster) {
    let files = "echo 'import model; print(model.N)' >train.py; echo 'N = 1' >model.py";
    in_job(cluster, files).finish().success();
}

#[test]
fn edit_run_edit_sends_only_changes_and_keeps_checkpoints() {
    let cluster = Cluster::up(2);
    python_project(&cluster);
    let run = |line: &str| {
        in_job(&cluster, &format!("{line}\nrcx run -H host1:1,host2:1 --sync train.py")).finish()
    };
    let first =
        run("echo secret >.env; echo .env >.gitignore; echo old >old; ln -s old link").success();
    assert_eq!(first.says("synced 8 files").stdout, "1\n1\n");
    cluster.sh(1, "cd ~/job; test ! -e .env; test $(readlink link) = old; echo weights >model.pt");
    assert_eq!(run("").success().stderr, "");
    // The same size and time, by which Python would trust its bytecode.
    let edit = "echo 'N = 2' >new; touch -r model.py new; mv new model.py; rm old link";
    assert_eq!(run(edit).success().says("synced 2 files (12 B), and removed 4").stdout, "2\n2\n");
    assert_eq!(
        cluster.sh(1, "cd ~/job; cat model.pt; LC_ALL=C ls"),
        "weights\n__pycache__\nmodel.pt\nmodel.py\ntrain.py\n"
    );
    run("echo mine >model.pt").exits(125).says("host1 has its own version of model.pt");
    run("rm model.pt; ln -s loop loop").exits(125).says("loop: it is a link that loops");
    in_job(&cluster, "cd; rcx run --sync true").finish().exits(2).says("would copy all of");
    assert_eq!(cluster.sh(0, "find ~/job -name '.rcx*'"), "");
}

#[test]
fn staging_a_python_project_twice_works_and_sync_can_take_over() {
    let cluster = Cluster::up(1);
    python_project(&cluster);
    for (number, flags) in [(1, "--stage ."), (2, "--stage ."), (3, "--sync")] {
        let line = format!(
            "echo 'N = {number}' >model.py; touch -d 2020-01-01 model.py; rm -rf __pycache__
             python3 train.py; rcx run -H host1:1 {flags} train.py"
        );
        assert_eq!(
            in_job(&cluster, &line).finish().success().stdout,
            format!("{number}\n{number}\n")
        );
    }
}

#[test]
fn a_new_script_does_not_run_with_old_modules() {
    let cluster = Cluster::up(1);
    python_project(&cluster);
    let run =
        |line: &str| in_job(&cluster, &format!("{line}\nrcx run -H host1:1 train.py")).finish();
    in_job(&cluster, "echo 1 >unrelated.py; rcx run -H host1:1 --stage . true").finish().success();
    run("echo 2 >unrelated.py; echo '# edited' >>train.py").success().says("train.py differs");
    let refused = run("echo 'N = 2' >model.py").exits(125).says("that host's version of model.py");
    assert_eq!(refused.says("--sync").stdout, "");
    run("sed -i 2d train.py").exits(125).says("that host's version of model.py");
    let named = run("echo 'N = 1' >model.py; echo '# unrelated' >>train.py").success();
    named.says("host1 may import another version of unrelated.py");
    let package = "rm model.py; mkdir model; echo 'N = 3' >model/__init__.py";
    run(package).exits(125).says("that host's version of model/__init__.py");
}

/// Fails in its first attempt, once `go` exists.
fn failing_once(go: &std::path::Path) -> String {
    format!(
        "echo 'N = 1' >model.py; cat >train.py <<END
import model, os, time
print('script 1 model', model.N)
while not os.path.exists('{}'): time.sleep(0.05)
exit(os.environ['RCX_ATTEMPT'] == '0')
END",
        go.display()
    )
}

#[test]
fn edits_during_a_job_neither_end_its_restarts_nor_mix_old_and_new_code() {
    let cluster = Cluster::up(1);
    let (go, shared) = (cluster.shared().join("go"), cluster.shared().display().to_string());
    let head = "--detach --head host1";
    for (folder, flags, second) in [
        (&*shared, "", "script 22 model 22"),
        (&shared, head, "script 22 model 22"),
        (&shared, &format!("{head} --sync"), "script 22 model 22"),
        ("~/job", "", "script 1 model 1"),
    ] {
        let run = format!("rcx run -H host1:1 --restarts 1 {flags} train.py");
        let run = if flags.is_empty() { run } else { format!("rcx logs --follow $({run})") };
        cluster.sh(1, "mkdir -p ~/job; echo 'N = 1' >~/job/model.py");
        let job = in_job(&cluster, &format!("cd {folder}; {}\n{run}", failing_once(&go))).start();
        job.wait_for("model 1\n", 1);
        let edit = "sed -i 's/script 1/script 22/' train.py; echo 'N = 22' >model.py";
        cluster.sh(0, &format!("cd {folder}; {edit}; touch {}", go.display()));
        assert_eq!(
            job.finish().success().stdout,
            format!("script 1 model 1\n{second}\n"),
            "{flags}"
        );
        std::fs::remove_file(&go).unwrap();
    }
}

#[test]
fn a_restart_runs_one_version_on_all_hosts_or_none() {
    let cluster = Cluster::up(2);
    let go = cluster.shared().join("go");
    let run = |hosts: &str, edit: &str| {
        // host1 has the script, and host2 gets a copy.
        let line = format!(
            "{}\nrcx run -H host1:1,host2:1 --stage model.py true; rcx run -H host1:1 --stage train.py true
             rcx run -H {hosts} --restarts 1 train.py",
            failing_once(&go)
        );
        let job = in_job(&cluster, &line).start();
        job.wait_for("model 1\n", 2);
        cluster.sh(0, &format!("cd ~/job; {edit}; touch {}", go.display()));
        let job = job.finish();
        std::fs::remove_file(&go).unwrap();
        job
    };
    let edited = run("host1:1,host2:1", "sed -i 's/script 1/script 22/' train.py").success();
    assert_eq!(edited.stdout, "script 1 model 1\n".repeat(2) + &"script 22 model 1\n".repeat(2));
    let mixed = run("localhost:1,host1:1", "echo 'N = 22' >model.py").exits(125);
    assert_eq!(mixed.says("has edits to model.py that host1 lacks").stdout.lines().count(), 2);
}

#[test]
fn a_spare_with_old_code_does_not_take_the_job_over() {
    let cluster = Cluster::up(3);
    let script = "import model, os, socket
if socket.gethostname() == 'host1': os.kill(os.getppid(), 9)
if os.environ['RCX_ATTEMPT'] == '0' or socket.gethostname() == 'host1': __import__('time').sleep(999)
print(socket.gethostname(), model.N)";
    python_project(&cluster);
    std::fs::write(cluster.home(0).join("job/train.py"), script).unwrap();
    in_job(&cluster, "rcx run -H host[1-3]:1 --stage . true").finish().success();
    cluster.sh(3, "echo 'N = 0' >~/job/model.py");
    let run = |flags: &str| {
        in_job(&cluster, &format!("rcx run --per-host 1 {flags} python3 train.py")).finish()
    };
    let elastic = run("-H host[1-3] --nnodes 1:2 --restarts 3").success();
    let printed = elastic.says("on host3 is not the same as on host2").stdout;
    assert!(!printed.is_empty() && printed.lines().all(|it| it == "host2 1"), "{printed}");
    let alone = run("-H host1,host3 --nnodes 1 --restarts 2").exits(125);
    assert_eq!(alone.says("host3 would go on with another version of model.py").stdout, "");
}

#[test]
fn a_job_in_a_copy_fetches_its_own_results() {
    let cluster = Cluster::up(1);
    let run = "rcx run -H host1:1 --sync";
    let script =
        "mkdir out; echo first | tee model out/model; until [ -e ~/go ]; do sleep 0.05; done";
    let first = in_job(&cluster, &format!("{run} sh -c '{script}'")).start();
    first.wait_for("first\n", 1);
    let line = format!(
        "{run} --fetch model --fetch out sh -c 'echo second | tee model >out/model'; grep -r . | sort"
    );
    let second = in_job(&cluster, &line).finish().success();
    assert_eq!(second.stdout, "model:second\nout/model:second\n");
    cluster.sh(1, "touch ~/go");
    first.finish().success();
}

#[test]
fn a_head_neither_passes_on_nor_deletes_what_the_user_has_since_excluded() {
    let cluster = Cluster::up(2);
    let run = |hosts| format!("rcx wait $(rcx run -H {hosts} --sync --detach --head host1 true)");
    let line = format!(
        "echo secret >token; {}; echo token >.rcxignore; {}",
        run("host1:1"),
        run("host1:1,host2:1")
    );
    in_job(&cluster, &line).finish().success();
    cluster.sh(1, "test -e ~/job/token");
    cluster.sh(2, "test -e ~/job/.rcxignore; test ! -e ~/job/token");
}

#[test]
fn a_job_file_syncs_its_own_project_from_wherever_it_is_named() {
    let cluster = Cluster::up(1);
    python_project(&cluster);
    let file =
        "{hosts: host1:1, sync: true, fetch: out, command: [sh, -c, \"python3 train.py >out\"]}";
    let start = format!(
        "echo '{file}' >job.yaml; echo out >.rcxignore; mkdir notes ../other; touch ../other/private"
    );
    in_job(&cluster, &start).finish().success();
    for (number, folder, path) in
        [(1, "notes", ".."), (22, "../other", "../job"), (333, "..", "job")]
    {
        let line = format!(
            "echo 'N = {number}' >model.py; (cd {folder}; rcx run {path}/job.yaml); cat out"
        );
        assert_eq!(in_job(&cluster, &line).finish().success().stdout, format!("{number}\n"));
    }
    assert_eq!(cluster.sh(1, "find ~ -name private -o -name other"), "");
}

#[test]
fn code_that_sync_does_not_send_is_compared() {
    let cluster = Cluster::up(1);
    python_project(&cluster);
    let run = |line: &str| in_job(&cluster, line).finish();
    run("git init -q; echo private >.git/info/exclude; touch private; rcx run -H host1:1 --sync true").success();
    cluster.sh(1, "test ! -e ~/job/private; echo 'N = 1' >~/outside.py");
    let excluded = "echo model.py >.rcxignore; echo 'N = 2' >model.py";
    let linked = "rm .rcxignore; mv model.py ../outside.py; ln -s ../outside.py model.py";
    for edit in [excluded, linked] {
        let refused = run(&format!("{edit}; rcx run -H host1:1 --sync train.py")).exits(125);
        refused.says("version of model.py").says("--sync does not send it");
        run("rcx run -H host1:1 --sync python3 train.py").success().says("model.py than yours");
    }
}

#[test]
fn an_environment_that_the_command_names_is_synced_too() {
    let cluster = Cluster::up(1);
    in_job(&cluster, "python3 -m venv --without-pip .venv; echo .venv >.gitignore")
        .finish()
        .success();
    for number in [1, 22] {
        let line = format!(
            "echo 'print({number})' >$(echo .venv/lib/*/site-packages)/library.py
             rcx run -H host1:1 --sync .venv/bin/python -c 'import library'"
        );
        assert_eq!(in_job(&cluster, &line).finish().success().stdout, format!("{number}\n"));
    }
}

#[test]
fn a_restart_keeps_what_the_job_wrote_over_staged_files_and_gives_no_host_a_newer_version() {
    let cluster = Cluster::up(2);
    let line = "mkdir in; echo old | tee in/last >in/data
        rcx run -H host1:1 --stage in --restarts 1 --on-failure 'echo edited >in/data' \
            sh -c 'cat in/*; echo saved >in/last; [ $RCX_ATTEMPT = 1 ]'";
    assert_eq!(in_job(&cluster, line).finish().success().stdout, "old\nold\nold\nsaved\n");
    let line = "echo old >data
        rcx run -H host1,host2 -n 1 --stage data --restarts 2 --on-failure 'echo new >data' \
            sh -c '[ $(hostname) = host2 ] || kill -KILL $PPID'";
    in_job(&cluster, line)
        .finish()
        .exits(125)
        .says("data to host2: it has changed since the launch");
}

#[test]
fn a_fetch_that_comes_after_a_later_job_leaves_that_ones_files() {
    let cluster = Cluster::up(1);
    let run = "rcx run -H host1:1 --sync";
    let line = format!(
        "{run} --fetch out --detach --head host1 --name job sh -c 'mkdir out; echo first | tee out/a >out/b'"
    );
    in_job(&cluster, &line).finish().success();
    wait_until("it has ended", || {
        in_job(&cluster, "rcx status job").finish().stdout.contains("code 0")
    });
    let line = format!("{run} sh -c 'sleep 0.1; echo second >out/b'; rcx wait job; grep -r . out");
    let waited = in_job(&cluster, &line).finish().success();
    assert_eq!(waited.says("a later job has written").stdout, "out/a:first\n");
}

#[test]
fn output_on_this_machine_and_a_host_ends_neither_restarts_nor_later_jobs() {
    let cluster = Cluster::up(1);
    let script = "echo $RANK $$ >>train.log; [ $RCX_ATTEMPT = 1 ]";
    let run =
        format!("rcx run -H localhost:1,host1:1 --sync --keep-going --restarts 1 sh -c '{script}'");
    in_job(&cluster, &format!("{run}; {run}")).finish().success().says("stays as it is: train.log");
    assert_eq!(cluster.sh(1, "cut -c1 ~/job/train.log"), "1\n".repeat(4));
}

#[test]
fn a_spare_replaces_a_host_whose_disk_is_full() {
    let cluster = Cluster::up(2);
    cluster.sh(1, "mkdir ~/job; mount -t tmpfs -o size=1m none ~/job");
    for copy in ["--sync", "--stage big"] {
        let line = format!(
            "head -c 2M /dev/zero >big; rcx run -n 1 -H host1,host2 {copy} --restarts 1 hostname"
        );
        assert_eq!(
            in_job(&cluster, &line).finish().success().says("No space left").stdout,
            "host2\n"
        );
    }
}

#[test]
fn a_job_says_that_it_waits_for_anothers_update() {
    let cluster = Cluster::up(1);
    in_job(&cluster, "rcx run -H host1:1 --sync true").finish().success();
    let lock = std::fs::File::open(cluster.home(1).join("job/.rcx-sync/writing")).unwrap();
    lock.lock().unwrap();
    let job = in_job(&cluster, "rcx run -H host1:1 --sync true 2>&1").start();
    job.wait_for("waiting for another job", 1);
    lock.unlock().unwrap();
    job.finish().success();
}

#[test]
fn a_head_is_no_spare_for_programs_that_have_their_own_hosts() {
    let cluster = Cluster::up(2);
    let line = "echo 'programs: [{command: [sh, -c, \"hostname; [ $RCX_ATTEMPT = 1 ] || kill -9 $PPID\"], hosts: host2}]' >job.yaml
        rcx logs --follow $(rcx run --detach --head host1 --restarts 1 job.yaml)";
    assert_eq!(in_job(&cluster, line).finish().success().stdout.lines().last(), Some("host2"));
}

#[test]
fn a_running_job_keeps_its_code_on_hosts_that_share_a_directory_with_each_other() {
    let cluster = Cluster::up(2);
    let place = cluster.shared().join("mirror");
    let start = |line: &str| {
        let run = format!("rcx run -H host1:1,host2:1 --sync --wdir {} sh job.sh", place.display());
        in_job(&cluster, &format!("{line} {run}")).start()
    };
    let script = "echo up; until [ -e ${GO:-.} ]; do sleep 0.05; done; cat version; cp version saved-$(cat version)-$RANK";
    let first = start(&format!("echo '{script}' >job.sh; echo one >version; GO=../go"));
    first.wait_for("up\n", 2);
    let second =
        start("echo two >version;").finish().success().says("synced 1 file (").says("uses a copy");
    assert_eq!(second.sorted_lines(), ["two", "two", "up", "up"]);
    std::fs::write(cluster.shared().join("go"), "").unwrap();
    assert_eq!(first.finish().success().sorted_lines(), ["one", "one", "up", "up"]);
    let third = start("echo 'cat saved*' >job.sh;").finish().success();
    assert_eq!(third.sorted_lines().concat(), "one".repeat(4) + &"two".repeat(4));
    assert_eq!(cluster.sh(1, "ls -A"), "go\nmirror\n");
}

#[test]
fn hosts_that_share_this_directory_get_no_copy() {
    let cluster = Cluster::up(1);
    let mut job = cluster.rcx();
    job.args("run -H localhost:1,host1:1 --sync --fetch out sh -c".split(' '));
    assert_eq!(job.arg("mkdir -p out; echo $RANK >out/$RANK").finish().success().stderr, "");
    assert_eq!(cluster.sh(0, "find . -type f | sort"), "./out/0\n./out/1\n");
}

#[test]
fn a_spare_gets_the_code_that_the_job_started_with() {
    let cluster = Cluster::up(2);
    let go = cluster.shared().join("go");
    let script = format!(
        "[ $(hostname) = host1 ] || exec cat version /proc/sys/kernel/hostname
         echo up; until [ -e {} ]; do sleep 0.05; done; kill -KILL $PPID",
        go.display()
    );
    let line = format!(
        "echo '{script}' >job.sh; echo one >version; rcx run -n 1 -H host1,host2 --sync --restarts 2 sh job.sh"
    );
    let job = in_job(&cluster, &line).start();
    job.wait_for("up\n", 1);
    cluster.sh(0, "cd ~/job; echo two >version; rm job.sh");
    std::fs::write(go, "").unwrap();
    // A host with its own directory is replaced only when it is lost again.
    let job = job.finish().success().says("what the ranks on host1 saved in");
    // The agent may be killed before it has sent the second "up".
    assert_eq!(job.stdout.trim_start_matches("up\n"), "one\nhost2\n");
}

#[test]
fn a_host_that_passes_its_checks_keeps_its_ranks_if_only_it_has_their_checkpoints() {
    let cluster = Cluster::up(2);
    let script =
        "[ $RANK = 0 ] || exit 0; echo $(hostname) >>ckpt; [ $RCX_ATTEMPT = 3 ] && cat ckpt";
    for flags in ["--per-host 1 --nnodes 1:2", "-n 1"] {
        let line = format!("rcx run -H host1,host2 {flags} --sync --restarts 3 sh -c '{script}'");
        let job = in_job(&cluster, &line).finish().success().says("host1, which stays");
        assert_eq!(job.stdout, "host1\n".repeat(4));
        assert_eq!(cluster.sh(1, "cd ~/job; rm ckpt; ls -A"), ".rcx-sync\n");
    }
    let line = "rcx run -H host1,host2 -n 1 --sync --restarts 5 sh -c '[ $(hostname) = host2 ]'";
    in_job(&cluster, line).finish().success().says("the new attempt will not find it");
}

#[test]
fn a_host_that_is_left_out_gets_warnings_and_does_not_fail_the_fetch() {
    let cluster = Cluster::up(2);
    let line = "rcx run -H host1,host2 --per-host 1 --nnodes 1:2 --restarts 1 --host-timeout 4s --grace 1s \
                --sync --fetch out sh -c '[ $RCX_ATTEMPT = 0 ] || exec touch out; echo up; sleep 100'";
    let job = in_job(&cluster, line).start();
    job.wait_for("up\n", 2);
    cluster.cut(1);
    let job = job.finish().success().says("the new attempt will not find it");
    job.says("host1, which had no rank in the last attempt").says("fetched 1 file");
}

#[test]
fn fetched_results_are_not_sent_back() {
    let cluster = Cluster::up(3);
    let run = |flags: &str, script: &str| {
        let line = format!("touch a.py; rcx run -H host1:1,host2:1 {flags} sh -c '{script}'");
        in_job(&cluster, &line).finish().success()
    };
    run(
        "--sync --fetch ckpt",
        "[ $RANK = 1 ] || { mkdir -p ckpt/1; echo 1 | tee ckpt/1/m >ckpt/last; }",
    );
    cluster.sh(1, "cd ~/job; rm -r ckpt/1; echo 22 >ckpt/last");
    assert_eq!(run("--sync --fetch ckpt", "ls ckpt || true").stdout, "last\n");
    assert_eq!(cluster.sh(0, "cd ~/job; cat ckpt/last*"), "22\n");
    let new = |line: &str| in_job(&cluster, &format!("rcx run -H host3:1 --sync {line}")).finish();
    new("true").success().says("does not get what --fetch brought here: ckpt/1/m, ckpt/last");
    assert_eq!(new("--stage ckpt cat ckpt/last").success().stdout, "22\n");
    cluster.sh(0, "echo mine >~/job/ckpt/1/m");
    assert_eq!(run("--sync", "cat ckpt/1/m").stdout, "mine\nmine\n");
    new("--fetch 'out/r*' true").exits(2).says("patterns are not supported");
}

#[test]
fn a_head_logs_to_one_place_whether_or_not_it_has_a_mirror_yet() {
    let cluster = Cluster::up(1);
    for _ in 0..2 {
        let line = "rcx wait $(rcx run --detach --head host1 --sync --log-dir logs true)";
        in_job(&cluster, line).finish().success();
        cluster.sh(1, "rm ~/logs/report.json; test ! -e ~/job/logs");
    }
}

#[test]
fn a_head_in_the_cluster_passes_the_project_on() {
    let cluster = Cluster::up(2);
    python_project(&cluster);
    for number in [1, 22] {
        let line = format!(
            "echo 'N = {number}' >model.py
             name=$(rcx run -H host1:1,host2:1 --sync --detach --head host1 train.py); rcx wait $name; rcx logs $name"
        );
        assert_eq!(
            in_job(&cluster, &line).finish().success().stdout,
            format!("{number}\n{number}\n")
        );
    }
}

#[test]
fn waiting_for_a_job_under_a_head_fetches_from_the_hosts_that_ran_it() {
    let cluster = Cluster::up(3);
    cluster.sh(3, "mkdir -p ~/job/out; touch ~/job/out/spares");
    let line = "rcx run -n 2 -H host[1-3]:1 --sync --fetch out --detach --head host1 --name job --keep-going \
                sh -c 'mkdir out; hostname >out/$RANK; exit 3'";
    in_job(&cluster, line).finish().success();
    wait_until("it has ended", || {
        in_job(&cluster, "rcx status job").finish().stdout.contains("code 3")
    });
    cluster.sh(0, "mkdir ~/job/out; mount -t tmpfs -o ro none ~/job/out");
    in_job(&cluster, "cd; rcx wait job").finish().exits(3).says("`rcx wait job` tries again");
    cluster.sh(0, "umount ~/job/out");
    in_job(&cluster, "cd; rcx wait job").finish().exits(3).says("fetched 2 files");
    assert_eq!(cluster.sh(0, "cd ~/job/out; cat *; ls; rm *"), "host1\nhost2\n0\n1\n");
    assert_eq!(in_job(&cluster, "rcx wait job; ls out").finish().exits(3).stderr, "");
}

#[test]
fn hosts_do_not_run_different_versions_of_their_own_code() {
    let cluster = Cluster::up(2);
    python_project(&cluster);
    let run = |line: &str| in_job(&cluster, &format!("rcx run -H host1:1,host2:1 {line}")).finish();
    run("--stage . true").success();
    cluster.sh(2, "cd ~/job; echo 'N = 22' >model.py; touch unrelated.py");
    for line in ["python3 -u train.py", "env python3 -m train"] {
        let refused = run(line).exits(125).says("model.py on host2 is not the same as on host1");
        assert_eq!(refused.stdout, "");
    }
    let separate = run("-n 1 python3 train.py : -n 1 python3 train.py").success();
    assert_eq!(separate.sorted_lines(), ["1", "22"]);
    cluster.sh(1, "echo 'N = 22' >~/job/model.py");
    let same = run("python3 train.py").success().says("another version of model.py than yours");
    assert_eq!(same.stdout, "22\n22\n");
    cluster.sh(0, "cd ~/job; mkdir tool; echo 'import tool' >tool.py; touch tool/__init__.py");
    assert!(
        !run("--stage tool --stage tool.py python3 tool.py").success().stderr.contains("version")
    );
    cluster.sh(2, "cd ~/job; mkdir model; echo 'N = 3' >model/__init__.py");
    run("python3 train.py").exits(125).says("model/__init__.py on host2 is not the same");
}

#[test]
fn the_active_environment_goes_where_it_is_missing_also_to_another_path() {
    let cluster = Cluster::up(2);
    let setup = "python3 -m venv --without-pip ~/env; . ~/env/bin/activate; site=$(echo ~/env/lib/*/site-packages)";
    let files = "echo 'N = 1' >$site/library.py; mkdir src; echo 'N = 10' >src/editable.py; echo $PWD/src >$site/e.pth
        printf '#!%s\\nimport library, editable\\nprint(library.N + editable.N)\\n' ~/env/bin/python >~/env/bin/tool
        chmod +x ~/env/bin/tool";
    let run = |line: &str| in_job(&cluster, &format!("{setup}; {line}")).start();
    assert_eq!(
        run(&format!("{files}; rcx run -H host1:1 --sync tool")).finish().success().stdout,
        "11\n"
    );

    let running = run(
        "rcx run -H host1:1 --sync sh -c 'echo up; until [ -e ~/go ]; do sleep 0.05; done; tool'",
    );
    running.wait_for("up\n", 1);
    let edited = run(
        "echo 'N = 2' >$site/library.py; echo 'N = 20' >src/editable.py; rcx run -H host1:1 --sync tool",
    );
    assert_eq!(edited.finish().success().stdout, "22\n");
    cluster.sh(1, "touch ~/go");
    assert_eq!(running.finish().success().stdout, "up\n11\n");

    cluster.sh(2, "/usr/bin/python3 -m venv --without-pip ~/env");
    run("rcx run -H host2:1 --sync python -c 'import library'")
        .finish()
        .exits(1)
        .says("No module named");
}

#[test]
fn a_host_that_cannot_have_the_path_uses_its_home() {
    let cluster = Cluster::up(1);
    cluster.sh(1, "mkdir ~/job; mount -t tmpfs -o ro none ~/job");
    let line = "echo one >in; rcx run -H host1:1 --sync --fetch out cp $PWD/in out; cat out";
    let job = in_job(&cluster, line).finish().success();
    assert_eq!(job.says("/rcx-sync/run/cluster/home/job stands for it").stdout, "one\n");
    for path in ["out", "."] {
        let line = format!("rm out; rcx run -H host1:1 --fetch {path} true; cat out; ls -A");
        assert_eq!(in_job(&cluster, &line).finish().success().stdout, "one\nin\nout\n");
        cluster.sh(1, "umount ~/job || true; rm -rf ~/job");
    }
    let home = in_job(&cluster, "mkdir new; cd new; rcx run -H host1:1 --fetch . true").finish();
    home.exits(125).says("holds your keys and settings");
    assert_eq!(cluster.sh(0, "ls -A ~/job/new"), "");
}

#[test]
fn a_full_disk_on_either_side_is_named_and_costs_no_file() {
    let cluster = Cluster::up(1);
    let small = "mkdir -p ~/job/out; mount -t tmpfs -o size=1m none";
    cluster.sh(1, &format!("{small} ~/job"));
    let run = |line: &str| in_job(&cluster, line).finish();
    run("echo one >a; echo one >z; rcx run -H host1:1 --sync true").success();
    let full = run("echo two >a; head -c 2M /dev/zero >z; rcx run -H host1:1 --sync true");
    full.exits(125).says("host1 cannot take /run/cluster/home/job/z: No space left");
    assert_eq!(cluster.sh(1, "cd ~/job; cat a z; find . -size +100k"), "one\none\n");

    cluster.sh(1, "umount ~/job");
    cluster.sh(0, &format!("{small} ~/job/out"));
    let fetch = |line: &str| run(&format!("rcx run -H host1:1 --fetch out sh -c '{line}'"));
    fetch("echo one >out/model").success();
    fetch("head -c 2M /dev/zero >out/model; echo two >out/next")
        .exits(125)
        .says("out/model: No space left");
    assert_eq!(cluster.sh(0, "cd ~/job/out; ls -A; cat *"), "model\nnext\none\ntwo\n");
}

#[test]
fn fetching_keeps_every_version_and_replaces_only_what_it_brought() {
    let cluster = Cluster::up(2);
    let run = |text: &str, end: &str| {
        let script = format!(
            "mkdir -p out/deep; cd out; echo {text} | tee same mine edited >deep/$RANK
             echo {text}$RANK >differs; ln -sfn deep/0 link; head -c 1500000 /dev/zero >../big; {end}"
        );
        let flags = "-H host1:1,host2:1 --keep-going --sync --fetch out --fetch big --fetch absent";
        in_job(&cluster, &format!("rcx run {flags} sh -c '{script}'")).finish()
    };
    let results = || cluster.sh(0, "cd ~/job/out; grep -R . | sort | xargs");
    cluster.sh(
        0,
        "mkdir -p ~/job/out; cd ~/job; echo user >out/mine; printf 'mine*\\nedited*' >.rcxignore",
    );
    run("a", "exit 3").exits(3).says("nothing to fetch at absent").says("fetched 8 files");
    assert_eq!(
        results(),
        "deep/0:a deep/1:a differs.host1:a0 differs.host2:a1 edited:a link:a mine.host1:a mine:user same:a\n"
    );
    cluster.sh(0, "cd ~/job; echo user >out/edited; head -c 1500000 /dev/zero | cmp - big");
    run("b", "").success().says("you have other files of those names");
    assert_eq!(
        results(),
        "deep/0:b deep/1:b differs.host1:b0 differs.host2:b1 edited.host1:b edited:user link:b \
         mine.host1:b mine:user same:b\n"
    );
    // Results that are deleted here stay where the job wrote them.
    cluster.sh(0, "rm -r ~/job/out");
    let later = in_job(&cluster, "rcx run -H host1:1 --sync cat out/same out/deep/0").finish();
    assert_eq!(later.success().stdout, "b\nb\n");
    in_job(&cluster, "rcx run --fetch ../x true").finish().exits(2).says("leads out of its folder");
}

#[test]
fn results_come_back_after_a_limit_or_a_killed_agent() {
    let cluster = Cluster::up(1);
    let run = |flags: &str, end: &str| {
        let line = format!(
            "rcx run -H host1:1 --sync --fetch out {flags} sh -c 'echo $0 >out; {end}; sleep 100' $RANDOM"
        );
        let code = in_job(&cluster, &line).finish().says("fetched 1 file").code;
        assert_eq!(cluster.sh(0, "cat ~/job/out"), cluster.sh(1, "cat ~/job/out"));
        code
    };
    assert_eq!(run("", "kill -KILL $PPID"), 125);
    assert_eq!(run("--silence-timeout 2s", "echo saved"), 124);
}
