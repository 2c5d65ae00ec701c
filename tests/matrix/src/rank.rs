//! One rank's memory and communicators, and its part in a call.

use std::ptr;

use anyhow::Result;

use crate::call::{Call, Choice, Collective, Op};
use crate::job::Blocking;
use crate::layout::Layout;
use crate::memory::Pool;
use crate::nccl::*;

pub struct Rank {
    pub number: usize,
    pub pool: Pool,
    pub communicators: Vec<Comm>,
    pub blocking: Blocking,
}

impl Rank {
    /// Only a non-blocking communicator may answer that a call is in progress.
    pub fn accept(&self, status: Status) -> Result<()> {
        match self.blocking {
            Blocking::Yes => status.finished(),
            Blocking::No => status.started(),
        }
    }

    /// Makes the call. Unless it is `in_group`, it is enqueued or complete on return.
    ///
    /// # Safety
    /// The communicators are alive, and the layout lies in the pool, which is left alone until the
    /// call is complete.
    pub unsafe fn make(&self, call: &Call, layout: &Layout, in_group: bool) -> Result<()> {
        let comm = self.communicators[call.communicator];
        let immediate = call.scalar(self.number).to_le_bytes();
        let scalar = match call.op {
            Op::PremulHost => Some((immediate.as_ptr(), SCALAR_IMMEDIATE)),
            Op::PremulDevice => Some((self.pool.at(layout.scalar).cast_const(), SCALAR_ON_DEVICE)),
            _ => None,
        };
        let mut op = call.op as i32;
        // SAFETY: the communicator is alive, the buffers lie in the pool, and an immediate scalar
        // is copied at once.
        unsafe {
            if let Some((scalar, residence)) = scalar {
                ncclRedOpCreatePreMulSum(&mut op, scalar, call.element.number(), residence, comm)
                    .finished()?;
            }
            self.accept(self.enqueue(call, layout, op)?)?;
            if !in_group && self.blocking == Blocking::No {
                comm.wait()?;
            }
            // Within a group this comes before the call has run, which NCCL allows.
            scalar.map_or(Ok(()), |_| ncclRedOpDestroy(op, comm).finished())
        }
    }

    /// # Safety
    /// The communicators are alive, and the layout lies in the pool, which is left alone until the
    /// call is complete.
    unsafe fn enqueue(&self, call: &Call, layout: &Layout, op: i32) -> Result<Status> {
        let (rank, ranks, count) = (self.number, call.ranks, call.count);
        let (comm, stream) = (self.communicators[call.communicator], self.pool.stream(call.stream));
        let (element, root) = (call.element.number(), call.root as i32);
        let address = |offset: Option<usize>| offset.map_or(ptr::null_mut(), |it| self.pool.at(it));
        let (input, output) = (address(layout.input), address(layout.output));
        let rccl_spelling = call.random(Choice::Spelling, rank, 0) & 1 == 0;
        // SAFETY: the communicator is alive, and the layout has the buffers that this call needs.
        unsafe {
            Ok(match call.collective {
                Collective::AllReduce => {
                    ncclAllReduce(input, output, count, element, op, comm, stream)
                }
                Collective::AllReduceWithBias => {
                    let bias = self.pool.at(layout.bias);
                    ncclAllReduceWithBias(input, output, count, element, op, comm, stream, bias)
                }
                Collective::Reduce => {
                    ncclReduce(input, output, count, element, op, root, comm, stream)
                }
                Collective::ReduceScatter => {
                    ncclReduceScatter(input, output, count, element, op, comm, stream)
                }
                Collective::AllGather => ncclAllGather(input, output, count, element, comm, stream),
                Collective::Broadcast => {
                    ncclBroadcast(input, output, count, element, root, comm, stream)
                }
                Collective::Bcast => ncclBcast(output, count, element, root, comm, stream),
                Collective::Gather => ncclGather(input, output, count, element, root, comm, stream),
                Collective::Scatter => {
                    ncclScatter(input, output, count, element, root, comm, stream)
                }
                Collective::AllToAll => {
                    let all_to_all = if rccl_spelling { ncclAllToAll } else { ncclAlltoAll };
                    all_to_all(input, output, count, element, comm, stream)
                }
                Collective::AllToAllv => {
                    let all_to_all = if rccl_spelling { ncclAllToAllv } else { ncclAlltoAllv };
                    // These arrays are freed before a group ends, so the library has to copy them.
                    let sent: Vec<usize> = (0..ranks).map(|it| call.exchanged(rank, it)).collect();
                    let got: Vec<usize> = (0..ranks).map(|it| call.exchanged(it, rank)).collect();
                    let offsets: Vec<usize> = (0..ranks).map(|it| call.displacement(it)).collect();
                    let (sent, got, at) = (sent.as_ptr(), got.as_ptr(), offsets.as_ptr());
                    all_to_all(input, sent, at, output, got, at, element, comm, stream)
                }
                Collective::SendRecv => {
                    let to = ((rank + call.root) % ranks) as i32;
                    let from = ((rank + ranks - call.root) % ranks) as i32;
                    ncclGroupStart().finished()?;
                    // The two messages differ in length, so they cannot swap unnoticed.
                    for part in [0..count / 3, count / 3..count] {
                        let (at, count) = (part.start * call.element.size(), part.len());
                        let (input, output) = (input.wrapping_add(at), output.wrapping_add(at));
                        self.accept(ncclSend(input, count, element, to, comm, stream))?;
                        self.accept(ncclRecv(output, count, element, from, comm, stream))?;
                    }
                    ncclGroupEnd()
                }
                Collective::Pair => match (call.root + 1) % ranks {
                    next if rank == call.root => {
                        ncclSend(input, count, element, next as i32, comm, stream)
                    }
                    next if rank == next => ncclRecv(output, count, element, root, comm, stream),
                    _ => Status::SUCCESS,
                },
            })
        }
    }
}
