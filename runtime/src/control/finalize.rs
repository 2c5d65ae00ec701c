//! The check at finalize. It catches mismatched last calls, which no later call would expose: a
//! broadcast or a send that only one rank makes, or two roots of a broadcast.
//!
//! A rank that finalizes sends a summary of its calls to the service threads of its two neighbours,
//! and of the peers that it exchanged messages with. If any ranks differ in their collectives then
//! two neighbours do. Of each pair, the one that finalizes second compares, so no rank waits for a
//! peer to finalize.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::call_checker::CallChecker;
use super::request::{PeerStatus, Request, TIME_TO_ANSWER, query_status};
use crate::base::os::lock;
use crate::base::wait;
use crate::{Error, ErrorKind, Result, Signature};

/// The most requests that run at once, since each takes a socket.
const MOST_AT_ONCE: usize = 16;

/// The number of messages, keyed by peer and direction (true for sends).
pub(super) type MessageCounts = HashMap<(u32, bool), u64>;

/// What one rank tells another when it finalizes.
#[derive(Serialize, Deserialize)]
pub(super) struct FinalizeSummary {
    /// Its latest collectives, oldest first.
    calls: Vec<Signature>,
    /// The numbers of messages that it has sent to the other rank, and received from it.
    sent: u64,
    received: u64,
}

#[derive(Default)]
pub(super) struct FinalizeState(Mutex<Summaries>);

#[derive(Default)]
struct Summaries {
    /// Set once this rank has begun to finalize.
    own: Option<MessageCounts>,
    of_peers: HashMap<u32, FinalizeSummary>,
    /// The peers that opened a point-to-point connection, even if this rank never received on it.
    callers: BTreeSet<u32>,
}

impl FinalizeState {
    pub(super) async fn check(&self, calls: CallChecker<'_>, counts: &MessageCounts) -> Result<()> {
        let (rank, size) = (calls.peers.rank, calls.peers.size());
        let (mut staying, gone) = {
            let mut finalize = lock(&self.0);
            if finalize.own.replace(counts.clone()).is_some() {
                return Ok(());
            }
            (finalize.callers.clone(), std::mem::take(&mut finalize.of_peers))
        };
        if let Some(error) = gone.iter().find_map(|(&peer, it)| leftover(calls, peer, it, counts)) {
            return Err(error);
        }
        staying.extend([(rank + 1) % size, (rank + size - 1) % size]);
        staying.extend(counts.keys().map(|&(peer, _)| peer));
        staying.retain(|peer| *peer != rank && !gone.contains_key(peer));
        for peers in Vec::from_iter(staying).chunks(MOST_AT_ONCE) {
            let telling = peers.iter().map(|&peer| {
                let summary = summary(calls, peer, counts);
                query_status(calls.peers, peer, Request::Finalize { from: rank, summary })
            });
            let Some(answers) = wait::timeout(TIME_TO_ANSWER, wait::join_all(telling)).await else {
                break;
            };
            for answer in answers {
                if let PeerStatus::Failed(error) = answer
                    && error.kind() == ErrorKind::Mismatch
                {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Handles a peer's summary, and returns any mismatch that it shows. If this rank has not begun
    /// to finalize, the summary is kept until it does.
    pub(super) fn on_peer(
        &self,
        calls: CallChecker<'_>,
        peer: u32,
        summary: FinalizeSummary,
    ) -> Option<Error> {
        let mut finalize = lock(&self.0);
        if let Some(counts) = &finalize.own {
            return leftover(calls, peer, &summary, counts);
        }
        let mismatch = calls.first_difference(peer, &summary.calls);
        finalize.of_peers.insert(peer, summary);
        mismatch
    }

    pub(super) fn has_begun(&self) -> bool {
        lock(&self.0).own.is_some()
    }

    /// Notes a peer's point-to-point connection. Returns false once this rank has begun to
    /// finalize, since the peer would get no summary.
    pub(super) fn accepts_messages_from(&self, peer: u32) -> bool {
        let mut finalize = lock(&self.0);
        finalize.callers.insert(peer);
        finalize.own.is_none()
    }
}

fn summary(calls: CallChecker<'_>, peer: u32, counts: &MessageCounts) -> FinalizeSummary {
    let count = |is_sent| counts.get(&(peer, is_sent)).copied().unwrap_or(0);
    let calls = calls.calls_up_to(calls.recorder.last_entered());
    FinalizeSummary { calls, sent: count(true), received: count(false) }
}

/// Returns the mismatch between two ranks that have both made their last calls, if there is one.
fn leftover(
    calls: CallChecker<'_>,
    peer: u32,
    theirs: &FinalizeSummary,
    counts: &MessageCounts,
) -> Option<Error> {
    let (peers, ours) = (calls.peers, summary(calls, peer, counts));
    let (us, them) = ((peers.name(peers.rank), &ours), (peers.name(peer), theirs));
    calls.first_difference(peer, &theirs.calls).or_else(|| {
        let message = surplus(&us, &them).or_else(|| surplus(&them, &us))?;
        Some(Error::new(ErrorKind::Mismatch, message))
    })
}

/// Describes a call of one rank that has no counterpart on the other.
fn surplus(
    (name, own): &(String, &FinalizeSummary),
    (other_name, other): &(String, &FinalizeSummary),
) -> Option<String> {
    let made = other.calls.last().map_or(0, Signature::number);
    if let Some(call) = own.calls.iter().find(|call| call.number() > made) {
        return Some(format!(
            "call {} does not match: {name} called {call}, but {other_name} ended the \
             communicator before call {}; make the same calls in the same order on every rank",
            call.number(),
            made + 1
        ));
    }
    (own.sent > other.received).then(|| {
        format!(
            "message {} does not match: {name} sent it, but {other_name} ended the communicator \
             without receiving it; give every send its receive",
            other.received + 1
        )
    })
}
