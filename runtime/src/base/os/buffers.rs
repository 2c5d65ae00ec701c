//! The host buffers that `ncclMemAlloc` gives out. Other ranks of the host can map the larger ones.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use nix::sys::resource::{Resource, getrlimit};

use super::{Descriptor, SharedMemory, forks, lock};
use crate::{Error, Result};

const PAGE: usize = 4096;
const SMALLEST_SHARED: usize = 16 << 10;
/// Each keeps a descriptor open.
const MOST_SHARED: usize = 256;

static BUFFERS: Mutex<Buffers> =
    Mutex::new(Buffers { private: BTreeMap::new(), shared: BTreeMap::new(), made: 0, forks: 0 });

/// Both by their addresses.
struct Buffers {
    private: BTreeMap<usize, Layout>,
    shared: BTreeMap<usize, Shared>,
    made: u64,
    forks: u32,
}

struct Shared {
    /// From 1, and never reused.
    number: u64,
    memory: SharedMemory,
    file: Arc<Descriptor>,
}

/// What a peer needs to map a buffer.
pub(crate) struct Lendable {
    pub(crate) file: Arc<Descriptor>,
    pub(crate) bytes: usize,
    /// The numbers of all buffers that have not been freed.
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

/// `bytes` is not 0.
pub(crate) fn allocate(bytes: usize) -> Result<*mut u8> {
    with_buffers(|buffers| {
        if buffers.shared.len() < MOST_SHARED
            && let Some((memory, file)) = shareable(bytes)
        {
            buffers.made += 1;
            let (start, file) = (memory.at::<u8>(0), Arc::new(file));
            buffers.shared.insert(start as usize, Shared { number: buffers.made, memory, file });
            return Ok(start);
        }
        let refused = || Error::system(&format!("allocate {bytes} bytes"), nix::Error::ENOMEM);
        let layout = Layout::from_size_align(bytes, PAGE).map_err(|_| refused())?;
        // SAFETY: the size is not 0.
        let start = unsafe { alloc(layout) };
        if start.is_null() {
            return Err(refused());
        }
        buffers.private.insert(start as usize, layout);
        Ok(start)
    })
}

fn shareable(bytes: usize) -> Option<(SharedMemory, Descriptor)> {
    // Linux would grant a file of any size, but ends the process for one beyond its limit.
    let installed = nix::sys::sysinfo::sysinfo().ok()?.ram_total();
    let largest = getrlimit(Resource::RLIMIT_FSIZE).ok()?.0.min(installed);
    if bytes < SMALLEST_SHARED || bytes as u64 > largest {
        return None;
    }
    let (memory, file) = SharedMemory::create(c"rcx-buffer", bytes).ok()?;
    // A child would otherwise write to its parent's buffer, and take it for a copy.
    memory.hide_from_children().ok()?;
    Some((memory, Descriptor::open(|| Ok::<_, ()>(file)).ok()?))
}

/// False if the address is not one that [`allocate`] gave.
pub(crate) fn free(start: *mut u8) -> bool {
    with_buffers(|buffers| {
        if let Some(layout) = buffers.private.remove(&(start as usize)) {
            // SAFETY: it was allocated with this layout, and is no longer listed.
            unsafe { dealloc(start, layout) };
            return true;
        }
        // Peers may keep their mappings for long.
        buffers.shared.remove(&(start as usize)).map(|it| it.memory.release_pages()).is_some()
    })
}

/// The number of the shared buffer that holds these bytes, and their offset in it.
pub(crate) fn find(start: *const u8, bytes: usize) -> Option<(u64, usize)> {
    with_buffers(|buffers| {
        let (&address, buffer) = buffers.shared.range(..=start as usize).next_back()?;
        let offset = start as usize - address;
        (offset + bytes <= buffer.memory.bytes()).then_some((buffer.number, offset))
    })
}

pub(crate) fn lendable(number: u64) -> Option<Lendable> {
    with_buffers(|buffers| {
        let buffer = buffers.shared.values().find(|it| it.number == number)?;
        let live = buffers.shared.values().map(|it| it.number).collect();
        Some(Lendable { file: Arc::clone(&buffer.file), bytes: buffer.memory.bytes(), live })
    })
}
