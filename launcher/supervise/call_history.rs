//! Finds waits and mismatches in NCCL's or RCCL's calls, as the profiler plug-in or
//! `--runtime watch` has recorded them.
//!
//! A rank that has made a call is taken to wait, on its CPU or its GPU, for the ranks that have
//! not. Where all have made it, the plug-in's record of kernels tells a GPU that is held up from a
//! network that is.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rcx_runtime::Signature;
use rcx_runtime::recorder::{CommunicatorState, History, Phase, Snapshot};

use super::{JobState, Reason, Wait};

/// A rank of the job in one communicator.
#[derive(Clone, Copy)]
struct Participant<'a> {
    rank: u32,
    state: &'a CommunicatorState,
    history: &'a History,
}

/// Calls that should have been the same.
#[derive(Clone, Debug, PartialEq)]
pub struct CallMismatch {
    /// Each variant of the call with the ranks that made it, the rarest first. For a send and a
    /// receive, the send comes first.
    pub sides: Vec<(Signature, Vec<u32>)>,
}

impl CallMismatch {
    /// Whether this is the first call that differs. Otherwise an earlier one did, which the
    /// snapshots no longer show.
    pub fn is_first(&self) -> bool {
        self.sides[0].0.has_the_past_of(&self.sides[1].0)
    }
}

impl Participant<'_> {
    fn entered(&self) -> u64 {
        self.state.entered.map_or(0, |call| call.number())
    }

    /// The oldest recorded call with a number above `number`.
    fn call_after(&self, number: u64) -> Option<Signature> {
        self.history.collectives.iter().copied().find(|call| call.number() > number)
    }
}

fn communicators<'a>(
    job: &'a JobState,
    snapshot: impl Fn(u32) -> Option<&'a Snapshot>,
) -> impl Iterator<Item = Vec<Participant<'a>>> {
    let mut communicators: BTreeMap<u64, Vec<Participant<'_>>> = BTreeMap::new();
    for rank in 0..job.size() {
        for state in snapshot(rank).into_iter().flat_map(|it| &it.communicators) {
            if let Some(history) = &state.history {
                communicators.entry(state.id).or_default().push(Participant {
                    rank,
                    state,
                    history,
                });
            }
        }
    }
    // The profiler plug-in takes NCCL's own IDs, which two communicators may share.
    communicators.into_values().filter(|members| {
        let ranks: BTreeSet<u32> = members.iter().map(|it| it.state.rank).collect();
        let is_one = ranks.len() == members.len()
            && members.iter().all(|it| it.state.size == members[0].state.size);
        is_one || members[0].history.kernels.is_none()
    })
}

pub fn waits(job: &JobState, may_wait: impl Fn(u32) -> bool) -> Vec<Wait> {
    let is_waiting = |member: &&Participant<'_>| {
        may_wait(member.rank) && member.state.phase == Phase::Ready && !member.state.has_failed
    };
    let mut waits = Vec::new();
    for members in communicators(job, |rank| job.rank_state(rank).snapshot()) {
        let waiting: Vec<Participant<'_>> = members.iter().filter(is_waiting).copied().collect();
        waits.extend(in_kernel(&members, &waiting).or_else(|| in_collective(&members, &waiting)));
        waits.extend(in_messages(&members, &waiting));
    }
    waits
}

/// The wait in the oldest unfinished kernel, if all ranks have made that call.
fn in_kernel(members: &[Participant<'_>], waiting: &[Participant<'_>]) -> Option<Wait> {
    let kernels = |it: &Participant<'_>| it.history.kernels.unwrap_or_default();
    let call =
        waiting.iter().filter_map(|it| it.history.running()).min_by_key(Signature::number)?;
    let number = call.number();
    if members.iter().any(|it| it.entered() < number) {
        return None;
    }
    let is_in_it =
        |it: &&Participant<'_>| kernels(it).finished < number && number <= kernels(it).started;
    let waiters = ranks(waiting.iter().filter(is_in_it));
    let behind = ranks(members.iter().filter(|it| kernels(it).started < number));
    // A rank in the kernel that does not count as waiting has been stopped, or has exited.
    let inside = ranks(members.iter().filter(is_in_it));
    let idle: Vec<u32> =
        inside.iter().copied().filter(|it| waiters.binary_search(it).is_err()).collect();
    let reason = if behind.is_empty() { Reason::Stuck } else { Reason::NotStarted };
    let awaited = [behind, idle, inside].into_iter().find(|it| !it.is_empty())?;
    Some(Wait { call: Some(call), waiters, awaited, reason })
}

fn in_collective(members: &[Participant<'_>], waiting: &[Participant<'_>]) -> Option<Wait> {
    let reached = members.iter().map(Participant::entered).min()?;
    let call =
        waiting.iter().filter_map(|it| it.call_after(reached)).min_by_key(Signature::number)?;
    let is_certain = call.hears_from_all() && members.iter().all(|it| !it.history.has_lost_calls);
    Some(Wait {
        call: Some(call),
        waiters: ranks(waiting.iter().filter(|it| it.entered() > reached)),
        awaited: ranks(members.iter().filter(|it| it.entered() == reached)),
        // A root may finish without the other ranks, so their exit must not count as proof of a
        // hang.
        reason: if is_certain { Reason::Absent } else { Reason::Stuck },
    })
}

