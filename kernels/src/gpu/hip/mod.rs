//! AMD GPUs: fills the [`Driver`] table from HIP 6 or 7.
//!
//! Most of HIP's functions fit the table as they are. The others have an adapter, which has the
//! signature, behaviour and safety contract of the corresponding CUDA function.

mod api;
mod devices;
mod memory;
mod streams;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::os::unix::Library;

pub(super) use api::HIP_LAUNCH_PARAM_END as LAUNCH_END;
pub(super) use devices::architecture;
pub(super) use memory::has_dma_buf;

use super::driver::{Driver, Handle, Launch, SUCCESS, Status, Vendor};
use api::Api;

/// Some PyTorch wheels carry the library under the last name.
pub(super) const LIBRARIES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// The library is never unloaded.
static LOADED: OnceLock<(Api, Library)> = OnceLock::new();

/// Returns the paths at which ROCm installs the library, which the loader often does not search.
pub(super) fn installed_libraries() -> [PathBuf; 3] {
    let root = PathBuf::from(env::var_os("ROCM_PATH").unwrap_or_else(|| "/opt/rocm".into()));
    LIBRARIES.map(|name| root.join("lib").join(name))
}

/// Fills the driver table from HIP. The error says what is wrong with the library.
pub(super) fn driver(library: Library) -> Result<Driver, String> {
    let found =
        Api::find(&library).map_err(|error| format!("HIP is older than version 6 ({error})"))?;
    let mut version: c_int = 0;
    // SAFETY: the call writes only the local `version`.
    let status = unsafe { (found.hipRuntimeGetVersion)(&mut version) };
    let major = version / 10_000_000;
    // Without a GPU some versions refuse to answer, and `init` will say why.
    if status == SUCCESS && !(6..=7).contains(&major) {
        return Err(format!("HIP has version {major}, and rcx knows only 6 and 7"));
    }
    let (hip, _) = LOADED.get_or_init(|| (found, library));
    Ok(Driver {
        vendor: Vendor::Amd,
        vmm: None,
        init: devices::init,
        error_text: hip.hipDrvGetErrorString,

        device_count: hip.hipGetDeviceCount,
        device_attribute: devices::attribute,
        device_bus_id: hip.hipDeviceGetPCIBusId,
        device_uuid: devices::uuid,

        retain_context: devices::retain_context,
        current_context: devices::current_context,
        set_context: devices::set_context,
        context_id: devices::context_id,
        context_device: hip.hipGetDevice,
        enable_peer_access: devices::enable_peer_access,

        allocate: hip.hipMalloc,
        allocate_coherent: memory::allocate_coherent,
        allocate_managed: hip.hipMallocManaged,
        allocate_pinned: memory::allocate_pinned,
        free: hip.hipFree,
        free_pinned: hip.hipHostFree,
        pin: hip.hipHostRegister,
        unpin: hip.hipHostUnregister,
        pinned_address: hip.hipHostGetDevicePointer,
        copy: memory::copy,
        fill: hip.hipMemsetD8Async,
        pointer_attributes: memory::pointer_attributes,
        export: hip.hipIpcGetMemHandle,
        import: hip.hipIpcOpenMemHandle,
        close_import: hip.hipIpcCloseMemHandle,
        export_range: memory::export_range,

        create_stream: hip.hipStreamCreateWithFlags,
        destroy_stream: hip.hipStreamDestroy,
        stream_id: streams::id,
        synchronize_stream: hip.hipStreamSynchronize,
        wait_for_event: streams::wait_for_event,
        wait_value: streams::wait_value,
        write_value: streams::write_value,
        capture_info: hip.hipStreamGetCaptureInfo_v2,
        exchange_capture_mode: hip.hipThreadExchangeStreamCaptureMode,

        create_event: streams::create_event,
        destroy_event: streams::destroy_event,
        record_event: streams::record_event,
        query_event: streams::query_event,

        load_module: hip.hipModuleLoadData,
        module_function: hip.hipModuleGetFunction,
        function_attribute: hip.hipFuncGetAttribute,
        occupancy: hip.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor,
        launch,
    })
}

/// Adapts `cuLaunchKernelEx`. HIP has no launch attributes, so they are ignored.
unsafe extern "C" fn launch(
    launch: *const Launch,
    function: Handle,
    arguments: Handle,
    extra: *const usize,
) -> Status {
    // SAFETY: as for `cuLaunchKernelEx`, `launch` and the argument lists are readable during this
    // call, the function is loaded, and the stream is alive.
    unsafe {
        let Launch { blocks: [a, b, c], threads: [x, y, z], shared_bytes, stream, .. } = *launch;
        let launch = hip().hipModuleLaunchKernel;
        launch(function, a, b, c, x, y, z, shared_bytes, stream, arguments, extra)
    }
}

fn hip() -> &'static Api {
    &LOADED.get().expect("adapters are reached only through a filled table").0
}

/// Clears HIP's per-thread last error after a failure. The program shares it, and would take a
/// failure that rcx has handled for one of its own.
pub(super) fn forget(status: Status) -> Status {
    if status != SUCCESS {
        // SAFETY: the call takes no arguments, and only resets this thread's last error.
        unsafe { (hip().hipGetLastError)() };
    }
    status
}
