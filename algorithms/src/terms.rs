//! Counts how many ranks' inputs each operand of a reduction holds: its *terms*.
//!
//! An average of floats scales each partial result by its terms, so that it neither overflows nor
//! vanishes in a narrow type.

use crate::verify::{Node, Symbols, Value, run_pass};
use crate::{Algorithm, NodeMap, Place, Schedule};

/// For each reducing step of a sequence and each of its chunks: the terms of the step's source, and
/// of the message or target that it is reduced with.
pub type SequenceTerms = Vec<Vec<[u32; 2]>>;

impl Algorithm {
    /// Returns the terms for each sequence of one rank's plan.
    pub fn terms(&self, nodes: &NodeMap, rank: u32) -> Vec<SequenceTerms> {
        match self {
            Self::OneShot | Self::TwoShot => Vec::new(),
            Self::File(file) => file.schedule().terms(rank),
            Self::Generated(generated) => vec![generated.terms(nodes, rank)],
        }
    }
}

impl Schedule {
    /// Counts one rank's terms by running a pass. The schedule must be proven.
    pub fn terms(&self, rank: u32) -> Vec<SequenceTerms> {
        let sequences = vec![Vec::new(); self.plans[rank as usize].sequences.len()];
        let mut counter = Counter { rank, sequences };
        run_pass(self, !self.shape().out_of_place, &mut counter);
        counter.sequences
    }
}

/// A value's symbol is its number of terms.
struct Counter {
    rank: u32,
    sequences: Vec<SequenceTerms>,
}

impl Symbols for Counter {
    fn initial(&mut self, _: u32, _: Place) -> Value {
        1
    }

    fn reduce(&mut self, (node, offset): (&Node, usize), source: Value, other: Value) -> Value {
        if node.rank == self.rank {
            let steps = &mut self.sequences[node.sequence as usize];
            if offset == 0 {
                steps.push(Vec::new());
            }
            steps.last_mut().expect("a step starts with its first chunk").push([source, other]);
        }
        source.saturating_add(other)
    }
}
