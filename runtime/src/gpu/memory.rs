//! Device memory that peers may map: what `ncclMemAlloc` gives, and what the program registers.
//!
//! A program may free or remap what it has registered without telling rcx. So each call asks the
//! driver whether its buffers' addresses still lead to the memory that peers have mapped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rcx_kernels::gpu::{Allocation, Buffer, Gpu, IpcHandle, MemoryKind, Segment};

use super::resources::Resources;
use super::{freeing, user_buffers};
use crate::Result;
use crate::base::os::lock;
use crate::base::settings;

/// How often calls look for memory that was freed without being deregistered.
const BETWEEN_SWEEPS: Duration = Duration::from_secs(1);
/// How long a free waits for peers to unmap. Their kernels may be waiting for this rank's next call.
const TIME_TO_UNMAP: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(200);

static ALLOCATED: Mutex<BTreeMap<usize, Allocated>> = Mutex::new(BTreeMap::new());
static EXPORTS: Mutex<Exports> = Mutex::new(Exports { by_range: BTreeMap::new(), swept: None });
static ENDED: AtomicU64 = AtomicU64::new(0);

struct Exports {
    /// By start and end, with the number of registrations. Ranges may overlap.
    by_range: BTreeMap<(u64, u64), (Arc<Export>, usize)>,
    swept: Option<Instant>,
}

struct Allocated {
    buffer: Buffer,
    registration: Option<Registration>,
    /// Freeing this waits for the GPU's kernels, which unmapping the buffer would not. Unlike
    /// synchronizing the context, it leaves another thread's graph capture intact.
    fence: Buffer,
}

/// How peers get at registered memory.
pub(super) enum Source {
    /// From `cuMemCreate`, in the order of their addresses.
    Segments(Vec<Segment>),
    /// From `cudaMalloc`. Without a handle, it is registered for network adapters only.
    Legacy(Allocation, Option<IpcHandle>),
}

impl Source {
    fn of(gpu: Gpu, start: *const u8, bytes: usize) -> Option<Self> {
        let end = start.addr().checked_add(bytes)?;
        if MemoryKind::of(start) != MemoryKind::Device {
            return None;
        }
        if let Some(allocation) = gpu.allocation_of(start).filter(|it| it.can_export) {
            // The driver leaves it undefined what happens if this is freed while a peer has it
            // mapped, which no library can prevent. So NCCL too asks for the user's consent.
            let is_allowed = settings::is_one("NCCL_LEGACY_CUDA_REGISTER");
            let handle =
                is_allowed.then(|| gpu.export(allocation.start as *const u8).ok()).flatten();
            return Some(Self::Legacy(allocation, handle));
        }
        let (mut segments, mut next) = (Vec::new(), start.addr());
        while next < end {
            let segment = Segment::at(gpu, next).filter(Segment::can_export)?;
            next = segment.start + segment.bytes;
            segments.push(segment);
        }
        Some(Self::Segments(segments))
    }

    fn range(&self) -> Option<Range<u64>> {
        let (start, end) = match self {
            Self::Legacy(it, _) => (it.start, it.start + it.bytes),
            Self::Segments(all) => (all.first()?.start, all.last().map(|it| it.start + it.bytes)?),
        };
        Some(start as u64..end as u64)
    }

    fn is_mapped(&self, gpu: Gpu, part: &Range<u64>) -> bool {
        match self {
            Self::Legacy(Allocation { start, id, .. }, _) => {
                gpu.allocation_of(*start as *const u8).is_some_and(|it| it.id == *id)
            }
            Self::Segments(all) => {
                let first = all.partition_point(|it| (it.start + it.bytes) as u64 <= part.start);
                let mut touched = all[first..].iter().take_while(|it| (it.start as u64) < part.end);
                touched.all(Segment::is_mapped)
            }
        }
    }
}

/// A registered range, widened to whole allocations.
pub(super) struct Export {
    gpu: Gpu,
    pub range: Range<u64>,
    /// Whether it is from `ncclMemAlloc`, so that rcx sees it being freed.
    pub is_own: bool,
    /// `None` once it has been deregistered or freed.
    source: Mutex<Option<Arc<Source>>>,
}

impl Export {
    pub fn source(&self) -> Option<Arc<Source>> {
        lock(&self.source).clone()
    }

    pub fn is_for_peers(&self) -> bool {
        !matches!(lock(&self.source).as_deref(), None | Some(Source::Legacy(_, None)))
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.source).is_none()
    }

    /// Whether these of its addresses still lead to the registered memory. If not, it ends.
    pub fn verify(&self, part: &Range<u64>) -> bool {
        let Some(source) = self.source() else { return false };
        let is_mapped = self.is_own || source.is_mapped(self.gpu, part);
        if !is_mapped {
            self.end();
        }
        is_mapped
    }

    fn end(&self) {
        let source = lock(&self.source).take();
        if source.is_some() {
            ENDED.fetch_add(1, Ordering::Release);
            Resources::for_each(Resources::withdraw_registrations);
        }
    }

    fn key(&self) -> (u64, u64) {
        (self.range.start, self.range.end)
    }
}

/// One registration of device memory, which keeps it exported.
pub struct Registration(Arc<Export>);

