//! Allocates the host buffers of `ncclMemAlloc`. The larger ones are shared memory, which the CPU
//! executors of the host's other ranks map for zero-copy reads.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use nix::sys::resource::{Resource, getrlimit};

use super::registered::{HostRegistration, Owner};
use super::{Descriptor, SharedMemory, forks, lock};
use crate::{Error, Result};

const PAGE: usize = 4096;
const SMALLEST_SHARED: usize = 16 << 10;
/// Further buffers are private, because each shared one keeps a descriptor open.
const MOST_SHARED: usize = 256;

static BUFFERS: Mutex<Buffers> =
    Mutex::new(Buffers { private: BTreeMap::new(), shared: BTreeMap::new(), made: 0, forks: 0 });

/// The live buffers, by address.
struct Buffers {
    private: BTreeMap<usize, (Layout, HostRegistration)>,
    shared: BTreeMap<usize, SharedBuffer>,
    made: u64,
    forks: u32,
}

struct SharedBuffer {
    /// Numbers start at 1, and are never reused.
    number: u64,
    registration: HostRegistration,
    memory: SharedMemory,
    file: Arc<Descriptor>,
}

/// What a peer needs in order to map a buffer.
pub(crate) struct BufferExport {
    pub(crate) file: Arc<Descriptor>,
    pub(crate) bytes: usize,
    /// The numbers of all buffers that have not been freed, so that the peer can unmap the others.
    pub(crate) live: Vec<u64>,
}

fn with_buffers<T>(use_them: impl FnOnce(&mut Buffers) -> T) -> T {
    let mut buffers = lock(&BUFFERS);
    if std::mem::replace(&mut buffers.forks, forks()) != forks() {
        // A forked child has none of the mappings, and their addresses may be in use again.
        std::mem::forget(std::mem::take(&mut buffers.shared));
    }
    use_them(&mut buffers)
}

/// Allocates page-aligned memory. `bytes` must not be 0.
pub(crate) fn allocate(bytes: usize) -> Result<*mut u8> {
    with_buffers(|buffers| {
        if buffers.shared.len() < MOST_SHARED
            && let Some((memory, file)) = shareable(bytes)
        {
            buffers.made += 1;
            let (start, file) = (memory.at::<u8>(0), Arc::new(file));
            let registration = HostRegistration::new(start, bytes, Owner::Mapping);
            let buffer = SharedBuffer { number: buffers.made, registration, memory, file };
            buffers.shared.insert(start as usize, buffer);
            return Ok(start);
        }
        let refused = || Error::system(&format!("allocate {bytes} bytes"), nix::Error::ENOMEM);
        let layout = Layout::from_size_align(bytes, PAGE).map_err(|_| refused())?;
        // SAFETY: the size is not 0.
        let start = unsafe { alloc(layout) };
        if start.is_null() {
            return Err(refused());
        }
        let registration = HostRegistration::new(start, bytes, Owner::Heap);
        buffers.private.insert(start as usize, (layout, registration));
        Ok(start)
    })
}

fn shareable(bytes: usize) -> Option<(SharedMemory, Descriptor)> {
    // Linux would create a file of any size, but kills a process that exceeds `RLIMIT_FSIZE`.
    let installed = nix::sys::sysinfo::sysinfo().ok()?.ram_total();
    let largest = getrlimit(Resource::RLIMIT_FSIZE).ok()?.0.min(installed);
    if bytes < SMALLEST_SHARED || bytes as u64 > largest {
        return None;
    }
    let (memory, file) = SharedMemory::create(c"rcx-buffer", bytes).ok()?;
    // A forked child expects a private copy, and would write to its parent's buffer.
    memory.hide_from_children().ok()?;
    Some((memory, Descriptor::open(|| Ok::<_, ()>(file)).ok()?))
}

/// Returns false if the address did not come from [`allocate`].
pub(crate) fn free(start: *mut u8) -> bool {
    with_buffers(|buffers| {
        if let Some((layout, registration)) = buffers.private.remove(&(start as usize)) {
            drop(registration);
            // SAFETY: the address was allocated with this layout, and has just been removed from
            // the map.
            unsafe { dealloc(start, layout) };
            return true;
        }
        let Some(buffer) = buffers.shared.remove(&(start as usize)) else { return false };
        drop(buffer.registration);
        // Peers may keep their mappings for a long time, so the pages are released explicitly.
        buffer.memory.release_pages();
        true
    })
}

/// Returns the number of the shared buffer that holds these bytes, and their offset in it.
pub(crate) fn find(start: *const u8, bytes: usize) -> Option<(u64, usize)> {
    with_buffers(|buffers| {
        let (&address, buffer) = buffers.shared.range(..=start as usize).next_back()?;
        let offset = start as usize - address;
        (offset.saturating_add(bytes) <= buffer.memory.bytes()).then_some((buffer.number, offset))
    })
}

pub(crate) fn export(number: u64) -> Option<BufferExport> {
    with_buffers(|buffers| {
        let buffer = buffers.shared.values().find(|it| it.number == number)?;
        let live = buffers.shared.values().map(|it| it.number).collect();
        Some(BufferExport { file: Arc::clone(&buffer.file), bytes: buffer.memory.bytes(), live })
    })
}
