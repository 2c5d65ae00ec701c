//! Finds the first call in which two ranks differ, and builds the mismatch error. It reads this
//! rank's calls from the recorder, and has the peer's service thread compare them.

use std::sync::Mutex;
use std::time::Duration;

use super::PeerTable;
use super::request::{PeerStatus, Request, TIME_TO_ANSWER, query_status};
use crate::base::os::lock;
use crate::base::wait;
use crate::recorder::Recorder;
use crate::{Error, ErrorKind, Signature};

/// How many recent calls a rank sends to a peer for comparison.
const CALLS_SHOWN: u64 = 32;

#[derive(Clone, Copy)]
pub(crate) struct CallChecker<'a> {
    pub(super) peers: &'a PeerTable,
    pub(super) recorder: &'a Recorder,
    /// The peer to ask when the signatures show only that some earlier call differed.
    pub(super) mismatch_peer: &'a Mutex<Option<(u32, Signature)>>,
}

impl CallChecker<'_> {
    /// Returns the error for two signatures that differ.
    #[cold]
    pub(crate) fn mismatch(&self, peer: u32, ours: &Signature, theirs: &Signature) -> Error {
        let is_same_call = ours.number() == theirs.number() || ours.is_message();
        let counterpart =
            if is_same_call { Some(*ours) } else { self.recorder.recall(theirs.number()) };
        counterpart.and_then(|it| self.difference(peer, &it, theirs)).unwrap_or_else(|| {
            *lock(self.mismatch_peer) = Some((peer, *ours));
            self.earlier_difference(peer, ours)
        })
    }

    /// Asks `mismatch_peer`, if it is set, in which call the two ranks first differed.
    pub(super) async fn explain(&self) -> Option<Error> {
        let (peer, call) = lock(self.mismatch_peer).take()?;
        match wait::timeout(TIME_TO_ANSWER, self.compare(peer, call.number())).await? {
            PeerStatus::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// Ends once no other rank has the communicator any more, and their last data has had time to
    /// arrive.
    pub(crate) async fn all_peers_leave(&self) {
        const PAUSE: Duration = Duration::from_secs(1);
        wait::sleep(PAUSE).await;
        for peer in (0..self.peers.size()).filter(|&it| it != self.peers.rank) {
            while !matches!(self.compare(peer, 0).await, PeerStatus::Gone) {
                wait::sleep(PAUSE).await;
            }
        }
        wait::sleep(PAUSE).await;
    }

    /// Has the peer compare its calls with this rank's, up to the one numbered `last`.
    pub(super) async fn compare(&self, peer: u32, last: u64) -> PeerStatus {
        let request = Request::Compare { from: self.peers.rank, calls: self.calls_up_to(last) };
        query_status(self.peers, peer, request).await
    }

    /// Returns this rank's latest collectives, oldest first.
    pub(super) fn calls_up_to(&self, last: u64) -> Vec<Signature> {
        let numbers = last.saturating_sub(CALLS_SHOWN) + 1..=last;
        numbers.filter_map(|number| self.recorder.recall(number)).collect()
    }

    pub(super) fn first_difference(&self, peer: u32, their_calls: &[Signature]) -> Option<Error> {
        their_calls.iter().find_map(|theirs| {
            let ours = self.recorder.recall(theirs.number()).filter(|ours| ours != theirs)?;
            self.difference(peer, &ours, theirs)
                .or_else(|| Some(self.earlier_difference(peer, &ours)))
        })
    }

    fn difference(&self, peer: u32, ours: &Signature, theirs: &Signature) -> Option<Error> {
        let peers = self.peers;
        // The lower rank comes first, so that both ranks report the same text.
        let mut sides = [(peers.rank, ours), (peer, theirs)];
        sides.sort_by_key(|&(rank, _)| rank);
        let [(low, low_call), (high, high_call)] = sides;
        let (argument, low_value, high_value) = low_call.difference(high_call)?;
        let message = format!(
            "{} {} does not match: its {argument} is {low_value} on rank {low} but {high_value} on \
             rank {high}. {} called {low_call}, and {} called {high_call}; make the same calls in \
             the same order on every rank",
            if ours.is_message() { "message" } else { "call" },
            ours.number(),
            peers.name(low),
            peers.name(high),
        );
        Some(Error::new(ErrorKind::Mismatch, message))
    }

    fn earlier_difference(&self, peer: u32, call: &Signature) -> Error {
        let peers = self.peers;
        let message = format!(
            "{} and {} are out of step at {call}, so an earlier call or its algorithm did not \
             match; make the same calls in the same order on every rank",
            peers.name(peers.rank),
            peers.name(peer)
        );
        Error::new(ErrorKind::Mismatch, message)
    }
}
