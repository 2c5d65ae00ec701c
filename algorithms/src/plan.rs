//! The one form of a schedule, which both executors run.
//!
//! Every block of a call is cut into [`Shape::chunks_per_block`] equal *chunks*. An executor runs
//! the plan in *passes*, each on one *slice* of every chunk, and a rank may finish a pass before
//! it starts the next. Within a pass these rules hold, and the verifier assumes no others:
//!
//! - A sequence's steps run in order. Sequences run concurrently.
//! - A step sends or receives one message of all its chunks. It starts once its dependency has
//!   finished, its message has arrived and there is room for the one it sends; then it is atomic.
//! - Sequences, dependencies and chains of messages keep two steps off one chunk.
//! - The messages from one rank to another on one channel form a FIFO with room for
//!   [`Shape::depth`] of them. One sequence owns each end.
//! - What a step reads and what it writes are the same memory or do not overlap. A copy onto
//!   itself, which a plan for both placements makes in place, touches nothing.

use serde::{Deserialize, Serialize};

/// One rank's part of a schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub shape: Shape,
    pub sequences: Vec<Sequence>,
}

/// What the plans of all ranks share, so that each cuts a call into the same passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub chunks_per_block: u32,
    /// An upper bound on the scratch chunks that any rank uses.
    pub scratch_chunks: u32,
    /// An upper bound on the chunks in any rank's largest message.
    pub widest_message: u32,
    /// Messages that each FIFO must hold for the schedule to finish.
    pub depth: u32,
    /// An upper bound on the sequences of any rank.
    pub most_sequences: u32,
    /// An upper bound on the FIFOs that end at any one rank.
    pub most_incoming: u32,
    /// An upper bound on the channels on which any rank sends to any other.
    pub most_channels: u32,
    /// An upper bound on the messages that any rank sends to any other in a pass.
    pub most_messages: u32,
    /// Right when input and output overlap as the collective's in-place form has it.
    pub in_place: bool,
    /// Right with separate buffers, and never writes to the input.
    pub out_of_place: bool,
    pub protocol: Protocol,
}

/// How messages travel. It never changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    /// Every 4 bytes of data have a flag beside them.
    LL,
    /// A fence and a flag follow each message.
    Simple,
    /// Every line of 128 bytes has a flag, which relies on NVLink storing lines whole.
    LL128,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::LL, Self::LL128, Self::Simple];

    /// As NCCL and MSCCL spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::LL => "LL",
            Self::Simple => "Simple",
            Self::LL128 => "LL128",
        }
    }
}

/// Steps that run in order: MSCCL's thread block.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sequence {
    pub steps: Vec<Step>,
}

/// Takes its operands, reduces them if there are two, then stores and sends the value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub action: Action,
    /// Consecutive chunks that the step moves.
    pub chunks: u32,
    pub after: Option<Dependency>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Only waits for its dependency.
    Wait,
    Copy {
        source: Place,
        target: Place,
    },
    /// `target = target ⊕ source`.
    Reduce {
        source: Place,
        target: Place,
    },
    Send {
        source: Place,
        to: PeerChannel,
    },
    /// The value is the message, or `message ⊕ operand`. It is stored, forwarded or both.
    Receive {
        from: PeerChannel,
        operand: Option<Place>,
        target: Option<Place>,
        forward: Option<PeerChannel>,
    },
}

/// A chunk of one of the rank's own buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub buffer: Buffer,
    pub chunk: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    Input,
    Output,
    Scratch,
}

/// The far end of a FIFO.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerChannel {
    pub peer: u32,
    pub channel: u16,
}

/// A step of another sequence of the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub sequence: u32,
    pub step: u32,
}

impl Place {
    /// The place that is `chunks` further on.
    pub fn plus(self, chunks: u32) -> Self {
        Self { chunk: self.chunk + chunks, ..self }
    }
}

impl Action {
    /// The place that is read, other than the target of a `Reduce`.
    pub fn source(&self) -> Option<Place> {
        match *self {
            Self::Wait => None,
            Self::Copy { source, .. } | Self::Reduce { source, .. } | Self::Send { source, .. } => {
                Some(source)
            }
            Self::Receive { operand, .. } => operand,
        }
    }

    /// The place that is written.
    pub fn target(&self) -> Option<Place> {
        match *self {
            Self::Wait | Self::Send { .. } => None,
            Self::Copy { target, .. } | Self::Reduce { target, .. } => Some(target),
            Self::Receive { target, .. } => target,
        }
    }

    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        self.source().into_iter().chain(self.target())
    }

    pub fn reduces(&self) -> bool {
        matches!(self, Self::Reduce { .. } | Self::Receive { operand: Some(_), .. })
    }

    pub fn receives_from(&self) -> Option<PeerChannel> {
        match *self {
            Self::Receive { from, .. } => Some(from),
            _ => None,
        }
    }

    pub fn sends_to(&self) -> Option<PeerChannel> {
        match *self {
            Self::Send { to, .. } => Some(to),
            Self::Receive { forward, .. } => forward,
            _ => None,
        }
    }
}
