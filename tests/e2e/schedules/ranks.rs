//! All ranks of a communicator, driven by the test's own thread.

use fastrand::Rng;
use rcx_algorithms::{Algorithm, Collective, FileAlgorithm, Memory, Request};
use rcx_runtime::{Call, CollectiveCall, Communicator, DataType, Operation, Stream, group};

const GUARD: usize = 16;

pub struct Ranks(Vec<Communicator>);

impl Ranks {
    pub fn new(size: u32) -> Self {
        Self(Communicator::new_all(size).unwrap())
    }

    /// Runs the file in place, out of place, and with the ranks divided between the two.
    pub fn check(&self, file: &FileAlgorithm, count: usize, random: &mut Rng) {
        let (collective, root) = (file.header().collective.unwrap(), file.schedule().root);
        let request = Request { collective, count, element_size: 4, is_float: false, root };
        let algorithm = Algorithm::File(file.clone());
        for rank in &self.0 {
            rank.force(Memory::Host, Some(algorithm.clone())).unwrap();
            assert_eq!(rank.algorithm(Memory::Host, &request).unwrap(), algorithm);
        }
        for placement in [Some(true), Some(false), None] {
            let memory = |rank| {
                let in_place = placement.unwrap_or_else(|| random.bool());
                Buffers::new(&request, rank, self.0.len(), in_place, random)
            };
            let mut buffers: Vec<_> = (0..self.0.len()).map(memory).collect();
            let expected = reference(&request, &buffers);
            self.run(&request, &mut buffers, random);
            for (rank, (actual, expected)) in buffers.iter().zip(&expected).enumerate() {
                assert!(
                    actual.agrees_with(expected),
                    "rank {rank} is wrong for count {count}, in place {placement:?}, with {file}\n{}",
                    String::from_utf8_lossy(&file.contents()[..file.contents().len().min(20_000)])
                );
            }
        }
    }

    fn run(&self, request: &Request, buffers: &mut [Buffers], random: &mut Rng) {
        let call = CollectiveCall { root: request.root, ..CollectiveCall::new(request.collective) };
        let pending = self.0.iter().zip(buffers).map(|(rank, buffers)| {
            let start = buffers.memory.as_mut_ptr();
            let address = |span: &Span| match span.is_empty() {
                true => std::ptr::null_mut(),
                false => start.wrapping_add(span.start).cast::<u8>(),
            };
            let call = Call {
                operation: Operation::Collective(call),
                data_type: DataType::U32,
                input: address(&buffers.input),
                output: address(&buffers.output),
                count: request.count,
                stream: Stream::NULL,
            };
            // SAFETY: the buffers have the collective's sizes, and outlive the group below.
            unsafe { rank.prepare(call) }
        });
        let mut pending: Vec<_> = pending.collect();
        // The order decides which rank runs ahead.
        random.shuffle(&mut pending);
        group(pending).unwrap();
    }
}

type Span = std::ops::Range<usize>;

/// A rank's input and output, with random guards around them. A buffer that it lacks is empty.
#[derive(Clone)]
struct Buffers {
    memory: Vec<u32>,
    input: Span,
    output: Span,
}

impl Buffers {
    fn new(request: &Request, rank: usize, ranks: usize, in_place: bool, random: &mut Rng) -> Self {
        let Request { collective, count, root, .. } = *request;
        let is_root = rank == root as usize;
        let length = |has: bool, blocks: u32| if has { blocks as usize * count } else { 0 };
        let inputs = length(collective.has_input(is_root), collective.input_blocks(ranks as u32));
        let outputs =
            length(collective.has_output(is_root), collective.output_blocks(ranks as u32));
        let within = |own: usize, other: usize| if own < other { rank * count } else { 0 };
        let (input, output) = match in_place && inputs > 0 && outputs > 0 {
            true => (GUARD + within(inputs, outputs), GUARD + within(outputs, inputs)),
            false => (GUARD, 2 * GUARD + inputs),
        };
        let memory = (0..3 * GUARD + inputs + outputs).map(|_| random.u32(..)).collect();
        Self { memory, input: input..input + inputs, output: output..output + outputs }
    }

    /// In place, a file may leave anything in the rest of the input.
    fn agrees_with(&self, expected: &Self) -> bool {
        let mut memory = self.memory.clone();
        if !self.output.is_empty() && self.input.contains(&self.output.start) {
            for spent in [self.input.start..self.output.start, self.output.end..self.input.end] {
                if !spent.is_empty() {
                    memory[spent.clone()].copy_from_slice(&expected.memory[spent]);
                }
            }
        }
        memory == expected.memory
    }
}

fn reference(request: &Request, ranks: &[Buffers]) -> Vec<Buffers> {
    let (count, root) = (request.count, request.root as usize);
    let input = |rank: usize, at: usize| ranks[rank].memory[ranks[rank].input.start + at];
    let sum =
        |at: usize| (0..ranks.len()).fold(0u32, |sum, rank| sum.wrapping_add(input(rank, at)));
    let mut expected = ranks.to_vec();
    for (rank, buffers) in expected.iter_mut().enumerate() {
        for (at, value) in buffers.memory[buffers.output.clone()].iter_mut().enumerate() {
            *value = match request.collective {
                Collective::AllReduce | Collective::Reduce => sum(at),
                Collective::ReduceScatter => sum(rank * count + at),
                Collective::AllGather | Collective::Gather => input(at / count, at % count),
                Collective::AllToAll => input(at / count, rank * count + at % count),
                Collective::Broadcast => input(root, at),
                Collective::Scatter => input(root, rank * count + at),
            };
        }
    }
    expected
}
