//! Preloaded programs, and ranks whose calls are only watched.

use rcx_runtime::recorder::History;

use super::*;
use crate::protocol::PreloadMode;

fn preloaded(runtime: PreloadMode, ranks: u32) -> Simulation {
    Simulation::with(Policy { runtime, ..Policy::default() }, ranks, 2)
}

/// A rank whose snapshot shows these calls.
fn made(calls: impl IntoIterator<Item = Signature>) -> RankStatus {
    let collectives: Vec<Signature> = calls.into_iter().collect();
    let last = collectives.last().map_or(0, Signature::number);
    let mut status = at(4, last, last);
    status.snapshot.communicators[0].history = Some(History { collectives, ..History::default() });
    status
}

#[test]
fn by_default_a_preloaded_program_gets_one_warning_and_goes_on() {
    let watched = |rank| made((30..=if rank == 3 { 41 } else { 45 }).map(call));
    let on_rcx = |rank| at(4, if rank == 3 { 41 } else { 45 }, 41);
    let statuses: [(_, &dyn Fn(u32) -> RankStatus); 2] =
        [(PreloadMode::Watch, &watched), (PreloadMode::Rcx, &on_rcx)];
    for (runtime, status) in statuses {
        let mut sim = preloaded(runtime, 4);
        (0..100).for_each(|_| sim.wait(60.0, status));
        let [warning] = &sim.warnings()[..] else { panic!("{:?}", sim.warnings()) };
        assert!(warning.starts_with("rank 3 on host2 never entered allreduce 42"), "{warning}");
        assert!(warning.ends_with("--stall-timeout would end it."), "{warning}");
        assert!(!sim.supervisor.is_stopping());
    }
}

#[test]
fn watched_ranks_that_have_made_the_same_calls_are_no_stall() {
    let mut sim = preloaded(PreloadMode::Watch, 4);
    (0..120).for_each(|_| sim.wait(60.0, |_| made((30..=45).map(call))));
    assert_eq!((sim.warnings().len(), sim.supervisor.is_stopping()), (0, false));
}

#[test]
fn a_job_that_runs_on_after_a_mismatch_is_ended_though_no_rank_waits() {
    let mut sim = preloaded(PreloadMode::Watch, 4);
    sim.pass(5.0);
    sim.emit(0, RunReport::Summary(RanksSummary { uses_library: true, ..RanksSummary::default() }));
    // The ranks are read at different moments, and rank 2's hash of its earlier calls differs.
    let status = |rank: u32| {
        let past = u64::from(rank == 2) << 40;
        let milestone = serde_json::from_value(json!([512, 1024, past])).unwrap();
        made([milestone, call(600 + u64::from(rank) * 50)])
    };
    sim.answer(status);
    assert!(sim.actions.contains(&Action::Send(1, RunRequest::QueryHistory(2))));
    sim.answer(status);
    let (code, report) = sim.end();
    assert!(report.starts_with("mismatched calls: rank 2 on host2 and ranks 0-1 "), "{report}");
    assert!(report.contains("differed in a call before allreduce 512") && code == 124, "{report}");
}

#[test]
fn watched_ranks_are_queried_again_though_their_hosts_have_no_news() {
    let mut sim = preloaded(PreloadMode::Auto, 4);
    let summary = RanksSummary { uses_vendors_library: true, ..RanksSummary::default() };
    sim.emit(0, RunReport::Summary(summary));
    for _ in 0..3 {
        assert!(sim.actions.contains(&Action::Broadcast(RunRequest::QueryRanks(sim.now))));
        sim.answer(|_| made([call(1)]));
        sim.pass(5.0);
    }
}

#[test]
fn a_root_is_not_ended_because_the_others_have_left() {
    let broadcast: Signature = serde_json::from_value(json!([2, 8, 4])).unwrap();
    for (last, is_fatal) in [(broadcast, false), (call(2), true)] {
        let mut sim = preloaded(PreloadMode::Watch, 2);
        sim.exit(1, Exit { snapshot: made([call(1)]).snapshot, ..ended(WaitStatus::Code(0)) });
        sim.wait(5.0, |_| made([call(1), last]));
        assert_eq!(sim.supervisor.is_stopping(), is_fatal);
    }
}

#[test]
fn a_crash_after_a_mismatch_is_reported_with_it() {
    let mut sim = preloaded(PreloadMode::Watch, 4);
    let odd = serde_json::from_value(json!([2, 1000, 0])).unwrap();
    for rank in 0..4 {
        let snapshot = made([call(1), if rank == 1 { odd } else { call(2) }]).snapshot;
        sim.exit(rank, Exit { snapshot, was_terminated: rank > 0, ..ended(WaitStatus::Code(3)) });
    }
    sim.ends_as(3, "crash_after_mismatch");
}

#[test]
fn by_default_a_stall_in_an_observed_library_only_warns() {
    let mut sim = preloaded(PreloadMode::Auto, 4);
    let summary = RanksSummary { uses_vendors_library: true, ..RanksSummary::default() };
    for _ in 0..100 {
        sim.pass(60.0);
        sim.emit(0, RunReport::Summary(summary.clone()));
        sim.answer(|rank| made((30..=if rank == 3 { 41 } else { 45 }).map(call)));
    }
    let [warning] = &sim.warnings()[..] else { panic!("{:?}", sim.warnings()) };
    assert!(warning.starts_with("rank 3 on host2 never entered allreduce 42"), "{warning}");
    assert!(!sim.supervisor.is_stopping());
}

#[test]
fn neither_a_job_that_is_starting_nor_one_that_answers_slowly_is_kept_busy_with_queries() {
    let mut sim = Simulation::new();
    let job = JobState::new(vec!["host1".into(), "host2".into()], [0, 0, 1, 1]);
    sim.supervisor = Supervisor::new(Policy::default(), job, Duration::ZERO);
    let is_queried_after = |sim: &mut Simulation, seconds: f64| {
        sim.pass(seconds);
        let (uses_library, longest_wait) = (true, sim.now);
        let summary = RanksSummary { uses_library, longest_wait, ..Default::default() };
        sim.emit(0, RunReport::Summary(summary));
        sim.last_query.take().is_some()
    };
    (0..3).for_each(|rank| sim.emit(rank, RunReport::Started { rank, pid: 100 }));
    assert!(!is_queried_after(&mut sim, 20.0));
    assert!(is_queried_after(&mut sim, 11.0));
    sim.pass(4.0);
    sim.answer(|_| at(4, 41, 41));
    // A silent job is queried for that reason too.
    sim.feed(Event::Output);
    sim.last_query = None;
    assert!(!is_queried_after(&mut sim, 11.0));
    assert!(is_queried_after(&mut sim, 1.0));
}
