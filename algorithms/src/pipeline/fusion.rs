//! Fuses the consecutive steps of a generator's plan into ops.
//!
//! An op's first step waits for whatever its last one needs. A peer could notice that delay, so a
//! step that receives joins only an op that sends nothing yet. The generators' tests run the result
//! with FIFOs of the least depth.

use std::ops::Range;

use super::fifos::{End, Fifos};
use super::{FifoEnd, MOST_CHUNKS, MOST_SOURCES, MOST_TARGETS, Move, Op, Operand, Variant};
use crate::schedule::{Addresses, steps};
use crate::{Action, Plan, SequenceTerms, Step};

/// Each new move is compared with all others of its op.
const MOST_MOVES: usize = 64;

fn ends(step: &Step) -> impl Iterator<Item = End> + use<> {
    let from = step.action.receives_from().map(|it| (false, it));
    from.into_iter().chain(step.action.sends_to().map(|it| (true, it)))
}

pub(super) fn fuse(
    plan: &Plan,
    terms: &SequenceTerms,
    addresses: Addresses,
    variant: Variant,
) -> (Vec<FifoEnd>, Vec<Op>) {
    let fifos = Fifos::new(&plan.shape, steps(&plan.sequences).flat_map(ends));
    let mut fuser = Fuser { fifos, addresses, variant };
    // A generator's step has the same terms in all of its chunks.
    let mut terms = terms.iter().map(|step| step[0]);
    let mut ops: Vec<Op> = Vec::new();
    for step in steps(&plan.sequences) {
        let op = fuser.op_of(step, step.action.reduces().then(|| terms.next()).flatten());
        if !ops.last_mut().is_some_and(|last| fuser.append(last, &op)) {
            ops.push(op);
        }
    }
    for op in &mut ops {
        op.moves = op.moves.iter().flat_map(within_limit).collect();
    }
    (fuser.fifos.ends, ops)
}

/// Cuts a move that has too many chunks.
fn within_limit(whole: &Move) -> impl Iterator<Item = Move> {
    (0..whole.chunks)
        .step_by(MOST_CHUNKS as usize)
        .map(|first| Move { chunks: MOST_CHUNKS.min(whole.chunks - first), ..whole.plus(first) })
}

struct Fuser {
    fifos: Fifos,
    addresses: Addresses,
    variant: Variant,
}

impl Fuser {
    /// The op of one step alone.
    fn op_of(&mut self, step: &Step, terms: Option<[u32; 2]>) -> Op {
        let [own_terms, other_terms] = terms.unwrap_or([1; 2]);
        let source = step.action.source().map(|it| (self.variant.source(it), own_terms));
        let mut sources = Vec::from_iter(source);
        let mut targets = Vec::from_iter(step.action.target().map(Operand::Place));
        if let Action::Reduce { target, .. } = step.action {
            sources.push((Operand::Place(target), other_terms));
        }
        let mut messages = Vec::new();
        for end @ (is_send, _) in ends(step) {
            let message = self.fifos.next_message(end, step.chunks);
            let slot = Operand::Fifo { fifo: message.fifo, chunk: 0 };
            if is_send {
                targets.push(slot)
            } else {
                sources.push((slot, other_terms))
            }
            messages.push(message);
        }
        let is_scaled = matches!(source, Some((Operand::Scaled(_), _)));
        let is_idle = targets.is_empty() || !is_scaled && self.addresses.is_idle(&step.action);
        let moves =
            (!is_idle).then_some(Move { chunks: step.chunks, sources, targets, finishes: false });
        Op { moves: Vec::from_iter(moves), messages }
    }

    /// Adds the op of one step to `op`, if that is safe.
    fn append(&self, op: &mut Op, next: &Op) -> bool {
        let has = |op: &Op, is_send| {
            op.messages.iter().any(|it| self.fifos.ends[it.fifo as usize].is_send == is_send)
        };
        let repeats_fifo =
            next.messages.iter().any(|it| op.messages.iter().any(|old| old.fifo == it.fifo));
        if (has(next, false) && has(op, true))
            || repeats_fifo
            || !next.moves.iter().all(|it| self.add_move(&mut op.moves, it))
        {
            return false;
        }
        op.messages.extend(&next.messages);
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
            ([source], _) if last.targets.contains(&source.0) || last.sources == [*source] => {
                (last.sources.clone(), [&last.targets[..], &next.targets].concat())
            }
            (&[a, b], &[partial])
                if next.targets.contains(&partial) && [a.0, b.0].contains(&partial) =>
            {
                let other = if a.0 == partial { b } else { a };
                let [read, written] = [other.0, partial].map(|it| self.range_of(it, chunks));
                if overlap(&read, &written) || last.sources.len() == MOST_SOURCES {
                    return None;
                }
                ([&last.sources[..], &[other]].concat(), next.targets.clone())
            }
            _ => return None,
        };
        let chained = Move { chunks, sources, targets, finishes: false };
        // A thread reads all sources at an offset before it writes there, but different offsets are
        // not ordered.
        let all = || chained.operands().map(|it| self.range_of(it, chunks));
        let is_shifted =
            |target: Range<usize>| all().any(|it| it != target && overlap(&it, &target));
        let is_safe = !chained.targets.iter().any(|&it| is_shifted(self.range_of(it, chunks)));
        (is_safe && chained.targets.len() <= MOST_TARGETS).then_some(chained)
    }

    fn are_independent(&self, a: &Move, b: &Move) -> bool {
        let disturbs = |writer: &Move, other: &Move| {
            writer.targets.iter().any(|&target| {
                let written = self.range_of(target, writer.chunks);
                other.operands().any(|it| overlap(&self.range_of(it, other.chunks), &written))
            })
        };
        !disturbs(a, b) && !disturbs(b, a)
    }

    /// Returns an operand's addresses. A message has none, since only one move uses it.
    fn range_of(&self, operand: Operand, chunks: u32) -> Range<usize> {
        match operand {
            Operand::Place(place) | Operand::Scaled(place) => {
                self.addresses.of(place)..self.addresses.of(place.plus(chunks))
            }
            Operand::Fifo { .. } => 0..0,
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
