//! The functions around the collectives, whose results the test matrix checks.

use super::scenario;
use crate::support::{Run, rcx, scratch};

#[test]
fn communicators_can_be_split_simulated_and_given_buffers() {
    for hosts in [1, 2] {
        scenario(3, hosts, &["lifecycle"]).finish().success();
    }
}

#[test]
fn a_non_blocking_communicator_works_in_the_background_and_a_stuck_init_can_be_aborted() {
    scenario(3, 2, &["non_blocking"]).finish().success();
}

#[test]
fn bad_arguments_are_refused_with_the_cause() {
    let expected = [
        "4 the communicator is null",
        "4 allreduce: the input buffer is null",
        "4 allreduce: the buffers overlap",
        "4 allreduce: the input is larger than memory",
        "4 12 is no ncclDataType_t",
        "4 op 5 was not created",
        "4 broadcast: root -1 is no rank",
        "4 send: peer 1 is no rank",
        "5 a rank's send to itself and its receive must be in one group",
        "5 ncclGroupEnd has no ncclGroupStart",
        "4 there is no rank 2 of 2",
        "4 the unique ID did not come from",
        "4 the config is not initialised",
        "4 the buffer did not come from ncclMemAlloc",
        "4 op 5 was made for f32, not i32",
        "5 rcx does not offer ncclDevCommCreate",
        "4 the communicator was destroyed",
    ];
    let finished = scenario(1, 1, &["bad_arguments"]).finish().success();
    assert_eq!(finished.stdout.lines().count(), expected.len(), "{}", finished.stdout);
    for (line, expected) in finished.stdout.lines().zip(expected) {
        assert!(line.starts_with(&format!("0: {expected}")), "{line}");
        assert!(finished.stderr.contains(&format!("rcx: {}", &expected[2..])), "{expected}");
    }
}

#[test]
fn the_headers_have_nccls_layouts_in_c_and_cpp() {
    let source = scratch();
    let source = source.path().join("layouts");
    let checks = "#include <assert.h>\n#include <rccl/rccl.h>\n#include <rcx.h>\n\
        static_assert(sizeof(ncclUniqueId) == 128 && sizeof(ncclSimInfo_t) == 24, \"\");\n\
        static_assert(sizeof(ncclConfig_t) == 112 && offsetof(ncclConfig_t, commName) == 48, \"\");\n\
        static_assert(offsetof(ncclConfig_t, maxCTAs) == 28 && sizeof(ncclRedOp_t) == 4, \"\");\n\
        static_assert(sizeof(ncclCollConfig_t) == 64, \"\");\n\
        ncclCollConfig_t hints = NCCL_COLLCONFIG_INITIALIZER;\n\
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;\n";
    std::fs::write(&source, checks).unwrap();
    for (language, standard) in [("c", "-std=c11"), ("c++", "-std=c++11")] {
        let flags = [
            "cc",
            "-fsyntax-only",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            standard,
            "-x",
            language,
        ];
        rcx().args(flags).arg(&source).finish().success();
    }
}

#[test]
fn alltoallv_is_right_however_its_buffers_overlap() {
    let finished = scenario(2, 1, &["shifted_pieces"]).finish().success();
    assert_eq!(finished.sorted_lines(), ["0 1 100 101", "2 3 102 103"]);
}
