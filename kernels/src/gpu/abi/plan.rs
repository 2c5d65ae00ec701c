//! One rank's pipeline of a plan, as tables. `rcx_algorithms::pipeline` explains its parts.

use bytemuck::NoUninit;

pub const MAX_STAGES: u32 = 32;
/// The copies of the scratch buffer.
pub const WINDOW: u32 = 4;
/// The passes between which a stage alternates, with the Simple protocol.
pub const INTERLEAVED: u32 = 2;
/// The bounds on a [`Batch`].
pub const BATCH_MOVES: u32 = 64;
pub const BATCH_OPERANDS: u32 = 128;
/// The FIFOs whose state fits into a CTA's shared memory.
pub const CACHED_CONNS: u32 = 112;
/// The room that a CTA needs for the state of each FIFO of a plan with more.
pub const CONN_BYTES: u32 = 120;
pub const KIND_SHIFT: u32 = 29;
/// The threads that store one line of the LL128 protocol, where a warp has that many.
pub const LINE_LANES: u32 = 8;

/// How a plan's data travels on the connections that have [`is_ll`](super::DevConn::is_ll) set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit)]
#[repr(u32)]
pub enum Protocol {
    /// No connection has it set.
    #[default]
    Simple,
    LL,
    LL128,
}

#[repr(u32)]
pub enum OperandKind {
    Input,
    ScaledInput,
    Output,
    Scratch,
    Fifo,
}

/// The tables follow it. It gives their offsets, in bytes from its own start.
#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub struct DevPlan {
    pub stage_table: u32,
    pub op_table: u32,
    pub message_table: u32,
    pub batch_table: u32,
    pub move_table: u32,
    pub operand_table: u32,
    pub stages: u32,
    pub ops: u32,
    pub moves: u32,
    pub operands: u32,
    pub chunks_per_block: u32,
    pub scratch_chunks: u32,
}

/// Consecutive entries of a table. A stage is a span of ops.
#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub struct Span {
    pub first: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Op {
    pub messages: Span,
    /// At least one.
    pub batches: Span,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct OpMessage {
    pub fifo: u32,
    /// Which of the FIFO's messages in a pass it is.
    pub ordinal: u32,
    pub chunks: u32,
}

/// The moves of an op whose addresses a CTA works out at once.
#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub struct Batch {
    pub moves: Span,
    pub operands: Span,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Move {
    /// For an average.
    pub divisor: f32,
    /// The sources come first, and then the targets.
    pub first_operand: u32,
    pub chunks: u16,
    pub sources: u8,
    pub targets: u8,
    /// Whether any operand is a FIFO with flags in its data.
    pub is_flagged: bool,
    /// Whether any source is a scaled input.
    pub scales: bool,
    /// Whether it applies the call's integer divisor and bias.
    pub finishes: bool,
    pub padding: u8,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Operand {
    /// Its [`OperandKind`], shifted by [`KIND_SHIFT`], plus the index of its FIFO or its block.
    pub kind_and_index: u32,
    /// Within the message, the block or the scratch buffer.
    pub chunk: u32,
    /// That of its message.
    pub ordinal: u32,
    /// For an average.
    pub weight: f32,
}

/// The part of an arena in which init tests that the lines of the LL128 protocol arrive whole.
#[repr(C)]
pub struct LineTest {
    /// One for each warp, written by the rank before.
    pub lines: [[u8; 128]; 16],
    pub is_next_done: [u64; 16],
    /// The warps whose test has passed.
    pub passed: u32,
}
