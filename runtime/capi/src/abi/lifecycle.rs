//! Exports the functions that create, query and destroy communicators. Init and finalize are group
//! operations, so that one thread can run them for several ranks.

use std::ffi::c_int;
use std::sync::Arc;

use rcx_runtime::raw::{Comm, Config, Gpu, GroupOp, InitArgs, InitKind, world};
use rcx_runtime::{Error, Result, UniqueId};

use super::config::{self, NcclConfig};
use super::handles::Handle;
use super::{array, default_to_first_gpu, groups, require, store};
use crate::profiler::Range;

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

#[derive(Clone, Copy)]
#[repr(C)]
struct NcclUniqueId([u8; UniqueId::BYTES]);

struct NewComm {
    gpu: Option<Gpu>,
    config: Config,
    kind: InitKind,
}

/// Starts the init of each communicator. The handles are stored before any waiting, so that another
/// thread can abort the init, and are set to null again if this call fails. With `None` they are
/// discarded.
///
/// # Safety
/// `handles` is null or has a writable element for each communicator.
unsafe fn make(
    handles: Option<*mut Handle>,
    new_comms: impl FnOnce() -> Result<Vec<NewComm>>,
) -> Result<bool> {
    let _range = Range::new(|| "init");
    let mut stored = Vec::new();
    let work = handles.map_or(Ok(()), |it| require(it)).and_then(|()| {
        let start = |(index, new_comm): (usize, NewComm)| {
            let comm = Comm::new(new_comm.gpu, new_comm.config)?;
            if let Some(handles) = handles {
                stored.push(Handle::insert(Arc::clone(&comm))?);
                // SAFETY: `handles` is not null, and has an element for each communicator.
                unsafe { handles.add(index).write(stored[index]) };
            }
            Ok(GroupOp::Init(comm, new_comm.kind))
        };
        new_comms()?.into_iter().enumerate().map(start).collect()
    });
    // SAFETY: an init uses no buffers.
    unsafe { groups::submit(work) }.inspect_err(|_| {
        stored.iter().for_each(|handle| drop(handle.remove()));
        for index in 0..stored.len().max(1) {
            // SAFETY: `handles` has at least this many elements, or is null, which `store` refuses.
            let _ =
                handles.map(|handles| unsafe { store(handles.wrapping_add(index), Handle::NULL) });
        }
    })
}

/// Starts a communicator from a unique ID, on the calling thread's GPU.
///
/// # Safety
/// `handle` is null or writable, and `config` is null or points at an `ncclConfig_t`.
unsafe fn join(
    handle: *mut Handle,
    config: *const NcclConfig,
    args: impl FnOnce() -> Result<InitArgs>,
) -> Result<bool> {
    // SAFETY: there is one communicator for the one handle, and `config` is valid or null.
    unsafe {
        make(Some(handle), || {
            default_to_first_gpu();
            let (gpu, config) = (Gpu::current()?, config::read(config, Config::default())?);
            Ok(vec![NewComm { gpu, config, kind: InitKind::Given(args()?) }])
        })
    }
}

/// Starts a communicator from some ranks of `parent`, on the parent's GPU.
///
/// # Safety
/// `handle` is null or writable, and `config` is null or points at an `ncclConfig_t`.
unsafe fn derive(
    parent: Handle,
    handle: Option<*mut Handle>,
    config: *const NcclConfig,
    kind: impl FnOnce(&Arc<Comm>) -> Result<InitKind>,
) -> Result<bool> {
    // SAFETY: there is one communicator for the one handle, and `config` is valid or null.
    unsafe {
        make(handle, || {
            let parent = &parent.get()?.comm;
            let config = config::read(config, parent.config)?;
            Ok(vec![NewComm { gpu: parent.gpu.clone(), config, kind: kind(parent)? }])
        })
    }
}

