//! Describes one collective, send or receive, and validates its arguments. The C ABI and the Rust
//! API build these, and the executors read them.

use std::ffi::c_void;
use std::ptr;

use rcx_algorithms::Collective;
use rcx_kernels::{DataType, Operator};

use crate::{Error, Result};

/// A `cudaStream_t` or `hipStream_t`. Null for host memory, and for a GPU's default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Stream(pub *mut c_void);

impl Stream {
    pub const NULL: Self = Self(ptr::null_mut());
}

/// Untyped arguments for [`Communicator::submit`](crate::Communicator::submit).
#[derive(Clone, Debug)]
pub struct Call {
    pub operation: Operation,
    pub data_type: DataType,
    /// May be null where the rank has no input.
    pub input: *const u8,
    /// May be null where the rank has no output.
    pub output: *mut u8,
    /// Elements in one block; see [`Collective`]. `AllToAllV` ignores it.
    pub count: usize,
    pub stream: Stream,
}

// SAFETY: a call holds addresses and a stream handle, which belong to no thread. It never
// dereferences them: only the unsafe functions that run a call do.
unsafe impl Send for Call {}

#[derive(Clone, Debug)]
pub enum Operation {
    Collective(CollectiveCall),
    /// The ranges to send to and receive from each rank, in rank order.
    AllToAllV(Box<[Pieces]>),
    Send {
        peer: u32,
    },
    Receive {
        peer: u32,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct CollectiveCall {
    pub collective: Collective,
    /// Ignored unless the collective reduces.
    pub reduction: Reduction,
    /// Ignored unless the collective has a root.
    pub root: u32,
    /// Null, or `count` elements that are reduced into an allreduce's result once.
    pub bias: *const u8,
}

impl CollectiveCall {
    /// A sum at root 0, without bias.
    pub fn new(collective: Collective) -> Self {
        Self { collective, reduction: Reduction::Sum, root: 0, bias: ptr::null() }
    }
}

/// What an `AllToAllV` exchanges with one rank, in elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pieces {
    pub input_offset: usize,
    pub input_count: usize,
    pub output_offset: usize,
    pub output_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Prod,
    Max,
    Min,
    /// Floats are scaled and then summed; integers are summed and then divided.
    Avg,
    /// Each rank scales its input by its own factor.
    PreMulSum(Factor),
}

/// One element of the call's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// The element itself, in the first bytes of the array.
    Value([u8; 8]),
    /// Read from this address when the call runs, in the same kind of memory as its buffers.
    At(usize),
}

impl Reduction {
    /// In the order of `ncclRedOp_t`.
    pub const BUILT_IN: [Self; 5] = [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    pub(crate) fn operator(self) -> Operator {
        match self {
            Self::Sum | Self::Avg | Self::PreMulSum(_) => Operator::Sum,
            Self::Prod => Operator::Prod,
            Self::Max => Operator::Max,
            Self::Min => Operator::Min,
        }
    }
}

impl Call {
    pub fn name(&self) -> &'static str {
        match &self.operation {
            Operation::Collective(call) => call.collective.name(),
            Operation::AllToAllV(_) => "alltoallv",
            Operation::Send { .. } => "send",
            Operation::Receive { .. } => "receive",
        }
    }

