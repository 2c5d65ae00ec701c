//! HIP adapters for the driver table's memory functions. Only some kinds of AMD memory show one
//! GPU's stores to another while kernels are running.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use super::{LOADED, api, forget, hip};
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

/// `hsa_amd_portable_export_dmabuf`, which gives a descriptor and the range's offset in it.
type ExportDmaBuf = unsafe extern "C" fn(usize, usize, *mut c_int, *mut u64) -> c_int;

/// HIP 6 has no such call, so it comes from the HSA runtime, on which HIP's library depends.
fn dma_buf_export() -> Option<ExportDmaBuf> {
    // SAFETY: the type is that of the function in hsa_ext_amd.h, whose library is never unloaded.
    unsafe { LOADED.get()?.1.get(b"hsa_amd_portable_export_dmabuf") }.ok().map(|it| *it)
}

pub fn has_dma_buf() -> bool {
    dma_buf_export().is_some()
}

/// Refuses a range that shares its dma-buf with earlier memory, since CUDA's call has no offset.
pub unsafe extern "C" fn export_range(
    out: *mut c_int,
    start: usize,
    bytes: usize,
    _: c_int,
    _: u64,
) -> Status {
    let mut offset = 0;
    // SAFETY: `out` is writable for one int during this call. A descriptor there is new, and is
    // closed only if the caller does not get it.
    unsafe {
        match dma_buf_export().map(|export| export(start, bytes, out, &mut offset)) {
            Some(0) if offset == 0 => return SUCCESS,
            Some(0) => drop(OwnedFd::from_raw_fd(*out)),
            _ => {}
        }
    }
    api::hipErrorNotSupported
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
