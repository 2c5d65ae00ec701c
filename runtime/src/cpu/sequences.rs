//! Runs one pass of a plan over the transports' connections, interleaving its sequences on one
//! thread.

use std::collections::{BTreeSet, HashMap};
use std::future::poll_fn;
use std::task::Poll;

use rcx_algorithms::{Action, Buffer, PeerChannel, Place, Plan, SequenceTerms, Shape, Step};

use super::arithmetic::{Arithmetic, copy};
use super::rdma_sends::split_relays;
use crate::Result;
use crate::base::wait;
use crate::control::CallCtx;
use crate::transport::Connection;
use crate::types::channel::ChannelId;

/// The connections that plans have needed so far.
#[derive(Default)]
pub(super) struct Connections {
    pub(super) open: Vec<Connection>,
    by_port: HashMap<PeerChannel, usize>,
}

/// A plan whose connections are open.
pub(super) struct Program {
    pub(super) shape: Shape,
    /// True if the plan computes no collective, so that its steps alone say what the buffers hold.
    pub(super) is_custom: bool,
    pub(super) has_terms: bool,
    pub(super) sequences: Vec<Vec<Instruction>>,
    outgoing: Vec<usize>,
    /// Those of `outgoing` that can send without a copy.
    pub(super) zero_copy: Vec<usize>,
}

pub(super) struct Instruction {
    pub(super) step: Step,
    /// Indices into [`Connections`], valid if the step receives or sends.
    from: usize,
    pub(super) to: usize,
    /// Of each chunk's source and its other operand, once an average has needed them.
    terms: Vec<[u32; 2]>,
}

/// Where a pass finds its slice of each chunk.
pub(super) struct Pass {
    pub(super) input: View,
    pub(super) output: View,
    pub(super) scratch: *mut u8,
    pub(super) slice_bytes: usize,
    /// That of the call's first pass, which is its largest.
    pub(super) first_slice_bytes: usize,
    pub(super) chunks_per_block: usize,
    pub(super) reduces: bool,
}

/// A buffer in which the slices of one block are contiguous, and blocks are `stride` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub(super) start: *mut u8,
    pub(super) stride: usize,
}

impl View {
    pub(super) fn block(self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index * self.stride)
    }
}

impl Pass {
    /// Returns the address `skipped` chunks after `place`, and how many chunks are contiguous from
    /// there.
    #[inline]
    fn locate(&self, place: Place, skipped: usize) -> (*mut u8, usize) {
        let chunk = place.chunk as usize + skipped;
        let view = match place.buffer {
            Buffer::Input => self.input,
            Buffer::Output => self.output,
            Buffer::Scratch => {
                return (self.scratch.wrapping_add(chunk * self.slice_bytes), usize::MAX);
            }
        };
        let (block, within) = (chunk / self.chunks_per_block, chunk % self.chunks_per_block);
        (view.block(block).wrapping_add(within * self.slice_bytes), self.chunks_per_block - within)
    }

    /// Returns the address of `chunks` chunks, if they are contiguous.
    pub(super) fn whole(&self, place: Place, chunks: usize) -> Option<*mut u8> {
        let (start, run) = self.locate(place, 0);
        (run >= chunks).then_some(start)
    }

    /// Cuts a step into runs that are contiguous at both places. `visit` gets their addresses,
    /// their offset in the message and their length.
    #[inline]
    pub(super) fn for_each_run(
        &self,
        places: [Option<Place>; 2],
        chunks: usize,
        mut visit: impl FnMut([Option<*mut u8>; 2], usize, usize),
    ) {
        let mut done = 0;
        while done < chunks {
            let located = places.map(|place| place.map(|it| self.locate(it, done)));
            let run = located.iter().flatten().fold(chunks - done, |run, it| run.min(it.1));
            visit(
                located.map(|it| it.map(|it| it.0)),
                done * self.slice_bytes,
                run * self.slice_bytes,
            );
            done += run;
        }
    }
}

