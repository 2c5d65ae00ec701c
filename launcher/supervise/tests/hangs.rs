//! Jobs on other libraries: the guess that one hangs, and blame without recorder pages.

use super::*;
use crate::protocol::{Frame, Occasion, PreloadMode, Unanswered};

pub fn python_stack(is_loading: bool) -> Stack {
    let frame = |file: &str, line, function: &str| Frame {
        file: file.into(),
        line: Some(line),
        function: function.into(),
        in_program: !file.contains("site-packages"),
    };
    let collective = frame("/env/site-packages/torch/distributed/c10d.py", 2050, "all_reduce");
    let (frames, waits_in) = match is_loading {
        true => {
            ([frame("/src/data.py", 88, "next_batch"), frame("/src/train.py", 39, "main")], None)
        }
        false => ([collective, frame("/src/train.py", 41, "main")], Some("all_reduce".into())),
    };
    Stack { frames: frames.into(), waits_in, ..Stack::default() }
}

/// A job of 16 ranks, whose statuses are given every second.
fn silent_for(
    seconds: u32,
    stacks: fn(u32) -> Option<(Stack, Motion)>,
    status: RankStatus,
) -> Simulation {
    let mut sim = Simulation::with(Policy::default(), 16, 8);
    sim.stacks = Some(stacks);
    for _ in 0..seconds {
        sim.pass(1.0);
        sim.answer(|rank| if rank == 2 { status.clone() } else { RankStatus::default() });
    }
    sim
}

fn rank_2_is(odd: Motion, usual: Motion, rank: u32) -> Option<(Stack, Motion)> {
    Some((python_stack(rank == 2), if rank == 2 { odd } else { usual }))
}

#[test]
fn a_silent_job_whose_stacks_stay_gets_one_warning_after_a_minute_and_goes_on() {
    let stacks = |rank| rank_2_is(Motion::Still, Motion::Unchanged, rank);
    assert_eq!(silent_for(59, stacks, RankStatus::default()).warnings().len(), 0);
    assert_eq!(silent_for(70, stacks, RankStatus::default()).warnings().len(), 1);
    let sim = silent_for(7200, stacks, RankStatus::default());
    assert!(!sim.supervisor.is_stopping());
    let [warning] = &sim.warnings()[..] else { panic!("{:?}", sim.warnings()) };
    let headline = "rank 2 on host1 is at data.py:88 in next_batch; \
                    the other 15 wait at train.py:41 in all_reduce";
    assert_eq!(warning.lines().next(), Some(headline));
}

#[test]
fn evaluation_and_checkpoints_get_no_warning_and_uneven_work_only_a_late_one() {
    let evaluating = |rank| rank_2_is(Motion::Moved, Motion::Still, rank);
    assert_eq!(silent_for(7200, evaluating, RankStatus::default()).warnings().len(), 0);

    let saving = |rank| rank_2_is(Motion::Unchanged, Motion::Still, rank);
    let (activity, since_progress) = (Activity::Writing, Some(Duration::ZERO));
    let writing = RankStatus { activity, since_progress, ..RankStatus::default() };
    assert_eq!(silent_for(7200, saving, writing).warnings().len(), 0);

    let unproven = |rank| rank_2_is(Motion::Unchanged, Motion::Unchanged, rank);
    assert_eq!(silent_for(300, unproven, RankStatus::default()).warnings().len(), 0);
    assert_eq!(silent_for(360, unproven, RankStatus::default()).warnings().len(), 1);
}

fn waiting_in(call: &str, motion: Motion) -> Option<(Stack, Motion)> {
    Some((Stack { waits_in: Some(call.into()), ..python_stack(false) }, motion))
}

#[test]
fn ranks_that_all_stay_in_one_call_get_a_late_warning_unless_it_may_compile_or_end() {
    let warnings = |seconds, stacks| silent_for(seconds, stacks, RankStatus::default()).warnings();
    assert_eq!(warnings(300, |_| waiting_in("MPI_Recv", Motion::Still)).len(), 0);
    let late = warnings(360, |_| waiting_in("MPI_Recv", Motion::Still));
    assert!(late.len() == 1 && late[0].starts_with("all 16 ranks wait at "), "{late:?}");
    assert_eq!(warnings(900, |_| waiting_in("MPI_Recv", Motion::Unchanged)).len(), 0);
    assert_eq!(warnings(900, |_| waiting_in("JAX", Motion::Still)).len(), 0);
}

