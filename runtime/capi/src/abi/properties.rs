//! Reports a communicator's capabilities and GPU memory. JAX queries the capabilities of every
//! communicator that it makes, to choose between plain collectives and NCCL's device-side API.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use rcx_runtime::Error;
use rcx_runtime::raw::Gpu;

use super::config::StructHeader;
use super::handles::Handle;
use super::store;

const SUSPEND_MEMORY: c_int = 1;

// The values of `ncclCommMemStat_t`.
const SUSPENDABLE_BYTES: c_int = 0;
const IS_SUSPENDED: c_int = 1;
const PERSISTENT_BYTES: c_int = 2;
const TOTAL_BYTES: c_int = 3;

/// The start of `ncclCommProperties_t`. Each later field describes the device-side API.
#[repr(C)]
struct Properties {
    header: StructHeader,
    rank: c_int,
    ranks: c_int,
    cuda_device: c_int,
    nvml_device: c_int,
    has_device_api: bool,
    has_multimem: bool,
    gin_type: c_int,
    /// The number of sets of ranks whose kernels can load and store each other's windows.
    lsa_teams: c_int,
    has_host_rma: bool,
    railed_gin_type: c_int,
    hash: u64,
}

/// Sets each named field that lies within the first `size` bytes of a `Properties`.
macro_rules! set_fields {
    ($properties:ident, $size:ident, $($field:ident = $value:expr),*) => {$(
        let value = $value;
        if std::mem::offset_of!(Properties, $field) + size_of_val(&value) <= $size {
            (*$properties).$field = value;
        }
    )*};
}

export! {
    fn ncclCommQueryProperties(handle: Handle, properties: *mut Properties) {
        let comm = &handle.get()?.comm;
        let (rank, ranks) = comm.place()?;
        // SAFETY: the program's structure has `size` bytes, and no write goes beyond them.
        unsafe {
            let size = StructHeader::of(properties, "NCCL_COMM_PROPERTIES_INITIALIZER")?.size;
            // Zero means unsupported in every field, also in those of later releases.
            let body = properties.cast::<StructHeader>().add(1).cast::<u8>();
            body.write_bytes(0, size.saturating_sub(size_of::<StructHeader>()));
            set_fields!(
                properties, size,
                rank = rank as c_int,
                ranks = ranks as c_int,
                cuda_device = comm.gpu.as_ref().map_or(-1, Gpu::ordinal),
                nvml_device = -1,
                // No kernel of the program can reach a peer, so each rank is a team of its own.
                lsa_teams = ranks as c_int,
                hash = comm.id()
            );
        }
        Ok(())
    }

    // Peers and captured graphs hold addresses in the arena, so suspending releases nothing.
    fn ncclCommSuspend(handle: Handle, flags: c_int) {
        let entry = handle.get()?;
        entry.comm.place()?;
        entry.is_suspended.fetch_or(flags & SUSPEND_MEMORY != 0, Relaxed);
        Ok(())
    }

    fn ncclCommResume(handle: Handle) {
        let entry = handle.get()?;
        entry.comm.place()?;
        entry.is_suspended.store(false, Relaxed);
        Ok(())
    }

    fn ncclCommMemStats(handle: Handle, statistic: c_int, result: *mut u64) {
        let entry = handle.get()?;
        entry.comm.place()?;
        let value = match statistic {
            SUSPENDABLE_BYTES => 0,
            IS_SUSPENDED => entry.is_suspended.load(Relaxed).into(),
            PERSISTENT_BYTES | TOTAL_BYTES => entry.comm.gpu_bytes() as u64,
            _ => return Err(Error::argument(format!("{statistic} is no ncclCommMemStat_t"))),
        };
        // SAFETY: `result` is an output parameter, so it is null or writable.
        unsafe { store(result, value) }
    }
}
