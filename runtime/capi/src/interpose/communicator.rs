//! Numbers the calls on one of the vendor's communicators as rcx numbers its own, and writes them
//! to the recorder page for the agent.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;

use rcx_runtime::raw::recording::{Mapping, PEERS_SHOWN, Recorder};
use rcx_runtime::raw::{fingerprint, recording};
use rcx_runtime::recorder::Messages;
use rcx_runtime::{
    Call, Collective, CollectiveCall, DataType, Factor, Operation, Reduction, Signature, Stream,
};

use super::registry::Address;

// These follow the values of `Collective` in `enum kind` of `watch.c`.
const ALL_TO_ALL_V: c_int = 8;
const SEND: c_int = 9;

/// Asks the vendor's library for a communicator's rank and size. Returns 0 until its init has
/// ended.
pub(super) type Describe = unsafe extern "C" fn(Address, &mut c_int, &mut c_int) -> c_int;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Observed {
    pub(super) communicator: Address,
    count: usize,
    kind: c_int,
    data_type: c_int,
    op: c_int,
    root_or_peer: c_int,
}

pub(super) struct InterposedComm {
    recorder: Recorder,
    /// The ID of a communicator from a split or a shrink. It is recorded only when the vendor's
    /// library can tell the rank and size.
    name_when_ready: Option<u64>,
    /// This rank and the number of ranks, once init has ended.
    place: Option<(u32, u32)>,
    last_collective: Signature,
    /// The signature that the latest call replaced, kept so that a refused call can be undone.
    replaced: Signature,
    /// The last messages with each peer, and the page's slot for them if they have one.
    peers: BTreeMap<u32, (Messages, Option<usize>)>,
    /// The peer in each slot.
    shown: Vec<u32>,
    shrinks: BTreeMap<Vec<c_int>, u64>,
}

impl InterposedComm {
    pub(super) fn joining(name: u64, rank: u32, ranks: u32) -> Box<Self> {
        let watched = Self::new(page(), None);
        watched.recorder.joining(name, rank, ranks);
        watched
    }

    pub(super) fn derived(name: u64) -> Box<Self> {
        Self::new(page(), Some(name))
    }

    fn new(page: Option<&'static Mapping>, name_when_ready: Option<u64>) -> Box<Self> {
        let recorder = Recorder::new(page);
        recorder.ledger().open();
        Box::new(Self {
            recorder,
            name_when_ready,
            place: None,
            last_collective: Signature::default(),
            replaced: Signature::default(),
            peers: BTreeMap::new(),
            shown: Vec::new(),
            shrinks: BTreeMap::new(),
        })
    }

    /// Records the end of init if it has ended, and returns whether it has.
    pub(super) fn become_ready(&mut self, handle: Address, describe: Describe) -> bool {
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: the handle is valid, since the program is using it or has just received it.
        if self.place.is_none() && unsafe { describe(handle, &mut rank, &mut ranks) } != 0 {
            self.place = Some((rank as u32, ranks as u32));
            if let Some(name) = self.name_when_ready {
                self.recorder.joining(name, rank as u32, ranks as u32);
            }
            self.recorder.ready();
        }
        self.place.is_some()
    }

    pub(super) fn record(&mut self, observed: &Observed) {
        let call = observed.call();
        self.advance(observed, |previous| Signature::after(previous, &call, true));
    }

    /// Undoes the record of the latest call, which the vendor's library has refused.
    pub(super) fn retract(&mut self, observed: &Observed) {
        let replaced = self.replaced;
        if self.place.is_some() {
            self.advance(observed, |_| replaced);
        }
    }

    /// Records a split as a collective. Returns the ID of the new communicator for `color`.
    pub(super) fn split(&mut self, color: c_int) -> u64 {
        self.enter(Signature::of_split(&self.last_collective));
        self.name_child(self.last_collective.number(), &[color])
    }

    /// Returns the ID of the communicator that the remaining ranks form.
    pub(super) fn shrink(&mut self, excluded: &[c_int]) -> u64 {
        let mut excluded = excluded.to_vec();
        excluded.sort_unstable();
        let earlier = *self.shrinks.entry(excluded.clone()).and_modify(|it| *it += 1).or_default();
        self.name_child(!earlier, &excluded)
    }

    /// Records that the program no longer waits for its unfinished calls.
    pub(super) fn give_up(&self) {
        self.recorder.abandoned();
    }

    fn name_child(&self, number: u64, choice: &[c_int]) -> u64 {
        let choice: Vec<u8> = choice.iter().flat_map(|it| it.to_le_bytes()).collect();
        fingerprint(&[&self.recorder.id().to_le_bytes(), &number.to_le_bytes(), &choice])
    }

