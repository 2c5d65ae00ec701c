//! Jobs on a terminal, which `script` provides.

use std::io::Write;
use std::process::Stdio;

use super::*;
use crate::support::{RCX, Run};

/// Runs `line` in a shell with job control.
pub fn on_terminal(line: &str) -> Running {
    let mut command = Command::new("script");
    command.args(["-qec", &format!("set -m; {line}"), "/dev/null"]);
    command.env("SHELL", "/bin/bash").env("R", RCX).start_with(Stdio::piped())
}

fn press(job: &mut Running, keys: &str) {
    job.child.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
}

#[test]
fn ranks_see_a_terminal_where_rcx_has_one_and_their_lines_are_tagged() {
    let probe = "for fd in 0 1 2; do [ -t $fd ] && printf y || printf n; done; echo";
    let job = on_terminal(&format!("$R run -n 2 sh -c '{probe}' 2>/dev/null")).finish().success();
    assert_eq!(job.stdout.matches("] ").count() - job.stdout.matches("\x1b[K").count(), 2);
    assert!(
        job.stdout.contains("[0] yyn\r\n") && job.stdout.contains("[1] nyn\r\n"),
        "{:?}",
        job.stdout
    );
}

#[test]
fn ranks_are_told_the_width_that_their_prefix_leaves() {
    for (flags, size) in [("-n 1", "30 100"), ("-n 11", "30 95"), ("-n 2 --timestamps", "30 71")] {
        let line = format!("stty rows 30 cols 100; $R run {flags} sh -c 'stty size <&1'");
        let screen = on_terminal(&line).finish().success().stdout;
        assert!(screen.contains(&format!("{size}\r\n")), "{flags}: {screen:?}");
    }
}

#[test]
fn a_prompt_is_shown_and_answered_and_ctrl_c_stops_the_job() {
    let mut job =
        on_terminal("$R run -n 1 bash -c 'read -p \"name? \" it; echo hello $it; exec sleep 100'");
    job.wait_for("name? ", 1);
    press(&mut job, "you\n");
    job.wait_for("hello you", 1);
    press(&mut job, "\x03");
    assert!(job.finish().exits(130).stdout.contains("stopped by SIGINT"));
}

#[test]
fn a_job_in_the_background_is_not_stopped_for_input_that_it_never_reads() {
    on_terminal("$R run -n 1 sleep 0.2 & wait $!").finish().success();
}
