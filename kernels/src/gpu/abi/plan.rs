//! One rank's pipeline of a plan, as tables. `rcx_algorithms::pipeline` explains its parts.

use bytemuck::NoUninit;

/// A stage for each sequence of the largest file, and two that begin and end a pass.
pub const MAX_STAGES: u32 = 1026;
/// The copies of the scratch buffer.
pub const WINDOW: u32 = 4;
/// The sources of a move, at most.
pub const MAX_SOURCES: u32 = 8;
/// The FIFOs whose state fits into a CTA's shared memory.
pub const CACHED_CONNS: u32 = 128;
/// The room that a CTA needs for the state of each FIFO of a plan with more.
pub const CONN_BYTES: u32 = 120;
/// An operand is its [`OperandKind`], shifted by this, plus a chunk or the index of a FIFO.
pub const KIND_SHIFT: u32 = 29;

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
    pub after_table: u32,
    pub message_table: u32,
    pub move_table: u32,
    pub operand_table: u32,
    pub chunks_per_block: u32,
    pub scratch_chunks: u32,
    /// Not zero if a move rounds after each source. Ranks that repeat a reduction in differently
    /// fused ops then still get the same bits.
    pub rounds_each: u32,
}

/// Consecutive entries of a table. A stage is a span of ops.
#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Span {
    pub first: u32,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Op {
    pub after: Span,
    pub messages: Span,
    pub moves: Span,
}

/// Holds once `stage` has finished `ops` ops of the pass that lies `lag` before this one.
#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct After {
    pub stage: u32,
    pub ops: u32,
    pub lag: u32,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct OpMessage {
    pub fifo: u32,
    /// Which of the FIFO's messages in a pass it is.
    pub ordinal: u32,
    pub chunks: u32,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct Move {
    pub chunks: u32,
    /// The sources come first, and then the targets.
    pub first_operand: u32,
    pub sources: u8,
    pub targets: u8,
    /// Whether any operand is a FIFO with the LL protocol.
    pub has_ll: bool,
    /// Whether it applies the call's divisor and bias.
    pub finishes: bool,
}
