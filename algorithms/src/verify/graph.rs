//! The dependency graph of all ranks' steps, on which the other proofs run. Building it proves that
//! chunks are in bounds and that sends pair with receives.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::error::{Defect, Fault};
use crate::{Buffer, PeerChannel, Schedule, Step};

pub struct Graph {
    /// The steps, ordered by rank and then by sequence.
    pub nodes: Vec<Node>,
    /// The index of each rank's first node, followed by the number of nodes.
    rank_starts: Vec<usize>,
    pub fifos: usize,
}

#[derive(Clone, Copy)]
pub struct Node {
    pub rank: u32,
    pub sequence: u32,
    pub index: u32,
    pub step: Step,
    pub after: Option<usize>,
    /// The node whose message this one receives.
    pub sender: Option<usize>,
    /// The node that receives this one's message, and the FIFO between them.
    pub receiver: Option<(usize, usize)>,
}

impl fmt::Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {}, thread block {}, step {}", self.rank, self.sequence, self.index)
    }
}

impl Graph {
    pub fn new(schedule: &Schedule) -> Result<Self, Fault> {
        let mut graph = Self { nodes: Vec::new(), rank_starts: vec![0], fifos: 0 };
        for rank in 0..schedule.ranks() {
            graph.add_rank(schedule, rank)?;
            graph.rank_starts.push(graph.nodes.len());
        }
        graph.pair()?;
        Ok(graph)
    }

    pub fn nodes_of(&self, rank: u32) -> Range<usize> {
        self.rank_starts[rank as usize]..self.rank_starts[rank as usize + 1]
    }

    /// Returns the step before this one in its sequence.
    pub fn previous(&self, id: usize) -> Option<usize> {
        (self.nodes[id].index > 0).then(|| id - 1)
    }

    pub fn next(&self, id: usize) -> Option<usize> {
        self.nodes.get(id + 1).filter(|node| node.index > 0).map(|_| id + 1)
    }

    fn add_rank(&mut self, schedule: &Schedule, rank: u32) -> Result<(), Fault> {
        let sequences = &schedule.plans[rank as usize].sequences;
        let sizes = [Buffer::Input, Buffer::Output, Buffer::Scratch]
            .map(|buffer| schedule.chunks_in(rank, buffer));
        let mut end = self.nodes.len();
        let mut ranges = Vec::new();
        for sequence in sequences {
            ranges.push(end..end + sequence.steps.len());
            end += sequence.steps.len();
        }
        for (sequence, steps) in (0..).zip(sequences) {
            for (index, &step) in (0..).zip(&steps.steps) {
                let mut node =
                    Node { rank, sequence, index, step, after: None, sender: None, receiver: None };
                if let Some(it) = step.after {
                    let range = ranges.get(it.sequence as usize).cloned();
                    node.after = range.and_then(|mut ids| ids.nth(it.step as usize));
                    if node.after.is_none() {
                        return Err(Defect::Malformed.because(format!(
                            "{node} waits for thread block {}, step {}, which does not exist",
                            it.sequence, it.step
                        )));
                    }
                }
                check_operands(&node, schedule, sizes)?;
                self.nodes.push(node);
            }
        }
        Ok(())
    }

    /// Pairs each send with its receive. Messages on a connection match by order alone.
    fn pair(&mut self) -> Result<(), Fault> {
        let mut fifos: BTreeMap<(u32, u32, u16), [Vec<usize>; 2]> = BTreeMap::new();
        for (id, node) in self.nodes.iter().enumerate() {
            if let Some(PeerChannel { peer, channel }) = node.step.action.sends_to() {
                fifos.entry((node.rank, peer, channel)).or_default()[0].push(id);
            }
            if let Some(PeerChannel { peer, channel }) = node.step.action.receives_from() {
                fifos.entry((peer, node.rank, channel)).or_default()[1].push(id);
            }
        }
        self.fifos = fifos.len();
        for (fifo, ((from, to, channel), ends)) in fifos.into_iter().enumerate() {
            self.check_fifo(&ends).map_err(|reason| {
                let connection = format!("from rank {from} to rank {to} on channel {channel}");
                Defect::Malformed.because(format!("{reason}, on the connection {connection}"))
            })?;
            for (&send, &receive) in ends[0].iter().zip(&ends[1]) {
                self.nodes[send].receiver = Some((receive, fifo));
                self.nodes[receive].sender = Some(send);
            }
        }
        Ok(())
    }

    fn check_fifo(&self, [sends, receives]: &[Vec<usize>; 2]) -> Result<(), String> {
        let node = |id: &usize| &self.nodes[*id];
        for end in [sends, receives] {
            if let Some((first, last)) = end.first().map(node).zip(end.last().map(node))
                && first.sequence != last.sequence
            {
                return Err(format!("{last} shares its end with thread block {}", first.sequence));
            }
        }
        if let Some(extra) = sends.get(receives.len()).map(node) {
            return Err(format!("{extra} sends a message that no step receives"));
        }
        if let Some(extra) = receives.get(sends.len()).map(node) {
            return Err(format!("{extra} waits for a message that no step sends"));
        }
        let mut pairs = sends.iter().map(node).zip(receives.iter().map(node));
        match pairs.find(|(send, receive)| send.step.chunks != receive.step.chunks) {
            Some((send, receive)) => Err(format!(
                "{send} sends {} chunks, but {receive} receives {}",
                send.step.chunks, receive.step.chunks
            )),
            None => Ok(()),
        }
    }
}

fn check_operands(node: &Node, schedule: &Schedule, sizes: [u32; 3]) -> Result<(), Fault> {
    let Step { action, chunks, .. } = node.step;
    for place in action.places() {
        let size = sizes[place.buffer as usize];
        if u64::from(place.chunk) + u64::from(chunks) > size.into() {
            return Err(Defect::Malformed.because(format!(
                "{node} uses {}, but that buffer has {size} chunks",
                place.plus(chunks.saturating_sub(1))
            )));
        }
    }
    for PeerChannel { peer, .. } in action.sends_to().into_iter().chain(action.receives_from()) {
        if peer == node.rank || peer >= schedule.ranks() {
            return Err(Defect::Malformed.because(format!(
                "{node} talks to rank {peer}, which is not another of the {} ranks",
                schedule.ranks()
            )));
        }
    }
    match schedule.collective {
        Some(collective) if action.reduces() && !collective.reduces() => Err(Defect::WrongResult
            .because(format!("{node} reduces, but {collective} has no operator"))),
        _ => Ok(()),
    }
}
