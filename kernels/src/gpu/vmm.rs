//! Device memory from CUDA's virtual memory management.
//!
//! Every process that maps it holds a reference, so its owner may free it, or die, while a peer's
//! kernel still writes to it. With a legacy IPC handle that is undefined.

use std::ffi::{c_int, c_uint};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libloading::os::unix::Library;

use super::driver::Status;
use super::{Gpu, Result};

// These numbers are those of cuda.h.
const VMM_SUPPORTED: c_int = 102;
const FILE_HANDLES_SUPPORTED: c_int = 103;
const PINNED_ALLOCATION: c_int = 1;
const FILE_HANDLE: c_int = 1;
const DEVICE_LOCATION: c_int = 1;
const READ_WRITE: c_int = 3;

/// `CUmemAllocationProp`
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    unused: [u64; 2],
}

/// `CUmemAccessDesc`
#[repr(C)]
struct Access {
    location: [c_int; 2],
    flags: c_int,
}

#[derive(Debug)]
pub(super) struct Functions {
    granularity: unsafe extern "C" fn(*mut usize, *const Properties, c_uint) -> Status,
    create: unsafe extern "C" fn(*mut u64, usize, *const Properties, u64) -> Status,
    release: unsafe extern "C" fn(u64) -> Status,
    export: unsafe extern "C" fn(*mut c_int, u64, c_int, u64) -> Status,
    import: unsafe extern "C" fn(*mut u64, usize, c_int) -> Status,
    reserve: unsafe extern "C" fn(*mut usize, usize, usize, usize, u64) -> Status,
    unreserve: unsafe extern "C" fn(usize, usize) -> Status,
    map: unsafe extern "C" fn(usize, usize, usize, u64, u64) -> Status,
    unmap: unsafe extern "C" fn(usize, usize) -> Status,
    set_access: unsafe extern "C" fn(usize, usize, *const Access, usize) -> Status,
}

impl Functions {
    pub fn find(library: &Library) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: each field has the type of the named function in cuda.h.
        unsafe {
            Ok(Self {
                granularity: *library.get(b"cuMemGetAllocationGranularity")?,
                create: *library.get(b"cuMemCreate")?,
                release: *library.get(b"cuMemRelease")?,
                export: *library.get(b"cuMemExportToShareableHandle")?,
                import: *library.get(b"cuMemImportFromShareableHandle")?,
                reserve: *library.get(b"cuMemAddressReserve")?,
                unreserve: *library.get(b"cuMemAddressFree")?,
                map: *library.get(b"cuMemMap")?,
                unmap: *library.get(b"cuMemUnmap")?,
                set_access: *library.get(b"cuMemSetAccess")?,
            })
        }
    }
}

/// An allocation, mapped for one GPU. No kernel may be using it when it is dropped.
#[derive(Debug)]
pub(super) struct Mapping {
    gpu: Gpu,
    functions: &'static Functions,
    handle: u64,
    pub start: usize,
    pub bytes: usize,
}

impl Mapping {
    /// Returns `None` where the GPU cannot share such memory.
    pub fn allocate(gpu: Gpu, bytes: usize) -> Option<Result<Self>> {
        let has = |attribute| gpu.attribute(attribute).is_ok_and(|it| it != 0);
        let functions = gpu.driver.vmm.as_ref();
        let functions = functions.filter(|_| has(VMM_SUPPORTED) && has(FILE_HANDLES_SUPPORTED))?;
        let attempt = format!("allocate {bytes} bytes for GPU {}", gpu.ordinal());
        let properties = Properties {
            kind: PINNED_ALLOCATION,
            handle_types: FILE_HANDLE,
            location: location(gpu),
            unused: [0; 2],
        };
        Some(gpu.despite_capture(|| {
            // SAFETY: the driver only reads the local `properties`, and writes the value at `out`.
            let page: usize =
                gpu.get(&attempt, |out| unsafe { (functions.granularity)(out, &properties, 0) })?;
            let bytes = bytes.next_multiple_of(page);
            // SAFETY: the driver only reads the local `properties`, and writes the value at `out`.
            let handle =
                gpu.get(&attempt, |out| unsafe { (functions.create)(out, bytes, &properties, 0) })?;
            Self { gpu, functions, handle, start: 0, bytes }.map(&attempt)
        }))
    }

    /// Maps a descriptor from [`Self::export`], in this process or another. `bytes` is the whole
    /// allocation's size.
    pub fn import(gpu: Gpu, file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let attempt = "map another rank's GPU memory";
        let functions = gpu.driver.vmm.as_ref().ok_or(super::Error::OtherVendor)?;
        gpu.despite_capture(|| {
            let file = file.as_raw_fd() as usize;
            // SAFETY: `file` is borrowed for the call, and the driver validates it and does not
            // close it. The driver writes only the handle at `out`.
            let handle =
                gpu.get(attempt, |out| unsafe { (functions.import)(out, file, FILE_HANDLE) })?;
            Self { gpu, functions, handle, start: 0, bytes }.map(attempt)
        })
    }

    pub fn export(&self) -> Result<OwnedFd> {
        let file = self.gpu.get("share GPU memory with other ranks", |out| {
            // SAFETY: this value owns the handle, and the driver writes only the descriptor at
            // `out`.
            unsafe { (self.functions.export)(out, self.handle, FILE_HANDLE, 0) }
        })?;
        // SAFETY: the driver has just opened the descriptor, and nothing else owns or closes it.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }

    fn map(mut self, attempt: &str) -> Result<Self> {
        let Self { gpu, functions, handle, bytes, .. } = self;
        // SAFETY: `out` points to a live address, which is all that the driver writes.
        self.start = gpu.get(attempt, |out| unsafe { (functions.reserve)(out, bytes, 0, 0, 0) })?;
        // SAFETY: the range was just reserved, and the handle is this value's.
        gpu.call(attempt, || unsafe { (functions.map)(self.start, bytes, 0, handle, 0) })?;
        let access = Access { location: location(gpu), flags: READ_WRITE };
        // SAFETY: the range was just mapped, and the driver reads only the one local `access`.
        gpu.call(attempt, || unsafe { (functions.set_access)(self.start, bytes, &access, 1) })?;
        Ok(self)
    }
}

fn location(gpu: Gpu) -> [c_int; 2] {
    [DEVICE_LOCATION, gpu.ordinal() as c_int]
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { gpu, functions, handle, start, bytes } = *self;
        // SAFETY: this value owns the handle and the range. The driver refuses to undo a step of
        // `map` that was not reached.
        gpu.release(|| unsafe {
            (functions.unmap)(start, bytes);
            (functions.unreserve)(start, bytes);
            (functions.release)(handle)
        });
    }
}
