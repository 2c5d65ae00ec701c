//! Compares [`api`] with HIP 7's headers, with hip-sys's bindings of HIP 5.4, and with the real
//! library of HIP 6.

use std::ffi::{c_int, c_void};
use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use hip_sys::hiprt as sys;
use libloading::os::unix::Library;

use super::api::{self, Api, Properties};
use crate::gpu::{Error, IpcHandle, Vendor, driver};

/// An argument's size, and that of what it points to where rcx reads or writes that.
#[derive(Clone, Copy)]
pub struct Shape(usize, Option<usize>);

pub trait Argument: Sized {
    const SHAPE: Shape = Shape(size_of::<Self>(), None);
}

impl Argument for u8 {}
impl Argument for i32 {}
impl Argument for u32 {}
impl Argument for u64 {}
impl Argument for usize {}
impl Argument for IpcHandle {}

impl<T> Argument for *mut T {
    // Bytes and `c_void` stand for anything.
    const SHAPE: Shape = Shape(8, if size_of::<T>() > 1 { Some(size_of::<T>()) } else { None });
}

impl<T> Argument for *const T {
    const SHAPE: Shape = <*mut T>::SHAPE;
}

/// The numbers of CUDA's that reach HIP, or come from it, untranslated.
const SHARED: &[(&str, i64)] = &[
    ("hipSuccess", driver::SUCCESS as _),
    ("hipErrorNotReady", driver::NOT_READY as _),
    ("hipErrorPeerAccessAlreadyEnabled", driver::PEER_ACCESS_ALREADY_ENABLED as _),
    ("HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", driver::MAX_THREADS_PER_BLOCK as _),
    ("HIP_POINTER_ATTRIBUTE_MEMORY_TYPE", driver::POINTER_MEMORY_TYPE as _),
    ("HIP_POINTER_ATTRIBUTE_IS_MANAGED", driver::POINTER_IS_MANAGED as _),
    ("HIP_POINTER_ATTRIBUTE_BUFFER_ID", driver::POINTER_BUFFER_ID as _),
    ("HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR", driver::POINTER_RANGE_START as _),
    ("hipMemoryTypeHost", driver::HOST_MEMORY as _),
    ("hipMemoryTypeDevice", driver::DEVICE_MEMORY as _),
    ("hipStreamWaitValueGte", driver::WAIT_UNTIL_AT_LEAST as _),
    ("hipMemAttachGlobal", driver::ATTACH_GLOBAL as _),
    ("hipHostMallocPortable | hipHostMallocMapped", driver::PORTABLE_AND_MAPPED as _),
    ("hipHostRegisterPortable | hipHostRegisterMapped", driver::PORTABLE_AND_MAPPED as _),
    ("hipIpcMemLazyEnablePeerAccess", driver::LAZY_PEER_ACCESS as _),
    ("hipStreamNonBlocking", driver::NON_BLOCKING as _),
    ("hipStreamCaptureStatusActive", driver::CAPTURE_ACTIVE as _),
    ("hipStreamCaptureModeRelaxed", driver::CAPTURE_RELAXED as _),
    ("HIP_LAUNCH_PARAM_BUFFER_POINTER", driver::LAUNCH_BUFFER as _),
    ("HIP_LAUNCH_PARAM_BUFFER_SIZE", driver::LAUNCH_BUFFER_SIZE as _),
    ("sizeof(hipDeviceProp_tR0600)", size_of::<Properties>() as _),
    ("alignof(hipDeviceProp_tR0600)", align_of::<Properties>() as _),
    ("offsetof(hipDeviceProp_tR0600, gcnArchName)", offset_of!(Properties, gcnArchName) as _),
];