impl Program {
    pub(super) async fn connect(
        mut plan: Plan,
        is_custom: bool,
        connections: &mut Connections,
        ctx: CallCtx<'_>,
    ) -> Result<Self> {
        let ports = actions(&plan).flat_map(|it| [it.receives_from(), it.sends_to()]).flatten();
        let new: BTreeSet<PeerChannel> =
            ports.filter(|port| !connections.by_port.contains_key(port)).collect();
        let mut opened: Vec<_> = new.into_iter().map(|port| (port, None)).collect();
        wait::try_join(opened.iter_mut().map(async |(port, connection)| {
            ctx.connector()
                .open(port.peer, ChannelId::Plan(port.channel))
                .await
                .map(|it| *connection = Some(it))
        }))
        .await?;
        for (port, connection) in opened {
            connections.by_port.insert(port, connections.open.len());
            connections.open.extend(connection);
        }

        let index =
            |port: Option<PeerChannel>| port.map_or(usize::MAX, |port| connections.by_port[&port]);
        let has_zero_copy = |it: &usize| connections.open[*it].has_zero_copy();
        split_relays(&mut plan, |port| connections.open[index(Some(port))].uses_callers_buffers());
        let compile = |&step: &Step| Instruction {
            step,
            from: index(step.action.receives_from()),
            to: index(step.action.sends_to()),
            terms: Vec::new(),
        };

        let outgoing: BTreeSet<usize> =
            actions(&plan).filter_map(|it| it.sends_to()).map(|it| index(Some(it))).collect();
        Ok(Self {
            shape: plan.shape,
            is_custom,
            has_terms: false,
            sequences: plan
                .sequences
                .iter()
                .map(|sequence| sequence.steps.iter().map(compile).collect())
                .collect(),
            zero_copy: outgoing.iter().copied().filter(has_zero_copy).collect(),
            outgoing: outgoing.into_iter().collect(),
        })
    }

    pub(super) fn set_terms(&mut self, terms: Vec<SequenceTerms>) {
        for (instructions, terms) in self.sequences.iter_mut().zip(terms) {
            let reducing = instructions.iter_mut().filter(|it| it.step.action.reduces());
            reducing.zip(terms).for_each(|(instruction, terms)| instruction.terms = terms);
        }
        self.has_terms = true;
    }

    /// # Safety
    /// The plan is proven. Every chunk that it names is valid in `pass`, and stays so, with no other
    /// writer, until the connections are flushed of it or withdrawn.
    pub(super) async unsafe fn run_pass(
        &self,
        pass: &Pass,
        arithmetic: &Arithmetic,
        connections: &mut Connections,
        ctx: CallCtx<'_>,
    ) -> Result<()> {
        let mut finished = vec![0; self.sequences.len()];
        let mut remaining: usize = self.sequences.iter().map(Vec::len).sum();
        let has_zero_copy = self.may_send_zero_copy(pass);
        poll_fn(|_| {
            let open = &mut connections.open;
            // SAFETY: the step belongs to a proven plan, whose chunks are valid in `pass`.
            let mut attempt = |next: &Instruction, finished: &[usize]| unsafe {
                if has_zero_copy
                    && let Some(is_done) =
                        self.attempt_zero_copy(next, finished, pass, open, ctx)?
                {
                    return Ok(is_done);
                }
                next.attempt(pass, arithmetic, open, ctx)
            };
            loop {
                let before = remaining;
                for (sequence, instructions) in self.sequences.iter().enumerate() {
                    while let Some(next) = instructions.get(finished[sequence])
                        && next
                            .step
                            .after
                            .is_none_or(|it| finished[it.sequence as usize] > it.step as usize)
                        && attempt(next, &finished)?
                    {
                        finished[sequence] += 1;
                        remaining -= 1;
                    }
                }
                if remaining == 0 {
                    return Poll::Ready(Ok(()));
                }
                if remaining == before {
                    break;
                }
            }
            self.flush(connections, ctx)?;
            Poll::Pending
        })
        .await
    }

