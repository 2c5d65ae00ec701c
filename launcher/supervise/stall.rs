//! Works out which ranks wait for which, from one query of all ranks, for the stall detector and
//! `rcx status`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use rcx_runtime::Signature;
use rcx_runtime::recorder::{CommunicatorState, Phase};

use super::{JobState, RankState, call_history};
use crate::protocol::Activity;

#[derive(Clone, Debug, PartialEq)]
pub struct Stall {
    /// The waits for a culprit come first.
    pub waits: Vec<Wait>,
    /// Ranks that are waited for but wait for nobody. Empty if the waits form a cycle.
    pub culprits: Vec<u32>,
    /// The longest wait.
    pub waited: Duration,
    /// The ranks can never go on.
    pub is_deadlock: bool,
}

/// Ranks that wait in one call for the same ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    /// `None` in init.
    pub call: Option<Signature>,
    pub waiters: Vec<u32>,
    pub awaited: Vec<u32>,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// The awaited ranks have not entered the call.
    Absent,
    /// Data to or from them does not move.
    Stuck,
    /// Some of them have not entered an init that takes only some of the job's ranks.
    PerhapsAbsent,
    /// They have enqueued the call on a stream, behind a call of another communicator.
    Queued,
    /// They have made the call, and their GPUs have not started its kernel.
    NotStarted,
}

/// The job's ranks that are in one communicator, each with its state of it.
type Members<'a> = Vec<(u32, &'a CommunicatorState)>;

impl Stall {
    /// Counts a rank as waiting once its page has been the same for `quiet`.
    pub fn find(job: &JobState, quiet: Duration) -> Option<Self> {
        let mut waits = waits(job, quiet);
        let waiters: BTreeSet<u32> = waits.iter().flat_map(|wait| &wait.waiters).copied().collect();
        let waited =
            waiters.iter().filter_map(|&rank| job.status(rank)).map(|it| it.unchanged).max()?;
        let awaited = waits.iter().flat_map(|wait| &wait.awaited).copied();
        let culprits: BTreeSet<u32> = awaited.filter(|rank| !waiters.contains(rank)).collect();
        let is_indirect = |wait: &Wait| !wait.awaited.iter().any(|rank| culprits.contains(rank));
        waits.sort_by_cached_key(|wait| {
            (is_indirect(wait), wait.reason, usize::MAX - wait.waiters.len())
        });
        Some(Self { waits, culprits: culprits.into_iter().collect(), waited, is_deadlock: false })
    }

    /// Narrows the stall to the ranks that wait for one that has exited, if there are any.
    pub fn prove_by_exit(&self, job: &JobState) -> Option<Self> {
        let has_ended = |&rank: &u32| matches!(job.rank_state(rank), RankState::Ended(_));
        let mut absences = self.waits.iter().filter(|wait| wait.reason == Reason::Absent);
        let wait = absences.find(|wait| wait.awaited.iter().any(has_ended))?;
        let culprits: Vec<u32> = wait.awaited.iter().copied().filter(has_ended).collect();
        let waits = vec![Wait { awaited: culprits.clone(), ..wait.clone() }];
        Some(Self { waits, culprits, waited: self.waited, is_deadlock: true })
    }

    /// Narrows the stall to ranks that have been blocked for `settled` and wait only for each
    /// other, if there are any.
    pub fn prove_by_cycle(&self, job: &JobState, settled: Duration) -> Option<Self> {
        // An init or a collective that all its ranks have entered will finish, however slowly.
        let may_last = |wait: &&Wait| {
            wait.reason == Reason::Absent || wait.call.is_some_and(|it| it.is_message())
        };
        let waiters: BTreeSet<u32> =
            self.waits.iter().filter(may_last).flat_map(|wait| &wait.waiters).copied().collect();
        let may_move = |&rank: &u32| match job.rank_state(rank) {
            RankState::Running(status) => {
                !(waiters.contains(&rank)
                    && status.all_threads_blocked
                    && status.unchanged >= settled)
            }
            // A wait for a rank that has gone ends by itself, with an error or that rank's last
            // message.
            RankState::Ended(_) | RankState::Lost | RankState::Unknown => true,
        };
        let mut waits_on: HashMap<u32, Vec<usize>> = HashMap::new();
        for (index, wait) in self.waits.iter().enumerate() {
            wait.awaited.iter().for_each(|&rank| waits_on.entry(rank).or_default().push(index));
        }
        // A rank that can progress may unblock those that wait for it, and so on transitively.
        let mut free: BTreeSet<u32> = (0..job.size()).filter(may_move).collect();
        let mut unvisited: Vec<u32> = free.iter().copied().collect();
        let mut ended = BTreeSet::new();
        while let Some(rank) = unvisited.pop() {
            for index in waits_on.remove(&rank).into_iter().flatten().filter(|&it| ended.insert(it))
            {
                unvisited.extend(self.waits[index].waiters.iter().filter(|&&it| free.insert(it)));
            }
        }
        let is_bound = |wait: &&Wait| wait.waiters.iter().any(|rank| !free.contains(rank));
        let waits: Vec<Wait> = self.waits.iter().filter(is_bound).cloned().collect();
        let culprits = Vec::new();
        (!waits.is_empty()).then_some(Self {
            waits,
            culprits,
            waited: self.waited,
            is_deadlock: true,
        })
    }
}

