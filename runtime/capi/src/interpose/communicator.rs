//! Numbers the calls on one of the vendor's communicators as rcx numbers its own, and writes them
//! to the recorder page for the agent.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;

use rcx_runtime::raw::recording::{Mapping, Recorder};
use rcx_runtime::raw::{fingerprint, recording};
use rcx_runtime::{
    Call, Collective, CollectiveCall, DataType, Factor, Operation, Reduction, Signature, Stream,
};

use super::LastMessages;
use super::registry::Address;

// These follow the values of `Collective` in `enum kind` of `watch.c`.
const ALL_TO_ALL_V: c_int = 8;
const SEND: c_int = 9;

/// Asks the vendor's library for a communicator's rank and size. Returns 0 until its init has
/// ended.
pub(super) type Describe = unsafe extern "C" fn(Address, &mut c_int, &mut c_int) -> c_int;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct InterposedCall {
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
    id_when_ready: Option<u64>,
    /// This rank and the number of ranks, once init has ended.
    place: Option<(u32, u32)>,
    last_collective: Signature,
    /// The signature that the latest call replaced, kept so that a refused call can be undone.
    replaced: Signature,
    messages: LastMessages,
    shrinks: BTreeMap<Vec<c_int>, u64>,
}

impl InterposedComm {
    pub(super) fn joining(id: u64, rank: u32, ranks: u32) -> Box<Self> {
        let record = Self::new(page(), None);
        record.recorder.joining(id, rank, ranks);
        record
    }

    pub(super) fn derived(id: u64) -> Box<Self> {
        Self::new(page(), Some(id))
    }

    fn new(page: Option<&'static Mapping>, id_when_ready: Option<u64>) -> Box<Self> {
        let recorder = Recorder::new(page);
        recorder.call_history().open();
        Box::new(Self {
            recorder,
            id_when_ready,
            place: None,
            last_collective: Signature::default(),
            replaced: Signature::default(),
            messages: LastMessages::default(),
            shrinks: BTreeMap::new(),
        })
    }

    /// Records the end of init if it has ended, and returns whether it has.
    pub(super) fn become_ready(&mut self, handle: Address, describe: Describe) -> bool {
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: the handle is valid, since the program is using it or has just received it.
        if self.place.is_none() && unsafe { describe(handle, &mut rank, &mut ranks) } != 0 {
            self.place = Some((rank as u32, ranks as u32));
            if let Some(id) = self.id_when_ready {
                self.recorder.joining(id, rank as u32, ranks as u32);
            }
            self.recorder.ready();
        }
        self.place.is_some()
    }

    pub(super) fn record(&mut self, interposed: &InterposedCall) {
        let call = interposed.call();
        self.advance(interposed, |previous| Signature::after(previous, &call, true));
    }

    /// Undoes the record of the latest call, which the vendor's library has refused.
    pub(super) fn retract(&mut self, interposed: &InterposedCall) {
        let replaced = self.replaced;
        if self.place.is_some() {
            self.advance(interposed, |_| replaced);
        }
    }

    /// Records a split as a collective. Returns the ID of the new communicator for `color`.
    pub(super) fn split(&mut self, color: c_int) -> u64 {
        self.enter(Signature::of_split(&self.last_collective));
        self.child_id(self.last_collective.number(), &[color])
    }

    /// Returns the ID of the communicator that the remaining ranks form.
    pub(super) fn shrink(&mut self, excluded: &[c_int]) -> u64 {
        let mut excluded = excluded.to_vec();
        excluded.sort_unstable();
        let earlier = *self.shrinks.entry(excluded.clone()).and_modify(|it| *it += 1).or_default();
        self.child_id(!earlier, &excluded)
    }

    /// Records that the program no longer waits for its unfinished calls.
    pub(super) fn abandon(&self) {
        self.recorder.abandoned();
    }

    fn child_id(&self, number: u64, choice: &[c_int]) -> u64 {
        let choice: Vec<u8> = choice.iter().flat_map(|it| it.to_le_bytes()).collect();
        fingerprint(&[&self.recorder.id().to_le_bytes(), &number.to_le_bytes(), &choice])
    }

    /// Replaces the last signature of the sequence that `interposed` belongs to: the collectives,
    /// or the sends to one peer, or the receives from one.
    fn advance(&mut self, interposed: &InterposedCall, next: impl FnOnce(&Signature) -> Signature) {
        if interposed.kind < SEND {
            // The vendors' libraries skip an empty collective, so ranks may differ in those.
            if interposed.count > 0 || interposed.kind == ALL_TO_ALL_V {
                self.replaced = self.last_collective;
                self.enter(next(&self.last_collective));
            }
            return;
        }
        let (place, peer) = (self.place.unwrap_or_default(), interposed.root_or_peer as u32);
        let is_send = interposed.kind == SEND;
        self.replaced = self.messages.advance(&self.recorder, place, (peer, is_send), next);
    }

    fn enter(&mut self, signature: Signature) {
        self.last_collective = signature;
        self.recorder.entered(&signature);
        self.recorder.finished(signature.number());
    }
}

fn page() -> Option<&'static Mapping> {
    recording::page().ok().flatten()
}

impl InterposedCall {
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
        let mut record = InterposedComm::new(Some(Box::leak(Box::new(mapping))), Some(1));
        assert!(record.become_ready(1, rank_5_of_1000));
        let history = || page.snapshot().communicators.remove(0).history.unwrap();
        assert_eq!(history().messages_with(500).map(|it| it.sent.number()), Some(0));

        for root_or_peer in (0..1000).chain(0..1000) {
            let (communicator, count, data_type, op) = (1, 8, 0, 0);
            record.record(&InterposedCall {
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