fn args(id: NcclUniqueId, rank: c_int, ranks: c_int) -> Result<InitArgs> {
    InitArgs::new(UniqueId::from_bytes(id.0), 0, rank as u32, ranks as u32)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rcxCommInitWorld(handle: *mut Handle) -> c_int {
    // SAFETY: `handle` is an output parameter, so it is null or writable.
    super::status::report(|| unsafe { join(handle, std::ptr::null(), world) })
}

export! {
    fn ncclGetUniqueId(id: *mut NcclUniqueId) {
        require(id)?;
        // SAFETY: `id` is an output parameter, so it is writable.
        unsafe { store(id, NcclUniqueId(*UniqueId::new()?.as_bytes())) }
    }

    fn ncclCommInitRank(handle: *mut Handle, ranks: c_int, id: NcclUniqueId, rank: c_int) {
        // SAFETY: `handle` is an output parameter, so it is null or writable.
        unsafe { join(handle, std::ptr::null(), || args(id, rank, ranks)) }
    }

    fn ncclCommInitRankConfig(
        handle: *mut Handle, ranks: c_int, id: NcclUniqueId, rank: c_int, config: *const NcclConfig,
    ) {
        // SAFETY: `handle` is null or writable, and NCCL's API requires a valid config or null.
        unsafe { join(handle, config, || args(id, rank, ranks)) }
    }

    fn ncclCommInitRankScalable(
        handle: *mut Handle, ranks: c_int, rank: c_int, id_count: c_int, ids: *const NcclUniqueId,
        config: *const NcclConfig,
    ) {
        // SAFETY: `handle` is null or writable, and NCCL's API requires `id_count` IDs and a valid
        // config or null.
        unsafe {
            join(handle, config, || {
                let Some((first, unused)) = array(ids, id_count.max(0) as usize)?.split_first() else {
                    return Err(Error::argument("ncclCommInitRankScalable needs at least one ID"));
                };
                // One rendezvous serves all ranks, so the others are closed.
                unused.iter().for_each(|id| UniqueId::from_bytes(id.0).close_if_made_here());
                args(*first, rank, ranks)
            })
        }
    }

    fn ncclCommInitAll(handles: *mut Handle, ranks: c_int, devices: *const c_int) {
        let new_comms = || {
            // SAFETY: a null config is never dereferenced.
            let config = unsafe { config::read(std::ptr::null(), Config::default()) }?;
            let id = UniqueId::new()?;
            let new_comm = |rank: c_int| {
                let kind = InitKind::Given(args(NcclUniqueId(*id.as_bytes()), rank, ranks)?);
                // SAFETY: a list of devices has `ranks` elements, and `rank` is less than that.
                let device = if devices.is_null() { rank } else { unsafe { *devices.add(rank as usize) } };
                Ok(NewComm { gpu: Gpu::with_ordinal(device)?, config, kind })
            };
            (0..ranks.max(1)).map(new_comm).collect::<Result<_>>().inspect_err(|_| id.close_if_made_here())
        };
        // SAFETY: NCCL's API requires `handles` to have an element for each rank.
        unsafe { make(Some(handles), new_comms) }
    }

    fn ncclCommSplit(
        parent: Handle, color: c_int, key: c_int, handle: *mut Handle, config: *const NcclConfig,
    ) {
        let color = (color != NO_COLOR).then_some(color);
        // SAFETY: `handle` is null or writable, and NCCL's API requires a valid config or null.
        unsafe {
            store(handle, Handle::NULL)?;
            derive(parent, color.map(|_| handle), config, |parent| InitKind::split(parent, color, key))
        }
    }

    fn ncclCommShrink(
        parent: Handle, excluded: *const u32, excluded_count: c_int, handle: *mut Handle,
        config: *const NcclConfig, flags: c_int,
    ) {
        // SAFETY: `handle` is null or writable, and NCCL's API requires `excluded_count` ranks and
        // a valid config or null.
        unsafe {
            derive(parent, Some(handle), config, |parent| {
                let kind = InitKind::shrink(parent, array(excluded, excluded_count.max(0) as usize)?)?;
                if flags & SHRINK_ABORT != 0 {
                    parent.abort();
                }
                Ok(kind)
            })
        }
    }

    fn ncclCommFinalize(handle: Handle) {
        if handle == Handle::NULL {
            return Ok(true);
        }
        let _range = Range::new(|| "finalize");
        let work = handle.get().and_then(|entry| {
            entry.comm.place().map(|_| vec![GroupOp::Finalize(Arc::clone(&entry.comm))])
        });
        // SAFETY: a finalize uses no buffers.
        unsafe { groups::submit(work) }
    }

    fn ncclCommDestroy(handle: Handle) {
        if handle == Handle::NULL {
            return Ok(());
        }
        let _range = Range::new(|| "destroy");
        handle.get()?.comm.check_idle()?;
        handle.remove()?.comm.close()
    }

    fn ncclCommAbort(handle: Handle) {
        let _range = Range::new(|| "abort");
        if handle == Handle::NULL {
            return Ok(());
        }
        let comm = Arc::clone(&handle.remove()?.comm);
        // Freeing one communicator's memory may wait for another's kernels. So a group first stops
        // the kernels of all that it aborts.
        comm.interrupt();
        groups::abort(comm);
        Ok(())
    }

    fn ncclCommRevoke(handle: Handle, _flags: c_int) {
        handle.get().map(|entry| entry.comm.abort())
    }

    fn ncclCommCount(handle: Handle, ranks: *mut c_int) {
        // SAFETY: `ranks` is an output parameter, so it is null or writable.
        unsafe { store(ranks, handle.get()?.comm.place()?.1 as c_int) }
    }

    fn ncclCommUserRank(handle: Handle, rank: *mut c_int) {
        // SAFETY: `rank` is an output parameter, so it is null or writable.
        unsafe { store(rank, handle.get()?.comm.place()?.0 as c_int) }
    }

    fn ncclCommCuDevice(handle: Handle, device: *mut c_int) {
        // SAFETY: `device` is an output parameter, so it is null or writable.
        unsafe { store(device, handle.get()?.comm.gpu.as_ref().map_or(-1, Gpu::ordinal)) }
    }
}
