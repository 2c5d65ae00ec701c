//! Proves a deadlock from the order of calls, whatever the programs' other threads may do.
//!
//! A rank runs one communicator's calls one after another, and a GPU does the same with one
//! stream's. So a call that waits holds up all behind it, and no new call can help.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rcx_runtime::Signature;
use rcx_runtime::recorder::{CommunicatorState, MOST_AWAITED};

use super::{Reason, Roster, Stall, Standing, Wait};
use crate::protocol::View;

/// A rank, and one of its communicators.
type Place = (u32, u64);

/// Why a place's oldest call does not end.
enum Hold {
    /// These calls wait for these ranks.
    Waits(Vec<(Signature, u32)>),
    /// This collective cannot start, since another communicator's is ahead of it on its stream.
    Queued { call: Signature, behind: u64 },
}

impl Stall {
    /// Narrows the stall to calls that have stood for `settled` and wait only for each other, if
    /// there are any.
    pub fn prove_by_order(&self, roster: &Roster, settled: Duration) -> Option<Self> {
        let mut holds = holds(roster, settled);
        let mut needed_by: BTreeMap<Place, Vec<Place>> = BTreeMap::new();
        let (mut free, mut crossed) = (Vec::new(), Vec::new());
        for (&place, hold) in &holds {
            let (rank, communicator) = place;
            let needs = match hold {
                Hold::Queued { behind, .. } => vec![((rank, *behind), Some(true))],
                Hold::Waits(waits) => (waits.iter())
                    .map(|(call, peer)| (call, (*peer, communicator)))
                    .map(|(call, peer)| (peer, holds.get(&peer).and_then(|it| it.shuts_out(call))))
                    .collect(),
            };
            for (other, is_shut_out) in needs {
                needed_by.entry(other).or_default().push(place);
                match is_shut_out.filter(|_| holds.contains_key(&other)) {
                    None => free.push(place),
                    Some(true) => crossed.push(place),
                    Some(false) => {}
                }
            }
        }
        // A call that may move may free those that wait for it, and they in turn others.
        let free = with_dependents(free, &needed_by);
        holds.retain(|place, _| !free.contains(place));
        // A collective that all its ranks are in will finish, however slowly.
        let doomed = with_dependents(crossed, &needed_by);
        if holds.is_empty() || !holds.keys().all(|place| doomed.contains(place)) {
            return None;
        }
        let waits = describe(&holds);
        Some(Self { waits, culprits: Vec::new(), waited: self.waited, is_deadlock: true })
    }
}

impl Hold {
    /// Whether this keeps its rank from a peer's `call`: false if it is in that very collective,
    /// and `None` if the call may get its turn regardless.
    fn shuts_out(&self, call: &Signature) -> Option<bool> {
        match self {
            // Messages from before it may be on another stream.
            Self::Queued { call: own, .. } => {
                let is_behind = !call.is_message() && call.number() >= own.number();
                (call.is_on_device() && is_behind).then_some(true)
            }
            Self::Waits(waits) => {
                let mut calls = waits.iter().map(|(own, _)| own);
                let is_same = |own: &Signature| !own.is_message() && own.number() == call.number();
                // The host and the GPU do not wait for each other.
                let is_in_line = calls.clone().all(|own| own.is_on_device() == call.is_on_device());
                is_in_line.then(|| call.is_message() || !calls.any(is_same))
            }
        }
    }
}

fn holds(roster: &Roster, settled: Duration) -> BTreeMap<Place, Hold> {
    let mut holds = BTreeMap::new();
    for rank in 0..roster.size() {
        let Standing::Running(view) = roster.standing(rank) else { continue };
        let open = view.snapshot.communicators.iter().filter(|it| it.is_in_call());
        for state in open.filter(|_| view.unchanged >= settled) {
            let hold = waits(view, state).map(Hold::Waits).or_else(|| queued(view, state));
            holds.extend(hold.map(|hold| ((rank, state.id), hold)));
        }
    }
    holds
}

/// `None` unless all that the communicator waits for is known.
fn waits(view: &View, state: &CommunicatorState) -> Option<Vec<(Signature, u32)>> {
    let is_known =
        view.held.contains(&state.id) && (1..MOST_AWAITED).contains(&state.awaited.len());
    is_known.then(|| state.awaited.iter().map(|it| it.call.zip(it.job_rank)).collect())?
}

fn queued(view: &View, state: &CommunicatorState) -> Option<Hold> {
    let (call, stream) = state.current.zip(state.stream).filter(|_| state.awaited.is_empty())?;
    let runs_there = |other: &&CommunicatorState| {
        let is_current = |it: &Signature| other.current == Some(*it);
        other.stream == Some(stream)
            && waits(view, other).is_some_and(|all| all.iter().any(|(it, _)| is_current(it)))
    };
    let ahead = view.snapshot.communicators.iter().find(runs_there)?;
    Some(Hold::Queued { call, behind: ahead.id })
}

fn with_dependents(
    mut unvisited: Vec<Place>,
    needed_by: &BTreeMap<Place, Vec<Place>>,
) -> BTreeSet<Place> {
    let mut found = BTreeSet::new();
    while let Some(place) = unvisited.pop() {
        if found.insert(place) {
            unvisited.extend(needed_by.get(&place).into_iter().flatten());
        }
    }
    found
}

fn describe(holds: &BTreeMap<Place, Hold>) -> Vec<Wait> {
    let mut described = Vec::new();
    for (&(rank, communicator), hold) in holds {
        let Hold::Waits(waits) = hold else { continue };
        described.extend(waits.iter().map(|&(call, peer)| {
            let is_queued = matches!(holds.get(&(peer, communicator)), Some(Hold::Queued { .. }));
            let reason = if is_queued { Reason::Queued } else { Reason::Stuck };
            Wait { call: Some(call), waiters: vec![rank], awaited: vec![peer], reason }
        }));
    }
    described
}
