//! Runs one pass of a schedule on symbols instead of numbers.

use super::graph::{Graph, Node};
use crate::schedule::Addresses;
use crate::{Action, Buffer, Place, Schedule};

pub(crate) type Value = u32;

/// What a chunk holds before anything is written to it.
pub(crate) const UNDEFINED: Value = 0;

/// Names the values that a pass meets.
pub(crate) trait Symbols {
    /// What a chunk of the caller's buffers holds at the start.
    fn initial(&mut self, rank: u32, place: Place) -> Value;

    /// For one chunk of a step. `other` is the message, or the target of a local reduction.
    fn reduce(&mut self, chunk: (&Node, usize), source: Value, other: Value) -> Value;

    fn receive(&mut self, _rank: u32, sent: Value) -> Value {
        sent
    }
}

/// The state after a pass.
pub(crate) struct Pass {
    pub addresses: Vec<Addresses>,
    memories: Vec<Vec<Value>>,
    /// Every chunk that was sent, in order.
    pub messages: Vec<Value>,
}

impl Pass {
    /// `order` is one in which the steps can run.
    pub fn run(
        schedule: &Schedule,
        (graph, order): (&Graph, &[usize]),
        in_place: bool,
        symbols: &mut impl Symbols,
    ) -> Self {
        let mut pass = Self { addresses: Vec::new(), memories: Vec::new(), messages: Vec::new() };
        for rank in 0..schedule.ranks() {
            let addresses = schedule.addresses(rank, in_place);
            let mut memory = vec![UNDEFINED; addresses.size];
            // Where the two overlap, the memory holds the input.
            for buffer in [Buffer::Output, Buffer::Input] {
                for place in
                    (0..schedule.chunks_in(rank, buffer)).map(|chunk| Place { buffer, chunk })
                {
                    memory[addresses.of(place)] = symbols.initial(rank, place);
                }
            }
            pass.addresses.push(addresses);
            pass.memories.push(memory);
        }

        let mut message_starts = vec![0; order.len()];
        for &id in order {
            let node = &graph.nodes[id];
            let action = node.step.action;
            let addresses = pass.addresses[node.rank as usize];
            let memory = &mut pass.memories[node.rank as usize];
            message_starts[id] = pass.messages.len();
            for offset in 0..node.step.chunks as usize {
                let load = |place: Place| memory[addresses.of(place) + offset];
                let other = match action {
                    Action::Reduce { target, .. } => Some(load(target)),
                    _ => node.sender.map(|sender| {
                        symbols.receive(node.rank, pass.messages[message_starts[sender] + offset])
                    }),
                };
                let value = match (action.source().map(load), other) {
                    (Some(source), Some(other)) => symbols.reduce((node, offset), source, other),
                    (source, other) => source.or(other).unwrap_or(UNDEFINED),
                };
                if let Some(target) = action.target() {
                    memory[addresses.of(target) + offset] = value;
                }
                if node.receiver.is_some() {
                    pass.messages.push(value);
                }
            }
        }
        pass
    }

    pub fn output_address(&self, rank: u32, chunk: u32) -> usize {
        self.addresses[rank as usize].of(Place { buffer: Buffer::Output, chunk })
    }

    pub fn output(&self, rank: u32, chunk: u32) -> Value {
        self.memories[rank as usize][self.output_address(rank, chunk)]
    }
}
