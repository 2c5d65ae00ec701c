//! The supervisor's stall detector. From summaries it decides when to query the ranks, and from
//! their statuses whether to warn or to end the job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Action, Finding, JobState, Mismatch, Policy, RankState, Stall, call_history, stall};
use crate::protocol::{Activity, Exit, PreloadMode, RanksSummary, RunRequest};

/// How long ranks get after a mismatch to see their error and exit by themselves.
pub const TIME_TO_REACT: Duration = Duration::from_secs(2);
/// A cycle of waits is proof only if it is this old and the query took less than half as long. Then
/// all its waits held at the same moment.
const SETTLED: Duration = Duration::from_secs(1);
/// Like [`SETTLED`], for ranks that have running threads. It gives a program's own watchdog time to
/// act, and far exceeds the age of an agent's evidence.
const SETTLED_IN_ORDER: Duration = Duration::from_secs(4);
/// A rank that moves data, as for a checkpoint, is waited for up to this many times the stall timeout.
pub const CHECKPOINT_FACTOR: u32 = 6;
const STALLED_START: Duration = Duration::from_secs(30);
/// A query is followed by a pause of so many times its length, so that slow hosts are left to work.
const PAUSE_FACTOR: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A host that does not answer a query is usually declared lost before this.
const QUERY_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a job may go without using the library before the user is told.
const UNSEEN_AFTER: Duration = Duration::from_secs(30);
/// The same for a preloaded program, which may take minutes to load its modules.
const PRELOAD_UNSEEN_AFTER: Duration = Duration::from_secs(300);
/// On NCCL or RCCL, ranks cannot report that they wait, so they are queried regularly. The
/// pause grows by this much for each rank.
const PAUSE_PER_WATCHED_RANK: Duration = Duration::from_millis(2);

pub enum Detection {
    Stall(Stall),
    Mismatch(Mismatch),
}

pub struct StallDetector {
    limit: Option<Duration>,
    ends_stalls: bool,
    stall_timeout_is_given: bool,
    keep_going: bool,
    runtime: PreloadMode,
    pub last_stall: Option<Stall>,
    /// The current query repeats the last one, with the full history of some ranks.
    is_querying_history: bool,
    /// The current query: when it began, and the hosts that have not answered.
    query: Option<(Duration, BTreeSet<usize>)>,
    next_query: Duration,
    /// How many ranks have been spawned, and when the last one was.
    spawned: (u32, Duration),
    /// By host: the communicator for which it reports a mismatch, and since when.
    mismatches: BTreeMap<usize, (u64, Duration)>,
    /// The hosts whose ranks cannot report that they wait.
    watched: BTreeSet<usize>,
    /// The culprits that each warning named.
    warned: BTreeSet<Vec<u32>>,
    /// When to warn that no calls have been seen. `None` once one has.
    unseen_at: Option<Duration>,
}

impl StallDetector {
    pub fn new(policy: &Policy, now: Duration) -> Self {
        let given = policy.stall_timeout.filter(|_| policy.stall_timeout_is_given);
        let preloaded = policy.runtime.preloads().then_some(PRELOAD_UNSEEN_AFTER);
        Self {
            limit: policy.stall_timeout,
            ends_stalls: policy.ends_stalls(),
            stall_timeout_is_given: policy.stall_timeout_is_given,
            runtime: policy.runtime,
            last_stall: None,
            is_querying_history: false,
            keep_going: policy.keep_going,
            query: None,
            next_query: now,
            spawned: (0, now),
            mismatches: BTreeMap::new(),
            watched: BTreeSet::new(),
            warned: BTreeSet::new(),
            unseen_at: preloaded.or(given.map(|limit| limit.min(UNSEEN_AFTER))).map(|it| now + it),
        }
    }

    pub fn exited(&mut self, exit: &Exit) {
        if !exit.snapshot.communicators.is_empty() {
            self.unseen_at = None;
        }
    }

    /// Abandons the current query if it still awaits this lost host.
    pub fn forget(&mut self, host: usize) {
        self.query.take_if(|(_, pending)| pending.contains(&host));
        self.watched.remove(&host);
    }

    pub fn rank_started(&mut self, now: Duration) {
        self.spawned = (self.spawned.0 + 1, now);
    }

    /// While ranks are still being spawned it is plain what the others wait for, and a query would hold
    /// up the agents that spawn them. A start that has stalled is queried in time for the warning.
    pub fn is_starting(&self, now: Duration, job: &JobState) -> bool {
        let (count, last) = self.spawned;
        let settled = if count < job.size() { STALLED_START } else { SETTLED };
        now < last + self.limit.map_or(settled, |limit| settled.min(limit / 10))
    }

    pub fn unseen_calls(&mut self) -> Option<Action> {
        self.unseen_at.take().map(|_| Action::Report(Finding::NoCallsSeen(self.runtime)))
    }

