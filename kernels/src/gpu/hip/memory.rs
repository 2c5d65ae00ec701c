//! Memory. Only some kinds show one GPU's stores to another while kernels are running.

use std::ffi::{c_int, c_uint, c_void};

use super::{api, forget, hip};
use crate::gpu::driver::{self, Handle, SUCCESS, Status};

/// Uncached, or on GPUs without such memory fine-grained.
pub unsafe extern "C" fn allocate_coherent(out: *mut *mut u8, bytes: usize) -> Status {
    // SAFETY: the caller gives a place for the result.
    let allocate = |kind| unsafe { (hip().hipExtMallocWithFlags)(out, bytes, kind) };
    match forget(allocate(api::hipDeviceMallocUncached)) {
        SUCCESS => SUCCESS,
        _ => allocate(api::hipDeviceMallocFinegrained),
    }
}

pub unsafe extern "C" fn allocate_pinned(out: *mut *mut u8, bytes: usize, flags: c_uint) -> Status {
    // SAFETY: the caller gives a place for the result.
    unsafe { (hip().hipHostMalloc)(out, bytes, flags | api::hipHostMallocCoherent) }
}

pub unsafe extern "C" fn copy(to: *mut u8, from: *const u8, bytes: usize, on: Handle) -> Status {
    // SAFETY: the caller vouches for the ranges and the stream.
    unsafe { (hip().hipMemcpyAsync)(to, from, bytes, api::hipMemcpyDefault, on) }
}

/// The caller has zeroed the answers, which matters: HIP writes fewer bytes of some than CUDA does.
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
                // The attribute has only 32 bits.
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
