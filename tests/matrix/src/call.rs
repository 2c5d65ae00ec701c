//! Describes one call that all ranks of a communicator make. Every process derives the same
//! description.

use std::fmt;

use clap::ValueEnum;

use crate::element::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "lower")]
pub enum Collective {
    AllReduce,
    AllReduceWithBias,
    Reduce,
    ReduceScatter,
    AllGather,
    Broadcast,
    Bcast,
    Gather,
    Scatter,
    AllToAll,
    AllToAllv,
    /// In a group, each rank sends two messages `root` ranks ahead and receives two from behind
    SendRecv,
    /// The root sends to the next rank, and the others do nothing
    Pair,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::AllReduceWithBias | Self::Reduce | Self::ReduceScatter
        )
    }

    pub fn allows(self, placement: Placement) -> bool {
        match self {
            Self::Bcast => placement == Placement::InPlace,
            Self::AllToAll | Self::SendRecv | Self::Pair => placement == Placement::OutOfPlace,
            _ => true,
        }
    }

    /// Returns how many times `count` elements the input and the output hold. An AllToAllv's hold
    /// up to that.
    pub fn blocks(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::ReduceScatter | Self::Scatter => (ranks, 1),
            Self::AllGather | Self::Gather => (1, ranks),
            Self::AllToAll | Self::AllToAllv => (ranks, ranks),
            _ => (1, 1),
        }
    }
}

/// The first five have NCCL's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    /// PreMulSum, with a scalar that is copied when the operator is made
    PremulHost,
    /// PreMulSum, with a scalar that lies beside the buffers and is read during the call
    PremulDevice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Data {
    /// Values whose result is the same in any order
    Exact,
    /// Floats whose sums round: results must be near, and the same on all ranks and in a second run
    Inexact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Placement {
    OutOfPlace,
    InPlace,
}

/// Where buffers start. Each buffer of each rank gets its own offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Alignment {
    /// At a multiple of 256 bytes
    Aligned,
    /// At any multiple of the element's size
    Element,
    /// At any byte
    Byte,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub collective: Collective,
    pub element: Type,
    pub op: Op,
    pub data: Data,
    pub count: usize,
    pub ranks: usize,
    pub root: usize,
    pub placement: Placement,
    pub alignment: Alignment,
    /// Which of the job's communicators, and which of a rank's streams.
    pub communicator: usize,
    pub stream: usize,
    /// The seed of the call's values and small choices, so that no two calls are alike.
    pub salt: u64,
}

/// The independent random choices within a call.
#[derive(Clone, Copy)]
pub enum Choice {
    Value,
    Scalar,
    Offset,
    Count,
    NullWhereUnused,
    Spelling,
}

impl Call {
    /// Returns random bits that are the same in every process.
    pub fn random(&self, choice: Choice, rank: usize, index: usize) -> u64 {
        let mix = |seed: u64, next: usize| fastrand::Rng::with_seed(seed ^ next as u64).u64(..);
        [choice as usize, rank, index].into_iter().fold(self.salt, mix)
    }

    /// Returns how many elements `from` sends to `to` in an AllToAllv. Some pairs exchange none.
    pub fn exchanged(&self, from: usize, to: usize) -> usize {
        // In place the counts are symmetric, because received data replaces what was sent.
        let (from, to) = match self.placement {
            Placement::InPlace => (from.min(to), from.max(to)),
            Placement::OutOfPlace => (from, to),
        };
        let random = self.random(Choice::Count, from, to) as usize;
        [0, self.count, random % (self.count + 1), random % (self.count + 1)][random >> 62]
    }

    /// Returns the offset of `peer`'s block in an AllToAllv's buffers, which are in reverse order
    /// with gaps.
    pub fn displacement(&self, peer: usize) -> usize {
        (self.ranks - 1 - peer) * self.count
    }
}

/// Returns a value as its flag spells it.
pub fn spelled(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { count, root, communicator, stream, .. } = self;
        write!(formatter, "{} of {count} {}, ", spelled(&self.collective), spelled(&self.element))?;
        if self.collective.reduces() {
            write!(formatter, "{} of {} data, ", spelled(&self.op), spelled(&self.data))?;
        }
        write!(formatter, "root {root}, {}, ", spelled(&self.placement))?;
        write!(formatter, "alignment {}, ", spelled(&self.alignment))?;
        write!(formatter, "communicator {communicator}, stream {stream}")
    }
}