    /// Replaces the last signature of the sequence that `observed` belongs to: the collectives, or
    /// the sends to one peer, or the receives from one.
    fn advance(&mut self, observed: &Observed, next: impl FnOnce(&Signature) -> Signature) {
        if observed.kind < SEND {
            // The vendors' libraries skip an empty collective, so ranks may differ in those.
            if observed.count > 0 || observed.kind == ALL_TO_ALL_V {
                self.replaced = self.last_collective;
                self.enter(next(&self.last_collective));
            }
            return;
        }
        let peer = observed.root_or_peer as u32;
        if !self.peers.contains_key(&peer) {
            let slot = self.find_slot(peer);
            self.peers.insert(peer, (Messages { peer, ..Messages::default() }, slot));
        }
        let Some((messages, slot)) = self.peers.get_mut(&peer) else { return };
        let last = if observed.kind == SEND { &mut messages.sent } else { &mut messages.received };
        self.replaced = std::mem::replace(last, next(last));
        slot.inspect(|&slot| self.recorder.ledger().show(slot, messages));
        self.recorder.finished_messages(1);
    }

    fn enter(&mut self, signature: Signature) {
        self.last_collective = signature;
        self.recorder.entered(&signature);
        self.recorder.finished(signature.number());
    }

    /// Returns a slot of the page for `peer`. When all are taken the nearest peers keep theirs, so
    /// that two ranks usually record each other and every rank is recorded by some.
    #[cold]
    fn find_slot(&mut self, peer: u32) -> Option<usize> {
        if self.shown.len() < PEERS_SHOWN {
            self.shown.push(peer);
            return Some(self.shown.len() - 1);
        }
        self.recorder.ledger().note_hidden_peer();
        let (rank, ranks) = self.place?;
        let distance = |peer: u32| rank.abs_diff(peer).min(ranks.wrapping_sub(rank.abs_diff(peer)));
        let slot = (0..PEERS_SHOWN).max_by_key(|&slot| distance(self.shown[slot]))?;
        if distance(self.shown[slot]) <= distance(peer) {
            return None;
        }
        self.peers.get_mut(&std::mem::replace(&mut self.shown[slot], peer))?.1 = None;
        Some(slot)
    }
}

fn page() -> Option<&'static Mapping> {
    recording::page().ok().flatten()
}

impl Observed {
    /// Converts to a `Call` with the fields that a signature covers, and no buffers.
    fn call(&self) -> Call {
        let peer = self.root_or_peer as u32;
        let operation = match (Collective::ALL.get(self.kind as usize), self.kind) {
            (Some(&collective), _) => Operation::Collective(CollectiveCall {
                reduction: Reduction::BUILT_IN
                    .get(self.op as usize)
                    .map_or(Reduction::PreMulSum(Factor::At(0)), |it| *it),
                root: peer,
                ..CollectiveCall::new(collective)
            }),
            (None, ALL_TO_ALL_V) => Operation::AllToAllV(Box::new([])),
            (None, SEND) => Operation::Send { peer },
            (None, _) => Operation::Receive { peer },
        };
        Call {
            operation,
            // A type that a later NCCL has added is recorded as bytes.
            data_type: DataType::ALL.get(self.data_type as usize).map_or(DataType::U8, |it| *it),
            input: ptr::null(),
            output: ptr::null_mut(),
            count: self.count,
            stream: Stream::NULL,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rcx_runtime::recorder::Page;

    extern "C" fn rank_5_of_1000(_: Address, rank: &mut c_int, ranks: &mut c_int) -> c_int {
        (*rank, *ranks) = (5, 1000);
        1
    }

    #[test]
    fn of_too_many_peers_the_nearest_are_shown_and_nothing_is_claimed_of_the_rest() {
        let page = Page::create().unwrap();
        let mapping = Mapping::open(page.file().try_clone_to_owned().unwrap()).unwrap();
        let mut watched = InterposedComm::new(Some(Box::leak(Box::new(mapping))), Some(1));
        assert!(watched.become_ready(1, rank_5_of_1000));
        let history = || page.snapshot().communicators.remove(0).history.unwrap();
        assert_eq!(history().messages_with(500).map(|it| it.sent.number()), Some(0));

        for root_or_peer in (0..1000).chain(0..1000) {
            let (communicator, count, data_type, op) = (1, 8, 0, 0);
            watched.record(&Observed {
                communicator,
                count,
                kind: SEND,
                data_type,
                op,
                root_or_peer,
            });
        }
        for peer in (990..1000).chain(0..=20) {
            assert_eq!(history().messages_with(peer).map(|it| it.sent.number()), Some(2), "{peer}");
        }
        assert_eq!(history().messages_with(500), None);
    }
}
