//! One collective call with its buffers, which can be run, timed and checked. `rcx bench`, `rcx
//! tune` and the allreduce of `rcx health` use it.

mod buffer;
pub mod timing;
mod values;
pub mod vendor;

use std::fmt::Display;

use rcx_runtime::{
    Call, Collective, CollectiveCall, Communicator, DataType, Operation, Reduction, Request,
};

use self::buffer::Buffer;
pub use self::buffer::BufferLocation;
use self::timing::across_ranks;
use self::values::Values;
use self::vendor::VendorComm;
use crate::base::error::{Error, Result, code};

/// How much is copied to or from a buffer at a time, roughly.
const PIECE_BYTES: usize = 1 << 20;

pub const REDUCTIONS: [(&str, Reduction); 5] = [
    ("sum", Reduction::Sum),
    ("prod", Reduction::Prod),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("avg", Reduction::Avg),
];

/// The arguments of a call other than its size.
#[derive(Clone, Copy)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    /// One of [`REDUCTIONS`].
    pub reduction: Reduction,
    pub root: u32,
    pub in_place: bool,
}

impl Case {
    pub fn op_name(&self) -> &'static str {
        let named = REDUCTIONS.iter().find(|(_, reduction)| *reduction == self.reduction);
        named.expect("a case's reduction has a name").0
    }

    /// The elements in a block when the larger buffer has `bytes`: rounded down, but at least one.
    pub fn count(&self, bytes: u64, ranks: u32) -> usize {
        let blocks = self.collective.blocks(ranks) as usize;
        (bytes as usize / self.data_type.size() / blocks).max(1)
    }
}

pub struct Workload<'a> {
    case: Case,
    count: usize,
    location: &'a BufferLocation,
    /// The input and the output, or in place the larger of the two.
    buffers: Vec<Buffer<'a>>,
    input: Blocks,
    output: Blocks,
    /// If this is set, it makes the calls, and rcx only synchronises the ranks and adds up.
    pub vendor: Option<&'a VendorComm>,
}

/// The blocks of the input or of the output on this rank.
struct Blocks {
    buffer: usize,
    first: usize,
    count: usize,
}

impl<'a> Workload<'a> {
    /// The bytes that one rank allocates.
    pub fn footprint(case: Case, count: usize, ranks: u32) -> usize {
        buffer_blocks(case, ranks).iter().sum::<usize>() * count * case.data_type.size()
    }

    /// `count` is the elements in a block; see [`Case::count`].
    pub fn new(
        world: &Communicator,
        location: &'a BufferLocation,
        case: Case,
        count: usize,
    ) -> Result<Self> {
        let (collective, rank, ranks) = (case.collective, world.rank(), world.size());
        let allocate =
            |blocks: usize| Buffer::new(location, blocks * count * case.data_type.size());
        let buffers = buffer_blocks(case, ranks).into_iter().map(allocate);
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let blocks = |buffer: usize, count: u32, is_used: bool| Blocks {
            buffer,
            // In place, the smaller buffer is this rank's block of the larger.
            first: if case.in_place && count < collective.blocks(ranks) {
                rank as usize
            } else {
                0
            },
            count: if is_used { count as usize } else { 0 },
        };
        let is_root = rank == case.root;
        let input = blocks(0, collective.input_blocks(ranks), collective.has_input(is_root));
        let last = buffers.len() - 1;
        let output = blocks(last, collective.output_blocks(ranks), collective.has_output(is_root));
        Ok(Self { case, count, location, buffers, input, output, vendor: None })
    }

    pub fn request(&self) -> Request {
        let Case { collective, data_type, root, .. } = self.case;
        Request {
            collective,
            count: self.count,
            element_size: data_type.size(),
            is_float: !data_type.is_integer(),
            root,
        }
    }

