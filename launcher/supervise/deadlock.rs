//! Proves a deadlock from the order of calls, for the stall detector. The proof holds whatever the
//! programs' other threads do.
//!
//! A rank runs a communicator's calls in order, and a GPU does the same for a stream. So a call
//! that waits blocks all calls behind it, and no new call can help.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rcx_runtime::Signature;
use rcx_runtime::recorder::{CommunicatorState, MOST_AWAITED};

use super::{JobState, Reason, Stall, Wait};
use crate::protocol::RankStatus;

/// A rank, and one of its communicators.
type RankComm = (u32, u64);

/// Why the oldest call of a [`RankComm`] cannot finish.
enum WaitEdge {
    /// These calls wait for these ranks.
    Waits(Vec<(Signature, u32)>),
    /// This collective cannot start, since another communicator's is ahead of it on its stream.
    Queued { call: Signature, behind: u64 },
}

impl Stall {
    /// Narrows the stall to calls that have been blocked for `settled` and wait only for each
    /// other, if there are any.
    pub fn prove_by_order(&self, job: &JobState, settled: Duration) -> Option<Self> {
        let mut edges = edges(job, settled);
        let mut needed_by: BTreeMap<RankComm, Vec<RankComm>> = BTreeMap::new();
        let (mut free, mut crossed) = (Vec::new(), Vec::new());
        for (&node, edge) in &edges {
            let (rank, communicator) = node;
            let needs = match edge {
                WaitEdge::Queued { behind, .. } => vec![((rank, *behind), Some(true))],
                WaitEdge::Waits(waits) => (waits.iter())
                    .map(|(call, peer)| (call, (*peer, communicator)))
                    .map(|(call, peer)| (peer, edges.get(&peer).and_then(|it| it.shuts_out(call))))
                    .collect(),
            };
            for (other, is_shut_out) in needs {
                needed_by.entry(other).or_default().push(node);
                match is_shut_out.filter(|_| edges.contains_key(&other)) {
                    None => free.push(node),
                    Some(true) => crossed.push(node),
                    Some(false) => {}
                }
            }
        }
        // A call that can progress may unblock those that wait for it, and so on transitively.
        let free = with_dependents(free, &needed_by);
        edges.retain(|node, _| !free.contains(node));
        // A collective that all its ranks have entered will finish, however slowly, so each
        // remaining call must depend on a crossed one.
        let deadlocked = with_dependents(crossed, &needed_by);
        if edges.is_empty() || !edges.keys().all(|node| deadlocked.contains(node)) {
            return None;
        }
        let waits = describe(&edges);
        Some(Self { waits, culprits: Vec::new(), waited: self.waited, is_deadlock: true })
    }
}

impl WaitEdge {
    /// Whether this wait keeps its rank from matching a peer's `call`. Returns false if the rank is
    /// in that same collective, and `None` if the call may run regardless.
    fn shuts_out(&self, call: &Signature) -> Option<bool> {
        match self {
            // Earlier sends and receives may be on another stream.
            Self::Queued { call: own, .. } => {
                let is_behind = !call.is_message() && call.number() >= own.number();
                (call.is_on_device() && is_behind).then_some(true)
            }
            Self::Waits(waits) => {
                let mut calls = waits.iter().map(|(own, _)| own);
                let is_same = |own: &Signature| !own.is_message() && own.number() == call.number();
                // Calls on CPU buffers and calls on GPU buffers do not block each other.
                let is_in_line = calls.clone().all(|own| own.is_on_device() == call.is_on_device());
                is_in_line.then(|| call.is_message() || !calls.any(is_same))
            }
        }
    }
}

fn edges(job: &JobState, settled: Duration) -> BTreeMap<RankComm, WaitEdge> {
    let mut edges = BTreeMap::new();
    for rank in 0..job.size() {
        let Some(status) = job.status(rank) else { continue };
        let open = status.snapshot.communicators.iter().filter(|it| it.is_in_call());
        for state in open.filter(|_| status.unchanged >= settled) {
            let edge = waits(status, state).map(WaitEdge::Waits).or_else(|| queued(status, state));
            edges.extend(edge.map(|edge| ((rank, state.id), edge)));
        }
    }
    edges
}

/// The calls that a communicator waits in, with their peers, or `None` unless all are known.
fn waits(status: &RankStatus, state: &CommunicatorState) -> Option<Vec<(Signature, u32)>> {
    let is_known =
        status.stuck_comms.contains(&state.id) && (1..MOST_AWAITED).contains(&state.awaited.len());
    // A tagged message keeps no order with other calls, so another thread may still match it.
    let in_order = |call: Option<Signature>| call.filter(|it| !it.is_tagged());
    is_known.then(|| state.awaited.iter().map(|it| in_order(it.call).zip(it.job_rank)).collect())?
}

fn queued(status: &RankStatus, state: &CommunicatorState) -> Option<WaitEdge> {
    let (call, stream) = state.current.zip(state.stream).filter(|_| state.awaited.is_empty())?;
    let runs_there = |other: &&CommunicatorState| {
        let is_current = |it: &Signature| other.current == Some(*it);
        other.stream == Some(stream)
            && waits(status, other).is_some_and(|all| all.iter().any(|(it, _)| is_current(it)))
    };
    let ahead = status.snapshot.communicators.iter().find(runs_there)?;
    Some(WaitEdge::Queued { call, behind: ahead.id })
}

fn with_dependents(
    mut unvisited: Vec<RankComm>,
    needed_by: &BTreeMap<RankComm, Vec<RankComm>>,
) -> BTreeSet<RankComm> {
    let mut found = BTreeSet::new();
    while let Some(node) = unvisited.pop() {
        if found.insert(node) {
            unvisited.extend(needed_by.get(&node).into_iter().flatten());
        }
    }
    found
}

fn describe(edges: &BTreeMap<RankComm, WaitEdge>) -> Vec<Wait> {
    let mut described = Vec::new();
    for (&(rank, communicator), edge) in edges {
        let WaitEdge::Waits(waits) = edge else { continue };
        described.extend(waits.iter().map(|&(call, peer)| {
            let is_queued =
                matches!(edges.get(&(peer, communicator)), Some(WaitEdge::Queued { .. }));
            let reason = if is_queued { Reason::Queued } else { Reason::Stuck };
            Wait { call: Some(call), waiters: vec![rank], awaited: vec![peer], reason }
        }));
    }
    described
}