#[test]
fn a_short_limit_does_not_take_a_librarys_pause_between_retries_for_a_hang() {
    let stall_timeout = Some(Duration::from_secs(10));
    let mut sim = Simulation::with(Policy { stall_timeout, ..Policy::default() }, 4, 2);
    sim.stacks =
        Some(|rank| waiting_in(if rank == 2 { "connect" } else { "accept" }, Motion::Still));
    let mut hangs_after = |tenths| {
        (0..tenths).for_each(|_| sim.pass(0.1));
        sim.supervisor.job().stacks.hang.clone()
    };
    assert_eq!([hangs_after(25), hangs_after(25)], [None, Some(vec![2])]);
}

#[test]
fn a_hang_is_known_only_while_it_lasts_and_then_no_limit_is_to_be_raised() {
    let timeout = Some(Duration::from_secs(400));
    let mut sim = Simulation::with(Policy { timeout, ..Policy::default() }, 4, 2);
    let hanging = |rank| rank_2_is(Motion::Still, Motion::Still, rank);
    let mut hang_after = |seconds, stacks| {
        sim.stacks = Some(stacks);
        (0..seconds).for_each(|_| sim.pass(1.0));
        sim.supervisor.job().stacks.hang.clone()
    };
    assert_eq!(hang_after(100, hanging), Some(vec![2]));
    assert_eq!(hang_after(30, |rank| rank_2_is(Motion::Moved, Motion::Still, rank)), None);
    assert_eq!(hang_after(270, hanging), Some(vec![2]));
    let (code, text) = sim.end();
    assert!(code == 124 && text.contains("timed out") && !text.contains("raise"), "{text}");
}

#[test]
fn ranks_that_wait_for_nobody_get_no_warning() {
    let asleep = |_| Some((python_stack(true), Motion::Still));
    assert_eq!(silent_for(7200, asleep, RankStatus::default()).warnings().len(), 0);
}

#[test]
fn the_stacks_of_1024_ranks_that_are_all_elsewhere_fit_a_screen() {
    let timeout = Some(Duration::from_secs(10));
    let mut sim = Simulation::with(Policy { timeout, ..Policy::default() }, 1024, 8);
    sim.stacks = Some(|rank| {
        let mut stack = python_stack(true);
        stack.frames[0].line = Some(rank);
        stack.frames = stack.frames.iter().cycle().take(100).cloned().collect();
        Some((stack, Motion::Moved))
    });
    sim.pass(10.0);
    let (_, text) = sim.end();
    assert!(text.lines().count() <= 24 && text.contains("1019 more are elsewhere"), "{text}");
}

#[test]
fn unanswered_packets_to_a_host_of_the_job_name_both_ends() {
    let timeout = Some(Duration::from_secs(10));
    let mut sim = Simulation::with(Policy { timeout, ..Policy::default() }, 4, 2);
    sim.stacks = None;
    sim.pass(10.0);
    // The second is a logging service.
    for (rank, own, peer) in [(0, "10.0.0.1", "10.0.0.2:4000"), (2, "10.0.0.2", "10.9.9.9:443")] {
        let report = StackReport {
            asked: sim.now,
            stacks: vec![(
                python_stack(false),
                vec![(rank, Motion::Still), (rank + 1, Motion::Still)],
            )],
            addresses: vec![own.parse().unwrap()],
            unanswered: vec![Unanswered { rank, peer: peer.parse().unwrap(), bytes: Some(9000) }],
        };
        sim.emit(rank, RunReport::Stacks(Box::new(report)));
    }
    sim.ends_as(124, "dead_link");
}

fn raised(exception: &str, exit: Exit) -> Exit {
    let lost_peer = exception.contains("by peer");
    Exit { last_words: LastWords { exception: Some(exception.into()), lost_peer }, ..exit }
}

