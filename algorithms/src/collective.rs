//! The collectives that a plan can carry out, and the sizes of their buffers.

use std::fmt;
use std::str::FromStr;

/// An operation in which every rank of a communicator takes part.
///
/// A *block* is the `count` elements that a call names. Each buffer is one block, or one per rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
}

impl Collective {
    pub const ALL: [Self; 8] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
    ];

    /// Returns the name that MSCCL files and rcx's messages use.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "allreduce",
            Self::AllGather => "allgather",
            Self::ReduceScatter => "reducescatter",
            Self::AllToAll => "alltoall",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Returns the number of blocks in the input buffer, on a rank that has one.
    pub fn input_blocks(self, ranks: u32) -> u32 {
        match self {
            Self::ReduceScatter | Self::AllToAll | Self::Scatter => ranks,
            _ => 1,
        }
    }

    /// Returns the number of blocks in the output buffer, on a rank that has one.
    pub fn output_blocks(self, ranks: u32) -> u32 {
        match self {
            Self::AllGather | Self::AllToAll | Self::Gather => ranks,
            _ => 1,
        }
    }

    /// Returns the number of blocks in the larger buffer, whose bytes are the size of a call.
    pub fn blocks(self, ranks: u32) -> u32 {
        self.input_blocks(ranks).max(self.output_blocks(ranks))
    }

    /// Returns false where the caller may pass a null input.
    pub fn has_input(self, is_root: bool) -> bool {
        is_root || !matches!(self, Self::Broadcast | Self::Scatter)
    }

    /// Returns false where the caller may pass a null output.
    pub fn has_output(self, is_root: bool) -> bool {
        is_root || !matches!(self, Self::Reduce | Self::Gather)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for Collective {
    type Err = String;

    /// Ignores case and separators, so `reduce_scatter` and `AllReduce` are names too.
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.replace(['_', '-'], "").to_ascii_lowercase();
        Self::ALL.into_iter().find(|collective| collective.name() == name).ok_or_else(|| {
            format!("{text:?} is not a collective; use {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
