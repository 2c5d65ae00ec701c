//! Whatever goes wrong between ranks becomes an error on each of them that names the cause.

use super::{assert_all_report, scenario};
use crate::support::{Run, scratch};

const INVALID_USAGE: i32 = 5;
const REMOTE_ERROR: i32 = 6;

/// Shared memory, TCP, and both.
const LAYOUTS: [(u32, u32); 3] = [(3, 1), (3, 3), (4, 2)];

#[test]
fn a_different_count_is_an_error_that_names_the_call_the_rank_and_both_counts() {
    for (ranks, hosts) in LAYOUTS {
        for (odd, usual) in [("4096", "4094"), ("409600", "4096"), ("8", "800000"), ("0", "16")] {
            let finished =
                scenario(ranks, hosts, &["mismatch", "count", odd, usual]).finish().success();
            let text =
                format!("call 2 does not match: its count is {odd} on rank 0 but {usual} on rank");
            assert_all_report(&finished, ranks, INVALID_USAGE, &[&text]);
        }
    }
}

#[test]
fn a_different_collective_type_op_or_root_is_an_error_with_both_values() {
    let cases = [
        ("collective", "allgather", "allreduce"),
        ("type", "i32", "f32"),
        ("op", "max", "sum"),
        ("root", "0", "1"),
    ];
    for (ranks, hosts) in LAYOUTS {
        for (what, odd, usual) in cases {
            let finished =
                scenario(ranks, hosts, &["mismatch", what, "100", "100"]).finish().success();
            let text =
                format!("call 2 does not match: its {what} is {odd} on rank 0 but {usual} on rank");
            assert_all_report(&finished, ranks, INVALID_USAGE, &[&text]);
        }
    }
}

#[test]
fn a_mismatch_in_a_last_call_that_only_sends_shows_at_finalize() {
    let finished = scenario(2, 2, &["two_roots", "1", "finalize"]).finish().success();
    let text = "5 call 2 does not match: its root is 0 on rank 0 but 1 on rank 1";
    assert!(finished.stdout.contains(text), "{}", finished.stdout);
}

#[test]
fn two_roots_that_run_ahead_on_one_host_are_reported_at_the_latest_at_exit() {
    // After 100 calls, the first has left both the queue and the calls that ranks compare.
    let cases = [("1", "its root is 0 on rank 0 but 1 on rank 1"), ("100", "does not match")];
    for (ranks, (calls, text)) in [2, 3].into_iter().flat_map(|it| cases.map(|case| (it, case))) {
        let text = if ranks == 2 { text } else { "does not match" };
        let run = |end| scenario(ranks, 1, &["two_roots", calls, end]).finish().says(text);
        let is_refused = |line: &str| line.contains(&format!(": {INVALID_USAGE} "));
        for end in ["finalize", "destroy"] {
            let finished = run(end);
            assert!(finished.stdout.lines().any(is_refused), "{end}: {}", finished.stdout);
        }
        let finished = run("exit");
        if !finished.stdout.lines().any(is_refused) {
            finished.exits(124);
        }
    }
}

#[test]
fn a_last_call_that_only_one_rank_makes_shows_whoever_leaves_first() {
    let cases = [
        ("broadcast", ["call 2 does not match: rank 0 on ", "called broadcast 2 (4 f32, root 0)"]),
        ("nothing", ["call 2 does not match: rank 0 on ", "called allreduce 2 (0 f32, sum)"]),
        ("send", ["message 1 does not match: rank 0 on ", "without receiving it"]),
    ];
    // With 5 ranks, the send goes to a rank that is no neighbour.
    for ranks in [2, 5] {
        for (what, texts) in &cases {
            for order in ["first", "last"] {
                let mut command = scenario(ranks, 1, &["surplus", what, order]);
                // The root of a tree hears from nobody.
                let finished = command.env("RCX_ALGO", "tree").finish().success();
                assert_all_report(&finished, 1, INVALID_USAGE, texts);
            }
        }
    }
}

#[test]
fn a_receive_of_another_size_is_an_error() {
    for hosts in [1, 2] {
        let finished = scenario(2, hosts, &["uneven_message"]).finish().success();
        let text = "message 1 does not match: its count is 5 on rank 0 but 6 on rank 1";
        assert_all_report(&finished, 2, INVALID_USAGE, &[text]);
    }
}