    /// When [`Self::tick`] has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        let query = match &self.query {
            Some((began, _)) => Some(*began + QUERY_TIMEOUT),
            None => (!self.watched.is_empty()).then_some(self.next_query),
        };
        query.into_iter().chain(self.unseen_at).min()
    }

    pub fn take_summary(
        &mut self,
        now: Duration,
        host: usize,
        summary: RanksSummary,
        job: &JobState,
        actions: &mut Vec<Action>,
    ) -> Option<Detection> {
        // A program on NCCL or RCCL has time limits of its own.
        self.ends_stalls &= self.stall_timeout_is_given || !summary.uses_vendors_library;
        if summary.uses_library {
            self.unseen_at = None;
        }
        let is_watched = summary.uses_vendors_library
            || self.runtime == PreloadMode::Watch && summary.uses_library;
        match is_watched {
            true => self.watched.insert(host),
            false => self.watched.remove(&host),
        };
        if let Some((id, message)) = summary.mismatch {
            let same = self.mismatches.get(&host).filter(|&&(earlier, _)| earlier == id);
            let since = same.map_or(now, |&(_, since)| since);
            self.mismatches.insert(host, (id, since));
            return (now >= since + TIME_TO_REACT)
                .then_some(Detection::Mismatch(Mismatch::Reported(message)));
        }
        self.mismatches.remove(&host);
        let waited = summary.longest_wait;
        let is_due = self.next_query <= now
            && !self.is_starting(now, job)
            && self.thresholds().any(|threshold| threshold <= waited)
            && !waited.is_zero();
        if is_due && self.query.is_none() {
            let to_threshold =
                self.thresholds().filter_map(|threshold| threshold.checked_sub(waited)).min();
            self.next_query =
                now + (waited / 4).min(to_threshold.unwrap_or(LONGEST_PAUSE)).min(LONGEST_PAUSE);
            self.begin_query(now, job, actions);
        }
        None
    }

    /// Does what is due whether or not a host has news.
    pub fn tick(
        &mut self,
        now: Duration,
        job: &JobState,
        actions: &mut Vec<Action>,
    ) -> Option<Detection> {
        if self.unseen_at.is_some_and(|at| at <= now) {
            actions.extend(self.unseen_calls());
        }
        if let Some((began, _)) = self.query.take_if(|(began, _)| now >= *began + QUERY_TIMEOUT) {
            return self.judge(now, now - began, job, actions);
        }
        if !self.watched.is_empty() && self.next_query <= now && self.query.is_none() {
            let pause = self.limit.map_or(LONGEST_PAUSE, |limit| LONGEST_PAUSE.min(limit / 10));
            self.next_query =
                now + pause.max(SHORTEST_PAUSE).max(PAUSE_PER_WATCHED_RANK * job.size());
            self.begin_query(now, job, actions);
        }
        None
    }

    fn begin_query(&mut self, now: Duration, job: &JobState, actions: &mut Vec<Action>) {
        self.query = Some((now, job.active_hosts().collect()));
        actions.push(Action::Broadcast(RunRequest::QueryRanks(now)));
    }

    pub fn answered(
        &mut self,
        now: Duration,
        host: usize,
        asked: Duration,
        job: &JobState,
        actions: &mut Vec<Action>,
    ) -> Option<Detection> {
        self.query.as_mut().filter(|(began, _)| *began <= asked)?.1.remove(&host);
        let (began, _) = self.query.take_if(|(_, pending)| pending.is_empty())?;
        self.next_query =
            self.next_query.max(now + (PAUSE_FACTOR * (now - began)).min(LONGEST_REST));
        self.judge(now, now - began, job, actions)
    }

    /// The waiting times at which a warning or a verdict may become due.
    fn thresholds(&self) -> impl Iterator<Item = Duration> + use<> {
        let limits = self.limit.map(|limit| [limit / 10, limit, limit * CHECKPOINT_FACTOR]);
        limits.into_iter().flatten().chain([SETTLED])
    }

    fn judge(
        &mut self,
        now: Duration,
        took: Duration,
        job: &JobState,
        actions: &mut Vec<Action>,
    ) -> Option<Detection> {
        let quiet = self.thresholds().min()? / 2;
        let wanted = call_history::ranks_to_query(job, |it| stall::may_wait(job, it, quiet));
        self.is_querying_history = !self.is_querying_history && !wanted.is_empty();
        if self.is_querying_history {
            let ask =
                |rank| Action::Send(job.ranks[rank as usize].host, RunRequest::QueryHistory(rank));
            actions.extend(wanted.into_iter().map(ask));
            self.begin_query(now, job, actions);
            return None;
        }
        if let Some(found) = call_history::mismatch(job) {
            return Some(Detection::Mismatch(Mismatch::Found(found)));
        }
        self.last_stall = Stall::find(job, quiet);
        let stall = self.last_stall.clone()?;
        // With --keep-going, such a collective fails and the ranks may shrink their communicator.
        let is_final = |stall: &Stall| !self.keep_going || stall.waits[0].call.is_none();
        let by_exit = stall.prove_by_exit(job).filter(is_final);
        let by_cycle = || stall.prove_by_cycle(job, SETTLED.max(2 * took));
        // With --keep-going, another thread may abort the communicator and let the job go on.
        let by_order =
            || stall.prove_by_order(job, SETTLED_IN_ORDER + 2 * took).filter(|_| !self.keep_going);
        if let Some(deadlock) = by_exit.or_else(by_cycle).or_else(by_order) {
            return Some(Detection::Stall(deadlock));
        }
        let limit = self.limit?;
        let is_working = |&rank: &u32| match job.rank_state(rank) {
            RankState::Running(status) if status.activity != Activity::Stopped => {
                status.since_progress.is_some_and(|it| it < limit)
            }
            _ => false,
        };
        let allowed =
            if stall.culprits.iter().any(is_working) { limit * CHECKPOINT_FACTOR } else { limit };
        if stall.waited >= allowed && self.ends_stalls {
            return Some(Detection::Stall(stall));
        }
        if stall.waited >= limit / 10 && self.warned.insert(stall.culprits.clone()) {
            let limit = self.ends_stalls.then_some(limit);
            actions.push(Action::Report(Finding::Stall { stall, limit }));
        }
        None
    }
}
