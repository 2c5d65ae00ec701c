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
const RDMA_FLAG_SUPPORTED: c_int = 110;
const PINNED_ALLOCATION: c_int = 1;
const FILE_HANDLE: c_int = 1;
const DEVICE_LOCATION: c_int = 1;
const READ_WRITE: c_int = 3;

/// `CUmemAllocationProp`
#[derive(Default)]
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    for_windows: usize,
    compression: u8,
    is_for_rdma: u8,
    unused: [u8; 6],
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
    retain: unsafe extern "C" fn(*mut u64, usize) -> Status,
    properties: unsafe extern "C" fn(*mut Properties, u64) -> Status,
    mapped_range: unsafe extern "C" fn(*mut usize, *mut usize, usize) -> Status,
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
                retain: *library.get(b"cuMemRetainAllocationHandle")?,
                properties: *library.get(b"cuMemGetAllocationPropertiesFromHandle")?,
                mapped_range: *library.get(b"cuMemGetAddressRange_v2")?,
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

/// One physical allocation, and where it is mapped. This keeps the memory but not the mapping.
#[derive(Debug)]
pub struct Segment {
    gpu: Gpu,
    functions: &'static Functions,
    handle: u64,
    pub start: usize,
    pub bytes: usize,
}

impl Segment {
    /// The segment that is mapped at `address`, whoever made it. `None` for other kinds of memory.
    pub fn at(gpu: Gpu, address: usize) -> Option<Self> {
        let (functions, attempt) = (gpu.driver.vmm.as_ref()?, "look up GPU memory");
        // SAFETY: the address is only looked up, and the driver writes only the values at the
        // pointers.
        gpu.despite_capture(|| unsafe {
            let handle = gpu.get(attempt, |out| (functions.retain)(out, address)).ok()?;
            let mut it = Self { gpu, functions, handle, start: 0, bytes: 0 };
            let range = || (functions.mapped_range)(&mut it.start, &mut it.bytes, address);
            gpu.call(attempt, range).ok()?;
            (it.start..it.start + it.bytes).contains(&address).then_some(it)
        })
    }

    /// Whether it is device memory that was created to be exported as a descriptor.
    pub fn can_export(&self) -> bool {
        // SAFETY: this value holds the handle, and the driver writes only the properties at `out`.
        let query = |out| unsafe { (self.functions.properties)(out, self.handle) };
        let found = self.gpu.despite_capture(|| self.gpu.get("look up GPU memory", query));
        found
            .is_ok_and(|it| it.location[0] == DEVICE_LOCATION && it.handle_types & FILE_HANDLE != 0)
    }

    /// Whether its addresses still lead to it. While a handle is held, no other has its value.
    pub fn is_mapped(&self) -> bool {
        let key = |it: &Self| (it.handle, it.start, it.bytes);
        Self::at(self.gpu, self.start).is_some_and(|now| key(&now) == key(self))
    }

    pub fn export(&self) -> Result<OwnedFd> {
        // SAFETY: this value holds the handle, and the driver writes only the descriptor at `out`.
        let export = |out| unsafe { (self.functions.export)(out, self.handle, FILE_HANDLE, 0) };
        let file = self
            .gpu
            .despite_capture(|| self.gpu.get("share GPU memory with other ranks", export))?;
        // SAFETY: the driver has just opened the descriptor, and nothing else owns or closes it.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this value holds one reference to the handle.
        self.gpu.release_virtual(|| unsafe { (self.functions.release)(self.handle) });
    }
}

/// A range of addresses, into which segments are mapped one after another. Dropping it does not
/// wait for kernels, so none may be using it then.
#[derive(Debug)]
pub(super) struct Mapping {
    gpu: Gpu,
    functions: &'static Functions,
    pub segments: Vec<Segment>,
    pub start: usize,
    pub bytes: usize,
}

