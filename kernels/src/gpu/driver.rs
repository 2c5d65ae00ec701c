//! The vendor's driver as one table of functions, so that one binary starts on every machine.
//!
//! The signatures and constants are CUDA's. [`super::hip`] fills the same table for AMD's GPUs.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use libloading::os::unix::Library;

use super::{IpcHandle, hip, vmm};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot load the GPU driver: {0}; install NVIDIA's driver or ROCm, or use host memory")]
    NoDriver(String),
    /// `attempt` completes "cannot …".
    #[error("cannot {attempt}: {cause} ({} error {code})", vendor.interface())]
    Refused { attempt: String, cause: String, vendor: Vendor, code: i32 },
    #[error("rcx has no kernel for the {architecture} GPU, only for {supported}")]
    NoKernel { architecture: String, supported: String },
    #[error("the memory is on another vendor's GPU")]
    OtherVendor,
    #[error("the GPU was reset or its context destroyed; end its communicators before that")]
    WasReset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

impl Vendor {
    fn interface(self) -> &'static str {
        match self {
            Self::Nvidia => "CUDA",
            Self::Amd => "HIP",
        }
    }
}

/// A context, stream, event, module or function.
pub(super) type Handle = *mut c_void;
pub(super) type Status = c_int;

// The constants that the table's functions take, with their values from cuda.h.
pub(super) const SUCCESS: Status = 0;
pub(super) const NOT_READY: Status = 600;
pub(super) const PEER_ACCESS_ALREADY_ENABLED: Status = 704;
pub(super) const WARP_SIZE: c_int = 10;
pub(super) const MULTIPROCESSOR_COUNT: c_int = 16;
pub(super) const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub(super) const RDMA_SUPPORTED: c_int = 116;
pub(super) const DMA_BUF_SUPPORTED: c_int = 124;
pub(super) const MPS_ENABLED: c_int = 133;
pub(super) const MAX_THREADS_PER_BLOCK: c_int = 0;
pub(super) const POINTER_MEMORY_TYPE: c_int = 2;
pub(super) const HOST_MEMORY: c_uint = 1;
pub(super) const DEVICE_MEMORY: c_uint = 2;
pub(super) const POINTER_IS_MANAGED: c_int = 8;
pub(super) const POINTER_BUFFER_ID: c_int = 7;
pub(super) const POINTER_CAN_EXPORT: c_int = 10;
pub(super) const POINTER_RANGE_START: c_int = 11;
pub(super) const POINTER_RANGE_SIZE: c_int = 12;
pub(super) const DMA_BUF_HANDLE: c_int = 1;
pub(super) const WAIT_UNTIL_AT_LEAST: c_uint = 0;
pub(super) const ATTACH_GLOBAL: c_uint = 1;
pub(super) const PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub(super) const LAZY_PEER_ACCESS: c_uint = 1;
pub(super) const NON_BLOCKING: c_uint = 1;
pub(super) const DISABLE_TIMING: c_uint = 2;
pub(super) const EXTERNAL: c_uint = 1;
pub(super) const CAPTURE_ACTIVE: c_int = 1;
pub(super) const CAPTURE_RELAXED: c_int = 2;
pub(super) const LAUNCH_BUFFER: usize = 1;
pub(super) const LAUNCH_BUFFER_SIZE: usize = 2;
pub(super) const LAUNCH_END: usize = 0;
pub(super) const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
pub(super) const MEM_SYNC_DOMAIN: c_int = 10;
pub(super) const REMOTE_DOMAIN: u64 = 1;

