//! Several programs in one job, each with its own hosts and variables.

use std::fs;

use crate::support::{Cluster, Run, rcx, scratch};

const SHOW: &str = "#!/bin/sh\necho $RANK/$WORLD_SIZE $1 $(hostname) $LOCAL_RANK $ROLE $ALL\n";

#[test]
fn each_program_gets_its_own_hosts_and_variables() {
    let cluster = Cluster::up(3);
    cluster.sh(0, &format!("echo '{SHOW}' >show; chmod +x show"));
    let run = |line: &str| cluster.rcx().arg("run").args(line.split(' ')).finish().success();
    let expected = [
        "0/5 server host2 0 s all",
        "1/5 worker host1 0 w all",
        "2/5 worker host1 1 w all",
        "3/5 worker host2 1 w all",
        "4/5 last host3 0 - all",
    ];
    let line = "-H host3 -x ALL=all -x ROLE=- : -H host2 -x ROLE=s ./show server \
                : -n 3 -H host1:2,host2:4 -x ROLE=w ./show worker : ./show last";
    assert_eq!(run(line).sorted_lines(), expected);
    let file = "hosts: [host3]
env: {ALL: all, ROLE: '-'}
programs:
  - {hosts: [host2], env: {ROLE: s}, command: [./show, server]}
  - {hosts: {host1: 2, host2: 1}, env: {ROLE: w}, command: ./show worker}
  - command: [./show, last]
";
    fs::write(cluster.shared().join("job.yaml"), file).unwrap();
    assert_eq!(run("job.yaml").sorted_lines(), expected);
    let moved = run("--exclude host1 -H host3 ./show a : -n 1 -H host1,host2 ./show b");
    assert_eq!(
        (moved.sorted_lines(), &*moved.stderr),
        (vec!["0/2 a host3 0", "1/2 b host2 0"], "")
    );
}

#[test]
fn a_spare_takes_the_ranks_of_a_programs_own_host() {
    let cluster = Cluster::up(3);
    let script = "[ $RCX_ATTEMPT = 0 ] || exec echo $RANK $(hostname); [ $RANK = 0 ] || kill -KILL $PPID; sleep 100";
    fs::write(cluster.shared().join("job.sh"), script).unwrap();
    let line = "run --restarts 1 -H host1,host3 -n 1 sh job.sh : -n 1 -H host2 sh job.sh";
    assert_eq!(
        cluster.rcx().args(line.split(' ')).finish().success().sorted_lines(),
        ["0 host1", "1 host3"]
    );
}

#[test]
fn hosts_or_variables_after_a_colon_start_a_program() {
    let run = |line: &str| rcx().arg("run").args(line.split(' ')).finish();
    for flags in ["-H localhost:1", "-x A=1", "--env=A=1"] {
        assert_eq!(run(&format!("echo a : {flags} echo b")).success().sorted_lines(), ["a", "b"]);
    }
    run("echo a : -H localhost --wdir b echo").exits(2).says("put -- before the program");
    assert_eq!(run("-n 1 echo : -H file").success().stdout, ": -H file\n");
}

#[test]
fn mistakes_in_a_job_files_programs_are_named() {
    let folder = scratch();
    for (text, message) in [
        ("command: a\nprograms: [{command: b}]", "both command and programs"),
        ("programs: [{command: a}, {ranks: 2}]", "program 2 has no command"),
        (
            "programs:\n- command: a\n  restarts: 1",
            "job.yaml:3: programs[0]: restarts is for the whole job",
        ),
        ("programs: [{command: a, ranks: 0}]", "is not valid"),
        ("ranks: 3\nprograms: [{command: a}]", "given 3 ranks, and its programs have 1"),
        ("programs: []", "has no command"),
    ] {
        fs::write(folder.path().join("job.yaml"), text).unwrap();
        rcx().current_dir(&folder).args(["run", "job.yaml"]).finish().exits(2).says(message);
    }
}
