//! The matrix and the algorithm files on device memory, with the real kernel source on the stand-in
//! drivers.

use std::path::Path;
use std::process::{Command, Stdio};

const CUDA: &str = "stand-in";
const HIP: &str = "hip-stand-in";

fn check(threading: &str, part: &str) {
    let output = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../gpu/check"))
        .arg(format!("--{threading}"))
        .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join(threading))
        .arg(Path::new(env!("CARGO_BIN_EXE_rcx-matrix")).parent().unwrap())
        .arg(part)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.starts_with("ok"), "{printed}");
}

#[test]
fn a_sample_of_the_matrix_matches_the_reference() {
    check(CUDA, "matrix");
}

#[test]
fn a_sample_of_the_matrix_matches_the_reference_through_hip() {
    check(HIP, "matrix");
}

#[test]
fn calls_across_hosts_match_the_reference() {
    check(CUDA, "hosts");
}

#[test]
fn pairs_without_peer_access_match_the_reference() {
    check(CUDA, "routes");
}

#[test]
fn processes_that_take_turns_on_a_gpu_match_the_reference() {
    check(CUDA, "turns");
}

#[test]
fn bundled_and_public_algorithm_files_match_the_reference() {
    check(CUDA, "files");
}
