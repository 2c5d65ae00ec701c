//! Keeps the last send to each peer and the last receive from it, for a vendor's communicator, and
//! writes them to the recorder page.

use std::collections::BTreeMap;

use rcx_runtime::Signature;
use rcx_runtime::raw::recording::{PEER_SLOTS, Recorder};
use rcx_runtime::recorder::Messages;

#[derive(Default)]
pub(crate) struct LastMessages {
    /// The last messages with each peer, and the page's slot for them if they have one.
    peers: BTreeMap<u32, (Messages, Option<usize>)>,
    /// The peer in each slot.
    slot_peers: Vec<u32>,
}

impl LastMessages {
    /// Replaces the last send to `peer`, or the last receive from it, and returns the old one.
    /// `place` is this rank and the number of ranks.
    pub(crate) fn advance(
        &mut self,
        recorder: &Recorder,
        place: (u32, u32),
        (peer, is_send): (u32, bool),
        next: impl FnOnce(&Signature) -> Signature,
    ) -> Signature {
        if !self.peers.contains_key(&peer) {
            let slot = self.find_slot(recorder, place, peer);
            self.peers.insert(peer, (Messages { peer, ..Messages::default() }, slot));
        }
        let Some((messages, slot)) = self.peers.get_mut(&peer) else { return Signature::default() };
        let last = if is_send { &mut messages.sent } else { &mut messages.received };
        let replaced = std::mem::replace(last, next(last));
        slot.inspect(|&slot| recorder.call_history().write_slot(slot, messages));
        recorder.finished_messages(1);
        replaced
    }

    /// Returns a slot of the page for `peer`. When all are taken the nearest peers keep theirs, so
    /// that two ranks usually record each other and every rank is recorded by some.
    #[cold]
    fn find_slot(&mut self, recorder: &Recorder, place: (u32, u32), peer: u32) -> Option<usize> {
        if self.slot_peers.len() < PEER_SLOTS {
            self.slot_peers.push(peer);
            return Some(self.slot_peers.len() - 1);
        }
        recorder.call_history().note_hidden_peer();
        let (rank, ranks) = place;
        let distance = |peer: u32| rank.abs_diff(peer).min(ranks.wrapping_sub(rank.abs_diff(peer)));
        let slot = (0..PEER_SLOTS).max_by_key(|&slot| distance(self.slot_peers[slot]))?;
        if distance(self.slot_peers[slot]) <= distance(peer) {
            return None;
        }
        self.peers.get_mut(&std::mem::replace(&mut self.slot_peers[slot], peer))?.1 = None;
        Some(slot)
    }
}
