//! Decides when to survey the ranks, and when a wait has become too long.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Action, Policy, Roster, Stall, Standing, histories, stall};
use crate::head::report;
use crate::protocol::{Activity, Exit, Pulse, Runtime, ToAgent};

/// What ranks get, after a mismatch, to see their error and exit.
pub const TIME_TO_REACT: Duration = Duration::from_secs(2);
/// A circle of waits is proof only once it is this old, and if the survey took under half of it:
/// then all the waits are known to have held at one moment.
const SETTLED: Duration = Duration::from_secs(1);
/// The same for ranks with threads that still run. It leaves a program's own watchdog a moment, and
/// is far longer than an agent's evidence is old.
const SETTLED_IN_ORDER: Duration = Duration::from_secs(4);
/// A rank that writes a checkpoint is waited for up to this many times the stall timeout.
pub const CHECKPOINT_FACTOR: u32 = 6;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A host that does not answer a survey is usually declared lost before this.
const SURVEY_PATIENCE: Duration = Duration::from_secs(600);
/// How long a job may go without using the library before the user is told.
const UNSEEN_AFTER: Duration = Duration::from_secs(30);
/// The same for a preloaded program, which may take minutes to load its modules.
const PRELOAD_UNSEEN_AFTER: Duration = Duration::from_secs(300);
/// Watched ranks cannot tell that they wait, so they are surveyed all the time. Large jobs get this
/// long for each rank between surveys.
const PAUSE_PER_WATCHED_RANK: Duration = Duration::from_millis(2);

pub enum Verdict {
    Stall(Stall),
    Mismatch(String),
}

pub struct Watch {
    limit: Option<Duration>,
    ends_stalls: bool,
    keep_going: bool,
    runtime: Runtime,
    pub last_stall: Option<Stall>,
    /// The survey under way repeats the last, with more of some ranks' calls.
    is_recalling: bool,
    /// The survey under way: when it began, and the hosts that have not answered.
    survey: Option<(Duration, BTreeSet<usize>)>,
    next_survey: Duration,
    /// By host: since when it has reported a mismatch.
    mismatches: BTreeMap<usize, Duration>,
    /// The culprits that each warning named.
    warned: BTreeSet<Vec<u32>>,
    /// When to say that no calls are seen, until one is.
    unseen_at: Option<Duration>,
}

impl Watch {
    pub fn new(policy: &Policy, now: Duration) -> Self {
        let given = policy.stall_timeout.filter(|_| policy.stall_timeout_is_given);
        let preloaded = (policy.runtime != Runtime::Auto).then_some(PRELOAD_UNSEEN_AFTER);
        Self {
            limit: policy.stall_timeout,
            ends_stalls: policy.ends_stalls(),
            runtime: policy.runtime,
            last_stall: None,
            is_recalling: false,
            keep_going: policy.keep_going,
            survey: None,
            next_survey: now,
            mismatches: BTreeMap::new(),
            warned: BTreeSet::new(),
            unseen_at: preloaded.or(given.map(|limit| limit.min(UNSEEN_AFTER))).map(|it| now + it),
        }
    }

    pub fn exited(&mut self, exit: &Exit) {
        if !exit.snapshot.communicators.is_empty() {
            self.unseen_at = None;
        }
    }

    /// The survey under way can no longer be completed.
    pub fn forget(&mut self, host: usize) {
        self.survey.take_if(|(_, pending)| pending.contains(&host));
    }

    pub fn unseen_calls(&mut self) -> Option<Action> {
        let warning = match self.runtime {
            Runtime::Auto => {
                "--stall-timeout cannot see this job's calls: no rank has used rcx's library so far\n\
                 For an NCCL or RCCL program add --runtime watch. For any other, --silence-timeout \
                 ends a job that stops printing."
            }
            Runtime::Rcx | Runtime::Watch => {
                "--runtime has had no effect so far: no rank has called NCCL or RCCL through rcx\n\
                 The program must link that library dynamically, and wrappers must keep LD_PRELOAD."
            }
        };
        self.unseen_at.take().map(|_| Action::Warn(warning.into()))
    }

