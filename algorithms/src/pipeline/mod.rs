//! Rewrites a plan into the form in which the GPU executor runs it.
//!
//! A kernel pays microseconds for each wait and each fence, so consecutive steps are fused into
//! *ops*, which wait once. A sequence is then cut into *stages*. Within a pass the stages keep the
//! sequence's order, but a stage starts its next pass without waiting for the later ones. So the
//! work inside a host overlaps the traffic between hosts.
//!
//! The plan's proof carries over. Passes touch different slices of the caller's buffers and
//! different copies of the scratch buffer, and each end of a FIFO belongs to one stage, so its
//! messages keep their order. `fusion.rs` says why fusing adds no deadlock.

mod fusion;
mod operands;
mod stages;

use std::collections::BTreeMap;

use crate::{Algorithm, Collective, NodeMap, PeerChannel, Place, Shape};
use operands::Operands;

/// The copies of the scratch buffer, which bound the passes in flight of a plan that uses scratch.
pub const WINDOW: u32 = 4;
pub const MOST_SOURCES: usize = 8;
pub const MOST_TARGETS: usize = u8::MAX as usize;
pub const MOST_MOVES: usize = 16;
/// Where no two ranks exchange more messages than this in a pass, each message gets a FIFO to
/// itself. A sequence can then be cut between any two ops.
pub(crate) const MOST_SPLIT_MESSAGES: u32 = 4;

/// One rank's part of a schedule.
#[derive(Clone, Debug)]
pub struct Pipeline {
    pub shape: Shape,
    /// Sorted. The two ranks of a pair list the FIFOs between them in the same order.
    pub fifos: Vec<FifoEnd>,
    pub stages: Vec<Vec<Op>>,
    /// In each copy of the scratch buffer.
    pub scratch_chunks: u32,
}

/// What a call adds to its plan. It may differ between ranks, and changes no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub in_place: bool,
    /// The input is multiplied by a factor first.
    pub scales: bool,
    /// The result is divided, or has a bias added.
    pub finishes: bool,
    /// The count does not divide into a file's chunks. A file may keep a value in another chunk
    /// than its own, which could be too short for it in the caller's buffer.
    pub has_short_chunks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FifoEnd {
    pub is_send: bool,
    pub far: PeerChannel,
    /// Which of the channel's messages it carries, where each has its own FIFO. Otherwise 0.
    pub part: u32,
    pub messages_per_pass: u32,
}

/// Fused steps. An op starts when its messages have arrived, those that it sends have room, and
/// `after` holds. Its moves then run in any order.
#[derive(Clone, Debug, Default)]
pub struct Op {
    pub moves: Vec<Move>,
    /// At most one for each FIFO.
    pub messages: Vec<Message>,
    pub after: Vec<After>,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// An index into [`Pipeline::fifos`].
    pub fifo: u32,
    /// Which of the FIFO's messages in a pass it is.
    pub ordinal: u32,
    pub chunks: u32,
}

/// Holds once `stage` has finished `ops` ops of the pass that lies `lag` before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct After {
    pub stage: u32,
    pub ops: u32,
    pub lag: u32,
}

/// Reduces its sources in their order, and writes the value to every target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Move {
    pub chunks: u32,
    pub sources: Vec<Operand>,
    pub targets: Vec<Operand>,
    /// It applies the call's divisor and bias. Its one target is in the output.
    pub finishes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Place(Place),
    /// A place in the input, times the call's factor.
    Scaled(Place),
    /// The op's message in this FIFO.
    Fifo(u32),
}

impl Shape {
    fn splits_channels(&self) -> bool {
        self.most_messages <= MOST_SPLIT_MESSAGES
    }

    /// Returns an upper bound on the FIFOs that a pipeline has from any rank to any other.
    pub fn pipeline_fifos(&self) -> u32 {
        if self.splits_channels() { self.most_messages } else { self.most_channels }
    }

    /// The messages that each FIFO of a pipeline must hold.
    pub fn pipeline_depth(&self) -> u32 {
        if self.splits_channels() { 2 } else { self.depth.max(2) }
    }
}

impl Pipeline {
    /// `None` for a direct path. `root` is ignored where the collective has none.
    pub fn new(
        algorithm: &Algorithm,
        (collective, root): (Collective, u32),
        nodes: &NodeMap,
        rank: u32,
        variant: Variant,
    ) -> Option<Self> {
        let plan = algorithm.plan(nodes, rank)?;
        let shape = plan.shape;
        let operands =
            Operands::new(algorithm, &plan, (collective, root), nodes.ranks(), rank, variant);

        let mut counts: BTreeMap<(bool, PeerChannel), u32> = BTreeMap::new();
        for step in plan.sequences.iter().flat_map(|it| &it.steps) {
            fusion::ends(step).for_each(|end| *counts.entry(end).or_default() += 1);
        }
        let fifos = counts.into_iter().flat_map(|((is_send, far), messages)| {
            let (parts, messages_per_pass) =
                if shape.splits_channels() { (messages, 1) } else { (1, messages) };
            (0..parts).map(move |part| FifoEnd { is_send, far, part, messages_per_pass })
        });
        let fifos: Vec<FifoEnd> = fifos.collect();

        let is_generated = matches!(algorithm, Algorithm::Generated(_));
        let sequences = fusion::fuse(&plan, &fifos, &operands, is_generated);
        let stages = stages::cut(sequences, &operands);
        Some(Self { shape, fifos, stages, scratch_chunks: operands.scratch_chunks })
    }

    /// Returns an upper bound on the scratch chunks of any rank's pipeline, whatever its variant.
    pub fn most_scratch_chunks(algorithm: &Algorithm, shape: &Shape) -> u32 {
        shape.scratch_chunks + operands::most_staged_chunks(algorithm)
    }
}
