//! The Rust API's safe calls on slices in host memory, and the ways to run calls as a group.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rcx_algorithms::{Collective, Memory};

use super::{Communicator, Element, GroupOp, InFlight, Prepared, estimate, run_group};
use crate::types::call::{
    Call, CollectiveCall, Factor, Operation, Pieces, Reduction, Stream, in_place_blocks,
};
use crate::{Error, Result};

/// A call that has not started. It borrows its buffers until it has run.
#[must_use = "a call does nothing until it is run, alone or in a group"]
pub struct Pending<'a> {
    communicator: &'a Communicator,
    call: Result<Prepared>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Pending<'a> {
    pub(super) fn new(communicator: &'a Communicator, call: Result<Prepared>) -> Self {
        Self { communicator, call, buffers: PhantomData }
    }

    pub fn run(self) -> Result<()> {
        // SAFETY: the communicator blocks, so the call ends within 'a. Its buffers are borrowed for
        // 'a, or came from an unsafe function whose contract keeps them valid.
        unsafe { self.communicator.comm.run_alone(self.call?) }.map(drop)
    }

    /// Like [`Self::run`], but a collective that waits asks `is_interrupted` about every 50 ms, and
    /// aborts the communicator if that returns true. It must not call into this communicator.
    pub fn run_unless(self, mut is_interrupted: impl FnMut() -> bool) -> Result<()> {
        // SAFETY: the communicator blocks, so the call ends within 'a. Its buffers are borrowed for
        // 'a, or came from an unsafe function whose contract keeps them valid.
        unsafe { self.communicator.comm.run_unless(self.call?, &mut is_interrupted) }
    }
}

/// Runs calls together, so that none waits for another. They may be of several communicators.
///
/// ```
/// use rcx_runtime::{Communicator, group};
///
/// let ranks = Communicator::new_all(2)?;
/// let mut received = [0; 3];
/// group([ranks[0].send(&[1, 2, 3], 1), ranks[1].receive(&mut received, 0)])?;
/// assert_eq!(received, [1, 2, 3]);
/// # Ok::<(), rcx_runtime::Error>(())
/// ```
pub fn group<'a>(calls: impl IntoIterator<Item = Pending<'a>>) -> Result<()> {
    // SAFETY: the communicators block, so the calls end within 'a. Their buffers are borrowed for
    // 'a, or came from an unsafe function whose contract keeps them valid.
    unsafe { run_group(operations(calls)?) }.map(drop)
}

/// Starts calls as a [`group`] in the background, and returns at once. Each communicator runs its
/// groups in the order in which they were started, and its later calls after them.
///
/// # Safety
/// The result is waited for or dropped, and not leaked: until then the calls use their buffers.
pub unsafe fn start<'a>(calls: impl IntoIterator<Item = Pending<'a>>) -> Result<InFlight<'a, ()>> {
    let work = operations(calls)?;
    let comms = work.iter().flat_map(GroupOp::comms).cloned().collect();
    // SAFETY: the result keeps the buffers borrowed, and ends only after the work has.
    unsafe { InFlight::start(work, comms, |_| Ok(())) }
}

/// Returns the time that the cost model expects of a group's collectives, without running them.
pub fn estimate_group<'a>(calls: impl IntoIterator<Item = Pending<'a>>) -> Result<Duration> {
    Ok(Duration::from_secs_f64(estimate(&operations(calls)?) / 1e6))
}

fn operations<'a>(calls: impl IntoIterator<Item = Pending<'a>>) -> Result<Vec<GroupOp>> {
    let operation = |pending: Pending<'a>| {
        let comm = Arc::clone(&pending.communicator.comm);
        pending.call.map(|prepared| GroupOp::Call(comm, prepared))
    };
    calls.into_iter().map(operation).collect()
}

fn reducing(collective: Collective, reduction: Reduction) -> CollectiveCall {
    CollectiveCall { reduction, ..CollectiveCall::new(collective) }
}

fn rooted(collective: Collective, root: u32) -> CollectiveCall {
    CollectiveCall { root, ..CollectiveCall::new(collective) }
}

