//! Exports the collectives, send and receive, and user-defined ops. Each call is converted to a
//! [`Call`], validated by its communicator, and then run or added to the thread's open group.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rcx_runtime::raw::{GroupOp, Prepared, lock};
use rcx_runtime::{
    Call, Collective, CollectiveCall, DataType, Error, Factor, Operation, Pieces, Reduction,
    Result, Stream,
};

use super::config::{self, NcclCollConfig};
use super::handles::{CommEntry, Handle};
use super::{array, groups, require, store};
use crate::profiler::Range;

const NCCL_TYPES: usize = 12;
const SCALAR_IN_MEMORY: c_int = 0;
const SCALAR_IMMEDIATE: c_int = 1;

/// The arguments that every call has.
#[derive(Clone, Copy)]
pub(super) struct Arguments {
    pub(super) input: *const u8,
    pub(super) output: *mut u8,
    pub(super) count: usize,
    pub(super) data_type: c_int,
    pub(super) handle: Handle,
    pub(super) stream: Stream,
}

impl Arguments {
    pub(super) fn call(self, operation: Operation, data_type: DataType) -> Call {
        let Self { input, output, count, stream, .. } = self;
        Call { operation, data_type, input, output, count, stream }
    }

    /// Validates the call with `prepare`, then runs it or adds it to the open group. Returns false
    /// if it continues in the background.
    ///
    /// # Safety
    /// The buffers hold the call's counts, and stay valid until the call has completed.
    #[inline(never)]
    pub(super) unsafe fn submit_with(
        self,
        prepare: impl FnOnce(&CommEntry, DataType) -> Result<Prepared>,
    ) -> Result<bool> {
        let prepared = self.handle.get().and_then(|entry| {
            prepare(&entry, data_type(&entry, self.data_type)?).map(|prepared| (entry, prepared))
        });
        let _range = prepared.as_ref().ok().map(|(_, it)| Range::new(|| title(&it.call)));
        // SAFETY: the buffers stay valid until the call has completed, which for a grouped call is
        // after the group's end.
        unsafe {
            match prepared {
                Ok((entry, prepared)) if !groups::is_open() => entry.comm.run_alone(prepared),
                other => groups::submit(
                    other.map(|(entry, it)| vec![GroupOp::Call(Arc::clone(&entry.comm), it)]),
                ),
            }
        }
    }

    /// Submits the call, with the MSCCL file that the scheduler plug-in selects if there is one.
    ///
    /// # Safety
    /// The buffers hold the call's counts, and stay valid until the call has completed.
    #[inline(always)]
    unsafe fn submit(
        self,
        op: c_int,
        operation: impl FnOnce(&CommEntry, DataType) -> Result<Operation>,
    ) -> Result<bool> {
        // Going through `Prepared` would move the call several times, which shows in a small one.
        if !groups::is_open()
            && let entry = self.handle.get()?
            && entry.scheduler.is_none()
        {
            let data_type = data_type(&entry, self.data_type)?;
            let mut call = self.call(operation(&entry, data_type)?, data_type);
            // SAFETY: the call describes the same buffers, which stay valid until completion.
            return unsafe { entry.comm.submit(&mut call, |it| Range::new(|| title(it))) };
        }
        let prepare = |entry: &CommEntry, data_type| {
            let call = self.call(operation(entry, data_type)?, data_type);
            let Some((scheduler, asked)) = &entry.scheduler else {
                return entry.comm.prepare(call);
            };
            match scheduler.select(
                &call,
                op,
                entry.comm.place()?,
                asked.fetch_add(1, Ordering::Relaxed),
            )? {
                Some(file) => entry.comm.prepare_with(file, call, true),
                None => entry.comm.prepare(call),
            }
        };
        // SAFETY: `prepare` describes the same buffers, which stay valid until completion.
        unsafe { self.submit_with(prepare) }
    }

    /// # Safety
    /// The buffers, and the bias unless it is null, hold the call's counts and stay valid until the
    /// call has completed. `config` is null or points at an `ncclCollConfig_t`.
    #[inline]
    unsafe fn collective(
        self,
        collective: Collective,
        op: c_int,
        root: c_int,
        bias: *const u8,
        config: *const NcclCollConfig,
    ) -> Result<bool> {
        // SAFETY: the buffers stay valid until completion, and `config` is read only during this
        // call.
        unsafe {
            self.submit(op, |entry, data_type| {
                config::check_collective(config)?;
                let reduction = reduction(entry, op, data_type)?;
                Ok(Operation::Collective(CollectiveCall {
                    collective,
                    reduction,
                    root: root as u32,
                    bias,
                }))
            })
        }
    }
}