    /// Makes the call `calls` times without a pause, and waits for the last.
    pub fn run(&self, world: &Communicator, calls: u64) -> Result<()> {
        let Case { collective, data_type, reduction, root, .. } = self.case;
        let start = |it: &Blocks| self.buffers[it.buffer].at(it.first * self.block_bytes());
        let (input, output, stream) =
            (start(&self.input), start(&self.output), self.location.stream());
        let call = CollectiveCall { reduction, root, ..CollectiveCall::new(collective) };
        let submitted = (0..calls).try_for_each(|_| {
            let operation = Operation::Collective(call);
            let call = Call { operation, data_type, input, output, count: self.count, stream };
            // SAFETY: the buffers have the blocks that the collective needs, and nothing else uses
            // them until the stream has been waited for.
            unsafe {
                match self.vendor {
                    Some(vendor) => vendor.submit(&call),
                    None => world.submit(call).map_err(failed),
                }
            }
        });
        self.location.synchronize()?;
        submitted.and_then(|()| world.check().map_err(failed))
    }

    /// Fills the buffers, makes the call once, and counts the wrong elements on all ranks.
    pub fn check(&mut self, world: &Communicator) -> Result<u64> {
        let (values, rank) = (self.values(world), world.rank() as usize);
        self.fill(&self.output, |_| vec![0xff])?;
        self.fill(&self.input, |block| values.input(rank, block))?;
        self.run(world, 1)?;
        let wrong = self.wrong_elements(world)?;
        // Repeated in-place reductions would overflow or shrink to slow subnormals, so time zeros.
        if self.case.in_place && self.case.collective.reduces() {
            self.fill(&self.input, |_| vec![0])?;
        }
        Ok(wrong)
    }

    /// The elements of all ranks' outputs that are not what [`Self::check`]'s inputs should give.
    pub fn wrong_elements(&self, world: &Communicator) -> Result<u64> {
        let (values, size) = (self.values(world), self.case.data_type.size());
        let (mut wrong, mut actual) = (0, Vec::new());
        let pattern = |block: usize| values.output(world.rank() as usize, block);
        self.for_each_piece(&self.output, pattern, |buffer, offset, expected| {
            actual.resize(expected.len(), 0);
            buffer.read(offset, &mut actual)?;
            if actual != expected {
                wrong +=
                    actual.chunks(size).zip(expected.chunks(size)).filter(|(a, b)| a != b).count();
            }
            Ok(())
        })?;
        across_ranks(world, Reduction::Sum, wrong as f64).map(|total| total as u64)
    }

    fn fill(&self, blocks: &Blocks, pattern: impl Fn(usize) -> Vec<u8>) -> Result<()> {
        self.for_each_piece(blocks, pattern, Buffer::write)
    }

    /// Visits the blocks piece by piece, with what each holds if a block repeats its `pattern`.
    fn for_each_piece(
        &self,
        blocks: &Blocks,
        pattern: impl Fn(usize) -> Vec<u8>,
        mut visit: impl FnMut(&Buffer<'a>, usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let bytes = self.block_bytes();
        for block in 0..blocks.count {
            let pattern = pattern(block);
            let piece = pattern.repeat(bytes.min(PIECE_BYTES).div_ceil(pattern.len()));
            for at in (0..bytes).step_by(piece.len()) {
                let offset = (blocks.first + block) * bytes + at;
                visit(&self.buffers[blocks.buffer], offset, &piece[..piece.len().min(bytes - at)])?;
            }
        }
        Ok(())
    }

    fn values(&self, world: &Communicator) -> Values {
        Values::new(self.case, world.size(), self.count)
    }

    fn block_bytes(&self) -> usize {
        self.count * self.case.data_type.size()
    }
}

/// The blocks in each of a rank's allocations.
fn buffer_blocks(Case { collective, in_place, .. }: Case, ranks: u32) -> Vec<usize> {
    match in_place {
        true => vec![collective.blocks(ranks) as usize],
        false => {
            vec![collective.input_blocks(ranks) as usize, collective.output_blocks(ranks) as usize]
        }
    }
}

pub fn failed(error: impl Display) -> Error {
    Error::new(code::FAILED, error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wrong_element_is_counted() {
        let world = Communicator::new_all(1).unwrap().remove(0);
        let case = Case {
            collective: Collective::AllReduce,
            data_type: DataType::F32,
            reduction: Reduction::Sum,
            root: 0,
            in_place: false,
        };
        let mut workload = Workload::new(&world, &BufferLocation::Cpu, case, 300_000).unwrap();
        assert_eq!(workload.check(&world), Ok(0));
        workload.buffers[1].write(4 * 299_998, &[0; 8]).unwrap();
        assert_eq!(workload.wrong_elements(&world), Ok(2));
    }
}