const PRELUDE: &str = r#"
#include <hip/hip_runtime_api.h>
#include <cstddef>
#include <cstdio>
#include <tuple>
template <class... A> std::tuple<A...> arguments(hipError_t (*)(A...));
template <class T> constexpr bool reaches(size_t bytes, T*) { return sizeof(T) == bytes; }
constexpr bool reaches(size_t, void*) { return true; }
#define COUNT(f) std::tuple_size_v<decltype(arguments(f))>
#define TYPE(f, i) std::tuple_element_t<i, decltype(arguments(f))>
#define SAME(a, b) if (long(a) != long(b)) printf("%s is %ld, not %s\n", #a, long(a), #b);
int main() {
"#;

fn installed_hip() -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/gpu/install-hip");
    output_of(&mut Command::new(script)).trim_end().into()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_signature_number_and_layout_is_that_of_the_headers() {
    let mut source = PRELUDE.to_owned();
    for (expression, value) in api::CONSTANTS.iter().chain(SHARED) {
        writeln!(source, "SAME({expression}, {value})").unwrap();
    }
    for (name, shapes) in Api::signatures() {
        writeln!(source, "SAME(COUNT({name}), {})", shapes.len()).unwrap();
        for (index, Shape(bytes, target)) in shapes.into_iter().enumerate() {
            writeln!(source, "SAME(sizeof(TYPE({name}, {index})), {bytes})").unwrap();
            if let Some(bytes) = target {
                writeln!(source, "SAME(reaches({bytes}, TYPE({name}, {index})()), true)").unwrap();
            }
        }
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("check.cc"), source + "}").unwrap();
    let flags = ["-std=c++17", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"];
    let mut compiler = Command::new("c++");
    compiler.current_dir(&folder).args(flags).arg("-isystem").arg(installed_hip().join("include"));
    output_of(compiler.args(["check.cc", "-o", "check"]));
    assert_eq!(output_of(&mut Command::new(folder.path().join("check"))), "");
}

/// The sizes of the arguments of hip-sys's functions. As constants, they need no library to link.
macro_rules! sizes_in_hip_sys {
    ($(($($argument:ident)*): $($name:ident)*;)*) => {
        [$({
            const fn sizes<$($argument),*>(
                _: unsafe extern "C" fn($($argument),*) -> sys::hipError_t,
            ) -> &'static [usize] {
                const { &[$(size_of::<$argument>()),*] }
            }
            vec![$((stringify!($name), const { sizes(sys::$name) })),*]
        }),*].concat()
    };
}

#[test]
fn what_has_not_changed_since_hip_5_agrees_with_hip_sys() {
    let theirs = sizes_in_hip_sys! {
        (): hipGetLastError;
        (A): hipInit hipRuntimeGetVersion hipGetDeviceCount hipGetDevice hipSetDevice hipFree
            hipHostFree hipHostUnregister hipIpcCloseMemHandle hipStreamDestroy
            hipStreamSynchronize hipThreadExchangeStreamCaptureMode hipEventDestroy;
        (A B): hipDrvGetErrorString hipDeviceGetUuid hipDeviceEnablePeerAccess hipMalloc
            hipIpcGetMemHandle hipStreamCreateWithFlags hipEventCreateWithFlags hipEventRecord
            hipModuleLoadData;
        (A B C): hipDeviceGetAttribute hipDeviceGetPCIBusId hipExtMallocWithFlags hipMallocManaged
            hipHostMalloc hipHostRegister hipHostGetDevicePointer hipMemGetAddressRange
            hipIpcOpenMemHandle hipStreamWaitEvent hipEventElapsedTime hipModuleGetFunction
            hipFuncGetAttribute;
        (A B C D): hipMemsetD8Async hipDrvPointerGetAttributes hipStreamWriteValue64
            hipStreamUpdateCaptureDependencies hipModuleOccupancyMaxActiveBlocksPerMultiprocessor;
        (A B C D E): hipMemcpyAsync hipStreamWaitValue64 hipGraphAddEventRecordNode
            hipGraphAddEventWaitNode;
        (A B C D E F): hipStreamGetCaptureInfo_v2;
        (A B C D E F G H I J K): hipModuleLaunchKernel;
    };
    let ours = Api::signatures();
    for (name, sizes) in theirs {
        let (_, shapes) = ours.iter().find(|(it, _)| *it == name).expect(name);
        assert_eq!(shapes.iter().map(|it| it.0).collect::<Vec<_>>(), sizes, "{name}");
    }

    use sys::{hipDeviceAttribute_t as Attribute, hipError_t as Code};
    let unchanged = [
        (driver::NOT_READY, Code::hipErrorNotReady as c_int),
        (driver::PEER_ACCESS_ALREADY_ENABLED, Code::hipErrorPeerAccessAlreadyEnabled as _),
        (api::hipErrorInvalidValue, Code::hipErrorInvalidValue as _),
        (api::hipErrorInvalidHandle, Code::hipErrorInvalidHandle as _),
        (api::hipErrorStreamCaptureIsolation, Code::hipErrorStreamCaptureIsolation as _),
        (api::hipErrorStreamCaptureUnsupported, Code::hipErrorStreamCaptureUnsupported as _),
        (api::hipDeviceAttributeWarpSize, Attribute::hipDeviceAttributeWarpSize as _),
        (
            api::hipDeviceAttributeMultiprocessorCount,
            Attribute::hipDeviceAttributeMultiprocessorCount as _,
        ),
        (api::hipMemcpyDefault, sys::hipMemcpyKind::hipMemcpyDefault as _),
        (api::hipDeviceMallocFinegrained as _, sys::hipDeviceMallocFinegrained as _),
        (api::hipHostMallocCoherent as _, sys::hipHostMallocCoherent as _),
        (driver::NON_BLOCKING as _, sys::hipStreamNonBlocking as _),
    ];
    for (index, (ours, theirs)) in unchanged.into_iter().enumerate() {
        assert_eq!(ours, theirs, "pair {index}");
    }
}

#[test]
fn the_real_library_has_every_function_and_explains_itself() {
    // SAFETY: HIP's initialisers are sound to run in any program.
    let library = unsafe { Library::new(installed_hip().join("6/lib/libamdhip64.so.6")) };
    let driver = super::driver(library.unwrap()).unwrap();
    let mut context: *mut c_void = std::ptr::null_mut();
    // SAFETY: the call writes only the local `context`, and HIP rejects an invalid ordinal.
    let status = unsafe { (driver.retain_context)(&mut context, 1000) };
    let Err(Error::Refused { cause, vendor: Vendor::Amd, .. }) = driver.check("open it", status)
    else {
        panic!("GPU 1000 opened");
    };
    assert!(cause.contains("device"), "{cause}");
}
