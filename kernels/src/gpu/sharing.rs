//! Exports and imports device memory between the processes of a host, for the runtime's arenas and
//! registered buffers.

use std::ffi::c_uint;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::vmm::Mapping;
use super::{Gpu, Result, driver};

const MAP_FILE: &str = "map another rank's GPU memory";

/// A whole driver allocation. Frameworks place many tensors in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub start: usize,
    pub bytes: usize,
    /// Unlike the address, the id is not reused after the memory is freed.
    pub id: u64,
    /// Whether [`Gpu::export`] takes it. Managed, pooled and mapped virtual memory do not qualify,
    /// and nor does any on AMD's GPUs, where peers would read stale data from it.
    pub can_export: bool,
}

/// Names an allocation to other processes of the host.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct IpcHandle(pub [u8; 64]);

/// What another rank needs to map a [`Buffer`](super::Buffer).
#[derive(Debug)]
pub enum Export {
    /// For [`Gpu::import_file`], in any process of the host.
    File(OwnedFd),
    /// For [`Gpu::import`], in other processes only.
    Handle(IpcHandle),
}

/// Another rank's allocation.
#[derive(Debug)]
pub struct Imported {
    gpu: Gpu,
    start: usize,
    mapping: Option<Mapping>,
}

impl Gpu {
    /// The allocation that holds `address`, or `None` for memory that the driver does not know.
    pub fn allocation_of(&self, address: *const u8) -> Option<Allocation> {
        let (mut start, mut bytes, mut id, mut can_export): (usize, usize, u64, c_uint) =
            (0, 0, 0, 0);
        let wanted = [
            driver::POINTER_RANGE_START,
            driver::POINTER_RANGE_SIZE,
            driver::POINTER_BUFFER_ID,
            driver::POINTER_CAN_EXPORT,
        ];
        let answers = [
            (&raw mut start).cast(),
            (&raw mut bytes).cast(),
            (&raw mut id).cast(),
            (&raw mut can_export).cast(),
        ];
        // SAFETY: each answer has its attribute's size, and the address is only looked up.
        unsafe {
            (self.driver.pointer_attributes)(4, wanted.as_ptr(), answers.as_ptr(), address.addr())
        };
        (bytes != 0).then_some(Allocation { start, bytes, id, can_export: can_export != 0 })
    }

    /// A handle for the allocation that begins at `start`, whoever made it.
    pub fn export(&self, start: *const u8) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: the driver writes only the local `handle`, and does not dereference the address.
        let export = || unsafe { (self.driver.export)(&mut handle, start.addr()) };
        self.despite_capture(|| self.call("share GPU memory with other processes", export))?;
        Ok(handle)
    }

    /// Maps an allocation of another process, which may be on another GPU.
    pub fn import(&self, handle: IpcHandle) -> Result<Imported> {
        let start: *mut u8 = self.despite_capture(|| {
            self.get("map another process's GPU memory", |out| {
                // SAFETY: the driver validates the handle, and writes only the pointer at `out`.
                unsafe { (self.driver.import)(out, handle, driver::LAZY_PEER_ACCESS) }
            })
        })?;
        Ok(Imported { gpu: *self, start: start as usize, mapping: None })
    }

    /// Maps a buffer of this size, which may be on another GPU.
    pub fn import_file(&self, file: BorrowedFd<'_>, bytes: usize) -> Result<Imported> {
        let mut imported = self.reserve_for_import(bytes)?;
        imported.append(file, bytes).map(|()| imported)
    }

    /// Reserves addresses for segments of this size in all, which [`Imported::append`] maps.
    pub fn reserve_for_import(&self, bytes: usize) -> Result<Imported> {
        let mapping = Mapping::reserve(*self, bytes, MAP_FILE)?;
        Ok(Imported { gpu: *self, start: mapping.start, mapping: Some(mapping) })
    }
}

impl Imported {
    /// Maps the descriptor of a [`Segment`](super::Segment) of this size after the earlier ones.
    ///
    /// # Panics
    /// Unless this is from [`Gpu::reserve_for_import`].
    pub fn append(&mut self, file: BorrowedFd<'_>, bytes: usize) -> Result<()> {
        self.mapping.as_mut().expect("addresses were reserved").import(file, bytes, MAP_FILE)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start as *mut u8
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        if self.mapping.is_some() {
            return;
        }
        // SAFETY: this value owns the mapping.
        self.gpu.release(|| unsafe { (self.gpu.driver.close_import)(self.as_ptr()) });
    }
}
