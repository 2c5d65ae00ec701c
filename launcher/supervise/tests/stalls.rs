//! Stalls: when they get a warning, and when they end the job.

use super::*;

/// All ranks but 3 are in call 42.
fn without_rank_3(
    activity: Activity,
    since_progress: Option<Duration>,
) -> impl Fn(u32) -> RankStatus + Copy {
    move |rank| match rank {
        3 => RankStatus { activity, since_progress, ..at(4, 41, 41) },
        _ => awaiting(at(4, 42, 41), (rank + 1) % 4),
    }
}

#[test]
fn an_absent_rank_is_named_once_in_a_warning_and_then_ends_the_job() {
    let (mut sim, status) = (Simulation::new(), without_rank_3(Activity::Running, None));
    sim.wait(59.0, status);
    assert_eq!(sim.warnings().len(), 0);
    (0..540).for_each(|_| sim.wait(1.0, status));
    assert_eq!((sim.warnings().len(), sim.supervisor.is_stopping()), (1, false));
    assert!(sim.warnings()[0].starts_with("rank 3 on host2 never entered allreduce 42"));
    sim.stacks = Some(|rank| Some((hangs::python_stack(rank == 3), Motion::Still)));
    sim.wait(1.0, status);
    sim.ends_as(124, "absent_rank");
}

#[test]
fn a_rank_that_writes_a_checkpoint_gets_more_time_up_to_the_cap() {
    let (mut sim, status) =
        (Simulation::new(), without_rank_3(Activity::Writing, Some(Duration::ZERO)));
    sim.wait(3599.0, status);
    assert!(!sim.supervisor.is_stopping());
    sim.stacks = None;
    sim.wait(1.0, status);
    sim.pass(8.0);
    sim.ends_as(124, "endless_checkpoint");
}

#[test]
fn ranks_that_all_compute_are_no_stall() {
    for finished in [41, 42] {
        let mut sim = Simulation::new();
        // With 41, the call is queued on every GPU.
        sim.wait(7200.0, |_| at(4, 42, finished));
        assert_eq!((sim.warnings().len(), sim.supervisor.is_stopping()), (0, false));
    }
}

#[test]
fn a_rank_that_is_stopped_inside_the_call_is_the_culprit() {
    let mut sim = Simulation::new();
    let activity = |rank| if rank == 2 { Activity::Stopped } else { Activity::Sleeping };
    sim.wait(600.0, |rank| RankStatus {
        activity: activity(rank),
        all_threads_blocked: true,
        ..awaiting(at(4, 42, 41), (rank + 1) % 4)
    });
    sim.ends_as(124, "stopped_rank");
}

#[test]
fn an_init_that_waits_for_a_rank_that_has_exited_ends_at_once() {
    let mut sim = Simulation::new();
    sim.exit(2, ended(WaitStatus::Code(0)));
    sim.wait(1.0, |_| at(4, 0, 0));
    sim.ends_as(124, "exit_before_init");
}

#[test]
fn a_rank_that_has_only_just_entered_init_is_blamed_only_if_it_is_stopped() {
    for activity in [Activity::Running, Activity::Stopped] {
        let mut sim = Simulation::new();
        sim.pass(100.0);
        let (waited, asked) = (sim.now, sim.now);
        let summary = RanksSummary { longest_wait: waited, ..RanksSummary::default() };
        sim.emit(0, RunReport::Summary(summary));
        let waiting = |rank| (rank, RankStatus { unchanged: waited, ..at(4, 0, 0) });
        let last = (3, RankStatus { activity, ..at(4, 0, 0) });
        sim.emit(0, RunReport::RankStatuses(asked, vec![waiting(0), waiting(1)]));
        sim.emit(2, RunReport::RankStatuses(asked, vec![waiting(2), last]));
        assert_eq!(sim.warnings().len(), usize::from(activity == Activity::Stopped));
    }
}

#[test]
fn an_init_of_some_ranks_does_not_need_the_ones_that_have_exited() {
    let mut sim = Simulation::new();
    sim.exit(3, ended(WaitStatus::Code(0)));
    sim.wait(30.0, |rank| if rank == 0 { at(2, 0, 0) } else { RankStatus::default() });
    assert!(!sim.supervisor.is_stopping());
}

/// Rank 0 is in one communicator's call and rank 1 in another's; the rest compute.
fn crossed(all_threads_blocked: bool) -> impl Fn(u32) -> RankStatus + Copy {
    move |rank| {
        let (mut busy, mut other) = (at(2, 5, 4), at(2, 4, 4));
        busy.snapshot.communicators[0].id = rank.into();
        other.snapshot.communicators[0].id = (rank ^ 1).into();
        busy.snapshot.communicators.append(&mut other.snapshot.communicators);
        if rank < 2 { RankStatus { all_threads_blocked, ..busy } } else { RankStatus::default() }
    }
}

#[test]
fn a_cycle_of_blocked_ranks_ends_the_job_at_once() {
    let mut sim = Simulation::with(Policy { stall_timeout: None, ..Policy::default() }, 4, 2);
    sim.wait(1.0, crossed(true));
    sim.ends_as(124, "deadlock");
}

#[test]
fn a_cycle_that_another_thread_could_break_gets_the_whole_stall_timeout() {
    let mut sim = Simulation::new();
    sim.wait(599.0, crossed(false));
    assert!(!sim.supervisor.is_stopping());
    sim.wait(1.0, crossed(false));
    assert!(sim.supervisor.is_stopping());
}

#[test]
fn a_call_that_all_ranks_have_entered_is_never_taken_for_a_deadlock() {
    for (entered, finished) in [(0, 0), (42, 41)] {
        let mut sim = Simulation::new();
        sim.wait(599.0, |rank| RankStatus {
            all_threads_blocked: true,
            ..awaiting(at(4, entered, finished), (rank + 1) % 4)
        });
        assert!(!sim.supervisor.is_stopping());
    }
}

#[test]
fn one_absent_rank_is_found_among_16384() {
    let mut sim = Simulation::with(Policy::default(), 16_384, 8);
    let waiting = |rank| RankStatus {
        all_threads_blocked: true,
        ..awaiting(at(16_384, 9, 8), (rank + 1) % 16_384)
    };
    sim.wait(600.0, |rank| if rank == 5000 { at(16_384, 8, 8) } else { waiting(rank) });
    sim.ends_as(124, "large_stall");
}
