//! The plans of all ranks together. The verifier, the MSCCL writer and the drawing work on these,
//! while an executor needs only its own rank's plan.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Action, Buffer, Collective, PeerChannel, Place, Plan, Sequence, Shape, Step};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// This is `None` where there is no result to prove, as for MSCCL's `custom`.
    pub collective: Option<Collective>,
    /// The root is 0 where the collective has none.
    pub root: u32,
    /// The plan of each rank.
    pub plans: Vec<Plan>,
}

impl Schedule {
    /// Builds a schedule. The sizes in `shape` are measured from the sequences, and its other
    /// fields are kept.
    pub(crate) fn measured(
        collective: Option<Collective>,
        root: u32,
        shape: Shape,
        ranks: Vec<Vec<Sequence>>,
    ) -> Self {
        let most = |of: fn(&[Sequence]) -> u32| ranks.iter().map(|it| of(it)).max().unwrap_or(0);
        let shape = Shape {
            scratch_chunks: most(|sequences| reach(sequences, Buffer::Scratch)),
            widest_message: most(widest_message).max(1),
            most_sequences: most(|sequences| sequences.len() as u32).max(1),
            most_incoming: most(incoming).max(1),
            most_channels: most(|it| most_to_one_peer(BTreeSet::from_iter(sends(it)))),
            most_messages: most(|it| most_to_one_peer(sends(it))),
            ..shape
        };
        let plans = ranks.into_iter().map(|sequences| Plan { shape, sequences }).collect();
        Self { collective, root, plans }
    }

    pub fn ranks(&self) -> u32 {
        self.plans.len() as u32
    }

    pub fn shape(&self) -> Shape {
        self.plans[0].shape
    }

    /// Returns the number of chunks in one of a rank's buffers, or 0 if the rank has none. Without
    /// a collective, the caller's buffers need to be only as long as the steps reach.
    pub fn chunks_in(&self, rank: u32, buffer: Buffer) -> u32 {
        let (shape, is_root) = (self.shape(), rank == self.root);
        let reach_of = |buffer| reach(&self.plans[rank as usize].sequences, buffer);
        let blocks = match (self.collective, buffer) {
            (_, Buffer::Scratch) => return shape.scratch_chunks,
            (None, _) if shape.out_of_place => return reach_of(buffer),
            // In place the input and the output are one memory, whichever name the steps use.
            (None, _) => return reach_of(Buffer::Input).max(reach_of(Buffer::Output)),
            (Some(it), Buffer::Input) if it.has_input(is_root) => it.input_blocks(self.ranks()),
            (Some(it), Buffer::Output) if it.has_output(is_root) => it.output_blocks(self.ranks()),
            _ => 0,
        };
        blocks * shape.chunks_per_block
    }

    /// Returns the number of chunks that one rank sends to another, for each pair that
    /// communicates.
    pub fn chunks_between_ranks(&self) -> BTreeMap<(u32, u32), u64> {
        let mut pairs = BTreeMap::new();
        for (rank, plan) in (0..).zip(&self.plans) {
            for step in steps(&plan.sequences) {
                if let Some(end) = step.action.sends_to() {
                    *pairs.entry((rank, end.peer)).or_default() += u64::from(step.chunks);
                }
            }
        }
        pairs
    }

    /// Estimates the cost of a proof, which visits every sequence, step, moved chunk and stored
    /// chunk.
    pub(crate) fn weight(&self) -> usize {
        let of_rank = |(rank, plan): (u32, &Plan)| {
            let moved: usize = steps(&plan.sequences).map(|step| 4 + step.chunks as usize).sum();
            1 + plan.sequences.len() + moved + self.addresses(rank, false).size
        };
        (0..).zip(&self.plans).map(of_rank).sum()
    }

    /// Lays out all of a rank's buffers in one address space, so that in-place overlap shows.
    pub(crate) fn addresses(&self, rank: u32, in_place: bool) -> Addresses {
        let sizes =
            [Buffer::Input, Buffer::Output, Buffer::Scratch].map(|it| self.chunks_in(rank, it));
        let own_block = self.collective.map_or(0, |_| rank * self.shape().chunks_per_block);
        Addresses::new(sizes, own_block, in_place)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Addresses {
    starts: [u32; 3],
    pub size: usize,
    /// True if the input and the output share memory.
    pub overlap: bool,
}

impl Addresses {
    /// Takes the chunks in each buffer. In place, the shorter starts at `own_block` of the longer.
    pub fn new([input, output, scratch]: [u32; 3], own_block: u32, in_place: bool) -> Self {
        let overlap = in_place && input > 0 && output > 0;
        let (starts, end) = match overlap {
            false => ([0, input], input + output),
            true if input < output => ([own_block, 0], output),
            true if input > output => ([0, own_block], input),
            true => ([0, 0], input),
        };
        Self { starts: [starts[0], starts[1], end], size: (end + scratch) as usize, overlap }
    }

    pub fn of(&self, place: Place) -> usize {
        (self.starts[place.buffer as usize] + place.chunk) as usize
    }

    /// Returns whether the action is a copy onto itself, which touches nothing.
    pub fn is_idle(&self, action: &Action) -> bool {
        matches!(*action, Action::Copy { source, target } if self.of(source) == self.of(target))
    }
}

pub(crate) fn steps(sequences: &[Sequence]) -> impl Iterator<Item = &Step> {
    sequences.iter().flat_map(|sequence| &sequence.steps)
}

/// Returns one more than the last chunk of `buffer` that the sequences name.
pub(crate) fn reach(sequences: &[Sequence], buffer: Buffer) -> u32 {
    let ends = steps(sequences).flat_map(|step| {
        let places = step.action.places().filter(move |place| place.buffer == buffer);
        places.map(|place| place.chunk + step.chunks)
    });
    ends.max().unwrap_or(0)
}

fn widest_message(sequences: &[Sequence]) -> u32 {
    let sending = steps(sequences).filter(|step| step.action.sends_to().is_some());
    sending.map(|step| step.chunks).max().unwrap_or(0)
}

fn sends(sequences: &[Sequence]) -> impl Iterator<Item = PeerChannel> {
    steps(sequences).filter_map(|step| step.action.sends_to())
}

fn most_to_one_peer(sends: impl IntoIterator<Item = PeerChannel>) -> u32 {
    let mut counts: BTreeMap<u32, u32> = BTreeMap::new();
    sends.into_iter().for_each(|to| *counts.entry(to.peer).or_default() += 1);
    counts.into_values().max().unwrap_or(1)
}

fn incoming(sequences: &[Sequence]) -> u32 {
    let peers = steps(sequences).filter_map(|step| step.action.receives_from());
    peers.collect::<BTreeSet<_>>().len() as u32
}
