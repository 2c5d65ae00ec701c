//! Exits, lost hosts, signals and time limits.

use super::*;

#[test]
fn a_job_whose_ranks_all_succeed_says_nothing() {
    let mut sim = Simulation::new();
    (0..4).for_each(|rank| sim.exit(rank, ended(WaitStatus::Code(0))));
    assert_eq!(sim.end(), (0, String::new()));
}

#[test]
fn blame_follows_lost_peers_rather_than_the_order_of_exits() {
    let mut sim = Simulation::new();
    sim.exit(0, lost(1));
    sim.exit(1, lost(3));
    sim.pass(0.1);
    assert_eq!(sim.stops(), [(5, vec![3])], "the suspect keeps its own exit status");
    let last_lines = vec!["loading shard 7".into(), "allocating 80 GB".into()];
    sim.exit(3, Exit { out_of_memory: true, last_lines, ..ended(KILLED) });
    sim.ends_as(137, "out_of_memory");
}

#[test]
fn a_suspect_that_does_not_exit_is_stopped_after_all() {
    let mut sim = Simulation::new();
    sim.exit(0, lost(3));
    sim.pass(3.0);
    assert_eq!(sim.stops(), [(5, vec![3]), (5, vec![])]);
    sim.ends_as(124, "closed_communicator");
}

#[test]
fn without_pages_a_crash_is_blamed_before_an_error_exit_at_the_same_time() {
    let mut sim = Simulation::new();
    sim.exit(0, ended(WaitStatus::Code(1)));
    sim.exit(2, ended(WaitStatus::Signal(libc::SIGSEGV)));
    sim.pass(0.1);
    sim.exit(1, Exit { was_terminated: true, ..ended(KILLED) });
    sim.ends_as(139, "crash");
}

#[test]
fn ranks_that_lost_each_other_point_to_the_network() {
    let mut sim = Simulation::new();
    sim.exit(1, lost(2));
    sim.exit(2, lost(1));
    sim.pass(0.1);
    sim.ends_as(1, "broken_connection");
}

#[test]
fn a_rank_that_leaves_early_with_code_0_is_the_cause() {
    let mut sim = Simulation::new();
    sim.exit(2, ended(WaitStatus::Code(0)));
    sim.exit(0, lost(2));
    sim.pass(0.1);
    sim.ends_as(124, "left_early");
}

#[test]
fn a_host_that_is_lost_late_is_still_blamed_for_its_ranks() {
    let mut sim = Simulation::new();
    sim.exit(0, lost(3));
    sim.pass(1.0);
    sim.feed(Event::Lost(1, Error::launch("lost host2: the connection closed")));
    sim.ends_as(125, "lost_host");
}

#[test]
fn a_host_that_is_lost_after_its_ranks_finished_neither_ends_nor_fails_the_job() {
    let mut sim = Simulation::new();
    (2..4).for_each(|rank| sim.exit(rank, ended(WaitStatus::Code(0))));
    sim.feed(Event::Lost(1, Error::launch("lost host2: the connection closed")));
    sim.pass(60.0);
    assert_eq!(sim.stops(), []);
    (0..2).for_each(|rank| sim.exit(rank, ended(WaitStatus::Code(0))));
    let (code, text) = sim.end();
    assert!(code == 0 && text.contains("lost host2") && text.contains("may be missing"), "{text}");
}

#[test]
fn a_job_that_had_finished_when_its_time_ran_out_has_succeeded() {
    let timeout = Some(Duration::from_secs(30));
    let mut sim = Simulation::with(Policy { timeout, ..Policy::default() }, 4, 2);
    sim.pass(30.0);
    (0..4).for_each(|rank| sim.exit(rank, ended(WaitStatus::Code(0))));
    assert_eq!(sim.end(), (0, String::new()));
}

