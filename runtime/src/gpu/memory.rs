//! Device memory that peers may map: what `ncclMemAlloc` gives, and what the program registers.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rcx_kernels::gpu::{Allocation, Buffer, Gpu, IpcHandle};

use super::resources::Resources;
use crate::Result;
use crate::base::os::lock;

static ALLOCATED: Mutex<BTreeMap<usize, (Buffer, Option<Registration>)>> =
    Mutex::new(BTreeMap::new());
/// Keyed by the allocation's id, since a freed address may be reused for other memory.
static EXPORTS: Mutex<BTreeMap<u64, Weak<Export>>> = Mutex::new(BTreeMap::new());
static ENDED: AtomicU64 = AtomicU64::new(0);

/// An allocation that may be shared for as long as this lives.
pub(super) struct Export {
    pub allocation: Allocation,
    pub handle: IpcHandle,
    was_freed: AtomicBool,
}

impl Export {
    pub fn is_in_use(&self) -> bool {
        !self.was_freed.load(Ordering::Relaxed)
    }
}

/// One registration of an allocation, which keeps it exported.
pub struct Registration(Option<Arc<Export>>);

impl Registration {
    pub(super) fn new(gpu: Gpu, address: *const u8) -> Option<Self> {
        let allocation = gpu.allocation_of(address).filter(|it| it.can_export)?;
        let mut exports = lock(&EXPORTS);
        end_freed(gpu, &exports);
        let export = exports.get(&allocation.id).and_then(Weak::upgrade).or_else(|| {
            let handle = gpu.export(allocation.start as *const u8).ok()?;
            Some(Arc::new(Export { allocation, handle, was_freed: AtomicBool::new(false) }))
        })?;
        exports.insert(allocation.id, Arc::downgrade(&export));
        Some(Self(Some(export)))
    }

    pub(super) fn export(&self) -> &Arc<Export> {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.0 = None;
        lock(&EXPORTS).retain(|_, it| it.strong_count() > 0);
        ENDED.fetch_add(1, Ordering::Release);
        Resources::for_each(Resources::withdraw_registrations);
        super::user_buffers::sweep();
    }
}

/// Ends the exports of memory that was freed without being deregistered, which peers would
/// otherwise keep allocated.
fn end_freed(gpu: Gpu, exports: &BTreeMap<u64, Weak<Export>>) {
    for export in exports.values().filter_map(Weak::upgrade).filter(|it| it.is_in_use()) {
        let Allocation { start, id, .. } = export.allocation;
        if gpu.allocation_of(start as *const u8).is_none_or(|it| it.id != id) {
            export.was_freed.store(true, Ordering::Relaxed);
            ENDED.fetch_add(1, Ordering::Release);
        }
    }
}

/// Rises whenever an export may have ended.
pub(super) fn endings() -> u64 {
    ENDED.load(Ordering::Acquire)
}

pub(super) fn has_exports() -> bool {
    !lock(&EXPORTS).is_empty()
}

/// The export that holds all of a buffer.
pub(super) fn export_of(gpu: Gpu, start: *const u8, bytes: usize) -> Option<Arc<Export>> {
    let found =
        gpu.allocation_of(start).filter(|it| start.addr() + bytes <= it.start + it.bytes)?;
    lock(&EXPORTS).get(&found.id)?.upgrade()
}

/// Memory on the calling thread's GPU, if it has one.
pub(crate) fn allocate(bytes: usize) -> Result<Option<*mut u8>> {
    let Some(gpu) = Gpu::current() else { return Ok(None) };
    let buffer = gpu.allocate(bytes)?;
    let start = buffer.as_ptr();
    let registration = Registration::new(gpu, start);
    lock(&ALLOCATED).insert(start as usize, (buffer, registration));
    Ok(Some(start))
}

/// False if `allocate` did not return `start`.
pub(crate) fn free(start: *mut u8) -> bool {
    // Freeing waits for the kernels that use the buffer, so its entries can be withdrawn at once.
    let allocated = lock(&ALLOCATED).remove(&(start as usize));
    allocated.is_some()
}