impl Mapping {
    /// Maps one new segment. Returns `None` where the GPU cannot share such memory.
    pub fn allocate(gpu: Gpu, bytes: usize, is_for_rdma: bool) -> Option<Result<Self>> {
        let has = |attribute| gpu.attribute(attribute).is_ok_and(|it| it != 0);
        let functions = gpu.driver.vmm.as_ref();
        let functions = functions.filter(|_| has(VMM_SUPPORTED) && has(FILE_HANDLES_SUPPORTED))?;
        let attempt = format!("allocate {bytes} bytes for GPU {}", gpu.ordinal());
        let properties = Properties {
            kind: PINNED_ALLOCATION,
            handle_types: FILE_HANDLE,
            location: location(gpu.ordinal()),
            is_for_rdma: (is_for_rdma && has(RDMA_FLAG_SUPPORTED)).into(),
            ..Properties::default()
        };
        Some(gpu.despite_capture(|| {
            // SAFETY: the driver only reads the local `properties`, and writes the value at `out`.
            let page: usize =
                gpu.get(&attempt, |out| unsafe { (functions.granularity)(out, &properties, 0) })?;
            // The driver refuses a size that cannot be rounded up.
            let bytes = bytes.max(1).checked_next_multiple_of(page).unwrap_or(bytes);
            let mut mapping = Self::reserve(gpu, bytes, &attempt)?;
            // SAFETY: the driver only reads the local `properties`, and writes the value at `out`.
            let create = |out| unsafe { (functions.create)(out, bytes, &properties, 0) };
            mapping.append(gpu.get(&attempt, create)?, bytes, &attempt).map(|()| mapping)
        }))
    }

    /// An empty range. `attempt` completes the error's "cannot …".
    pub fn reserve(gpu: Gpu, bytes: usize, attempt: &str) -> Result<Self> {
        let functions = gpu.driver.vmm.as_ref().ok_or(super::Error::OtherVendor)?;
        // SAFETY: `out` points to a live address, which is all that the driver writes.
        let reserve = |out| unsafe { (functions.reserve)(out, bytes, 0, 0, 0) };
        let start = gpu.despite_capture(|| gpu.get(attempt, reserve))?;
        Ok(Self { gpu, functions, segments: Vec::new(), start, bytes })
    }

    /// Maps a descriptor from [`Segment::export`], of this process or another, after the earlier
    /// segments. `bytes` is the whole segment's size.
    pub fn import(&mut self, file: BorrowedFd<'_>, bytes: usize, attempt: &str) -> Result<()> {
        let (gpu, import, file) = (self.gpu, self.functions.import, file.as_raw_fd() as usize);
        gpu.despite_capture(|| {
            // SAFETY: `file` is borrowed for the call, and the driver validates it and does not
            // close it. The driver writes only the handle at `out`.
            let handle = gpu.get(attempt, |out| unsafe { import(out, file, FILE_HANDLE) })?;
            self.append(handle, bytes, attempt)
        })
    }

    /// Lets another of this process's GPUs use the range. Fails if that has no peer access.
    pub fn allow(&self, ordinal: u32) -> Result<()> {
        let set = || self.set_access(self.start, self.bytes, ordinal, "share GPU memory");
        self.gpu.despite_capture(set)
    }

    /// Takes over the handle.
    fn append(&mut self, handle: u64, bytes: usize, attempt: &str) -> Result<()> {
        let Self { gpu, functions, .. } = *self;
        let start = self.segments.last().map_or(self.start, |it| it.start + it.bytes);
        let segment = Segment { gpu, functions, handle, start, bytes };
        // SAFETY: `segment` holds the handle, and the driver refuses addresses that are not
        // reserved or are mapped already.
        gpu.call(attempt, || unsafe { (functions.map)(start, bytes, 0, handle, 0) })?;
        self.segments.push(segment);
        self.set_access(start, bytes, gpu.ordinal(), attempt)
    }

    fn set_access(&self, start: usize, bytes: usize, ordinal: u32, attempt: &str) -> Result<()> {
        let access = Access { location: location(ordinal), flags: READ_WRITE };
        // SAFETY: the driver validates the range, and reads only the one local `access`.
        self.gpu.call(attempt, || unsafe { (self.functions.set_access)(start, bytes, &access, 1) })
    }
}

fn location(ordinal: u32) -> [c_int; 2] {
    [DEVICE_LOCATION, ordinal as c_int]
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value reserved the range, and mapped each of the segments.
        self.gpu.release_virtual(|| unsafe {
            for segment in &self.segments {
                (self.functions.unmap)(segment.start, segment.bytes);
            }
            (self.functions.unreserve)(self.start, self.bytes)
        });
    }
}