#[test]
fn survivors_name_a_lost_rank_and_can_shrink_around_it() {
    for (ranks, hosts) in LAYOUTS {
        for how in ["exits", "aborts", "forks"] {
            let finished = scenario(ranks, hosts, &["lost", how]).finish().success();
            let lost = format!("lost rank {} on ", ranks - 1);
            assert_all_report(&finished, ranks - 1, REMOTE_ERROR, &[&lost, "in allreduce 2"]);
        }
    }
}

#[test]
fn the_stall_timeout_names_the_rank_that_did_not_come() {
    for hosts in [1, 2] {
        let finished =
            scenario(2, hosts, &["stall"]).env("RCX_STALL_TIMEOUT", "2s").finish().success();
        assert_all_report(
            &finished,
            2,
            REMOTE_ERROR,
            &["waited 2s for rank 1 on ", "in allreduce 1"],
        );
    }
}

#[test]
fn the_stall_timeout_covers_init() {
    let finished = scenario(1, 1, &["absent"]).env("RCX_STALL_TIMEOUT", "200ms").finish().success();
    assert_all_report(&finished, 1, REMOTE_ERROR, &["init waited 200ms for rank 1;"]);
}

#[test]
fn ranks_that_would_choose_different_algorithms_fail_at_init() {
    let directory = scratch();
    let ring = crate::support::rcx()
        .args(["algo", "gen", "ring", "allreduce", "-n", "3"])
        .finish()
        .success();
    std::fs::write(directory.path().join("ring.xml"), ring.stdout).unwrap();
    let cases = [
        ("RCX_ALGO_DIR", directory.path().to_str().unwrap(), "different algorithm directories"),
        ("NCCL_ALGO", "tree", "different settings"),
    ];
    for (variable, value, text) in cases {
        let finished = scenario(3, 1, &["odd_setting", variable, value]).finish().success();
        assert_all_report(&finished, 3, INVALID_USAGE, &["and rank 2 on ", text]);
    }
}

#[test]
fn a_rank_that_cannot_start_tells_the_others_why() {
    let finished =
        scenario(2, 1, &["odd_setting", "RCX_ALGO_DIR", "/no/such/place"]).finish().success();
    let lines = finished.sorted_lines();
    assert!(
        lines[0].starts_with("0: 5 rank 1 on ") && lines[0].contains("/no/such/place"),
        "{lines:#?}"
    );
    assert!(lines[1].starts_with("1: 4 /no/such/place"), "{lines:#?}");
}

#[test]
fn an_abort_from_another_thread_ends_a_wait_within_a_second() {
    for hosts in [1, 2] {
        scenario(2, hosts, &["aborted"]).finish().success();
    }
}

#[test]
fn a_rank_that_read_from_a_peer_which_gave_up_does_not_succeed() {
    for collective in ["allreduce", "allgather"] {
        scenario(2, 1, &["withdrawn_loan", collective]).finish().success();
    }
}

#[test]
fn a_forked_child_tears_nothing_down() {
    for hosts in [1, 2] {
        scenario(2, hosts, &["forks"]).finish().success().says("a forked child cannot use");
    }
}

#[test]
fn signals_disturb_nothing_and_reach_only_the_programs_thread() {
    scenario(4, 2, &["interrupted"]).finish().success();
}

#[test]
fn a_stuck_communicator_can_be_shrunk_and_an_aborted_split_ends_its_parent() {
    let finished = scenario(1, 1, &["abandoned"]).finish().success();
    assert_eq!(finished.stdout, "0: 5 the communicator was aborted\n");
}

#[test]
fn a_rank_that_revokes_is_reported_while_its_process_lives() {
    for hosts in [1, 2] {
        let finished = scenario(2, hosts, &["revoked"]).finish().success();
        assert_all_report(&finished, 1, REMOTE_ERROR, &["lost rank 1 on "]);
    }
}

#[test]
fn a_sender_does_not_leave_while_the_kernel_could_still_drop_its_data() {
    scenario(2, 2, &["late_receiver"])
        .env("RCX_STALL_TIMEOUT", "2s")
        .finish()
        .says("waited 2s for rank 1 on ");
}
