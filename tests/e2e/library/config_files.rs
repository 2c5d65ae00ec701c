//! Settings that come from NCCL's configuration files.

use std::fs;

use super::scenario;
use crate::support::{Run, rcx, scratch};

#[test]
fn the_library_obeys_a_configuration_file_unless_the_environment_differs() {
    let home = scratch();
    let settings = "NCCL_DEBUG=INFO\nNCCL_ALGO=tree\n";
    fs::write(home.path().join(".nccl.conf"), settings).unwrap();
    let log = |variables: &[(&str, &str)]| {
        let mut job = scenario(3, 1, &["lifecycle"]);
        job.env("HOME", home.path()).envs(variables.iter().copied()).finish().success().stderr
    };
    let (from_file, overridden) = (log(&[]), log(&[("NCCL_ALGO", "ring")]));
    assert!(from_file.contains("tree"), "{from_file}");
    assert!(overridden.contains("ring") && !overridden.contains("tree"), "{overridden}");
    assert!(!log(&[("NCCL_DEBUG", "")]).contains("tree"), "an empty variable wins too");
    assert!(!log(&[("NCCL_CONF_FILE", "/dev/null")]).contains("tree"), "it replaces ~/.nccl.conf");
}

#[test]
fn the_launcher_finds_the_topology_file_that_the_ranks_will_find() {
    let folder = scratch();
    let file = folder.path().join("nccl.conf");
    fs::write(&file, "NCCL_TOPO_FILE=/nowhere/topology.xml\n").unwrap();
    let shown = rcx().env("NCCL_CONF_FILE", file).arg("topo").finish().success();
    assert!((shown.stdout + &shown.stderr).contains("/nowhere/topology.xml"));
}