fn title(call: &Call) -> String {
    match call.operation {
        Operation::AllToAllV(_) => format!("{} {}", call.name(), call.data_type),
        _ => format!("{} {} {}", call.name(), call.count, call.data_type),
    }
}

#[inline]
fn data_type(entry: &CommEntry, number: c_int) -> Result<DataType> {
    let is_fnuz = || entry.comm.gpu.as_ref().is_some_and(|gpu| gpu.has_fnuz_floats);
    match DataType::ALL[..NCCL_TYPES].get(number as usize) {
        Some(DataType::F8E4M3) if is_fnuz() => Ok(DataType::F8E4M3Fnuz),
        Some(DataType::F8E5M2) if is_fnuz() => Ok(DataType::F8E5M2Fnuz),
        Some(&found) => Ok(found),
        None => Err(Error::argument(format!("{number} is no ncclDataType_t"))),
    }
}

#[inline]
pub(super) fn reduction(entry: &CommEntry, op: c_int, data_type: DataType) -> Result<Reduction> {
    if let Some(&built_in) = Reduction::BUILT_IN.get(op as usize) {
        return Ok(built_in);
    }
    match lock(&entry.ops).get(&op) {
        Some(&(made_for, factor)) if made_for == data_type => Ok(Reduction::PreMulSum(factor)),
        Some((made_for, _)) => {
            Err(Error::argument(format!("op {op} was made for {made_for}, not {data_type}")))
        }
        None => Err(unknown_op(op)),
    }
}

fn unknown_op(op: c_int) -> Error {
    Error::argument(format!("op {op} was not created for this communicator, or was destroyed"))
}

/// Copies an alltoallv's counts and offsets, which the program may free before its group ends.
///
/// # Safety
/// Each array is null or has an element for each rank.
unsafe fn pieces(entry: &CommEntry, arrays: [*const usize; 4]) -> Result<Operation> {
    let ranks = entry.comm.place()?.1 as usize;
    // SAFETY: each array is null or has `ranks` elements.
    let [input_counts, input_offsets, output_counts, output_offsets] =
        arrays.map(|it| unsafe { array(it, ranks) });
    let (inputs, outputs) =
        (input_counts?.iter().zip(input_offsets?), output_counts?.iter().zip(output_offsets?));
    let pieces = inputs.zip(outputs).map(
        |((&input_count, &input_offset), (&output_count, &output_offset))| Pieces {
            input_offset,
            input_count,
            output_offset,
            output_count,
        },
    );
    Ok(Operation::AllToAllV(pieces.collect()))
}

/// Exports collectives whose arguments differ only in an op and a root, each under its plain name
/// and under the name that also takes an `ncclCollConfig_t`.
macro_rules! collectives {
    ($($name:ident, $configured:ident($($extra:ident),*) => $collective:ident($op:expr, $root:expr);)*) => {
        export! {$(
            fn $name(
                input: *const u8, output: *mut u8, count: usize, data_type: c_int, $($extra: c_int,)*
                handle: Handle, stream: Stream,
            ) {
                let arguments = Arguments { input, output, count, data_type, handle, stream };
                // SAFETY: NCCL's API requires buffers that hold the counts until the call
                // completes.
                unsafe { arguments.collective(Collective::$collective, $op, $root, ptr::null(), ptr::null()) }
            }

            fn $configured(
                input: *const u8, output: *mut u8, count: usize, data_type: c_int, $($extra: c_int,)*
                handle: Handle, stream: Stream, config: *const NcclCollConfig,
            ) {
                let arguments = Arguments { input, output, count, data_type, handle, stream };
                // SAFETY: NCCL's API requires buffers that hold the counts until the call
                // completes, and a config that is valid or null.
                unsafe { arguments.collective(Collective::$collective, $op, $root, ptr::null(), config) }
            }
        )*}
    };
}

collectives! {
    ncclAllReduce, ncclAllReduceConfig(op) => AllReduce(op, 0);
    ncclReduce, ncclReduceConfig(op, root) => Reduce(op, root);
    ncclReduceScatter, ncclReduceScatterConfig(op) => ReduceScatter(op, 0);
    ncclAllGather, ncclAllGatherConfig() => AllGather(0, 0);
    ncclAlltoAll, ncclAlltoAllConfig() => AllToAll(0, 0);
    ncclBroadcast, ncclBroadcastConfig(root) => Broadcast(0, root);
    ncclGather, ncclGatherConfig(root) => Gather(0, root);
    ncclScatter, ncclScatterConfig(root) => Scatter(0, root);
}

