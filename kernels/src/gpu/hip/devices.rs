//! HIP adapters for the driver table's device functions. HIP's contexts are deprecated, so a
//! device's ordinal plus one stands for its context.

use std::ffi::{CStr, c_int, c_uint};

use super::api::{self, Properties};
use super::{forget, hip};
use crate::gpu::driver::{self, Handle, SUCCESS, Status};
use crate::gpu::{Gpu, Result};

/// The GPU's instruction set, such as `gfx942`.
pub fn architecture(gpu: &Gpu) -> Result<String> {
    let properties: Properties = gpu.get("describe the GPU", |out| {
        // SAFETY: `out` points to a `Properties`, which has the size and alignment of HIP's struct.
        unsafe { (hip().hipGetDevicePropertiesR0600)(out, gpu.ordinal() as c_int) }
    })?;
    let name = CStr::from_bytes_until_nul(&properties.gcnArchName).unwrap_or_default();
    // Features follow, as in "gfx90a:sramecc+:xnack-". rcx's code runs with any of them.
    Ok(name.to_string_lossy().split(':').next().unwrap_or_default().to_owned())
}

fn context_of(ordinal: c_int) -> Handle {
    (ordinal as usize + 1) as Handle
}

fn ordinal_of(context: Handle) -> c_int {
    context as usize as c_int - 1
}

/// Counts the devices first, since that call's error names the usual problem: there is none.
pub unsafe extern "C" fn init(flags: c_uint) -> Status {
    // SAFETY: the first call writes one temporary int, and the second takes no pointers.
    unsafe {
        match (hip().hipGetDeviceCount)(&mut 0) {
            SUCCESS => (hip().hipInit)(flags),
            failure => failure,
        }
    }
}

pub unsafe extern "C" fn attribute(out: *mut c_int, attribute: c_int, ordinal: c_int) -> Status {
    let attribute = match attribute {
        driver::WARP_SIZE => api::hipDeviceAttributeWarpSize,
        driver::MULTIPROCESSOR_COUNT => api::hipDeviceAttributeMultiprocessorCount,
        // Each process has hardware queues of its own, which run side by side.
        driver::MPS_ENABLED => {
            // SAFETY: `out` is writable for one int during this call, as for
            // `cuDeviceGetAttribute`.
            unsafe { out.write(1) };
            return SUCCESS;
        }
        _ => return api::hipErrorInvalidValue,
    };
    // SAFETY: `out` is writable for one int during this call, as for `cuDeviceGetAttribute`.
    unsafe { (hip().hipDeviceGetAttribute)(out, attribute, ordinal) }
}

/// A GPU's partitions can share a UUID, and some GPUs have none, so the bus id is mixed in.
pub unsafe extern "C" fn uuid(out: *mut [u8; 16], ordinal: c_int) -> Status {
    let mut bus_id = [0u8; 16];
    // SAFETY: `out` points to 16 initialised bytes that only this call uses, and `bus_id` has the
    // 16 bytes that HIP is told of.
    unsafe {
        let status = match (hip().hipDeviceGetUuid)(out, ordinal) {
            SUCCESS => (hip().hipDeviceGetPCIBusId)(bus_id.as_mut_ptr().cast(), 16, ordinal),
            failure => failure,
        };
        (*out).iter_mut().zip(bus_id).for_each(|(byte, other)| *byte ^= other);
        status
    }
}

pub unsafe extern "C" fn retain_context(out: *mut Handle, ordinal: c_int) -> Status {
    // SAFETY: `out` is writable for one handle during this call. The attribute query, which only
    // validates the ordinal, writes a temporary.
    unsafe {
        out.write(context_of(ordinal));
        attribute(&mut 0, driver::WARP_SIZE, ordinal)
    }
}

pub unsafe extern "C" fn current_context(out: *mut Handle) -> Status {
    let mut ordinal = 0;
    // SAFETY: HIP writes only the local `ordinal`, and `out` is writable for one handle.
    unsafe {
        let status = (hip().hipGetDevice)(&mut ordinal);
        out.write(context_of(ordinal));
        status
    }
}

pub unsafe extern "C" fn set_context(context: Handle) -> Status {
    // SAFETY: the call takes no pointers, and HIP rejects an invalid ordinal.
    unsafe { (hip().hipSetDevice)(ordinal_of(context)) }
}

pub unsafe extern "C" fn context_id(context: Handle, out: *mut u64) -> Status {
    // SAFETY: `out` is writable for one `u64` during this call, as for `cuCtxGetId`.
    unsafe { out.write(context as u64) };
    SUCCESS
}

pub unsafe extern "C" fn enable_peer_access(peer: Handle, flags: c_uint) -> Status {
    // SAFETY: the call takes no pointers, and HIP rejects an invalid ordinal.
    forget(unsafe { (hip().hipDeviceEnablePeerAccess)(ordinal_of(peer), flags) })
}
