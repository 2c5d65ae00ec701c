//! Job files and host lists past their limits are refused quickly and in little memory.

use std::fs;
use std::process::Command;

use crate::support::{RCX, Run, scratch};

/// The promise is one second. This is processor time, with slack for an unoptimised build.
const LIMITS: [&str; 2] = ["--cpu=5", "--data=256000000"];

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, arguments: &[&str], message: &str) {
    let folder = scratch();
    fs::write(folder.path().join("input.yaml"), contents).unwrap();
    let mut run = Command::new("prlimit");
    run.current_dir(folder.path()).args(LIMITS).args([RCX, "run"]).args(arguments);
    run.finish().exits(2).says(message);
}

#[test]
fn job_files_past_the_limits_are_refused() {
    let long = "a".repeat(100_000);
    let merges = |level: usize| {
        format!("x-{level}: &m{level} {{<<: [{}]}}\n", format!("*m{},", level - 1).repeat(9))
    };
    let cases = [
        ("#".repeat((1 << 20) + 1), "larger than the limit of 1 MiB"),
        (format!("command: {}", "[".repeat(900_000)), "nest deeper than 32"),
        (format!("x-a: {}", "[']',".repeat(200_000)), "input.yaml:1: values nest deeper than 32"),
        (format!("x-a:\n{}", "- ".repeat(500_000)), "input.yaml:2: values nest deeper than 32"),
        (format!("x-a: &a {long}\ncommand: [{}]", "*a,".repeat(5000)), "limit of 8 MiB"),
        (
            format!("x-0: &m0 {{ranks: 1}}\n{}<<: *m12", (1..=12).map(merges).collect::<String>()),
            "limit",
        ),
        ("&a {<<: *a}".into(), "limit"),
        ("command: [true]\nhosts: n[1-65537]".into(), "limit of 65536 hosts"),
    ];
    for (text, message) in cases {
        assert_refused(text, &["input.yaml"], message);
    }
}

#[test]
fn host_lists_past_the_limits_are_refused() {
    let cases = [
        ("node-1\r\n".repeat(1_048_577), ":1048577: the list has more slots than the limit"),
        ((0..=65_536).map(|it| format!("n{it}\n")).collect(), "limit of 65536 hosts"),
        ("#\n".repeat(1 << 20) + "a:1048576\nb", "limit of 1048576 ranks"),
        ("#".repeat((32 << 20) + 1), "limit of 32 MiB"),
    ];
    for (text, message) in cases {
        assert_refused(text, &["--hosts", "input.yaml", "true"], message);
    }
}
