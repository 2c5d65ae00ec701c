//! Fuses consecutive steps of a sequence into ops.
//!
//! An op's first step waits for whatever its last one needs. That is harmless as long as nobody
//! else can notice the delay, so a step that can block joins only an op that sends nothing yet,
//! that no other sequence waits for, and whose received messages block no sender. In the oldest
//! unfinished pass, a FIFO that holds a whole pass always has room, and so blocks no sender.
//!
//! The generators' plans are fused as if every FIFO were like that. Their tests run the result.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::operands::Operands;
use super::{After, FifoEnd, MOST_MOVES, MOST_SOURCES, MOST_TARGETS, Message, Move, Op, Operand};
use crate::{Action, PeerChannel, Plan, Step};

/// A warp polls an op's messages at once.
const MOST_MESSAGES: usize = 32;

/// The ends of FIFOs that a step uses, each with whether it sends.
pub(super) fn ends(step: &Step) -> impl Iterator<Item = (bool, PeerChannel)> + use<> {
    let from = step.action.receives_from().map(|it| (false, it));
    from.into_iter().chain(step.action.sends_to().map(|it| (true, it)))
}

/// Returns each sequence's ops. Their dependencies name sequences in place of stages.
pub(super) fn fuse(
    plan: &Plan,
    fifos: &[FifoEnd],
    operands: &Operands,
    is_generated: bool,
) -> Vec<Vec<Op>> {
    let dependencies = plan.sequences.iter().flat_map(|it| &it.steps).filter_map(|it| it.after);
    let awaited: HashSet<(u32, u32)> = dependencies.map(|it| (it.sequence, it.step)).collect();
    let roomy = if is_generated { u32::MAX } else { plan.shape.pipeline_depth() };
    let mut fuser = Fuser { fifos, operands, roomy, counts: HashMap::new() };
    let (mut sequences, mut op_counts) = (Vec::new(), HashMap::new());
    for (number, sequence) in (0..).zip(&plan.sequences) {
        let mut ops: Vec<Op> = Vec::new();
        let mut is_awaited = false;
        for (index, step) in (0..).zip(&sequence.steps) {
            let op = fuser.op_of(step);
            if is_awaited || !ops.last_mut().is_some_and(|last| fuser.append(last, &op)) {
                ops.push(op);
            }
            is_awaited = awaited.contains(&(number, index));
            if is_awaited {
                op_counts.insert((number, index), ops.len() as u32);
            }
        }
        sequences.push(ops);
    }
    for after in sequences.iter_mut().flatten().flat_map(|op| &mut op.after) {
        after.ops = op_counts[&(after.stage, after.ops)];
    }
    sequences
}

struct Fuser<'a> {
    fifos: &'a [FifoEnd],
    operands: &'a Operands,
    /// A FIFO with at most this many messages in a pass blocks no sender.
    roomy: u32,
    /// The messages so far.
    counts: HashMap<(bool, PeerChannel), u32>,
}

