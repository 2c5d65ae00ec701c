//! Rewrites a plan into the form in which the GPU executor runs it.
//!
//! A kernel pays microseconds for each wait and each fence, so a rank's steps become one list of
//! few *ops*, each of which waits once. A generator's steps are fused in their order. A file's
//! thread blocks are merged by following their data.
//!
//! The list is then cut into *stages*. Within a pass the stages run in order, but a stage starts its
//! next pass without waiting for the later ones. So the work inside a host overlaps the traffic
//! between hosts. A stage of several ops alternates between [`INTERLEAVED`] passes, so that it has
//! work while a message travels. With the LL protocols, a kernel simply runs the ops in order.
//!
//! The plan's proof carries over. Passes touch different slices of the caller's buffers and
//! different copies of the scratch buffer, and each end of a FIFO belongs to one stage, so its
//! messages keep their order.

mod dataflow;
mod fifos;
mod file_ops;
mod fusion;
mod stages;

use crate::schedule::Addresses;
use crate::{Algorithm, Buffer, Collective, NodeMap, Place, Shape};
pub(crate) use dataflow::Dataflow;
pub use fifos::FifoEnd;
pub(crate) use fifos::MOST_SPLIT_MESSAGES;

/// The copies of the scratch buffer, which bound the passes in flight of a plan that uses scratch.
pub const WINDOW: u32 = 4;
pub const INTERLEAVED: u32 = 2;
pub const MOST_STAGES: usize = 32;
/// The bounds on one move.
pub const MOST_SOURCES: usize = 64;
pub const MOST_TARGETS: usize = 64;
pub const MOST_CHUNKS: u32 = 1024;

/// One rank's part of a schedule.
#[derive(Clone, Debug)]
pub struct Pipeline {
    /// For a file, its sizes are those of the merged messages.
    pub shape: Shape,
    /// Sorted. The two ranks of a pair list the FIFOs between them in the same order.
    pub fifos: Vec<FifoEnd>,
    pub stages: Vec<Vec<Op>>,
}

/// What a call adds to its plan. It may differ between ranks, and changes no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub in_place: bool,
    /// The input is multiplied by a factor first.
    pub scales: bool,
    /// The result is divided, or has a bias added.
    pub finishes: bool,
}

/// An op starts when the one before it has ended, its messages have arrived, and those that it sends
/// have room. Its moves then run in any order.
#[derive(Clone, Debug, Default)]
pub struct Op {
    pub moves: Vec<Move>,
    /// At most one for each FIFO.
    pub messages: Vec<Message>,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// An index into [`Pipeline::fifos`].
    pub fifo: u32,
    /// Which of the FIFO's messages in a pass it is.
    pub ordinal: u32,
    pub chunks: u32,
}

/// Reduces its sources in their order, rounds once, and writes the value to every target.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Move {
    pub chunks: u32,
    /// Each with the number of ranks whose inputs it holds.
    pub sources: Vec<(Operand, u32)>,
    pub targets: Vec<Operand>,
    /// It applies the call's divisor and bias. Its one target is in the output.
    pub finishes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Place(Place),
    /// A place in the input, times the call's factor.
    Scaled(Place),
    /// The op's message in this FIFO, from this chunk on.
    Fifo {
        fifo: u32,
        chunk: u32,
    },
}

impl Move {
    /// The sources, and then the targets.
    pub fn operands(&self) -> impl Iterator<Item = Operand> {
        self.sources.iter().map(|it| it.0).chain(self.targets.iter().copied())
    }

    /// The same move, with every operand `chunks` further on.
    fn plus(&self, chunks: u32) -> Self {
        let plus = |operand: Operand| match operand {
            Operand::Place(place) => Operand::Place(place.plus(chunks)),
            Operand::Scaled(place) => Operand::Scaled(place.plus(chunks)),
            Operand::Fifo { fifo, chunk } => Operand::Fifo { fifo, chunk: chunk + chunks },
        };
        let sources = self.sources.iter().map(|&(operand, terms)| (plus(operand), terms)).collect();
        Self { sources, targets: self.targets.iter().copied().map(plus).collect(), ..*self }
    }
}

impl Variant {
    fn source(self, place: Place) -> Operand {
        let is_scaled = self.scales && place.buffer == Buffer::Input;
        if is_scaled { Operand::Scaled(place) } else { Operand::Place(place) }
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
        let (ranks, is_root) = (nodes.ranks(), rank == root);
        let input_blocks =
            u32::from(collective.has_input(is_root)) * collective.input_blocks(ranks);
        let output_blocks =
            u32::from(collective.has_output(is_root)) * collective.output_blocks(ranks);
        let (shape, (fifos, mut ops)) = match algorithm {
            Algorithm::OneShot | Algorithm::TwoShot => return None,
            Algorithm::File(file) => {
                let addresses = file.schedule().addresses(rank, variant.in_place);
                (file.dataflow().shape, file_ops::build(file.dataflow(), rank, addresses, variant))
            }
            Algorithm::Generated(generated) => {
                let plan = generated.plan(nodes, rank);
                let Shape { chunks_per_block: chunks, scratch_chunks, .. } = plan.shape;
                let sizes = [input_blocks * chunks, output_blocks * chunks, scratch_chunks];
                let addresses = Addresses::new(sizes, rank * chunks, variant.in_place);
                (plan.shape, fusion::fuse(&plan, &generated.terms(nodes, rank), addresses, variant))
            }
        };
        if variant.finishes && output_blocks > 0 {
            ops.push(finishing(output_blocks * shape.chunks_per_block));
        }
        Some(Self { shape, fifos, stages: stages::cut(ops) })
    }
}

/// Only reductions finish, and their output is one block.
fn finishing(chunks: u32) -> Op {
    let moves = (0..chunks).step_by(MOST_CHUNKS as usize).map(|chunk| {
        let output = Operand::Place(Place { buffer: Buffer::Output, chunk });
        let chunks = MOST_CHUNKS.min(chunks - chunk);
        Move { chunks, sources: vec![(output, 1)], targets: vec![output], finishes: true }
    });
    Op { moves: moves.collect(), messages: Vec::new() }
}
