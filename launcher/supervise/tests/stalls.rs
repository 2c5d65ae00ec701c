//! Waits that last.

use super::*;

/// All ranks but 3 are in call 42.
fn without_rank_3(
    activity: Activity,
    since_writing: Option<Duration>,
) -> impl Fn(u32) -> View + Copy {
    move |rank| match rank {
        3 => View { activity, since_writing, ..at(4, 41, 41) },
        _ => awaiting(at(4, 42, 41), (rank + 1) % 4),
    }
}

/// Answers the requests for stacks.
fn give_stacks(play: &mut Play, frames: &[&str]) {
    for rank in play.supervisor.awaited_stacks.clone() {
        play.tell(rank, ToHead::Stack(rank, frames.iter().map(|it| it.to_string()).collect()));
    }
    play.pass(0.0);
}

#[test]
fn an_absent_rank_is_named_once_in_a_warning_and_then_ends_the_job() {
    let (mut play, view) = (Play::new(), without_rank_3(Activity::Running, None));
    play.wait(59.0, view);
    assert_eq!(play.warnings().len(), 0);
    (0..540).for_each(|_| play.wait(1.0, view));
    assert_eq!((play.warnings().len(), play.supervisor.is_stopping()), (1, false));
    assert!(play.warnings()[0].starts_with("rank 3 on host2 never entered allreduce 42"));
    play.wait(1.0, view);
    give_stacks(&mut play, &["load (data.py:88)", "main (train.py:12)"]);
    play.ends_as(124, "absent_rank");
}

#[test]
fn a_rank_that_writes_a_checkpoint_gets_more_time_up_to_the_cap() {
    let (mut play, view) = (Play::new(), without_rank_3(Activity::Writing, Some(Duration::ZERO)));
    play.wait(3599.0, view);
    assert!(!play.supervisor.is_stopping());
    play.wait(1.0, view);
    // The stack never comes.
    play.pass(5.0);
    play.ends_as(124, "endless_checkpoint");
}

#[test]
fn ranks_that_all_compute_are_no_stall() {
    for finished in [41, 42] {
        let mut play = Play::new();
        // With 41, the call is queued on every GPU.
        play.wait(7200.0, |_| at(4, 42, finished));
        assert_eq!((play.warnings().len(), play.supervisor.is_stopping()), (0, false));
    }
}

#[test]
fn a_rank_that_is_stopped_inside_the_call_is_the_culprit() {
    let mut play = Play::new();
    let activity = |rank| if rank == 2 { Activity::Stopped } else { Activity::Sleeping };
    play.wait(600.0, |rank| View {
        activity: activity(rank),
        is_inert: true,
        ..awaiting(at(4, 42, 41), (rank + 1) % 4)
    });
    give_stacks(&mut play, &[]);
    play.ends_as(124, "stopped_rank");
}

#[test]
fn an_init_that_waits_for_a_rank_that_has_exited_ends_at_once() {
    let mut play = Play::new();
    play.exit(2, ended(Status::Code(0)));
    play.wait(1.0, |_| at(4, 0, 0));
    play.ends_as(124, "exit_before_init");
}

#[test]
fn an_init_of_some_ranks_does_not_need_the_ones_that_have_exited() {
    let mut play = Play::new();
    play.exit(3, ended(Status::Code(0)));
    play.wait(30.0, |rank| if rank == 0 { at(2, 0, 0) } else { View::default() });
    assert!(!play.supervisor.is_stopping());
}

/// Rank 0 is in one communicator's call and rank 1 in another's; the rest compute.
fn crossed(is_inert: bool) -> impl Fn(u32) -> View + Copy {
    move |rank| {
        let (mut busy, mut other) = (at(2, 5, 4), at(2, 4, 4));
        busy.snapshot.communicators[0].id = rank.into();
        other.snapshot.communicators[0].id = (rank ^ 1).into();
        busy.snapshot.communicators.append(&mut other.snapshot.communicators);
        if rank < 2 { View { is_inert, ..busy } } else { View::default() }
    }
}

#[test]
fn a_circle_of_inert_ranks_ends_the_job_at_once() {
    let mut play = Play::with(Policy { stall_timeout: None, ..Policy::default() }, 4, 2);
    play.wait(1.0, crossed(true));
    play.ends_as(124, "deadlock");
}

#[test]
fn a_circle_that_another_thread_could_break_gets_the_whole_stall_timeout() {
    let mut play = Play::new();
    play.wait(599.0, crossed(false));
    assert!(!play.supervisor.is_stopping());
    play.wait(1.0, crossed(false));
    assert!(play.supervisor.is_stopping());
}

#[test]
fn a_call_that_all_ranks_have_entered_is_never_taken_for_a_deadlock() {
    for (entered, finished) in [(0, 0), (42, 41)] {
        let mut play = Play::new();
        play.wait(599.0, |rank| View {
            is_inert: true,
            ..awaiting(at(4, entered, finished), (rank + 1) % 4)
        });
        assert!(!play.supervisor.is_stopping());
    }
}

#[test]
fn one_absent_rank_is_found_among_16384() {
    let mut play = Play::with(Policy::default(), 16_384, 8);
    let waiting = |rank| View { is_inert: true, ..awaiting(at(16_384, 9, 8), (rank + 1) % 16_384) };
    play.wait(600.0, |rank| if rank == 5000 { at(16_384, 8, 8) } else { waiting(rank) });
    give_stacks(&mut play, &[]);
    play.ends_as(124, "large_stall");
}
