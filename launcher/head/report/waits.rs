//! Renders a `Stall`: which ranks wait for which, in what call, and what those are doing.

use std::collections::BTreeSet;

use rcx_runtime::recorder::Snapshot;

use super::names::{agree, placed, process, ranks};
use super::network;
use crate::base::format::elapsed;
use crate::protocol::Activity;
use crate::supervise::{JobState, RankState, Reason, Stall, Wait};

const MOST_LINES: usize = 4;

/// The first line names the culprits; the rest say what they are doing.
pub fn describe(stall: &Stall, job: &JobState) -> Vec<String> {
    if stall.culprits.is_empty() {
        return cycle(stall, job);
    }
    let first = &stall.waits[0];
    let culprits: Vec<u32> = first
        .awaited
        .iter()
        .copied()
        .filter(|it| stall.culprits.binary_search(it).is_ok())
        .collect();
    let (named, call) = (placed(job, &culprits), call(first));
    let fault = match first.reason {
        Reason::Absent => format!("{named} never entered {call}"),
        Reason::PerhapsAbsent => format!("init lacks some of {named}"),
        Reason::NotStarted => format!(
            "{named} called {call}, but {} not started it, so earlier work there hangs or is slow",
            agree(&culprits, "its GPU has", "their GPUs have")
        ),
        Reason::Stuck | Reason::Queued => {
            format!("{named} {} not take part in {call}", agree(&culprits, "does", "do"))
        }
    };
    let waiters = waiters(stall);
    let (have, them) = (agree(&waiters, "has", "have"), agree(&culprits, "it", "them"));
    let mut lines = vec![format!(
        "{fault}; {} {have} waited {} for {them}",
        ranks(&waiters),
        elapsed(stall.waited)
    )];
    // List stopped and exited ranks first, since they explain more than ranks that are only late.
    let is_ordinary =
        |&rank: &u32| job.status(rank).is_some_and(|it| it.activity != Activity::Stopped);
    let mut shown = stall.culprits.clone();
    shown.sort_by_key(is_ordinary);
    for &rank in shown.iter().take(MOST_LINES) {
        lines.push(format!("  {}", doing(job, rank)));
    }
    lines
}

/// Describes what a rank was still waiting for when it failed, as when the program's own watchdog
/// gave up.
pub fn last_wait(rank: u32, job: &JobState) -> Vec<String> {
    let calls = |snapshot: &Snapshot| -> Vec<_> {
        snapshot.communicators.iter().map(|it| (it.entered, it.finished, it.messages)).collect()
    };
    let seen = &job.ranks[rank as usize];
    let has_not_moved = (seen.status.as_ref().zip(seen.exit.as_ref()))
        .is_some_and(|(status, exit)| calls(&status.snapshot) == calls(&exit.snapshot));
    let stall = job.last_stall.as_ref().filter(|it| has_not_moved && waiters(it).contains(&rank));
    let mut lines = stall.map(|it| describe(it, job)).unwrap_or_default();
    if let Some(first) = lines.first_mut() {
        first.insert_str(0, "it was waiting at the time: ");
    }
    lines
}

/// What to do about a stall that has ended the job. A longer limit helps only a rank that is slow.
pub fn remedy(stall: &Stall, job: &JobState) -> &'static str {
    let is = |activity| {
        let has_it = |&rank: &u32| job.status(rank).is_some_and(|it| it.activity == activity);
        stall.culprits.iter().any(has_it)
    };
    if is(Activity::Stopped) {
        "Find out what stopped it: a signal, a scheduler or a debugger."
    } else if is(Activity::HeldUp) {
        "Keep reading rcx's output, or send it to a file."
    } else if is(Activity::InIo) {
        "Check that host's file systems and GPU. If they are only slow, raise --stall-timeout."
    } else {
        "If such a wait is normal for this job, raise --stall-timeout."
    }
}

/// What to check if the network is at fault, or is the likeliest cause: all ranks are in one call
/// and wait for each other across hosts.
pub fn network_advice(stall: &Stall, job: &JobState) -> Option<Vec<String>> {
    let proof = Some(network::dead_links(job)).filter(|lines| !lines.is_empty());
    let call = stall.waits.first()?.call;
    let is_in_step = |it: &Wait| it.call == call && it.reason == Reason::Stuck;
    let is_likely = !stall.is_deadlock
        && stall.culprits.is_empty()
        && !call.is_some_and(|it| it.is_message())
        && stall.waits.iter().all(is_in_step);
    let host = |rank: &u32| &job.host_of(*rank).name;
    let across = |wait: &Wait| {
        let from = host(wait.waiters.first()?);
        Some((from, wait.awaited.iter().map(host).find(|&to| to != from)?))
    };
    proof.or_else(|| {
        let (from, to) = stall.waits.iter().filter(|_| is_likely).find_map(across)?;
        let health = network::health(from, to);
        Some(vec![format!(
            "All are in the same call, so check the network between {from} and {to}; {health}."
        )])
    })
}

fn cycle(stall: &Stall, job: &JobState) -> Vec<String> {
    let all = waiters(stall);
    let whom = agree(&all, "has waited for itself", "have waited for each other");
    let mut lines = vec![format!("{} {whom} for {}", placed(job, &all), elapsed(stall.waited))];
    let mut told = BTreeSet::new();
    let is_new = |wait: &&Wait| wait.waiters.iter().filter(|&&rank| told.insert(rank)).count() > 0;
    for wait in stall.waits.iter().filter(is_new).take(MOST_LINES) {
        let absence = match wait.reason {
            Reason::Absent => ", which never entered it",
            Reason::Queued => ", whose stream has another communicator's call first",
            Reason::NotStarted => ", whose GPU has not started it",
            Reason::Stuck | Reason::PerhapsAbsent => "",
        };
        let (waiters, awaited) = (placed(job, &wait.waiters), placed(job, &wait.awaited));
        let verb = agree(&wait.waiters, "waits", "wait");
        lines.push(format!("  {waiters} {verb} in {} for {awaited}{absence}", call(wait)));
    }
    lines
}

fn waiters(stall: &Stall) -> Vec<u32> {
    let all: BTreeSet<u32> = stall.waits.iter().flat_map(|wait| &wait.waiters).copied().collect();
    all.into_iter().collect()
}

fn call(wait: &Wait) -> String {
    wait.call.map_or("init".into(), |call| call.to_string())
}

fn doing(job: &JobState, rank: u32) -> String {
    let rank_state = job.rank_state(rank);
    let state = match rank_state {
        RankState::Running(status) => format!("is {}", status.activity),
        RankState::Ended(exit) => exit.status.to_string(),
        RankState::Lost => "was lost with its host".into(),
        RankState::Unknown => "has not been heard from".into(),
    };
    let last = rank_state.snapshot().and_then(|snapshot| snapshot.last_call());
    let last = last.map_or(String::new(), |call| format!("; its last collective was {call}"));
    format!("{} {state}{last}", process(job, rank))
}
