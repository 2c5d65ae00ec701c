//! One collective, as the kernel gets it.

use bytemuck::NoUninit;

use super::{BytePtr, Protocol, RegRef, Signature};
use crate::{DataType, Operator};

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum Path {
    /// These two send LL packets. The second serves only an allreduce.
    OneShotLL,
    TwoShotLL,
    OneShot,
    TwoShot,
    Plan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum Scaling {
    None,
    /// `factor` holds the element.
    Immediate,
    /// `factor` is its address.
    Indirect,
}

/// What a rank gives on a direct path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum SendPattern {
    Nothing,
    /// One block for everybody.
    Same,
    /// A block, or in two shots a share, for each rank.
    Each,
}

/// What a rank's output is made of on a direct path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum RecvPattern {
    Nothing,
    /// The reduction of a block from each rank.
    Reduce,
    /// A block, or in two shots a share, from each rank.
    Each,
    Root,
}

#[derive(Clone, Copy, Debug, NoUninit)]
#[repr(C)]
pub struct DevWork {
    pub input: BytePtr,
    pub output: BytePtr,
    pub bias: BytePtr,
    pub factor: u64,
    /// In one block.
    pub bytes: u64,
    pub signature: Signature,
    pub plan: PlanWork,
    /// The input and the output, if they are registered.
    pub registered: [RegRef; 2],
    pub output_bytes: u64,
    /// The block of the output that is this rank's input and is not changed, or `NONE`.
    pub kept_block: u32,
    /// Alike on all ranks. Each of these CTAs has something to do.
    pub ctas: u32,
    /// What an integer result is divided by, or 0.
    pub divisor: u32,
    /// The one step of a direct path to run, or `NONE` for all.
    pub step: u32,
    /// The rounds of a direct path, of all CTAs together.
    pub rounds: u32,
    /// What a rank stages for one peer in a round: whole vectors. With LL, all that it sends to one.
    pub part_bytes: u32,
    /// What a direct path multiplies each input by, and divides their sum by. Only an average of
    /// floats has others than 1.
    pub input_weight: f32,
    pub sum_divisor: f32,
    /// `NONE` where there is none.
    pub root: u32,
    /// Whether it is an average of floats.
    pub averages: bool,
    pub path: Path,
    pub sends: SendPattern,
    pub receives: RecvPattern,
    pub data_type: DataType,
    pub op: Operator,
    pub scaling: Scaling,
    /// Whether whoever sends has a block for each rank.
    pub slot_each: bool,
    /// Whether peers may use the buffers directly, which must be whole, aligned vectors.
    pub is_registered: bool,
    /// False where more of the call follows in another work.
    pub ends_call: bool,
    /// The byte that fills the output if the call fails, or 0 for none.
    pub poison: u8,
    pub padding: u8,
}

/// What only a plan needs. CTA `i` runs the passes `i`, `i + ctas` and so on.
#[derive(Clone, Copy, Debug, Default, NoUninit)]
#[repr(C)]
pub struct PlanWork {
    /// The [`DevPlan`](super::DevPlan) with its tables, and after `table_bytes` the
    /// [`DevConn`](super::DevConn) of each FIFO.
    pub tables: BytePtr,
    /// For each CTA `scratch_stride` bytes: its copies of the scratch buffer, and then the state of
    /// its FIFOs if that does not fit into shared memory.
    pub scratch: BytePtr,
    /// A block's last chunks may be shorter, or empty.
    pub chunk_bytes: u64,
    /// This much of every chunk of the caller's buffers is whole, aligned vectors.
    pub aligned_bytes: u64,
    pub table_bytes: u32,
    pub fifos: u32,
    pub scratch_stride: u32,
    /// What a pass takes of each chunk: whole vectors.
    pub slice_bytes: u32,
    /// The passes of all CTAs together.
    pub passes: u32,
    pub protocol: Protocol,
}