fn in_messages(members: &[Participant<'_>], waiting: &[Participant<'_>]) -> Vec<Wait> {
    let mut waits = Vec::new();
    for (member, peer, [sent, received], [their_sent, their_received]) in pairs(members, waiting) {
        let unmatched = [(received, their_sent), (sent, their_received)]
            .into_iter()
            .find(|(ours, theirs)| ours.number() > theirs.number());
        waits.extend(unmatched.map(|(call, _)| Wait {
            call: Some(call),
            waiters: vec![member],
            awaited: vec![peer],
            reason: Reason::Stuck,
        }));
    }
    waits
}

/// Pairs each of `some` with each peer, where the last send and receive of both sides are known.
fn pairs(
    members: &[Participant<'_>],
    some: &[Participant<'_>],
) -> Vec<(u32, u32, [Signature; 2], [Signature; 2])> {
    let by_rank: HashMap<u32, &Participant<'_>> =
        members.iter().map(|it| (it.state.rank, it)).collect();
    let each = some.iter().flat_map(|it| it.history.messages.iter().map(move |ours| (it, ours)));
    let pairs = each.filter_map(|(member, ours)| {
        let peer = by_rank.get(&ours.peer)?;
        let theirs = peer.history.messages_with(member.state.rank)?;
        Some((member.rank, peer.rank, [ours.sent, ours.received], [theirs.sent, theirs.received]))
    });
    pairs.collect()
}

/// Finds calls that differ between ranks. A communicator that a rank has aborted is skipped, since
/// the program knows and may recover.
pub fn mismatch(job: &JobState) -> Option<CallMismatch> {
    let at_exit = |rank| job.exit(rank).map(|exit| &exit.snapshot);
    communicators(job, |rank| at_exit(rank).or(job.rank_state(rank).snapshot()))
        .filter(|members| {
            members.iter().all(|it| !it.state.has_failed && !it.history.has_lost_calls)
        })
        .find_map(|members| of_collectives(&members).or_else(|| of_messages(&members)))
}

fn of_collectives(members: &[Participant<'_>]) -> Option<CallMismatch> {
    let calls = || members.iter().flat_map(|it| &it.history.collectives);
    let mut seen: HashMap<u64, &Signature> = HashMap::new();
    let odd = calls().filter(|&call| *seen.entry(call.number()).or_insert(call) != call);
    let number = odd.map(Signature::number).min()?;

    let mut sides: Vec<(Signature, Vec<u32>)> = Vec::new();
    for member in members {
        if let Some(call) = member.call_after(number - 1).filter(|it| it.number() == number) {
            match sides.iter_mut().find(|side| side.0 == call) {
                Some((_, ranks)) => ranks.push(member.rank),
                None => sides.push((call, vec![member.rank])),
            }
        }
    }
    sides.sort_by_key(|(_, ranks)| ranks.len());
    Some(CallMismatch { sides })
}

fn of_messages(members: &[Participant<'_>]) -> Option<CallMismatch> {
    // NCCL moves a message whose ends differ in type, or in which the receive is the longer. So
    // that ends a job only if the user has asked for `--runtime watch`.
    if members[0].history.kernels.is_some() {
        return None;
    }
    pairs(members, members).into_iter().find_map(|(sender, receiver, [sent, _], [_, received])| {
        let sides = vec![(sent, vec![sender]), (received, vec![receiver])];
        (sent.number() == received.number() && sent != received).then_some(CallMismatch { sides })
    })
}

/// Chooses a few ranks whose full history would show the first call that differs, or the call that
/// they wait in.
pub fn ranks_to_query(job: &JobState, may_wait: impl Fn(u32) -> bool) -> BTreeSet<u32> {
    let sides = mismatch(job).filter(|it| !it.is_first()).into_iter().flat_map(|it| it.sides);
    // Two ranks from each side, so that the minority stays recognisable.
    let some = sides.take(2).flat_map(|(_, ranks)| ranks.into_iter().take(2));
    let mut wanted: BTreeSet<u32> = some.collect();
    for members in communicators(job, |rank| job.rank_state(rank).snapshot()) {
        let Some(last) = members.iter().min_by_key(|it| it.entered()) else { continue };
        let ahead = members.iter().filter(|it| it.entered() > last.entered() && may_wait(it.rank));
        let nearest = ahead.min_by_key(|it| it.entered());
        let shares_a_call = |it: &&Participant<'_>| {
            let before = last.entered().saturating_sub(1);
            it.call_after(before).is_some_and(|call| call.number() == before + 1)
        };
        if let Some(nearest) = nearest.filter(|it| !shares_a_call(it)) {
            wanted.extend([nearest.rank, last.rank]);
        }
    }
    wanted
}

fn ranks<'a>(members: impl Iterator<Item = &'a Participant<'a>>) -> Vec<u32> {
    let mut ranks: Vec<u32> = members.map(|it| it.rank).collect();
    ranks.dedup();
    ranks
}
