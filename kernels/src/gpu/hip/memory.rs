//! HIP adapters for the driver table's memory functions. Only some kinds of AMD memory show one
//! GPU's stores to another while kernels are running.

use std::ffi::{c_int, c_uint, c_void};

use super::{api, forget, hip};
use crate::gpu::driver::{self, Handle, SUCCESS, Status};

/// Allocates uncached memory, or fine-grained memory on GPUs that have no uncached.
pub unsafe extern "C" fn allocate_coherent(out: *mut *mut u8, bytes: usize) -> Status {
    // SAFETY: `out` is writable for one pointer during this call, and HIP writes nothing else.
    let allocate = |kind| unsafe { (hip().hipExtMallocWithFlags)(out, bytes, kind) };
    match forget(allocate(api::hipDeviceMallocUncached)) {
        SUCCESS => SUCCESS,
        _ => allocate(api::hipDeviceMallocFinegrained),
    }
}

pub unsafe extern "C" fn allocate_pinned(out: *mut *mut u8, bytes: usize, flags: c_uint) -> Status {
    // SAFETY: `out` is writable for one pointer during this call, and HIP writes nothing else.
    unsafe { (hip().hipHostMalloc)(out, bytes, flags | api::hipHostMallocCoherent) }
}

pub unsafe extern "C" fn copy(to: *mut u8, from: *const u8, bytes: usize, on: Handle) -> Status {
    // SAFETY: as for `cuMemcpyAsync`, the stream is alive, and `from` stays readable and `to`
    // writable for `bytes` until the copy has run.
    unsafe { (hip().hipMemcpyAsync)(to, from, bytes, api::hipMemcpyDefault, on) }
}

/// The answers must be zeroed beforehand, since HIP writes fewer bytes of some than CUDA does.
pub unsafe extern "C" fn pointer_attributes(
    count: c_uint,
    attributes: *const c_int,
    answers: *const *mut c_void,
    address: usize,
) -> Status {
    for index in 0..count as usize {
        // SAFETY: both arrays have `count` entries, and each answer has its attribute's size.
        unsafe {
            let (attribute, answer) = (attributes.add(index), answers.add(index));
            match *attribute {
                // Kernels of two GPUs do not see each other's stores to ordinary device memory.
                driver::POINTER_CAN_EXPORT => {}
                // HIP's attribute has only 32 bits, so the size comes from another call.
                driver::POINTER_RANGE_SIZE => {
                    forget((hip().hipMemGetAddressRange)(&mut 0, (*answer).cast(), address));
                }
                _ => {
                    forget((hip().hipDrvPointerGetAttributes)(1, attribute, answer, address));
                }
            }
        }
    }
    SUCCESS
}
