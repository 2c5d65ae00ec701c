//! Keeps each rank's recent pace, asks [`straggler`] for a verdict every few seconds, and adds up
//! what each straggler costs. A new one is reported once its host has been inspected.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::straggler::{self, Lag, Observed};
use super::{Action, Finding, JobState, Policy};
use crate::protocol::pace::{Interval, Membership, PaceReport, PaceSample};
use crate::protocol::{PreloadMode, RunRequest};

const BETWEEN_VERDICTS: Duration = Duration::from_secs(2);
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(5);
/// Of stragglers that appear together, the hosts of this many are inspected.
const MOST_INSPECTED: usize = 4;
/// At least a minute.
const KEPT_INTERVALS: usize = 256;
/// The seconds over which [`RankPace::waiting_share`] is taken.
const RECENT: f32 = 60.0;

#[derive(Clone, Default)]
pub struct RankPace {
    intervals: VecDeque<Interval>,
    memberships: Vec<Membership>,
    pub calls: u64,
    /// The seconds spent in calls that have ended.
    pub waited: f64,
    /// The time since one of its calls last ended.
    pub idle: Duration,
    waiting: Duration,
    pub waits_on_gpu: bool,
}

/// A rank that is, or has been, a straggler.
#[derive(Clone, Debug, PartialEq)]
pub struct Straggler {
    /// From the latest verdict against it.
    pub lag: Lag,
    /// When it became slow, from the launch.
    pub since: Duration,
    /// The seconds that it has cost the job.
    pub cost: f64,
    pub is_slow_now: bool,
    /// `None` unless its host has answered an inspection.
    pub symptoms: Option<Vec<String>>,
    /// The time up to which `cost` has been counted.
    counted_until: Duration,
}

pub struct PaceTracker {
    judges: bool,
    next_verdict: Duration,
    /// New stragglers, and when they are reported even if their hosts have not answered.
    unreported: Option<(Vec<u32>, Duration)>,
}

impl RankPace {
    fn add(&mut self, sample: PaceSample) {
        for interval in sample.intervals {
            self.calls += u64::from(interval.calls);
            self.waited += f64::from(interval.waited);
            if self.intervals.len() == KEPT_INTERVALS {
                self.intervals.pop_front();
            }
            self.intervals.push_back(interval);
        }
        if let Some(memberships) = sample.memberships {
            self.memberships = memberships;
        }
        (self.idle, self.waiting) = (sample.idle, sample.waiting);
        self.waits_on_gpu = sample.waits_on_gpu;
    }

    /// The share of about the last minute that the rank has spent in calls.
    pub fn waiting_share(&self) -> f64 {
        let (seconds, waited) =
            (self.idle.as_secs_f32(), self.waiting.min(self.idle).as_secs_f32());
        let mut recent = Interval { seconds, waited, calls: 0 };
        for &interval in self.intervals.iter().rev() {
            if recent.seconds >= RECENT {
                break;
            }
            recent = recent.plus(interval);
        }
        f64::from(recent.share().min(1.0))
    }
}

impl PaceTracker {
    pub fn new(policy: &Policy) -> Self {
        let judges = policy.runtime != PreloadMode::None;
        Self { judges, next_verdict: Duration::ZERO, unreported: None }
    }

    pub fn handle(&mut self, now: Duration, report: PaceReport, job: &mut JobState) -> Vec<Action> {
        match report {
            PaceReport::Samples(samples) => samples.into_iter().for_each(|(rank, sample)| {
                job.ranks[rank as usize].pace.get_or_insert_default().add(sample);
            }),
            PaceReport::Symptoms(rank, symptoms) => {
                job.stragglers.entry(rank).and_modify(|it| it.symptoms = Some(symptoms));
            }
        }
        let mut actions = Vec::new();
        if self.judges && self.next_verdict <= now && self.unreported.is_none() {
            self.next_verdict = now + BETWEEN_VERDICTS;
            let new = account(now, &verdict(job), job);
            let inspect = |&rank: &u32| {
                Action::Send(job.ranks[rank as usize].host, RunRequest::Inspect(rank))
            };
            actions.extend(new.iter().take(MOST_INSPECTED).map(inspect));
            self.unreported = (!new.is_empty()).then_some((new, now + INSPECTION_TIMEOUT));
        }
        let is_inspected = |rank: &u32| job.stragglers[rank].symptoms.is_some();
        let ready = self.unreported.take_if(|(ranks, deadline)| {
            *deadline <= now || ranks.iter().take(MOST_INSPECTED).all(is_inspected)
        });
        actions.extend(ready.map(|(ranks, _)| Action::Report(Finding::Stragglers(ranks))));
        actions
    }
}

fn verdict(job: &JobState) -> Vec<Lag> {
    let mut hosts = BTreeSet::new();
    let observed = job.ranks.iter().zip(0..).filter_map(|(record, rank)| {
        let is_first_on_host = hosts.insert(record.host);
        let is_running = record.exit.is_none() && job.is_connected(record.host);
        let RankPace { intervals, memberships, .. } =
            record.pace.as_ref().filter(|_| is_running)?;
        Some(Observed { rank, intervals, memberships, is_first_on_host })
    });
    straggler::find(&observed.collect::<Vec<_>>())
}

/// Adds a verdict to the job's stragglers, and returns those that are new.
fn account(now: Duration, lags: &[Lag], job: &mut JobState) -> Vec<u32> {
    let stragglers: &mut BTreeMap<u32, Straggler> = &mut job.stragglers;
    let new = lags.iter().map(|it| it.rank).filter(|it| !stragglers.contains_key(it)).collect();
    stragglers.values_mut().for_each(|it| it.is_slow_now = false);
    for &lag in lags {
        // While the job pauses, the verdict rests on the same intervals and nothing is lost.
        let idle = job.ranks[lag.rank as usize].pace.as_ref().map_or(Duration::ZERO, |it| it.idle);
        let until = now.saturating_sub(idle);
        let since = until.saturating_sub(Duration::from_secs_f32(lag.age));
        let straggler = stragglers.entry(lag.rank).or_insert(Straggler {
            lag,
            since,
            cost: 0.0,
            is_slow_now: true,
            symptoms: None,
            counted_until: since,
        });
        let uncounted = until.saturating_sub(straggler.counted_until.max(since));
        straggler.cost += uncounted.as_secs_f64() * f64::from(lag.loss());
        (straggler.lag, straggler.is_slow_now) = (lag, true);
        straggler.counted_until = straggler.counted_until.max(until);
    }
    new
}
