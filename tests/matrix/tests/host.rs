//! The samples of the matrix that every change must pass, on host memory.

use std::process::Command;

/// Runs the test matrix, and gives what it printed.
fn matrix(flags: &str, code: i32) -> String {
    let output =
        Command::new(env!("CARGO_BIN_EXE_rcx-matrix")).args(flags.split(' ')).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "{printed}");
    printed
}

#[test]
fn a_sample_of_the_whole_matrix_matches_the_reference() {
    matrix("--jobs 13 --calls 40", 0);
}

#[test]
fn every_type_and_op_reduces_on_three_ranks() {
    let job = "--jobs 1 --ranks 3 --hosts one --threading processes --algorithm auto";
    let calls = "--calls all --collective allreduce --count 131 --alignment byte";
    // 12 types and 7 ops, inexact data for 6 floats and 4 of the ops, and 2 placements.
    assert!(matrix(&format!("{job} {calls}"), 0).contains("with 216 calls"));
}

#[test]
fn a_failure_says_what_went_wrong_and_how_to_repeat_it() {
    let printed = matrix("--ranks 2 --calls 1 --size one --algo-dir /no/such/directory", 1);
    assert!(printed.contains("init: "), "{printed}");
    assert!(printed.contains("/no/such/directory --only-job 0"), "{printed}");
}

#[test]
fn expect_tells_whether_an_algorithm_ran() {
    let flags = "--jobs 1 --calls 1 --ranks 2 --collective allreduce --size one --algorithm tree";
    matrix(&format!("{flags} --expect tree"), 0);
    assert!(
        matrix(&format!("{flags} --expect ring"), 1).contains("the log does not name \"ring\"")
    );
}