/// Ranks 0, 1 and 3 have lost rank 2.
fn after_peers_left() -> Simulation {
    let mut sim = Simulation::new();
    for rank in [0, 1, 3] {
        sim.exit(
            rank,
            raised("RuntimeError: Connection closed by peer", ended(WaitStatus::Code(1))),
        );
    }
    sim.pass(3.0);
    assert_eq!(sim.stops(), []);
    sim
}

#[test]
fn a_rank_that_raises_and_exits_last_is_the_culprit() {
    let mut sim = after_peers_left();
    sim.exit(2, raised("ValueError: bad batch", ended(WaitStatus::Code(7))));
    sim.ends_as(7, "late_culprit");

    let mut sim = after_peers_left();
    sim.pass(2.0);
    sim.exit(
        2,
        raised("ValueError: bad batch", Exit { was_terminated: true, ..ended(TERMINATED) }),
    );
    sim.ends_as(1, "culprit_still_exiting");

    let mut sim = after_peers_left();
    sim.exit(2, ended(WaitStatus::Code(0)));
    sim.ends_as(124, "left_another_library");
}

#[test]
fn ranks_that_gave_up_waiting_show_where_the_rest_are() {
    let mut sim = after_peers_left();
    sim.stacks = Some(|rank| (rank == 2).then(|| (python_stack(true), Motion::Moved)));
    sim.pass(2.0);
    sim.ends_as(1, "gave_up_waiting");
}

#[test]
fn an_mpi_abort_that_only_follows_another_ranks_failure_is_not_the_cause() {
    for (lost_peer, code) in [(true, 7), (false, 14)] {
        let mut sim = Simulation::new();
        let abort = MpiFailure { rank: 2, kind: MpiFailureKind::Aborted(14) };
        sim.supervisor.on_fence_action(Some(FenceAction::Fail(abort)));
        sim.exit(1, ended(WaitStatus::Code(7)));
        let last_words = LastWords { exception: None, lost_peer };
        sim.exit(2, Exit { was_terminated: true, last_words, ..ended(TERMINATED) });
        assert_eq!(sim.end().0, code);
    }
}

#[test]
fn an_mpi_abort_may_follow_too_if_only_a_neighbour_says_so() {
    for (aborter, code) in [(0, 7), (2, 9)] {
        let mut sim = Simulation::with(Policy::default(), 4, 2);
        let abort = MpiFailure {
            rank: aborter,
            kind: MpiFailureKind::Aborted(if aborter == 0 { 14 } else { 9 }),
        };
        sim.supervisor.on_fence_action(Some(FenceAction::Fail(abort)));
        sim.exit(0, ended(WaitStatus::Code(14)));
        let last_words = LastWords { exception: None, lost_peer: true };
        (1..4).step_by(2).for_each(|rank| {
            sim.exit(rank, Exit { last_words: last_words.clone(), ..ended(WaitStatus::Code(14)) })
        });
        sim.exit(2, ended(WaitStatus::Code(code)));
        let (found, text) = sim.end();
        assert!(
            found == WaitStatus::Code(code).code() && text.starts_with("rank 2 on host2"),
            "{text}"
        );
        assert!(text.contains("ranks 0-1,3 failed only because of that"), "{text}");
    }
}

#[test]
fn a_silent_jobs_stacks_are_read_with_caution_and_under_runtime_none_not_at_all() {
    for (runtime, reads) in [(PreloadMode::Auto, true), (PreloadMode::None, false)] {
        let mut sim = Simulation::with(Policy { runtime, ..Policy::default() }, 4, 2);
        sim.pass(120.0);
        let is_periodic = |action: &Action| match action {
            Action::Broadcast(RunRequest::Stacks(request)) => {
                Some(request.occasion == Occasion::Periodic)
            }
            _ => None,
        };
        let requests: Vec<bool> = sim.actions.iter().filter_map(is_periodic).collect();
        assert_eq!((requests.contains(&true), requests.contains(&false)), (reads, false));
    }
}
