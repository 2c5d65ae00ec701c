//! Calls on device memory, with the real kernel source on the stand-in driver.

use std::path::Path;
use std::process::Command;

use crate::support::{RCX, REPOSITORY, Run, not_run};

fn check(part: &str) {
    Command::new(Path::new(REPOSITORY).join("tests/gpu/check"))
        .arg("--stand-in")
        .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in"))
        .arg(Path::new(RCX).parent().unwrap())
        .arg(part)
        .finish()
        .success();
}

#[test]
fn streams_graphs_long_groups_and_every_kind_of_memory_work() {
    not_run("the checks on a real GPU", "run tests/gpu/check on a machine that has one");
    check("behaviour");
}

#[test]
fn mismatches_aborts_and_lost_peers_are_loud() {
    check("failures");
}