macro_rules! all_to_all_v {
    ($($name:ident),*) => {
        export! {$(
            fn $name(
                input: *const u8, input_counts: *const usize, input_offsets: *const usize,
                output: *mut u8, output_counts: *const usize, output_offsets: *const usize,
                data_type: c_int, handle: Handle, stream: Stream,
            ) {
                let arguments = Arguments { input, output, count: 0, data_type, handle, stream };
                let arrays = [input_counts, input_offsets, output_counts, output_offsets];
                // SAFETY: RCCL's API requires an entry for each rank in each array, and buffers
                // that hold those ranges until the call completes.
                unsafe { arguments.submit(0, |entry, _| pieces(entry, arrays)) }
            }
        )*}
    };
}

all_to_all_v!(ncclAlltoAllv, ncclAllToAllv);

export! {
    // RCCL spells it with a capital T.
    fn ncclAllToAll(input: *const u8, output: *mut u8, count: usize, data_type: c_int, handle: Handle, stream: Stream) {
        let arguments = Arguments { input, output, count, data_type, handle, stream };
        // SAFETY: RCCL's API requires buffers that hold the counts until the call completes.
        unsafe { arguments.collective(Collective::AllToAll, 0, 0, ptr::null(), ptr::null()) }
    }

    fn ncclAllReduceWithBias(
        input: *const u8, output: *mut u8, count: usize, data_type: c_int, op: c_int,
        handle: Handle, stream: Stream, bias: *const u8,
    ) {
        let arguments = Arguments { input, output, count, data_type, handle, stream };
        // SAFETY: RCCL's API requires buffers and a bias that hold the count until the call
        // completes.
        unsafe { arguments.collective(Collective::AllReduce, op, 0, bias, ptr::null()) }
    }

    fn ncclBcast(buffer: *mut u8, count: usize, data_type: c_int, root: c_int, handle: Handle, stream: Stream) {
        let arguments = Arguments { input: buffer, output: buffer, count, data_type, handle, stream };
        // SAFETY: NCCL's API requires a buffer that holds the count until the call completes.
        unsafe { arguments.collective(Collective::Broadcast, 0, root, ptr::null(), ptr::null()) }
    }

    fn ncclSend(input: *const u8, count: usize, data_type: c_int, peer: c_int, handle: Handle, stream: Stream) {
        let arguments = Arguments { input, output: ptr::null_mut(), count, data_type, handle, stream };
        // SAFETY: NCCL's API requires a buffer that holds the count until the call completes.
        unsafe { arguments.submit(0, |_, _| Ok(Operation::Send { peer: peer as u32 })) }
    }

    fn ncclRecv(output: *mut u8, count: usize, data_type: c_int, peer: c_int, handle: Handle, stream: Stream) {
        let arguments = Arguments { input: ptr::null(), output, count, data_type, handle, stream };
        // SAFETY: NCCL's API requires a buffer that holds the count until the call completes.
        unsafe { arguments.submit(0, |_, _| Ok(Operation::Receive { peer: peer as u32 })) }
    }

    fn ncclRedOpCreatePreMulSum(op: *mut c_int, scalar: *const u8, number: c_int, residence: c_int, handle: Handle) {
        let entry = handle.get()?;
        let data_type = data_type(&entry, number)?;
        require(op).and(require(scalar))?;
        let factor = match residence {
            SCALAR_IN_MEMORY => Factor::At(scalar as usize),
            SCALAR_IMMEDIATE => {
                let mut value = [0; 8];
                // SAFETY: an immediate scalar is one element of the type, in host memory.
                value[..data_type.size()].copy_from_slice(unsafe { array(scalar, data_type.size()) }?);
                Factor::Value(value)
            }
            _ => return Err(Error::argument(format!("{residence} is no ncclScalarResidence_t"))),
        };
        let mut ops = lock(&entry.ops);
        let number = ops.keys().next_back().map_or(Reduction::BUILT_IN.len() as c_int, |last| last + 1);
        ops.insert(number, (data_type, factor));
        // SAFETY: `op` is an output parameter, so it is writable.
        unsafe { store(op, number) }
    }

    fn ncclRedOpDestroy(op: c_int, handle: Handle) {
        lock(&handle.get()?.ops).remove(&op).map(drop).ok_or_else(|| unknown_op(op))
    }
}
