//! Cuts a list of ops into stages.

use std::collections::HashMap;

use super::{MOST_STAGES, Op};

/// Cuts wherever no FIFO is used on both sides.
pub(super) fn cut(ops: Vec<Op>) -> Vec<Vec<Op>> {
    let last_uses: HashMap<u32, usize> = (ops.iter().enumerate())
        .flat_map(|(index, op)| op.messages.iter().map(move |it| (it.fifo, index)))
        .collect();
    let (mut stages, mut earliest_cut): (Vec<Vec<Op>>, _) = (Vec::new(), 0);
    for (index, op) in ops.into_iter().enumerate() {
        if index >= earliest_cut && stages.len() < MOST_STAGES {
            stages.push(Vec::new());
        }
        let reach = op.messages.iter().map(|it| last_uses[&it.fifo] + 1).max();
        earliest_cut = earliest_cut.max(reach.unwrap_or(0));
        stages.last_mut().expect("the first op starts a stage").push(op);
    }
    stages
}
