//! Compares each output of a pass on symbols with the collective's result.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::graph::{Graph, Node};
use super::pass::{Pass, Symbols, UNDEFINED, Value};
use super::{Proof, placement};
use crate::error::{Defect, Fault};
use crate::{Buffer, Collective, Place, Schedule};

pub fn check(
    schedule: &Schedule,
    collective: Collective,
    graph: &Graph,
    order: &[usize],
    placements: &[bool],
    proof: &mut Proof,
) -> Result<(), Fault> {
    let mut algebra = Algebra::new(schedule, collective);
    let mut earlier_messages = None;
    for &in_place in placements {
        let pass = Pass::run(schedule, (graph, order), in_place, &mut algebra);
        pass.check_outputs(schedule, collective, graph, &mut algebra, proof)
            .map_err(|reason| Defect::WrongResult.because(reason).at(placement(in_place)))?;
        proof.placements_mix = earlier_messages.is_none_or(|earlier| earlier == pass.messages);
        earlier_messages = Some(pass.messages);
    }
    Ok(())
}

/// Gives equal symbols to sums that differ only in the order of two operands.
struct Algebra {
    ranks: u32,
    input_chunks: u32,
    sums: Vec<[Value; 2]>,
    known_sums: HashMap<[Value; 2], Value>,
    /// Sums known to hold every rank's input of a chunk, once.
    complete: HashSet<(Value, u32)>,
}

impl Algebra {
    fn new(schedule: &Schedule, collective: Collective) -> Self {
        let ranks = schedule.ranks();
        Self {
            ranks,
            input_chunks: collective.input_blocks(ranks) * schedule.shape().chunks_per_block,
            sums: Vec::new(),
            known_sums: HashMap::new(),
            complete: HashSet::new(),
        }
    }

    fn input(&self, rank: u32, chunk: u32) -> Value {
        1 + rank * self.input_chunks + chunk
    }

    fn first_sum(&self) -> Value {
        self.input(self.ranks, 0)
    }

    fn sum(&mut self, left: Value, right: Value) -> Value {
        let operands = [left.min(right), left.max(right)];
        let fresh = self.first_sum() + self.sums.len() as Value;
        *self.known_sums.entry(operands).or_insert_with(|| {
            self.sums.push(operands);
            fresh
        })
    }

    /// Fails with a description if `value` is not the sum of `chunk` over `ranks`.
    fn compare(&mut self, value: Value, ranks: Range<u32>, chunk: u32) -> Result<(), String> {
        let is_known = match ranks.len() {
            1 => value == self.input(ranks.start, chunk),
            _ => self.complete.contains(&(value, chunk)),
        };
        if is_known {
            return Ok(());
        }
        let mut seen = vec![false; self.ranks as usize];
        let mut pending = vec![value];
        while let Some(term) = pending.pop() {
            if term == UNDEFINED {
                return Err("holds data that nothing has written".to_owned());
            }
            if let Some(index) = term.checked_sub(self.first_sum()) {
                pending.extend(self.sums[index as usize]);
                continue;
            }
            let (rank, found) = ((term - 1) / self.input_chunks, (term - 1) % self.input_chunks);
            if found != chunk || !ranks.contains(&rank) {
                let whose = if ranks.len() == 1 { ranks.start } else { rank };
                return Err(format!(
                    "has rank {rank}'s input chunk {found} where rank {whose}'s input chunk \
                     {chunk} belongs"
                ));
            }
            if std::mem::replace(&mut seen[rank as usize], true) {
                return Err(format!("has rank {rank}'s input twice"));
            }
        }
        if let Some(rank) = ranks.into_iter().find(|&rank| !seen[rank as usize]) {
            return Err(format!("lacks rank {rank}'s input"));
        }
        self.complete.insert((value, chunk));
        Ok(())
    }
}

impl Symbols for Algebra {
    fn initial(&mut self, rank: u32, place: Place) -> Value {
        if place.buffer == Buffer::Input { self.input(rank, place.chunk) } else { UNDEFINED }
    }

    fn reduce(&mut self, _: (&Node, usize), source: Value, other: Value) -> Value {
        self.sum(source, other)
    }
}

impl Pass {
    fn check_outputs(
        &self,
        schedule: &Schedule,
        collective: Collective,
        graph: &Graph,
        algebra: &mut Algebra,
        proof: &mut Proof,
    ) -> Result<(), String> {
        for rank in 0..schedule.ranks() {
            for chunk in 0..schedule.chunks_in(rank, Buffer::Output) {
                let value = self.output(rank, chunk);
                let (ranks, source) = expected(schedule, collective, rank, chunk);
                algebra.compare(value, ranks, source).map_err(|flaw| {
                    let writer = self.writer(graph, rank, chunk);
                    format!("chunk {chunk} on rank {rank} {flaw} ({writer})")
                })?;
                if collective == Collective::AllReduce && value != self.output(0, chunk) {
                    proof.differing_order.get_or_insert((chunk, rank));
                }
            }
        }
        Ok(())
    }

    /// Names the steps that write an output chunk, so that the user knows where to look.
    fn writer(&self, graph: &Graph, rank: u32, chunk: u32) -> String {
        let address = self.output_address(rank, chunk);
        let writers = graph.nodes[graph.nodes_of(rank)].iter().filter(|node| {
            let start = node.step.action.target().map(|it| self.addresses[rank as usize].of(it));
            start.is_some_and(|it| (it..it + node.step.chunks as usize).contains(&address))
        });
        let names: Vec<String> = writers
            .map(|node| format!("thread block {}, step {}", node.sequence, node.index))
            .collect();
        match names.len() {
            0 => "no step of any thread block writes it".to_owned(),
            1..=3 => format!("written by {}", names.join(" and ")),
            more => format!("written by {} and {} other steps", names[0], more - 1),
        }
    }
}

/// Returns the ranks whose inputs belong in an output chunk, and which chunk of theirs.
fn expected(
    schedule: &Schedule,
    collective: Collective,
    rank: u32,
    chunk: u32,
) -> (Range<u32>, u32) {
    let per_block = schedule.shape().chunks_per_block;
    let (block, within) = (chunk / per_block, chunk % per_block);
    let (everyone, root) = (0..schedule.ranks(), schedule.root..schedule.root + 1);
    match collective {
        Collective::AllReduce | Collective::Reduce => (everyone, chunk),
        Collective::ReduceScatter => (everyone, rank * per_block + chunk),
        Collective::AllGather | Collective::Gather => (block..block + 1, within),
        Collective::AllToAll => (block..block + 1, rank * per_block + within),
        Collective::Broadcast => (root, chunk),
        Collective::Scatter => (root, rank * per_block + chunk),
    }
}
