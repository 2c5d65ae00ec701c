//! YAML job files, and the ones in `configs/`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Cluster, Finished, REPOSITORY, Run, compile, rcx, scratch};

fn run_file(text: impl AsRef<[u8]>, flags: &[&str]) -> Finished {
    let folder = scratch();
    fs::write(folder.path().join("job.yaml"), text).unwrap();
    rcx().current_dir(folder.path()).arg("run").args(flags).arg("job.yaml").finish()
}

#[test]
fn values_stay_as_typed_and_merge_keys_work() {
    let text = "
x-base: &base
  ranks: 3
  env: &env {A: 3.10, B: no, C: old}
<<: *base
ranks: 1
env: {<<: *env, C: 010}
command: [sh, -c, 'echo $A $B $C $RCX_SIZE \"$@\"', -, 1e3, ~, ':', -n, '1', 0x1F]
";
    let expected = "3.10 no 010 1 1e3 ~ : -n 1 0x1F\n";
    assert_eq!(run_file(text, &[]).success().stdout, expected);
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf16] {
        assert_eq!(run_file(saved, &[]).success().stdout, expected);
    }
}

#[test]
fn flags_win_over_the_file() {
    let text =
        "ranks: 3\ntag: true\nenv: {A: file, B: file}\ncommand: sh -c 'echo $A $B $RCX_SIZE'";
    assert_eq!(run_file(text, &["-np", "1", "-x", "B=flag"]).success().stdout, "[0] file flag 1\n");
    assert_eq!(run_file(text, &["-n1", "--no-tag"]).success().stdout, "file file 1\n");
}

#[test]
fn relative_paths_start_at_the_file() {
    let folder = scratch();
    let job = folder.path().join("sub");
    fs::create_dir(&job).unwrap();
    fs::write(job.join("machines"), "localhost:2").unwrap();
    fs::write(job.join("data"), "found\n").unwrap();
    fs::write(job.join("job.yml"), "hosts: machines\nlog_dir: logs\ncommand: [cat, data]").unwrap();
    let run = rcx().current_dir(folder.path()).args(["run", "sub/job.yml"]).finish().success();
    assert_eq!(run.stdout, "found\nfound\n");
    assert!(job.join("logs/report.json").exists());
}

#[test]
fn a_mistake_is_shown_with_its_file_line_and_key() {
    let cases = [
        (
            "stal_timeout: 2m",
            "job.yaml:2: unknown key \"stal_timeout\"; did you mean stall_timeout?",
        ),
        ("program: a", "did you mean command, or programs for several?"),
        ("nproc_per_node: 2", "did you mean per_host?"),
        ("args: [a]", "put the arguments in command"),
        ("NCCL_DEBUG: INFO", "\"NCCL_DEBUG\"; a variable goes under env"),
        ("epochs: 3", "\"epochs\"; the keys are command and the options"),
        ("command: [ls]", "job.yaml:2: command is given twice"),
        ("env:\n  A: 1\n  A: 2", "job.yaml:4: env: A is given twice"),
        ("timeout: soon", "job.yaml:2: timeout: \"soon\" is not valid: write it like 500ms"),
        ("bind: socket", "job.yaml:2: bind: \"socket\" is not valid: write one of auto, core"),
        ("ranks: 1048577", "job.yaml:2: ranks: \"1048577\" is not valid"),
        ("ranks: [1]", "job.yaml:2: ranks: invalid type: sequence, expected a single value"),
        ("hosts:\n- localhost\n- b:x", "job.yaml:4: hosts[1]: \"x\" is not a count"),
        ("env:\n\tA: 1", "not tabs"),
        ("version: 2", "job.yaml:2: version: this rcx reads only version 1"),
    ];
    for (rest, message) in cases {
        run_file(format!("command: [true]\n{rest}\n"), &[]).exits(2).says(message);
    }
    run_file("ranks:\u{a0}2\ncommand: [true]", &[]).exits(2).says("no-break space");
    run_file("ranks: 2", &[]).exits(2).says("job.yaml has no command");
    run_file("command: ls > out", &[]).exits(2).says("> needs a shell");
    run_file("command: ls 2>out", &[]).exits(2).says("2>out needs a shell");
    run_file("command: |\n  cd a\n  ls\n", &[]).exits(2).says("several commands need a shell");
    run_file("- command: [ls]\n- command: [id]", &[]).exits(2).says("expected keys and values");
}

#[test]
fn a_list_of_hosts_or_variables_may_hold_pairs() {
    let text = "hosts:\n- localhost: 2\nenv:\n- A: 3.10\n- B=no\ncommand: [printenv, A, B]";
    assert_eq!(run_file(text, &[]).success().sorted_lines(), ["3.10", "3.10", "no", "no"]);
}

#[test]
fn a_command_may_span_lines_and_hold_any_brackets() {
    let text = "ranks: 1\ncommand: |\n  # greet\n  echo a \\\n    b\n\n    -c 'd\n  e'\n";
    assert_eq!(run_file(text, &[]).success().stdout, "a b -c d\ne\n");
    let open = "[".repeat(40);
    let text = format!("ranks: 1 # {open}\ncommand: [echo, '{open}']");
    assert_eq!(run_file(text, &[]).success().stdout.trim(), open);
}

#[test]
fn every_example_in_configs_runs() {
    let train = compile("train", &[Path::new(REPOSITORY).join("examples/train/train.c")]);
    let cluster = Cluster::up(2);
    cluster.share(&train);
    let mut copy = Command::new("cp");
    copy.current_dir(REPOSITORY)
        .args(["-r", "configs", "examples"])
        .arg(cluster.shared())
        .finish()
        .success();

    let mut names: Vec<String> = (fs::read_dir(cluster.shared().join("configs")).unwrap())
        .filter_map(|entry| {
            Some(entry.unwrap().file_name().to_str()?.strip_suffix(".yaml")?.into())
        })
        .collect();
    names.sort();
    assert_eq!(names, ["local", "pytorch", "train"]);
    // Debian's Python is the one that has PyTorch.
    let run = |name: &str| {
        let mut run = cluster.rcx();
        run.env("PATH", "/usr/bin:/usr/sbin").args(["run", &format!("configs/{name}.yaml")]);
        run.finish().success().stdout
    };
    assert!(run("local").contains("rank 3 of 4: hello"));
    assert!(run("train").contains("with 4 CPU ranks"));
    let pytorch = run("pytorch");
    assert!(pytorch.contains("weights are identical on 2 ranks"), "{pytorch}");
    assert!(pytorch.contains("step 30: loss 0.00"), "{pytorch}");
}