    pub fn pulse(
        &mut self,
        now: Duration,
        host: usize,
        pulse: Pulse,
        roster: &Roster,
        actions: &mut Vec<Action>,
    ) -> Option<Verdict> {
        if pulse.uses_library {
            self.unseen_at = None;
        } else if self.unseen_at.is_some_and(|at| at <= now) {
            actions.extend(self.unseen_calls());
        }
        if let Some(message) = pulse.mismatch {
            let since = *self.mismatches.entry(host).or_insert(now);
            return (now >= since + TIME_TO_REACT).then_some(Verdict::Mismatch(message));
        }
        self.mismatches.remove(&host);
        if let Some((began, _)) = self.survey.take_if(|(began, _)| now > *began + SURVEY_PATIENCE) {
            return self.judge(now, now - began, roster, actions);
        }
        let waited = pulse.longest_wait;
        let is_due =
            self.next_survey <= now && self.marks().any(|mark| mark <= waited) && !waited.is_zero();
        if is_due && self.survey.is_none() {
            let to_mark = self.marks().filter_map(|mark| mark.checked_sub(waited)).min();
            self.next_survey =
                now + (waited / 4).min(to_mark.unwrap_or(LONGEST_PAUSE)).min(LONGEST_PAUSE);
            self.begin_survey(now, roster, actions);
        }
        let is_watched = self.runtime == Runtime::Watch && pulse.uses_library;
        if is_watched && self.next_survey <= now && self.survey.is_none() {
            let pause = self.limit.map_or(LONGEST_PAUSE, |limit| LONGEST_PAUSE.min(limit / 10));
            self.next_survey = now + pause.max(PAUSE_PER_WATCHED_RANK * roster.size());
            self.begin_survey(now, roster, actions);
        }
        None
    }

    fn begin_survey(&mut self, now: Duration, roster: &Roster, actions: &mut Vec<Action>) {
        self.survey = Some((now, roster.active_hosts().collect()));
        actions.push(Action::Broadcast(ToAgent::Survey(now)));
    }

    pub fn answered(
        &mut self,
        now: Duration,
        host: usize,
        asked: Duration,
        roster: &Roster,
        actions: &mut Vec<Action>,
    ) -> Option<Verdict> {
        self.survey.as_mut().filter(|(began, _)| *began <= asked)?.1.remove(&host);
        let (began, _) = self.survey.take_if(|(_, pending)| pending.is_empty())?;
        self.judge(now, now - began, roster, actions)
    }

    /// The lengths of wait at which something may have to be done.
    fn marks(&self) -> impl Iterator<Item = Duration> + use<> {
        let limits = self.limit.map(|limit| [limit / 10, limit, limit * CHECKPOINT_FACTOR]);
        limits.into_iter().flatten().chain([SETTLED])
    }

    fn judge(
        &mut self,
        now: Duration,
        took: Duration,
        roster: &Roster,
        actions: &mut Vec<Action>,
    ) -> Option<Verdict> {
        let quiet = self.marks().min()? / 2;
        let wanted = histories::worth_recalling(roster, |it| stall::may_wait(roster, it, quiet));
        self.is_recalling = !self.is_recalling && !wanted.is_empty();
        if self.is_recalling {
            let ask = |rank| Action::Send(roster.ranks[rank as usize].host, ToAgent::Recall(rank));
            actions.extend(wanted.into_iter().map(ask));
            self.begin_survey(now, roster, actions);
            return None;
        }
        if let Some(message) = report::mismatch(roster) {
            return Some(Verdict::Mismatch(message));
        }
        self.last_stall = Stall::find(roster, quiet);
        let stall = self.last_stall.clone()?;
        // With --keep-going, such a collective fails and the ranks may shrink their communicator.
        let is_final = |stall: &Stall| !self.keep_going || stall.waits[0].call.is_none();
        let by_exit = stall.prove_by_exit(roster).filter(is_final);
        let by_circle = || stall.prove_by_circle(roster, SETTLED.max(2 * took));
        // With --keep-going, another thread may abort the communicator and the job go on.
        let by_order = || {
            stall.prove_by_order(roster, SETTLED_IN_ORDER + 2 * took).filter(|_| !self.keep_going)
        };
        if let Some(deadlock) = by_exit.or_else(by_circle).or_else(by_order) {
            return Some(Verdict::Stall(deadlock));
        }
        let limit = self.limit?;
        let is_writing = |&rank: &u32| match roster.standing(rank) {
            Standing::Running(view) if view.activity != Activity::Stopped => {
                view.since_writing.is_some_and(|it| it < limit)
            }
            _ => false,
        };
        let allowed =
            if stall.culprits.iter().any(is_writing) { limit * CHECKPOINT_FACTOR } else { limit };
        if stall.waited >= allowed && self.ends_stalls {
            return Some(Verdict::Stall(stall));
        }
        if stall.waited >= limit / 10 && self.warned.insert(stall.culprits.clone()) {
            let limit = self.ends_stalls.then_some(limit);
            actions.push(Action::Warn(report::stall_warning(&stall, roster, limit)));
        }
        None
    }
}
