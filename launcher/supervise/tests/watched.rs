//! Preloaded programs, and ranks whose calls are only watched.

use rcx_runtime::recorder::History;

use super::*;
use crate::protocol::Runtime;

fn play(runtime: Runtime, ranks: u32) -> Play {
    Play::with(Policy { runtime, ..Policy::default() }, ranks, 2)
}

/// A rank whose snapshot shows these calls.
fn made(calls: impl IntoIterator<Item = Signature>) -> View {
    let collectives: Vec<Signature> = calls.into_iter().collect();
    let last = collectives.last().map_or(0, Signature::number);
    let mut view = at(4, last, last);
    view.snapshot.communicators[0].history = Some(History { collectives, ..History::default() });
    view
}

#[test]
fn by_default_a_preloaded_program_gets_one_warning_and_goes_on() {
    let watched = |rank| made((30..=if rank == 3 { 41 } else { 45 }).map(call));
    let on_rcx = |rank| at(4, if rank == 3 { 41 } else { 45 }, 41);
    let views: [(_, &dyn Fn(u32) -> View); 2] =
        [(Runtime::Watch, &watched), (Runtime::Rcx, &on_rcx)];
    for (runtime, view) in views {
        let mut play = play(runtime, 4);
        (0..100).for_each(|_| play.wait(60.0, view));
        let [warning] = play.warnings()[..] else { panic!("{:?}", play.warnings()) };
        assert!(warning.starts_with("rank 3 on host2 never entered allreduce 42"), "{warning}");
        assert!(warning.ends_with("--stall-timeout would end it."), "{warning}");
        assert!(!play.supervisor.is_stopping());
    }
}

#[test]
fn watched_ranks_that_have_made_the_same_calls_are_no_stall() {
    let mut play = play(Runtime::Watch, 4);
    play.wait(7200.0, |_| made((30..=45).map(call)));
    assert_eq!((play.warnings().len(), play.supervisor.is_stopping()), (0, false));
}

#[test]
fn a_job_that_runs_on_after_a_mismatch_is_ended_though_no_rank_waits() {
    let mut play = play(Runtime::Watch, 4);
    play.pass(5.0);
    play.tell(0, ToHead::Beat(Pulse { uses_library: true, ..Pulse::default() }));
    // The ranks are read at different moments, and rank 2's hash of its earlier calls differs.
    let view = |rank: u32| {
        let past = u64::from(rank == 2) << 40;
        let milestone = serde_json::from_value(json!([512, 1024, past])).unwrap();
        made([milestone, call(600 + u64::from(rank) * 50)])
    };
    play.answer(view);
    assert!(play.actions.contains(&Action::Send(1, ToAgent::Recall(2))));
    play.answer(view);
    let (code, report) = play.end();
    assert!(report.starts_with("mismatched calls: rank 2 on host2 and ranks 0-1 "), "{report}");
    assert!(report.contains("differed in a call before allreduce 512") && code == 124, "{report}");
}

#[test]
fn a_root_is_not_ended_because_the_others_have_left() {
    let broadcast: Signature = serde_json::from_value(json!([2, 8, 4])).unwrap();
    for (last, is_hopeless) in [(broadcast, false), (call(2), true)] {
        let mut play = play(Runtime::Watch, 2);
        play.exit(1, Exit { snapshot: made([call(1)]).snapshot, ..ended(Status::Code(0)) });
        play.wait(5.0, |_| made([call(1), last]));
        assert_eq!(play.supervisor.is_stopping(), is_hopeless);
    }
}

#[test]
fn a_crash_after_a_mismatch_is_reported_with_it() {
    let mut play = play(Runtime::Watch, 4);
    let odd = serde_json::from_value(json!([2, 1000, 0])).unwrap();
    for rank in 0..4 {
        let snapshot = made([call(1), if rank == 1 { odd } else { call(2) }]).snapshot;
        play.exit(rank, Exit { snapshot, was_stopped: rank > 0, ..ended(Status::Code(3)) });
    }
    play.ends_as(3, "crash_after_mismatch");
}
