//! Cuts sequences into stages, and adds the stages that begin and end a pass.

use std::collections::HashMap;

use super::operands::Operands;
use super::{After, Op, WINDOW};

/// A plan with more sequences than this has enough to run at once, and each stage costs a poll.
const MOST_SEQUENCES_TO_CUT: usize = 8;
const MOST_CUTS: usize = 32;

/// The dependencies in `sequences` name sequences.
pub(super) fn cut(sequences: Vec<Vec<Op>>, operands: &Operands) -> Vec<Vec<Op>> {
    let most_cuts = if sequences.len() <= MOST_SEQUENCES_TO_CUT { MOST_CUTS } else { 0 };
    let mut stages: Vec<Vec<Op>> = Vec::new();
    // For each sequence, what holds after each of its ops.
    let mut marks: Vec<Vec<After>> = Vec::new();
    for ops in sequences {
        let last_uses: HashMap<u32, usize> = (ops.iter().enumerate())
            .flat_map(|(index, op)| op.messages.iter().map(move |it| (it.fifo, index)))
            .collect();
        let (first_stage, mut earliest_cut) = (stages.len(), 0);
        marks.push(Vec::from_iter(ops.into_iter().enumerate().map(|(index, op)| {
            if index >= earliest_cut && stages.len() - first_stage <= most_cuts {
                stages.push(Vec::new());
            }
            let reach = op.messages.iter().map(|it| last_uses[&it.fifo] + 1).max();
            earliest_cut = earliest_cut.max(reach.unwrap_or(0));
            let stage = stages.len() - 1;
            stages[stage].push(op);
            After { stage: stage as u32, ops: stages[stage].len() as u32, lag: 0 }
        })));
    }
    for after in stages.iter_mut().flatten().flat_map(|op| &mut op.after) {
        *after = marks[after.stage as usize][after.ops as usize - 1];
    }
    for [before, after] in marks.iter().flat_map(|it| it.array_windows()) {
        if before.stage != after.stage {
            stages[after.stage as usize][0].after.push(*before);
        }
    }

    let mut starts: Vec<u32> = marks.iter().filter_map(|it| Some(it.first()?.stage)).collect();
    let mut ends: Vec<After> = marks.iter().filter_map(|it| it.last().copied()).collect();
    let add_stage = |stages: &mut Vec<Vec<Op>>, op: Op| {
        stages.push(vec![op]);
        After { stage: stages.len() as u32 - 1, ops: 1, lag: 0 }
    };
    if let Some(first) = operands.first_move() {
        let copied = add_stage(&mut stages, Op { moves: vec![first], ..Op::default() });
        for start in std::mem::replace(&mut starts, vec![copied.stage]) {
            stages[start as usize][0].after.push(copied);
        }
        ends.push(copied);
    }
    let moves = Vec::from_iter(operands.last_move());
    if operands.scratch_chunks > 0 || !moves.is_empty() {
        let ended = add_stage(&mut stages, Op { moves, after: ends, ..Op::default() });
        for start in starts.into_iter().filter(|_| operands.scratch_chunks > 0) {
            stages[start as usize][0].after.push(After { lag: WINDOW, ..ended });
        }
    }
    stages
}