/// Whether a rank may count as waiting. A stopped rank does not, since its page is out of date.
pub(super) fn may_wait(job: &JobState, rank: u32, quiet: Duration) -> bool {
    job.status(rank).is_some_and(|it| it.unchanged >= quiet && it.activity != Activity::Stopped)
}

fn waits(job: &JobState, quiet: Duration) -> Vec<Wait> {
    let mut communicators: BTreeMap<u64, Members<'_>> = BTreeMap::new();
    for rank in 0..job.size() {
        for state in job.rank_state(rank).snapshot().into_iter().flat_map(|it| &it.communicators) {
            communicators.entry(state.id).or_default().push((rank, state));
        }
    }
    let may_wait = |rank| may_wait(job, rank, quiet);
    let mut waits = call_history::waits(job, may_wait);
    for members in communicators.values() {
        let waiting: Members<'_> = members
            .iter()
            .copied()
            .filter(|&(rank, state)| may_wait(rank) && state.is_in_call())
            .collect();
        waits.extend(in_init(job, members, &waiting));
        waits.extend(in_collectives(job, members, &waiting));
        waits.extend(on_peers(job, &waiting));
    }
    waits.retain(|wait| !wait.waiters.is_empty() && !wait.awaited.is_empty());
    waits
}

fn in_init(job: &JobState, members: &Members<'_>, waiting: &Members<'_>) -> Option<Wait> {
    let waiters = ranks_where(waiting, |_, state| state.phase == Phase::Joining);
    let size = waiting.first().filter(|_| !waiters.is_empty())?.1.size;
    if members.len() >= size as usize {
        let awaited = ranks_where(members, |_, state| state.phase == Phase::Joining);
        // The others waited for a rank that has only just come, so the init is moving again.
        let is_new = |&rank: &u32| {
            waiters.binary_search(&rank).is_err()
                && job.status(rank).is_some_and(|it| it.activity != Activity::Stopped)
        };
        let is_moving = awaited.iter().any(is_new);
        return (!is_moving).then_some(Wait {
            call: None,
            waiters,
            awaited,
            reason: Reason::Stuck,
        });
    }
    let joined: BTreeSet<u32> = members.iter().map(|&(rank, _)| rank).collect();
    let awaited = (0..job.size()).filter(|rank| !joined.contains(rank)).collect();
    let takes_all = size == job.size() && joined.len() == members.len();
    Some(Wait {
        call: None,
        waiters,
        awaited,
        reason: if takes_all { Reason::Absent } else { Reason::PerhapsAbsent },
    })
}

fn in_collectives(job: &JobState, members: &Members<'_>, waiting: &Members<'_>) -> Vec<Wait> {
    let mut calls: BTreeMap<u64, (Signature, Vec<u32>)> = BTreeMap::new();
    for (rank, call) in waiting.iter().filter_map(|(rank, state)| Some((*rank, state.current?))) {
        calls.entry(call.number()).or_insert((call, Vec::new())).1.push(rank);
    }
    let wait = |(number, (call, waiters))| {
        let absent =
            ranks_where(members, |_, state| state.entered.map_or(0, |it| it.number()) < number);
        if !absent.is_empty() {
            return Wait { call: Some(call), waiters, awaited: absent, reason: Reason::Absent };
        }
        // All ranks have entered the call, so blame only a stopped one: the call may just be queued
        // behind long kernels on every GPU.
        let is_stopped = |rank| job.status(rank).is_some_and(|it| it.activity == Activity::Stopped);
        let awaited =
            ranks_where(members, |rank, state| state.finished < number && is_stopped(rank));
        Wait { call: Some(call), waiters, awaited, reason: Reason::Stuck }
    };
    calls.into_iter().map(wait).collect()
}

fn on_peers(job: &JobState, waiting: &Members<'_>) -> impl Iterator<Item = Wait> {
    let each =
        waiting.iter().flat_map(|&(rank, state)| state.awaited.iter().map(move |it| (rank, it)));
    each.filter_map(|(rank, awaited)| {
        let peer = awaited.job_rank.filter(|&peer| peer < job.size())?;
        Some(Wait {
            call: awaited.call,
            waiters: vec![rank],
            awaited: vec![peer],
            reason: Reason::Stuck,
        })
    })
}

fn ranks_where(members: &Members<'_>, test: impl Fn(u32, &CommunicatorState) -> bool) -> Vec<u32> {
    let mut ranks: Vec<u32> =
        members.iter().filter(|(rank, state)| test(*rank, state)).map(|it| it.0).collect();
    ranks.dedup();
    ranks
}
