//! Decides whether the library that has loaded the plug-in may be asked for kernel events.
//!
//! Before 2.31, NCCL polls for them in its proxy. That can hang `ncclCommDestroy` after grouped
//! broadcasts, and crashes if /dev/shm is full.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc;
use rcx_runtime::raw::{log, settings};

/// 2.31.0, as `ncclGetVersion` gives it.
const FIRST_SAFE: c_int = 23100;
const SETTING: &str = "RCX_NCCL_KERNEL_EVENTS";

/// `logger` is the address of the library's logging function.
pub(super) fn allows_kernel_events(logger: usize) -> bool {
    // NCCL then announces an eager call before an earlier replay on some ranks, and after it on
    // others.
    if settings::text(&["NCCL_GRAPH_MIXING_SUPPORT"]).is_some_and(|it| it != "1") {
        return false;
    }
    match settings::text(&[SETTING]).as_deref() {
        None => nccl_version(logger).is_some_and(|it| it >= FIRST_SAFE),
        Some("1") => true,
        Some("0") => false,
        Some(other) => {
            log::warn_once(format_args!(
                "{SETTING} is {other:?}, which counts as 0; set it to 0 or 1"
            ));
            false
        }
    }
}

/// The version of the NCCL that holds this address. RCCL has none, although it reports one, and
/// neither has a copy that hides its symbols inside another binary.
fn nccl_version(address: usize) -> Option<c_int> {
    let binary = binary_at(address)?;
    // SAFETY: the name is terminated, and lives as long as the library that is calling.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(binary.dli_fname) }.to_bytes()));
    // SAFETY: with this flag nothing is loaded, so no initializer runs.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
    // SAFETY: the symbol is not used. The search includes the library's dependencies.
    let uses_hip = unsafe { library.get::<*const c_void>(b"hipMalloc\0") }.is_ok();
    if uses_hip || path.file_name()?.as_bytes().starts_with(b"librccl") {
        return None;
    }
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
    // SAFETY: nccl.h declares the function with this type.
    let get_version = *unsafe { library.get::<GetVersion>(b"ncclGetVersion\0") }.ok()?;
    let is_its_own = binary_at(get_version as usize)?.dli_fbase == binary.dli_fbase;
    let mut version = 0;
    // SAFETY: the function only stores a constant, so it may be called during an init.
    (is_its_own && unsafe { get_version(&raw mut version) } == 0).then_some(version)
}

fn binary_at(address: usize) -> Option<libc::Dl_info> {
    // SAFETY: the struct holds only pointers, for which zeros are valid.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: the address is only compared, and `info` outlives the call.
    let is_found = unsafe { libc::dladdr(address as *const c_void, &raw mut info) } != 0;
    (is_found && !info.dli_fname.is_null()).then_some(info)
}
