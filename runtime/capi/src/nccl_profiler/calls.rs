//! Numbers the calls that the library announces, and records them.
//!
//! It announces them in the order in which its kernels will run them, which must be the same on
//! every rank. A call that is captured in a graph is announced at each replay.

use nix::libc;
use rcx_runtime::raw::recording::Recorder;
use rcx_runtime::raw::{fingerprint, settings};
use rcx_runtime::recorder::{GroupShape, Step};
use rcx_runtime::{Collective, DataType, Signature};

use crate::interpose::LastMessages;

/// The library turns its other collectives into messages.
const COLLECTIVES: [(&[u8], Collective); 5] = [
    (b"AllReduce", Collective::AllReduce),
    (b"AllGather", Collective::AllGather),
    (b"ReduceScatter", Collective::ReduceScatter),
    (b"Broadcast", Collective::Broadcast),
    (b"Reduce", Collective::Reduce),
];

#[derive(Clone, Copy)]
pub(super) struct Identity {
    pub(super) id: u64,
    pub(super) rank: u32,
    /// 0 if the library does not say.
    pub(super) size: u32,
}

pub(super) struct Announced {
    pub(super) function: &'static [u8],
    pub(super) data_type: &'static [u8],
    pub(super) count: usize,
    pub(super) root_or_peer: u32,
    /// For a collective, how many earlier calls of this function the library has counted.
    pub(super) sequence: Option<u64>,
}

pub(super) struct Calls {
    identity: Option<Identity>,
    has_kernel_events: bool,
    /// The thread that announced the last call.
    thread: Option<libc::pthread_t>,
    last_collective: Signature,
    /// How many of each of [`COLLECTIVES`] have been announced.
    counts: [u64; COLLECTIVES.len()],
    messages: LastMessages,
    group: GroupShape,
}

impl Calls {
    /// Version 3 of the interface gives no `identity` here.
    pub(super) fn new(
        recorder: &Recorder,
        identity: Option<Identity>,
        has_kernel_events: bool,
    ) -> Self {
        recorder.call_history().open_profiled();
        // Without kernel events, only ranks that use the network announce a graph's replay. With
        // this variable, all of a job's communicators may have one ID.
        if !has_kernel_events || settings::text(&["NCCL_COMM_ID"]).is_some() {
            recorder.call_history().note_lost_call();
        }
        Self {
            identity: identity.inspect(|it| it.record(recorder)),
            has_kernel_events,
            thread: None,
            last_collective: Signature::default(),
            counts: [0; COLLECTIVES.len()],
            messages: LastMessages::default(),
            group: GroupShape::default(),
        }
    }

    /// Returns the collective's number, or 0 for any other call.
    pub(super) fn record(
        &mut self,
        recorder: &Recorder,
        identity: Option<Identity>,
        call: &Announced,
    ) -> u64 {
        self.identity = self.identity.or_else(|| identity.inspect(|it| it.record(recorder)));
        // A communicator's `graphUsageMode`, which the plug-in cannot see, may let an eager call be
        // announced before an earlier replay on some ranks only. Those come from two threads.
        // SAFETY: the function has no preconditions.
        let thread = unsafe { libc::pthread_self() };
        if self.thread.replace(thread).is_some_and(|last| last != thread) {
            recorder.call_history().note_lost_call();
        }
        match (call.sequence, self.identity) {
            (Some(sequence), _) => return self.record_collective(recorder, call, sequence),
            (None, Some(identity)) => self.record_message(recorder, call, identity),
            (None, None) => {}
        }
        0
    }

    pub(super) fn end_group(&mut self, recorder: &Recorder) {
        recorder.pace().grouped(std::mem::take(&mut self.group));
    }

    fn record_collective(&mut self, recorder: &Recorder, call: &Announced, sequence: u64) -> u64 {
        // Every rank skips a function that a later library has added.
        let Some(index) = COLLECTIVES.iter().position(|it| it.0 == call.function) else { return 0 };
        // The library's own count shows a call that it did not announce, or announced uncounted.
        // The ranks' numbers may differ from here on.
        if std::mem::replace(&mut self.counts[index], sequence.wrapping_add(1)) != sequence {
            recorder.call_history().note_lost_call();
            recorder.abandoned();
        }
        let collective = Some((COLLECTIVES[index].1, call.root_or_peer));
        let signature =
            Signature::profiled(&self.last_collective, collective, call.data_type(), call.count);
        self.last_collective = signature;
        recorder.made(&signature);
        if !self.has_kernel_events {
            recorder.trace(Step::Finished(signature.number()));
        }
        signature.number()
    }

    fn record_message(&mut self, recorder: &Recorder, call: &Announced, identity: Identity) {
        let (Identity { rank, size, .. }, peer) = (identity, call.root_or_peer);
        let is_send = match call.function {
            b"Send" => true,
            b"Recv" => false,
            _ => return,
        };
        self.group.add(rank, peer, is_send);
        // Releases differ in whether an empty message needs a partner.
        if call.count > 0 && peer != rank {
            let next = |last: &_| Signature::profiled(last, None, call.data_type(), call.count);
            self.messages.advance(recorder, (rank, size), (peer, is_send), next);
        }
    }
}

impl Identity {
    fn record(&self, recorder: &Recorder) {
        let id = fingerprint(&[b"profiled", &self.id.to_le_bytes()]);
        recorder.joining(id, self.rank, self.size);
        recorder.ready();
    }
}

impl Announced {
    /// The library has no name for unsigned bytes, and counts an allgather or a broadcast in `i8`.
    fn data_type(&self) -> DataType {
        match self.data_type.strip_prefix(b"nccl").unwrap_or_default() {
            b"Int8" => DataType::I8,
            b"Int32" => DataType::I32,
            b"Uint32" => DataType::U32,
            b"Int64" => DataType::I64,
            b"Uint64" => DataType::U64,
            b"Float16" => DataType::F16,
            b"Float32" => DataType::F32,
            b"Float64" => DataType::F64,
            b"Bfloat16" => DataType::BF16,
            b"Float8e4m3" => DataType::F8E4M3,
            b"Float8e5m2" => DataType::F8E5M2,
            _ => DataType::U8,
        }
    }
}
