//! Lets a plan's sends leave from registered buffers without a copy.
//!
//! A plan is proven for sends that end at once, whereas an adapter goes on reading the source. So a
//! step waits before it overwrites a source. That cannot deadlock, because such a source is sent by
//! [`Protocol::Eager`], which needs no receive while the FIFO holds less than the plan's depth.

use std::ops::Range;

use rcx_algorithms::{Action, PeerChannel, Plan, Step};

use super::sequences::{Instruction, Pass, Program, places};
use crate::Result;
use crate::control::CallCtx;
use crate::transport::{Connection, Protocol, holds_eager};

/// A smaller message is copied in less time than a rendezvous takes. An allreduce of 64 KiB between
/// two ranks has messages of this size. A call's short last pass goes the way of its first.
const LEAST_BYTES: usize = 32 << 10;

/// Turns each step that both stores and forwards its value into a receive and then a send from
/// the target, if either connection can then do without a copy.
pub(super) fn split_relays(plan: &mut Plan, saves_a_copy: impl Fn(PeerChannel) -> bool) {
    // For each sequence, the new index of each step, or of its second half.
    let mut indices = Vec::new();
    for sequence in &mut plan.sequences {
        let mut moved = Vec::new();
        for step in std::mem::take(&mut sequence.steps) {
            match step.action {
                Action::Receive { from, operand, target: Some(source), forward: Some(to) }
                    if saves_a_copy(from) || saves_a_copy(to) =>
                {
                    let action =
                        Action::Receive { from, operand, target: Some(source), forward: None };
                    let send = Step { action: Action::Send { source, to }, after: None, ..step };
                    sequence.steps.extend([Step { action, ..step }, send]);
                }
                _ => sequence.steps.push(step),
            }
            moved.push(sequence.steps.len() as u32 - 1);
        }
        indices.push(moved);
    }
    let steps = plan.sequences.iter_mut().flat_map(|it| &mut it.steps);
    for after in steps.filter_map(|it| it.after.as_mut()) {
        after.step = indices[after.sequence as usize][after.step as usize];
    }
}

impl Program {
    pub(super) fn may_send_zero_copy(&self, pass: &Pass) -> bool {
        !self.zero_copy.is_empty() && self.widest_bytes(pass) >= LEAST_BYTES
    }

    fn widest_bytes(&self, pass: &Pass) -> usize {
        self.shape.widest_message as usize * pass.first_slice_bytes
    }

    /// Returns whether the step is done, or `None` if it is free to run in the usual way.
    /// `finished` counts each sequence's steps so far.
    ///
    /// # Safety
    /// As for [`Self::run_pass`], in which `next` is ready.
    pub(super) unsafe fn attempt_zero_copy(
        &self,
        next: &Instruction,
        finished: &[usize],
        pass: &Pass,
        connections: &mut [Connection],
        ctx: CallCtx<'_>,
    ) -> Result<Option<bool>> {
        let Action::Send { source, .. } = next.step.action else {
            let mut is_free = Ok(true);
            next.for_each_write(pass, |target| {
                if let Ok(true) = is_free {
                    is_free = self.flush_range(connections, ctx, &target);
                }
            });
            return Ok((!is_free?).then_some(false));
        };
        let chunks = next.step.chunks as usize;
        let bytes = chunks * pass.slice_bytes;
        match (pass.whole(source, chunks), connections[next.to].zero_copy()) {
            (Some(start), Some(net)) if chunks * pass.first_slice_bytes >= LEAST_BYTES => {
                let source = start as usize..start as usize + bytes;
                let protocol = || self.protocol(&source, finished, pass);
                // SAFETY: every step of the pass waits above before it writes to the source, and
                // the caller flushes or withdraws the connection before anything else does.
                unsafe { net.send_zero_copy(ctx, source.clone(), protocol) }
            }
            _ => Ok(None),
        }
    }

    /// Returns whether no adapter reads the addresses any more.
    pub(super) fn flush_range(
        &self,
        connections: &mut [Connection],
        ctx: CallCtx<'_>,
        addresses: &Range<usize>,
    ) -> Result<bool> {
        self.zero_copy.iter().try_fold(true, |all, &index| {
            let net = connections[index].zero_copy();
            Ok(net.map_or(Ok(true), |it| it.flush_range(ctx, addresses))? && all)
        })
    }

    /// Returns how to send `source` now, or `None` if it must be copied.
    fn protocol(&self, source: &Range<usize>, finished: &[usize], pass: &Pass) -> Option<Protocol> {
        let (mut was_written, mut will_be_written) = (false, false);
        for (instructions, &finished) in self.sequences.iter().zip(finished) {
            for (index, instruction) in instructions.iter().enumerate() {
                let flag = if index < finished { &mut was_written } else { &mut will_be_written };
                instruction.for_each_write(pass, |target| {
                    *flag |= target.start < source.end && source.start < target.end;
                });
            }
        }
        // The peer reduces an untouched input where it lands, so a rendezvous would only delay it.
        let is_operand = pass.reduces && !was_written;
        if (will_be_written || is_operand) && holds_eager(self.shape.depth, self.widest_bytes(pass))
        {
            return Some(Protocol::Eager);
        }
        (!will_be_written).then_some(Protocol::Rendezvous)
    }
}

impl Instruction {
    fn for_each_write(&self, pass: &Pass, mut visit: impl FnMut(Range<usize>)) {
        let Step { action, chunks, .. } = self.step;
        pass.for_each_run(places(action), chunks as usize, |[source, target], _, bytes| {
            let is_idle = matches!(action, Action::Copy { .. }) && source == target;
            if let Some(target) = target.filter(|_| !is_idle) {
                visit(target as usize..target as usize + bytes);
            }
        });
    }
}
