//! Finds the call in which two ranks differ, and says how.

use super::CommShared;
use super::failure::TIME_TO_TELL;
use super::request::PeerStatus;
use crate::base::os::lock;
use crate::base::wait;
use crate::{Error, ErrorKind, Result, Signature};

/// How many calls a rank shows a peer.
const CALLS_SHOWN: u64 = 32;

impl CommShared {
    /// Checks the signature that came with a peer's message.
    #[inline]
    pub(crate) fn verify(&self, peer: u32, ours: &Signature, theirs: &Signature) -> Result<()> {
        if ours == theirs { Ok(()) } else { Err(self.mismatch(peer, ours, theirs)) }
    }

    #[cold]
    pub(super) fn mismatch(&self, peer: u32, ours: &Signature, theirs: &Signature) -> Error {
        let is_same_call = ours.number() == theirs.number() || ours.is_message();
        let counterpart =
            if is_same_call { Some(*ours) } else { self.recorder.recall(theirs.number()) };
        counterpart.and_then(|it| self.difference(peer, &it, theirs)).unwrap_or_else(|| {
            *lock(&self.error.mismatch_peer) = Some((peer, *ours));
            self.earlier_difference(peer, ours)
        })
    }

    /// Asks the peer in which call the two first differed.
    pub(super) async fn explain(&self, peer: u32, call: Signature) -> Option<Error> {
        let asking = self.compare(peer, self.calls_up_to(call.number()));
        match wait::timeout(TIME_TO_TELL, asking).await? {
            PeerStatus::Failed(error) => Some(error),
            _ => None,
        }
    }

    /// Oldest first.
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
        let peers = self.peers();
        // The lower rank comes first, so that both sides say the same.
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
        let peers = self.peers();
        let message = format!(
            "{} and {} are out of step at {call}, so an earlier call or its algorithm did not \
             match; make the same calls in the same order on every rank",
            peers.name(peers.rank),
            peers.name(peer)
        );
        Error::new(ErrorKind::Mismatch, message)
    }
}
