//! The transports for RDMA networks.

use std::path::Path;

use crate::support::{RCX, REPOSITORY, without_settings};

#[test]
fn verbs_work_on_soft_roce_and_outlast_its_faults() {
    let mut check = without_settings(Path::new(REPOSITORY).join("tests/rdma/check"));
    let output = check.arg(Path::new(RCX).parent().unwrap()).output().unwrap();
    let [printed, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && printed.starts_with("ok"), "{printed}{errors}");
}