impl Registration {
    pub(super) fn new(gpu: Gpu, start: *const u8, bytes: usize, is_own: bool) -> Option<Self> {
        end_freed();
        let source = Source::of(gpu, start, bytes)?;
        let range = source.range()?;
        let new = Export { gpu, range, is_own, source: Mutex::new(Some(Arc::new(source))) };
        let earlier = lock(&EXPORTS).by_range.get(&new.key()).map(|it| Arc::clone(&it.0));
        earlier.inspect(|it| _ = it.verify(&it.range));

        let (new, mut exports) = (Arc::new(new), lock(&EXPORTS));
        let entry = exports.by_range.entry(new.key()).or_insert((Arc::clone(&new), 0));
        if entry.0.has_ended() {
            *entry = (Arc::clone(&new), 0);
        }
        entry.1 += 1;
        Some(Self(Arc::clone(&entry.0)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut exports = lock(&EXPORTS);
        let entry = exports.by_range.get_mut(&self.0.key());
        let Some((_, count)) = entry.filter(|it| Arc::ptr_eq(&it.0, &self.0)) else { return };
        *count -= 1;
        if *count == 0 {
            exports.by_range.remove(&self.0.key());
            drop(exports);
            self.0.end();
            user_buffers::sweep();
        }
    }
}

/// Now and then, ends the exports of memory that was freed without being deregistered. They and
/// the peers' mappings would keep it allocated.
pub(super) fn end_freed() {
    let mut exports = lock(&EXPORTS);
    if exports.by_range.is_empty() || exports.swept.is_some_and(|it| it.elapsed() < BETWEEN_SWEEPS)
    {
        return;
    }
    exports.swept = Some(Instant::now());
    exports.by_range.retain(|_, it| !it.0.has_ended());
    let all = Vec::from_iter(exports.by_range.values().map(|it| Arc::clone(&it.0)));
    drop(exports);
    all.iter().for_each(|it| _ = it.verify(&it.range));
}

/// Rises whenever an export has ended.
pub(super) fn endings() -> u64 {
    ENDED.load(Ordering::Acquire)
}

/// The exports that held all of a buffer when they were registered.
pub(super) fn exports_of(buffer: &Range<u64>) -> Vec<Arc<Export>> {
    let exports = lock(&EXPORTS);
    let earlier = exports.by_range.range(..=(buffer.start, u64::MAX)).map(|(_, it)| &it.0);
    earlier.filter(|it| buffer.end <= it.range.end).cloned().collect()
}

/// The program's registration of a buffer, if it is still valid.
pub(super) fn export_of(addresses: &Range<usize>) -> Option<Arc<Export>> {
    let buffer = addresses.start as u64..addresses.end as u64;
    exports_of(&buffer).into_iter().find(|it| it.verify(&buffer))
}

/// The allocation that holds a buffer, if an adapter may register it. Of virtual memory, only that
/// from `ncclMemAlloc` qualifies, since rcx ends its registrations before it is unmapped.
pub(super) fn allocation_for_rdma(gpu: Gpu, addresses: Range<usize>) -> Option<Allocation> {
    gpu.allocation_for_rdma(addresses.clone()).or_else(|| {
        let exports = exports_of(&(addresses.start as u64..addresses.end as u64));
        let own = exports.iter().find(|it| it.is_own && it.gpu == gpu && !it.has_ended())?;
        gpu.allocation_of(own.range.start as *const u8)
    })
}

/// Memory on the calling thread's GPU, if it has one.
pub(crate) fn allocate(bytes: usize) -> Result<Option<*mut u8>> {
    let Some(gpu) = Gpu::current() else { return Ok(None) };
    let (fence, buffer) = (gpu.allocate(1)?, gpu.allocate_shareable(bytes)?);
    let start = buffer.as_ptr();
    let registration = Registration::new(gpu, start, bytes, true);
    lock(&ALLOCATED).insert(start as usize, Allocated { buffer, registration, fence });
    Ok(Some(start))
}

/// Waits for the GPU's kernels, as `cudaFree` does, and then for the peers, whose mappings keep the
/// memory allocated. False if `allocate` did not return `start`.
pub(crate) fn free(start: *mut u8) -> bool {
    let allocated = lock(&ALLOCATED).remove(&(start as usize));
    let Some(Allocated { buffer, registration, fence }) = allocated else { return false };
    drop(fence);
    // Peers that did not unmap in time, and still have not, would delay each of many frees.
    static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
    let may_wait = !(HAS_GIVEN_UP.load(Ordering::Relaxed) && peers_map_ended_exports());
    // The program may have registered it too, and must not keep the export alive by that.
    registration.inspect(|it| it.0.end());
    user_buffers::sweep();
    drop(buffer);
    if may_wait {
        HAS_GIVEN_UP.store(!wait_for_unmapping(), Ordering::Relaxed);
    }
    true
}

/// Returns false if the time has run out.
fn wait_for_unmapping() -> bool {
    let start = Instant::now();
    while peers_map_ended_exports() {
        if start.elapsed() > TIME_TO_UNMAP {
            return false;
        }
        thread::sleep(POLL);
        // Another thread's kernel may have delayed the withdrawal.
        Resources::for_each(Resources::withdraw_registrations);
    }
    true
}

fn peers_map_ended_exports() -> bool {
    let registry = freeing::registry();
    let mut all = registry.in_use();
    all.any(|it| it.with_reg_table(|table, page| table.awaits_unmapping(page)) == Some(true))
}
