//! Decides for the communicator whether a call runs on the CPU or the GPU executor, from its stream
//! and the kinds of its buffers.

use std::sync::atomic::{AtomicBool, Ordering};

use rcx_algorithms::Memory;
use rcx_kernels::gpu::{self, MemoryKind, StreamRef};

use super::Gpu;
use crate::{Call, Error, Factor, Operation, Reduction, Result};

/// A program may start to use a GPU between making a communicator and its first call.
static SHOULD_LOOK_FOR_DRIVER: AtomicBool = AtomicBool::new(false);

pub(super) fn note_no_gpu() {
    SHOULD_LOOK_FOR_DRIVER.store(true, Ordering::Relaxed);
}

/// Returns where a validated call runs. `given` are its buffers before validation set the empty
/// ones to null.
#[inline]
pub(crate) fn locate(gpu: Option<&Gpu>, call: &Call, given: [*const u8; 2]) -> Result<Memory> {
    let may_be_on_gpu =
        gpu.is_some() || gpu::is_driver_known() || SHOULD_LOOK_FOR_DRIVER.load(Ordering::Relaxed);
    if call.stream.0.is_null() && !may_be_on_gpu {
        return Ok(Memory::Host);
    }
    locate_by_kinds(gpu, call, given)
}

fn locate_by_kinds(gpu: Option<&Gpu>, call: &Call, given: [*const u8; 2]) -> Result<Memory> {
    if SHOULD_LOOK_FOR_DRIVER.load(Ordering::Relaxed) {
        gpu::look_for_driver();
        SHOULD_LOOK_FOR_DRIVER.store(false, Ordering::Relaxed);
    }
    let refuse = |problem: &str| Err(Error::argument(format!("{}: {problem}", call.name())));
    let (bias, factor) = match call.operation {
        Operation::Collective(it) => match it.reduction {
            Reduction::PreMulSum(Factor::At(address)) => (it.bias, address as *const u8),
            _ => (it.bias, std::ptr::null()),
        },
        _ => (std::ptr::null(), std::ptr::null()),
    };
    let is_empty = call.input.is_null() && call.output.is_null();
    let buffers = match is_empty {
        true => [given[0], given[1], std::ptr::null(), std::ptr::null()],
        false => [call.input, call.output.cast_const(), bias, factor],
    };
    let kinds = buffers.map(|it| (!it.is_null()).then(|| MemoryKind::of(it)));
    let has = |kind| kinds.contains(&Some(kind));
    let on_gpu = !call.stream.0.is_null()
        || has(MemoryKind::Device)
        || gpu.is_some_and(|gpu| {
            has(MemoryKind::Managed)
                || (kinds == [None; 4] && !gpu.last_ran_on_host.load(Ordering::Relaxed))
        });
    if let Some(gpu) = gpu.filter(|_| !is_empty) {
        gpu.last_ran_on_host.store(!on_gpu, Ordering::Relaxed);
    }
    if !on_gpu {
        // A null stream also names the default one, whose copies may still be filling the buffers.
        if let Some(gpu) = gpu.filter(|_| has(MemoryKind::Pinned)) {
            // SAFETY: a null handle names the default stream, which is never destroyed.
            unsafe { StreamRef::from_raw(gpu.device, std::ptr::null_mut()) }.synchronize()?;
        }
        Ok(Memory::Host)
    } else if gpu.is_none() {
        refuse(
            "the communicator has no GPU; call cudaSetDevice before making it, or pass host \
             buffers and a null stream",
        )
    } else if has(MemoryKind::Host) && !is_empty {
        refuse(
            "a GPU cannot use ordinary host memory; use device, managed or pinned memory for every \
             buffer, or host memory for all of them and a null stream",
        )
    } else {
        Ok(Memory::Device)
    }
}