#[test]
fn a_host_that_never_confirms_the_teardown_is_given_up_only_after_a_signal() {
    let mut sim = Simulation::new();
    sim.exit(0, ended(WaitStatus::Code(3)));
    sim.pass(0.1);
    sim.exit(1, Exit { was_terminated: true, ..ended(TERMINATED) });
    sim.emit(0, RunReport::CleanupDone(vec![(77, "python".into())]));
    sim.emit(0, RunReport::Done);
    sim.pass(25.0);
    assert!(!sim.supervisor.is_over(), "it may be only a break in the network");
    sim.feed(Event::Interrupt(Signal::SIGTERM));
    sim.pass(10.0);
    assert!(sim.supervisor.is_over());
    sim.ends_as(3, "unfinished_teardown");
}

#[test]
fn mismatched_ranks_get_a_moment_and_then_the_job_ends() {
    let mut sim = Simulation::new();
    let message = "allreduce 3: rank 0 passed count 4096, rank 1 passed 4094";
    let summary = RanksSummary {
        uses_library: true,
        mismatch: Some((1, message.into())),
        ..RanksSummary::default()
    };
    sim.emit(0, RunReport::Summary(summary.clone()));
    sim.pass(1.0);
    sim.emit(0, RunReport::Summary(summary.clone()));
    assert_eq!(sim.stops(), []);
    sim.exit(3, failed("Mismatch", message, None));
    sim.pass(2.0);
    sim.ends_as(124, "mismatch");
}

#[test]
fn a_program_that_handles_one_mismatch_after_another_goes_on() {
    let mut sim = Simulation::new();
    for id in 0..5 {
        let mismatch = Some((id, "call 1 does not match".into()));
        sim.emit(0, RunReport::Summary(RanksSummary { mismatch, ..Default::default() }));
        sim.pass(1.0);
    }
    assert_eq!(sim.stops(), []);
}

#[test]
fn term_gives_the_long_grace_and_only_ctrl_c_cuts_it_short() {
    let mut sim = Simulation::new();
    sim.feed(Event::Interrupt(Signal::SIGTERM));
    sim.feed(Event::Interrupt(Signal::SIGTERM));
    assert_eq!(sim.stops(), [(30, vec![])]);
    sim.feed(Event::Interrupt(Signal::SIGINT));
    assert_eq!(sim.stops(), [(30, vec![]), (0, vec![])]);
    sim.ends_as(143, "interrupted");
}

#[test]
fn a_timeout_says_who_was_waiting_for_whom() {
    let mut sim = Simulation::with(
        Policy { timeout: Some(Duration::from_secs(30)), ..Policy::default() },
        4,
        2,
    );
    sim.pass(29.9);
    assert_eq!(sim.stops(), []);
    sim.pass(0.1);
    sim.answer(|rank| if rank == 1 { at(4, 6, 6) } else { at(4, 7, 6) });
    sim.ends_as(124, "timeout");
}

#[test]
fn output_puts_off_the_silence_limit() {
    let mut sim = Simulation::with(
        Policy { silence_timeout: Some(Duration::from_secs(60)), ..Policy::default() },
        4,
        2,
    );
    sim.pass(50.0);
    sim.feed(Event::Output);
    sim.pass(59.0);
    assert_eq!(sim.stops(), []);
    sim.pass(1.0);
    sim.ends_as(124, "silence");
}

#[test]
fn with_keep_going_the_first_failure_still_decides_the_exit_code() {
    let mut sim = Simulation::with(Policy { keep_going: true, ..Policy::default() }, 4, 2);
    sim.exit(1, ended(WaitStatus::Code(9)));
    sim.pass(60.0);
    sim.exit(0, ended(KILLED));
    assert_eq!((sim.stops().len(), sim.warnings().len()), (0, 2));
    (2..4).for_each(|rank| sim.exit(rank, ended(WaitStatus::Code(0))));
    assert_eq!(sim.end().0, 9);
}

#[test]
fn a_chain_through_16384_ranks_folds_into_two_lines() {
    let mut sim = Simulation::with(Policy::default(), 16_384, 8);
    (0..16_383).for_each(|rank| sim.exit(rank, lost(rank + 1)));
    sim.exit(16_383, ended(KILLED));
    sim.ends_as(137, "large_job");
}
