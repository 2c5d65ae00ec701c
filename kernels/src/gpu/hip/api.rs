//! The part of HIP's API that rcx uses, under HIP's names. Tests compare it with HIP's headers.

#![allow(non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::os::unix::Library;

use crate::gpu::IpcHandle;
use crate::gpu::driver::{Handle, Status};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i64)] = &[$((stringify!($name), $name as i64)),*];
    };
}

constants! {
    hipErrorInvalidValue: Status = 1;
    hipErrorInvalidHandle: Status = 400;
    hipErrorNotSupported: Status = 801;
    hipErrorStreamCaptureUnsupported: Status = 900;
    hipErrorStreamCaptureIsolation: Status = 905;
    hipDeviceAttributeMultiprocessorCount: c_int = 63;
    hipDeviceAttributeWarpSize: c_int = 87;
    hipDeviceMallocFinegrained: c_uint = 1;
    hipDeviceMallocUncached: c_uint = 3;
    hipHostMallocCoherent: c_uint = 0x4000_0000;
    hipMemcpyDefault: c_int = 4;
    hipEventDefault: c_uint = 0;
    hipStreamAddCaptureDependencies: c_uint = 0;
    hipStreamSetCaptureDependencies: c_uint = 1;
    HIP_LAUNCH_PARAM_END: usize = 3;
}

/// `hipDeviceProp_tR0600`. The suffix promises that its layout stays as in HIP 6.0.
#[repr(C, align(8))]
pub struct Properties {
    before: [u8; 1160],
    pub gcnArchName: [u8; 256],
    after: [u8; 56],
}

impl Default for Properties {
    fn default() -> Self {
        Self { before: [0; _], gcnArchName: [0; _], after: [0; _] }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[derive(Debug)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Api {
            /// The functions are valid while the library stays loaded.
            pub fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type below is that of the named function in hip_runtime_api.h.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }

            #[cfg(test)]
            pub fn signatures() -> Vec<(&'static str, Vec<super::tests::Shape>)> {
                use super::tests::Argument;
                vec![$((stringify!($name), vec![$(<$argument>::SHAPE),*])),*]
            }
        }
    };
}

functions! {
    hipInit(c_uint);
    hipRuntimeGetVersion(*mut c_int);
    hipDrvGetErrorString(Status, *mut *const c_char);
    hipGetLastError();

    hipGetDeviceCount(*mut c_int);
    hipGetDevice(*mut c_int);
    hipSetDevice(c_int);
    hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    hipDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    hipDeviceGetUuid(*mut [u8; 16], c_int);
    hipGetDevicePropertiesR0600(*mut Properties, c_int);
    hipDeviceEnablePeerAccess(c_int, c_uint);

    hipMalloc(*mut *mut u8, usize);
    hipExtMallocWithFlags(*mut *mut u8, usize, c_uint);
    hipMallocManaged(*mut *mut u8, usize, c_uint);
    hipHostMalloc(*mut *mut u8, usize, c_uint);
    hipFree(*mut u8);
    hipHostFree(*mut u8);
    hipHostRegister(*mut u8, usize, c_uint);
    hipHostUnregister(*mut u8);
    hipHostGetDevicePointer(*mut *mut u8, *mut u8, c_uint);
    hipMemcpyAsync(*mut u8, *const u8, usize, c_int, Handle);
    hipMemsetD8Async(*mut u8, u8, usize, Handle);
    hipDrvPointerGetAttributes(c_uint, *const c_int, *const *mut c_void, usize);
    hipMemGetAddressRange(*mut usize, *mut usize, usize);
    hipIpcGetMemHandle(*mut IpcHandle, usize);
    hipIpcOpenMemHandle(*mut *mut u8, IpcHandle, c_uint);
    hipIpcCloseMemHandle(*mut u8);

    hipStreamCreateWithFlags(*mut Handle, c_uint);
    hipStreamDestroy(Handle);
    hipStreamSynchronize(Handle);
    hipStreamWaitEvent(Handle, Handle, c_uint);
    hipStreamWaitValue64(Handle, *const u64, u64, c_uint, u64);
    hipStreamWriteValue64(Handle, *mut u64, u64, c_uint);
    hipStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, Handle, Handle, Handle);
    hipStreamUpdateCaptureDependencies(Handle, *mut Handle, usize, c_uint);
    hipThreadExchangeStreamCaptureMode(*mut c_int);
    hipGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
    hipGraphAddEventWaitNode(*mut Handle, Handle, *const Handle, usize, Handle);

    hipEventCreateWithFlags(*mut Handle, c_uint);
    hipEventDestroy(Handle);
    hipEventRecord(Handle, Handle);
    hipEventElapsedTime(*mut f32, Handle, Handle);

    hipModuleLoadData(*mut Handle, *const u8);
    hipModuleGetFunction(*mut Handle, Handle, *const c_char);
    hipFuncGetAttribute(*mut c_int, c_int, Handle);
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, Handle, c_int, usize);
    hipModuleLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, Handle, *const usize
    );
}