/// `CUlaunchConfig`
#[repr(C)]
pub(super) struct Launch {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`
#[repr(C)]
pub(super) struct LaunchAttribute {
    pub id: c_int,
    pub value: [u64; 8],
}

macro_rules! functions {
    ($($field:ident = $cuda:literal($($argument:ty),*);)*) => {
        #[derive(Debug)]
        pub(super) struct Driver {
            pub vendor: Vendor,
            /// `None` for HIP, where virtual memory management cannot allocate uncached memory.
            pub vmm: Option<vmm::Functions>,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Driver {
            /// Fills the table from libcuda, which is never unloaded.
            pub fn cuda(library: Library) -> std::result::Result<Self, libloading::Error> {
                let vmm = Some(vmm::Functions::find(&library)?);
                // SAFETY: each type below is that of the named function in cuda.h.
                let driver = unsafe {
                    Self { vendor: Vendor::Nvidia, vmm, $($field: *library.get($cuda.as_bytes())?,)* }
                };
                std::mem::forget(library);
                Ok(driver)
            }
        }
    };
}

functions! {
    init = "cuInit"(c_uint);
    error_text = "cuGetErrorString"(Status, *mut *const c_char);

    device_count = "cuDeviceGetCount"(*mut c_int);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, c_int, c_int);
    device_bus_id = "cuDeviceGetPCIBusId"(*mut c_char, c_int, c_int);
    device_uuid = "cuDeviceGetUuid_v2"(*mut [u8; 16], c_int);

    retain_context = "cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
    current_context = "cuCtxGetCurrent"(*mut Handle);
    set_context = "cuCtxSetCurrent"(Handle);
    context_id = "cuCtxGetId"(Handle, *mut u64);
    context_device = "cuCtxGetDevice"(*mut c_int);
    enable_peer_access = "cuCtxEnablePeerAccess"(Handle, c_uint);

    allocate = "cuMemAlloc_v2"(*mut *mut u8, usize);
    allocate_coherent = "cuMemAlloc_v2"(*mut *mut u8, usize);
    allocate_managed = "cuMemAllocManaged"(*mut *mut u8, usize, c_uint);
    allocate_pinned = "cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    free = "cuMemFree_v2"(*mut u8);
    free_pinned = "cuMemFreeHost"(*mut u8);
    pin = "cuMemHostRegister_v2"(*mut u8, usize, c_uint);
    unpin = "cuMemHostUnregister"(*mut u8);
    pinned_address = "cuMemHostGetDevicePointer_v2"(*mut *mut u8, *mut u8, c_uint);
    copy = "cuMemcpyAsync"(*mut u8, *const u8, usize, Handle);
    fill = "cuMemsetD8Async"(*mut u8, u8, usize, Handle);
    pointer_attributes = "cuPointerGetAttributes"(c_uint, *const c_int, *const *mut c_void, usize);
    export = "cuIpcGetMemHandle"(*mut IpcHandle, usize);
    import = "cuIpcOpenMemHandle_v2"(*mut *mut u8, IpcHandle, c_uint);
    close_import = "cuIpcCloseMemHandle"(*mut u8);
    export_range = "cuMemGetHandleForAddressRange"(*mut c_int, usize, usize, c_int, u64);

    create_stream = "cuStreamCreate"(*mut Handle, c_uint);
    destroy_stream = "cuStreamDestroy_v2"(Handle);
    stream_id = "cuStreamGetId"(Handle, *mut u64);
    synchronize_stream = "cuStreamSynchronize"(Handle);
    wait_for_event = "cuStreamWaitEvent"(Handle, Handle, c_uint);
    wait_value = "cuStreamWaitValue64_v2"(Handle, *const u64, u64, c_uint);
    write_value = "cuStreamWriteValue64_v2"(Handle, *mut u64, u64, c_uint);
    capture_info = "cuStreamGetCaptureInfo_v2"(Handle, *mut c_int, *mut u64, Handle, Handle, Handle);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut c_int);

    create_event = "cuEventCreate"(*mut Handle, c_uint);
    destroy_event = "cuEventDestroy_v2"(Handle);
    record_event = "cuEventRecordWithFlags"(Handle, Handle, c_uint);
    query_event = "cuEventQuery"(Handle);

    load_module = "cuModuleLoadData"(*mut Handle, *const u8);
    module_function = "cuModuleGetFunction"(*mut Handle, Handle, *const c_char);
    function_attribute = "cuFuncGetAttribute"(*mut c_int, c_int, Handle);
    occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"(*mut c_int, Handle, c_int, usize);
    launch = "cuLaunchKernelEx"(*const Launch, Handle, Handle, *const usize);
}

impl Driver {
    /// Turns a status into a result. `attempt` completes the error's "cannot …".
    pub fn check(&self, attempt: &str, code: Status) -> Result<()> {
        if code == SUCCESS {
            return Ok(());
        }
        if self.vendor == Vendor::Amd {
            hip::forget(code);
        }
        let mut text = ptr::null();
        // SAFETY: the driver leaves `text` null, or points it to a C string that it never frees.
        let text = unsafe {
            (self.error_text)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let cause = text.to_string_lossy().into();
        Err(Error::Refused { attempt: attempt.into(), cause, vendor: self.vendor, code })
    }

    /// Calls a function that returns its result through a pointer.
    pub fn get<T: Default>(&self, attempt: &str, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
        let mut value = T::default();
        self.check(attempt, call(&mut value)).map(|()| value)
    }
}
