//! Standard input: rank 0 gets all of a file or pipe, and rcx consumes no more than rank 0 reads.

use super::*;
use crate::support::{RCX, Run, scratch};

/// Runs `line` with 300,000 numbered lines as its input, from a file and from a pipe, and with the
/// ranks here and on another host. `run` is `rcx run`.
#[track_caller]
fn assert_prints(line: &str, expected: &str) {
    let folder = scratch();
    fs::write(folder.path().join("rsh"), "exec sh").unwrap();
    for place in ["", "--hosts elsewhere --rsh 'sh rsh'"] {
        for script in ["seq 300000 >in; job <in", "seq 300000 | job"] {
            let script = format!(
                "run() {{ {RCX} run -n 1 {place} \"$@\"; }}; job() {{ {line}; }}; {script}"
            );
            let mut command = crate::support::without_settings("bash");
            command.args(["-c", &script]).current_dir(&folder).env("XDG_STATE_HOME", folder.path());
            assert_eq!(command.finish().stdout, expected, "{script}");
        }
    }
}

#[test]
fn what_rank_0_does_not_read_is_left_for_the_next_command() {
    let line = "read a; run true; read b; run sh -c 'read c; echo $c'; run head -c 1000001 >/dev/null; \
                read d; echo $a $b $d; wc -l";
    assert_prints(line, "3\n1 2 8731\n141269\n");
}

#[test]
fn what_rank_0_reads_ahead_in_a_file_and_gives_back_is_left_too() {
    let folder = scratch();
    fs::write(folder.path().join("rsh"), "exec sh").unwrap();
    let elsewhere = "--hosts elsewhere --rsh 'sh rsh'";
    for (place, lines) in [("", 300_000), (elsewhere, 5), (elsewhere, 300_000)] {
        let run = format!("$0 run -n 1 {place} head -n1");
        let script = format!("seq {lines} >in; {{ read a; {run}; {run}; wc -l; }} <in");
        let mut command = crate::support::without_settings("bash");
        let job = command.args(["-c", &script, RCX]).current_dir(&folder).finish().success();
        assert_eq!(job.stdout, format!("2\n3\n{}\n", lines - 3), "{script}");
    }
}

#[test]
fn another_file_at_the_inputs_path_is_not_taken_for_it() {
    let folder = scratch();
    fs::write(folder.path().join("rsh"), "exec sh").unwrap();
    // This is the path that the kernel shows for the removed file.
    let script = "seq 300000 >in; echo other >'in (deleted)'; \
                  { rm in; $0 run -n 1 --hosts elsewhere --rsh 'sh rsh' wc -l; } <in";
    let mut command = crate::support::without_settings("bash");
    let job = command.args(["-c", script, RCX]).current_dir(&folder).finish().success();
    assert_eq!(job.stdout, "300000\n");
}

#[test]
fn every_attempt_gets_all_of_the_input() {
    let line = "read a; run --restarts 1 sh -c '[ $RCX_ATTEMPT = 1 ] && exec cksum; head -c 200000 >/dev/null; false' \
                | cmp - <(seq 2 300000 | cksum) && echo same";
    assert_prints(line, "same\n");
}

#[test]
fn stdin_chooses_the_rank_that_reads() {
    let count = "sh -c 'echo $RANK $(wc -l)' | sort";
    assert_prints(&format!("run -n 3 --stdin 2 {count}"), "0 0\n1 0\n2 300000\n");
    assert_prints(&format!("run --stdin none {count}; wc -l"), "0 0\n300000\n");
    run("-n 2 --stdin 2 true").finish().exits(2).says("ranks are 0 to 1");
}

#[test]
fn every_attempt_gets_all_of_an_inherited_file() {
    let folder = scratch();
    let script =
        "seq 5 >in; { read a <&3; $0 run -n 1 --restarts 1 sh -c 'wc -l <&3; false'; } 3<in";
    let mut command = crate::support::without_settings("bash");
    assert_eq!(command.args(["-c", script, RCX]).current_dir(&folder).finish().stdout, "4\n4\n");
    for (line, attempts) in [("read a <&3", "0\n"), (":", "0\n1\n")] {
        let script = format!(
            "$0 run -n 1 --restarts 1 sh -c '{line}; echo $RCX_ATTEMPT; false' 3< <(seq 5)"
        );
        let mut command = crate::support::without_settings("bash");
        assert_eq!(command.args(["-c", &script, RCX]).finish().stdout, attempts, "{line}");
    }
}

#[test]
fn a_detached_job_gets_its_input() {
    assert_prints(&format!("{RCX} logs --follow $(run --detach wc -l)"), "300000\n");
}

#[test]
fn a_job_whose_input_cannot_be_replayed_is_not_restarted() {
    let line = "echo hi | TMPDIR=/absent $0 run -n 1 --restarts 1 sh -c 'cat; exit 3'";
    let job = Command::new("sh").args(["-c", line, RCX]).finish().exits(3);
    assert_eq!(job.says("not restarted").says("cannot write in /absent").stdout, "hi\n");
}

#[test]
fn a_job_that_reads_an_inherited_pipe_is_not_restarted() {
    let run = |pipe: &str| {
        let line = format!("$0 run -n 1 --restarts 1 sh -c 'exit $((1 - RCX_ATTEMPT))' {pipe}");
        Command::new("bash").args(["-c", &line, RCX]).finish()
    };
    run("--data=<(seq 3)").exits(1).says("not restarted").says("is a pipe");
    run(">(cat)").success();
}