    /// Returns whether the connections have no queued data left.
    pub(super) fn flush(&self, connections: &mut Connections, ctx: CallCtx<'_>) -> Result<bool> {
        self.outgoing
            .iter()
            .try_fold(true, |all, &connection| Ok(connections.open[connection].flush(ctx)? && all))
    }
}

impl Instruction {
    /// Runs the whole step, or returns false if a connection is not ready for it.
    ///
    /// # Safety
    /// Every chunk that the step names is valid in `pass`, and its plan is proven.
    #[inline]
    unsafe fn attempt(
        &self,
        pass: &Pass,
        arithmetic: &Arithmetic,
        connections: &mut [Connection],
        ctx: CallCtx<'_>,
    ) -> Result<bool> {
        let chunks = self.step.chunks as usize;
        let bytes = chunks * pass.slice_bytes;
        let action = self.step.action;
        // SAFETY: the step's chunks are valid in `pass`, and the proof keeps them equal or
        // disjoint. A received message and reserved space each have `bytes` bytes of their own.
        unsafe {
            // A plain send or receive moves data between the socket and the buffer with no copy.
            match action {
                Action::Send { source, .. } => {
                    if let Some(source) = pass.whole(source, chunks) {
                        return connections[self.to].send(ctx, source, bytes);
                    }
                }
                Action::Receive { operand: None, target: Some(target), forward: None, .. } => {
                    if let Some(target) = pass.whole(target, chunks) {
                        return connections[self.from].receive(ctx, target, bytes);
                    }
                }
                _ => {}
            }
            let (mut message, mut room) = (None, None);
            if action.receives_from().is_some() {
                message = connections[self.from].peek(ctx, bytes)?;
                if message.is_none() {
                    return Ok(false);
                }
            }
            if action.sends_to().is_some() {
                room = connections[self.to].reserve(ctx, bytes)?;
                if room.is_none() {
                    return Ok(false);
                }
            }
            pass.for_each_run(places(action), chunks, |[source, target], offset, bytes| {
                let (message, room) =
                    (message.map(|it| it.add(offset)), room.map(|it| it.add(offset)));
                let Some(result) = room.or(target) else { return };
                let accumulator = target.filter(|_| matches!(action, Action::Reduce { .. }));
                match (message.or(accumulator.map(<*mut u8>::cast_const)), source) {
                    (Some(other), Some(source)) if arithmetic.needs_terms() => {
                        for at in (0..bytes).step_by(pass.slice_bytes) {
                            let terms = self.terms[(offset + at) / pass.slice_bytes];
                            let operands = [source.add(at).cast_const(), other.add(at)];
                            arithmetic.reduce(result.add(at), &operands, terms, pass.slice_bytes)
                        }
                    }
                    (Some(first), Some(second)) => {
                        arithmetic.reduce(result, &[first, second], [1; 2], bytes)
                    }
                    (Some(only), None) => copy(result, only, bytes),
                    (None, Some(only)) => copy(result, only, bytes),
                    (None, None) => {}
                }
                if let Some(target) = target {
                    copy(target, result, bytes);
                }
            });
            if message.is_some() {
                connections[self.from].release(ctx, bytes);
            }
            if room.is_some() {
                connections[self.to].commit(ctx, bytes)?;
            }
        }
        Ok(true)
    }
}

fn actions(plan: &Plan) -> impl Iterator<Item = Action> {
    plan.sequences.iter().flat_map(|sequence| &sequence.steps).map(|step| step.action)
}

/// Returns the places that the action reads and writes.
pub(super) fn places(action: Action) -> [Option<Place>; 2] {
    match action {
        Action::Wait => [None, None],
        Action::Copy { source, target } | Action::Reduce { source, target } => {
            [Some(source), Some(target)]
        }
        Action::Send { source, .. } => [Some(source), None],
        Action::Receive { operand, target, .. } => [operand, target],
    }
}