impl Fuser<'_> {
    /// The op of one step alone. Its dependency still counts steps.
    fn op_of(&mut self, step: &Step) -> Op {
        let Self { operands, .. } = *self;
        let (read, written) = match step.action {
            Action::Reduce { source, target } => ([Some(target), Some(source)], Some(target)),
            action => ([action.source(), None], action.target()),
        };
        let mut sources: Vec<_> =
            read.into_iter().flatten().map(|it| operands.source(it)).collect();
        let mut targets = Vec::from_iter(written.map(|it| operands.target(it)));
        let mut messages = Vec::new();
        for end @ (is_send, _) in ends(step) {
            let message = self.next_message(end, step.chunks);
            if is_send { &mut targets } else { &mut sources }.push(Operand::Fifo(message.fifo));
            messages.push(message);
        }
        let is_idle = match (&sources[..], &targets[..]) {
            ([Operand::Place(from)], [Operand::Place(to)]) => {
                operands.addresses(*from, 1) == operands.addresses(*to, 1)
            }
            _ => targets.is_empty(),
        };
        let moves =
            (!is_idle).then_some(Move { chunks: step.chunks, sources, targets, finishes: false });
        let after = step.after.map(|it| After { stage: it.sequence, ops: it.step, lag: 0 });
        Op { moves: Vec::from_iter(moves), messages, after: Vec::from_iter(after) }
    }

    fn next_message(&mut self, end: (bool, PeerChannel), chunks: u32) -> Message {
        let earlier = *self.counts.entry(end).and_modify(|it| *it += 1).or_default();
        let first = self.fifos.partition_point(|it| (it.is_send, it.far) < end);
        let each = self.fifos[first].messages_per_pass;
        Message { fifo: first as u32 + earlier / each, ordinal: earlier % each, chunks }
    }

    /// Adds the op of one step to `op`, if that is safe.
    fn append(&self, op: &mut Op, next: &Op) -> bool {
        let fifo = |message: &Message| self.fifos[message.fifo as usize];
        let is_tight = |message| fifo(message).messages_per_pass > self.roomy;
        let can_block = !next.after.is_empty()
            || next.messages.iter().any(|it| !fifo(it).is_send || is_tight(it));
        let is_noticed = op.messages.iter().any(|it| fifo(it).is_send || is_tight(it));
        let repeats_fifo =
            next.messages.iter().any(|it| op.messages.iter().any(|old| old.fifo == it.fifo));
        if (can_block && is_noticed)
            || repeats_fifo
            || op.messages.len() + next.messages.len() > MOST_MESSAGES
            || !next.moves.iter().all(|it| self.add_move(&mut op.moves, it))
        {
            return false;
        }
        op.messages.extend(&next.messages);
        op.after.extend(&next.after);
        true
    }

    fn add_move(&self, moves: &mut Vec<Move>, next: &Move) -> bool {
        if let Some((last, others)) = moves.split_last_mut()
            && let Some(chained) = self.chain(last, next)
            && others.iter().all(|it| self.are_independent(it, &chained))
        {
            *last = chained;
            return true;
        }
        let fits =
            moves.len() < MOST_MOVES && moves.iter().all(|it| self.are_independent(it, next));
        if fits {
            moves.push(next.clone());
        }
        fits
    }

    /// Returns one move with the effect of both, if `next` passes on the value of `last` or reduces
    /// one more operand into it.
    fn chain(&self, last: &Move, next: &Move) -> Option<Move> {
        let chunks = Some(last.chunks).filter(|&it| it == next.chunks)?;
        let (sources, targets) = match (&next.sources[..], &last.targets[..]) {
            ([source], _) if last.targets.contains(source) || last.sources == [*source] => {
                (last.sources.clone(), [&last.targets[..], &next.targets].concat())
            }
            (&[a, b], &[partial])
                if next.targets.contains(&partial) && [a, b].contains(&partial) =>
            {
                let other = if a == partial { b } else { a };
                let [read, written] = [other, partial].map(|it| self.addresses(it, chunks));
                if overlap(&read, &written) || last.sources.len() == MOST_SOURCES {
                    return None;
                }
                ([&last.sources[..], &[other]].concat(), next.targets.clone())
            }
            _ => return None,
        };
        // A thread reads all sources at an offset before it writes there, but different offsets are
        // not ordered.
        let all = || sources.iter().chain(&targets).map(|&it| self.addresses(it, chunks));
        let is_shifted = |target: Range<u64>| all().any(|it| it != target && overlap(&it, &target));
        let is_safe = !targets.iter().any(|&it| is_shifted(self.addresses(it, chunks)));
        (is_safe && targets.len() <= MOST_TARGETS).then_some(Move {
            chunks,
            sources,
            targets,
            finishes: false,
        })
    }

    fn are_independent(&self, a: &Move, b: &Move) -> bool {
        let disturbs = |writer: &Move, other: &Move| {
            writer.targets.iter().any(|&target| {
                let written = self.addresses(target, writer.chunks);
                let mut used = other.sources.iter().chain(&other.targets);
                used.any(|&it| overlap(&self.addresses(it, other.chunks), &written))
            })
        };
        !disturbs(a, b) && !disturbs(b, a)
    }

    /// Returns an operand's addresses. A message has none, since only one move uses it.
    fn addresses(&self, operand: Operand, chunks: u32) -> Range<u64> {
        match operand {
            Operand::Place(place) | Operand::Scaled(place) => {
                self.operands.addresses(place, chunks)
            }
            Operand::Fifo(_) => 0..0,
        }
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