/// The safe calls. Where a buffer has a block for each rank, the blocks are equally long and in
/// rank order. A buffer that only the root uses may be empty on the other ranks.
impl Communicator {
    pub fn all_reduce<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        reduction: Reduction,
    ) -> Pending<'a> {
        self.collective(reducing(Collective::AllReduce, reduction), input, output)
    }

    pub fn all_reduce_in_place<'a, T: Element>(
        &'a self,
        buffer: &'a mut [T],
        reduction: Reduction,
    ) -> Pending<'a> {
        self.in_place(reducing(Collective::AllReduce, reduction), buffer)
    }

    /// An allreduce that also reduces `bias` into the result, once.
    pub fn all_reduce_with_bias<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        reduction: Reduction,
        bias: &'a [T],
    ) -> Pending<'a> {
        if let Err(error) = check_length("bias", bias.len(), input.len()) {
            return Pending::new(self, Err(error));
        }
        let call = CollectiveCall {
            bias: bias.as_ptr().cast(),
            ..reducing(Collective::AllReduce, reduction)
        };
        self.collective(call, input, output)
    }

    pub fn reduce<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        reduction: Reduction,
        root: u32,
    ) -> Pending<'a> {
        self.collective(
            CollectiveCall { root, ..reducing(Collective::Reduce, reduction) },
            input,
            output,
        )
    }

    pub fn reduce_scatter<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        reduction: Reduction,
    ) -> Pending<'a> {
        self.collective(reducing(Collective::ReduceScatter, reduction), input, output)
    }

    pub fn all_gather<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
    ) -> Pending<'a> {
        self.collective(CollectiveCall::new(Collective::AllGather), input, output)
    }

    pub fn all_to_all<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
    ) -> Pending<'a> {
        self.collective(CollectiveCall::new(Collective::AllToAll), input, output)
    }

    pub fn broadcast<'a, T: Element>(&'a self, buffer: &'a mut [T], root: u32) -> Pending<'a> {
        self.in_place(rooted(Collective::Broadcast, root), buffer)
    }

    pub fn gather<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        root: u32,
    ) -> Pending<'a> {
        self.collective(rooted(Collective::Gather, root), input, output)
    }

    pub fn scatter<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        root: u32,
    ) -> Pending<'a> {
        self.collective(rooted(Collective::Scatter, root), input, output)
    }

    /// Any collective in its in-place form. `buffer` is the larger of the input and the output, and
    /// the smaller is this rank's block of it.
    pub fn in_place<'a, T: Element>(
        &'a self,
        call: CollectiveCall,
        buffer: &'a mut [T],
    ) -> Pending<'a> {
        let blocks = call.collective.blocks(self.size()) as usize;
        let count = buffer.len() / blocks;
        let (input_at, output_at) = in_place_blocks(call.collective, self.rank(), self.size());
        let start = buffer.as_mut_ptr();
        let (input, output) =
            (start.wrapping_add(output_at * count), start.wrapping_add(input_at * count));
        let checked = match call.bias.is_null() {
            true => check_length("buffer", buffer.len(), count * blocks),
            false => Err(Error::argument("a bias needs all_reduce_with_bias or an unsafe call")),
        };
        self.on_host(checked.map(|()| Operation::Collective(call)), input, output, count)
    }

    pub fn all_to_all_v<'a, T: Element>(
        &'a self,
        input: &'a [T],
        output: &'a mut [T],
        pieces: &[Pieces],
    ) -> Pending<'a> {
        let fits = |offset: usize, count: usize, length| {
            offset.checked_add(count).is_some_and(|end| end <= length)
        };
        let outside = pieces.iter().position(|it| {
            !fits(it.input_offset, it.input_count, input.len())
                || !fits(it.output_offset, it.output_count, output.len())
        });
        let operation = match outside {
            Some(peer) => {
                Err(Error::argument(format!("rank {peer}'s pieces lie outside the buffers")))
            }
            None => Ok(Operation::AllToAllV(pieces.into())),
        };
        self.on_host(operation, input.as_ptr(), output.as_mut_ptr(), 0)
    }

    pub fn send<'a, T: Element>(&'a self, input: &'a [T], peer: u32) -> Pending<'a> {
        self.on_host(Ok(Operation::Send { peer }), input.as_ptr(), ptr::null_mut(), input.len())
    }

    pub fn receive<'a, T: Element>(&'a self, output: &'a mut [T], peer: u32) -> Pending<'a> {
        self.on_host(
            Ok(Operation::Receive { peer }),
            ptr::null(),
            output.as_mut_ptr(),
            output.len(),
        )
    }

    fn collective<'a, T: Element>(
        &'a self,
        call: CollectiveCall,
        input: &'a [T],
        output: &'a mut [T],
    ) -> Pending<'a> {
        let (collective, is_root) = (call.collective, call.root == self.rank());
        let (inputs, outputs) = (
            collective.input_blocks(self.size()) as usize,
            collective.output_blocks(self.size()) as usize,
        );
        let count = if inputs > 1 || collective == Collective::Scatter {
            output.len() / outputs
        } else {
            input.len()
        };
        let check = |role, is_used: bool, length, blocks: usize| match is_used {
            true => check_length(role, length, count * blocks),
            false => Ok(()),
        };
        let operation = check("input", collective.has_input(is_root), input.len(), inputs)
            .and(check("output", collective.has_output(is_root), output.len(), outputs))
            .map(|()| Operation::Collective(call));
        self.on_host(operation, input.as_ptr(), output.as_mut_ptr(), count)
    }

    fn on_host<T: Element>(
        &self,
        operation: Result<Operation>,
        input: *const T,
        output: *mut T,
        count: usize,
    ) -> Pending<'_> {
        let call = operation.and_then(|operation| {
            if let Operation::Collective(CollectiveCall {
                reduction: Reduction::PreMulSum(Factor::At(_)),
                ..
            }) = operation
            {
                return Err(Error::argument(
                    "a factor's address needs an unsafe call; pass its value",
                ));
            }
            let (input, output) = (input.cast(), output.cast());
            let mut call = Call {
                operation,
                data_type: T::DATA_TYPE,
                input,
                output,
                count,
                stream: Stream::NULL,
            };
            let (rank, ranks) = self.comm.place()?;
            call.validate(rank, ranks).map(|_| Prepared { call, memory: Memory::Host, file: None })
        });
        Pending::new(self, call)
    }
}

fn check_length(role: &str, actual: usize, expected: usize) -> Result<()> {
    match actual == expected {
        true => Ok(()),
        false => {
            Err(Error::argument(format!("the {role} has {actual} elements; it needs {expected}")))
        }
    }
}
