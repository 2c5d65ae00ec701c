//! Validates a call and finds out which memory its buffers are in. This needs no peer, and happens
//! before the call joins a group.

use rcx_algorithms::{Buffer, Collective, FileAlgorithm, Memory};

use super::Comm;
use crate::types::call::{Call, CollectiveCall, Operation, Reduction, overlap};
use crate::{Error, Result, gpu};

/// A validated call.
pub struct Prepared {
    pub call: Call,
    pub(crate) memory: Memory,
    /// The MSCCL file that the program or the scheduler plug-in chose, which bypasses selection.
    pub(crate) file: Option<FileAlgorithm>,
}

impl Comm {
    #[inline]
    pub fn prepare(&self, mut call: Call) -> Result<Prepared> {
        let memory = self.validate(&mut call)?;
        Ok(Prepared { call, memory, file: None })
    }

    /// Like [`Self::prepare`], without moving the call. Returns the memory that it runs in.
    #[inline]
    pub(super) fn validate(&self, call: &mut Call) -> Result<Memory> {
        let (rank, ranks) = self.place()?;
        let given = [call.input, call.output.cast_const()];
        call.validate(rank, ranks)?;
        gpu::locate(self.gpu.as_ref(), call, given)
    }

    /// Prepares a call to be run by `file`, whatever the file's size range. A custom file's buffers
    /// are assumed to be as long as its steps need. With `as_called` they have the sizes that the
    /// call implies, and those are checked.
    pub fn prepare_with(
        &self,
        file: FileAlgorithm,
        call: Call,
        as_called: bool,
    ) -> Result<Prepared> {
        let (rank, ranks) = self.place()?;
        let refuse = |problem: String| {
            Error::argument(format!("{file} cannot run this {}: {problem}", call.name()))
        };
        let header = file.header();
        if header.ranks != ranks {
            return Err(refuse(format!("it is for {} ranks, not {ranks}", header.ranks)));
        }
        let prepared = match (header.collective, &call.operation) {
            (None, _) => {
                let room = as_called.then(|| call.clone().validate(rank, ranks)).transpose()?;
                let call = custom_call(&file, &call, rank, room).map_err(refuse)?;
                let memory = gpu::locate(self.gpu.as_ref(), &call, [call.input, call.output])?;
                Prepared { call, memory, file: None }
            }
            (Some(computed), Operation::Collective(called)) if computed == called.collective => {
                let root = file.schedule().root;
                if computed.has_root() && called.root != root {
                    return Err(refuse(format!("its root is {root}, not {}", called.root as i32)));
                }
                self.prepare(call)?
            }
            (Some(computed), _) => return Err(refuse(format!("it is for {computed}"))),
        };
        Ok(Prepared { file: Some(file), ..prepared })
    }
}

/// Converts a call of a custom file to the form that the executors take: an allreduce whose count
/// is cut into the file's chunks. `room` is the bytes in the input and the output, if known.
fn custom_call(
    file: &FileAlgorithm,
    call: &Call,
    rank: u32,
    room: Option<[usize; 2]>,
) -> std::result::Result<Call, String> {
    let reduction = match call.operation {
        Operation::Collective(it) if !it.bias.is_null() => return Err("it takes no bias".into()),
        Operation::Collective(it) => it.reduction,
        _ => Reduction::Sum,
    };
    if matches!(reduction, Reduction::Avg | Reduction::PreMulSum(_)) {
        return Err("a custom file takes only sum, prod, min and max".into());
    }
    let shape = file.shape();
    let chunks = shape.chunks_per_block as usize;
    if !call.count.is_multiple_of(chunks) {
        return Err(format!("the count must be a multiple of {chunks}"));
    }
    let mut used = [(call.input, 0), (call.output.cast_const(), 0)];
    for (index, (buffer, role)) in
        [(Buffer::Input, "input"), (Buffer::Output, "output")].into_iter().enumerate()
    {
        let bytes = (call.count / chunks)
            .checked_mul(file.schedule().chunks_in(rank, buffer) as usize * call.data_type.size())
            .filter(|&bytes| bytes <= room.map_or(isize::MAX as usize, |room| room[index]))
            .filter(|&bytes| bytes == 0 || !used[index].0.is_null());
        used[index].1 = bytes.ok_or_else(|| format!("its steps reach beyond the {role} buffer"))?;
    }
    let is_in_place = std::ptr::eq(call.input, call.output);
    if is_in_place && !shape.in_place {
        return Err("it needs separate buffers".into());
    }
    if !is_in_place && (!shape.out_of_place || overlap(used[0], used[1])) {
        return Err(format!(
            "it needs {} buffers",
            if shape.out_of_place { "separate" } else { "equal" }
        ));
    }
    let operation = Operation::Collective(CollectiveCall {
        reduction,
        ..CollectiveCall::new(Collective::AllReduce)
    });
    Ok(Call { operation, ..call.clone() })
}