    /// Returns the bytes in one block. Validation rules out overflow.
    pub(crate) fn block_bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// Checks what one rank can check alone, and clears what the operation ignores: afterwards a
    /// buffer is null exactly where the rank does not use it. Returns the bytes of the input and of
    /// the output.
    pub(crate) fn validate(&mut self, rank: u32, ranks: u32) -> Result<[usize; 2]> {
        let name = self.name();
        let refuse = |problem: String| Error::argument(format!("{name}: {problem}"));
        let in_range = |role: &str, other: u32| match other < ranks {
            true => Ok(()),
            false => {
                Err(refuse(format!("{role} {} is no rank; use 0 to {}", other as i32, ranks - 1)))
            }
        };
        let count = self.count;
        let (inputs, outputs) = match &mut self.operation {
            Operation::Collective(call) => {
                let collective = call.collective;
                if !collective.has_root() {
                    call.root = 0;
                }
                if !collective.reduces() {
                    call.reduction = Reduction::Sum;
                }
                in_range("root", call.root)?;
                if !call.bias.is_null() && collective != Collective::AllReduce {
                    return Err(refuse("only an allreduce takes a bias".into()));
                }
                let elements = |used: bool, blocks: u32| {
                    count.checked_mul(usize::from(used) * blocks as usize)
                };
                (
                    elements(
                        collective.has_input(rank == call.root),
                        collective.input_blocks(ranks),
                    ),
                    elements(
                        collective.has_output(rank == call.root),
                        collective.output_blocks(ranks),
                    ),
                )
            }
            Operation::AllToAllV(pieces) if pieces.len() != ranks as usize => {
                return Err(refuse(format!(
                    "{} pieces for {ranks} ranks; give one each",
                    pieces.len()
                )));
            }
            Operation::AllToAllV(pieces) => (
                extent(pieces.iter().map(|it| (it.input_offset, it.input_count))),
                extent(pieces.iter().map(|it| (it.output_offset, it.output_count))),
            ),
            Operation::Send { peer } => in_range("peer", *peer).map(|()| (Some(count), Some(0)))?,
            Operation::Receive { peer } => {
                in_range("peer", *peer).map(|()| (Some(0), Some(count)))?
            }
        };
        let element = self.data_type.size();
        let input =
            checked_buffer(self.input, inputs, element).map_err(|it| refuse(it("input")))?;
        let output =
            checked_buffer(self.output, outputs, element).map_err(|it| refuse(it("output")))?;
        (self.input, self.output) = (input.0, output.0.cast_mut());
        match &self.operation {
            Operation::Collective(call)
                if overlap(input, output) && !self.is_in_place(rank, ranks) =>
            {
                Err(refuse(format!(
                    "the buffers overlap; use separate ones, or the in-place form ({})",
                    in_place_form(call.collective)
                )))
            }
            Operation::AllToAllV(pieces) if outputs_overlap(pieces) => {
                Err(refuse("two pieces of the output overlap; give each its own place".into()))
            }
            Operation::Collective(call) if overlap((call.bias, output.1), output) => {
                Err(refuse("the bias overlaps the output; use a separate buffer".into()))
            }
            _ => Ok([input.1, output.1]),
        }
    }

    /// Whether the smaller buffer is this rank's block of the larger, or both are the same.
    pub(crate) fn is_in_place(&self, rank: u32, ranks: u32) -> bool {
        let (input_block, output_block) = match &self.operation {
            Operation::Collective(call) => in_place_blocks(call.collective, rank, ranks),
            _ => (0, 0),
        };
        let block = |start: *const u8, index: usize| start.wrapping_add(index * self.block_bytes());
        !self.input.is_null() && block(self.input, input_block) == block(self.output, output_block)
    }
}

/// Describes what is wrong with a buffer, given its role.
type Problem = fn(&str) -> String;

/// Returns a buffer's address, or null if it is empty, and its bytes. `elements` is `None` after an
/// overflow.
#[inline]
fn checked_buffer(
    start: *const u8,
    elements: Option<usize>,
    element_bytes: usize,
) -> std::result::Result<(*const u8, usize), Problem> {
    let bytes = elements.and_then(|it| it.checked_mul(element_bytes));
    match bytes.filter(|&bytes| bytes <= isize::MAX as usize) {
        None => Err(|role| format!("the {role} is larger than memory; is a count negative?")),
        Some(0) => Ok((ptr::null(), 0)),
        Some(_) if start.is_null() => Err(|role| format!("the {role} buffer is null")),
        Some(bytes) => Ok((start, bytes)),
    }
}

/// Returns the indices of the input's and the output's block that are the same memory in place.
pub(crate) fn in_place_blocks(collective: Collective, rank: u32, ranks: u32) -> (usize, usize) {
    match collective.input_blocks(ranks).cmp(&collective.output_blocks(ranks)) {
        std::cmp::Ordering::Less => (0, rank as usize),
        std::cmp::Ordering::Equal => (0, 0),
        std::cmp::Ordering::Greater => (rank as usize, 0),
    }
}

fn in_place_form(collective: Collective) -> &'static str {
    match collective {
        Collective::AllGather | Collective::Gather => "input == output + rank * count",
        Collective::ReduceScatter | Collective::Scatter => "output == input + rank * count",
        _ => "input == output",
    }
}

/// Returns the end of the farthest piece in elements, or `None` if that overflows.
fn extent(pieces: impl Iterator<Item = (usize, usize)>) -> Option<usize> {
    let mut used = pieces.filter(|&(_, count)| count > 0);
    used.try_fold(0, |end: usize, (offset, count)| Some(end.max(offset.checked_add(count)?)))
}

fn outputs_overlap(pieces: &[Pieces]) -> bool {
    let mut outputs: Vec<_> = pieces.iter().map(|it| (it.output_offset, it.output_count)).collect();
    outputs.retain(|&(_, count)| count > 0);
    outputs.sort_unstable();
    outputs.array_windows().any(|[(offset, count), (next, _)]| offset + count > *next)
}

pub(crate) fn overlap(
    (first, first_bytes): (*const u8, usize),
    (second, second_bytes): (*const u8, usize),
) -> bool {
    !first.is_null()
        && !second.is_null()
        && first < second.wrapping_add(second_bytes)
        && second < first.wrapping_add(first_bytes)
}
