//! The GPU memory of one rank of one communicator, and when it is safe to free.
//!
//! Freeing waits for every kernel on the GPU, and a kernel of another communicator may be waiting
//! for a call that this very thread has yet to make. So memory is retired first, and freed once
//! none of rcx's kernels in the process is unfinished. It also waits for the program's own kernels,
//! which an abort must not do; what that retires is freed by the next init or destroy.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, Weak};

use rcx_kernels::gpu::layout::Status;
use rcx_kernels::gpu::{self, Buffer, Event, Gpu, Imported};

use super::geometry::Geometry;
use super::store::Store;
use crate::os::lock;

/// A hold on a rank's resources. Those that lose their last hold are retired.
#[derive(Clone)]
pub(super) struct Lease(Option<Arc<Resources>>);

static ALIVE: Mutex<Vec<Weak<Resources>>> = Mutex::new(Vec::new());
static RETIRED: Mutex<Vec<Arc<Resources>>> = Mutex::new(Vec::new());
/// Shared by launches, so that none slips in between finding the GPU idle and freeing.
static FREEING: RwLock<()> = RwLock::new(());

pub(super) struct Resources {
    pub arena: Buffer,
    pub store: Mutex<Store>,
    /// The arenas of ranks in other processes.
    pub imports: Mutex<Vec<Imported>>,
    /// After the communicator's latest launch.
    pub last_launch: Event,
    /// This rank's part of the blocks that the communicator may keep resident on the GPU.
    pub reserved_blocks: u32,
    /// The communicator ended in good order.
    pub was_drained: AtomicBool,
    status: Buffer,
}

impl Resources {
    pub fn lease(gpu: Gpu, geometry: &Geometry, reserved_blocks: u32) -> gpu::Result<Lease> {
        let resources = Arc::new(Self {
            arena: gpu.allocate_coherent(geometry.arena_bytes)?,
            store: Mutex::new(Store::new(gpu)?),
            imports: Mutex::default(),
            last_launch: gpu.event()?,
            reserved_blocks,
            was_drained: AtomicBool::new(false),
            status: gpu.allocate_pinned(size_of::<Status>())?,
        });
        // SAFETY: the buffer has this size, and nothing else knows of it yet.
        unsafe { resources.status.as_ptr().write_bytes(0, size_of::<Status>()) };
        let mut alive = lock(&ALIVE);
        alive.retain(|it| it.strong_count() > 0);
        alive.push(Arc::downgrade(&resources));
        Ok(Lease(Some(resources)))
    }

    /// The resources of a rank in this process. A peer holds them while its kernels may use them.
    pub fn with_arena_at(address: u64) -> Option<Lease> {
        let _retired = lock(&RETIRED);
        let found = alive().into_iter().find(|it| it.arena.as_ptr() as u64 == address);
        found.map(|it| Lease(Some(it)))
    }

    /// The blocks that this process's communicators may keep resident on a GPU, after those that
    /// have ended gave theirs back.
    pub fn blocks_reserved_on(gpu: Gpu) -> u32 {
        let mut retired = lock(&RETIRED);
        free_if_idle(&mut retired);
        alive().iter().filter(|it| it.arena.gpu() == gpu).map(|it| it.reserved_blocks).sum()
    }

    pub fn hold_off_freeing() -> RwLockReadGuard<'static, ()> {
        FREEING.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> &Status {
        // SAFETY: the buffer is aligned host memory of this size, and any bytes are valid atomics.
        unsafe { &*self.status.as_ptr().cast() }
    }

    /// A GPU that reports an error runs nothing any more.
    pub fn is_idle(&self) -> bool {
        self.last_launch.is_reached().unwrap_or(true)
    }
}

impl Deref for Lease {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut retired = lock(&RETIRED);
        let Some(last) = self.0.take().filter(|it| Arc::strong_count(it) == 1) else { return };
        let may_wait = last.was_drained.load(Ordering::Relaxed);
        retired.push(last);
        if may_wait {
            free_if_idle(&mut retired);
        }
    }
}

fn free_if_idle(retired: &mut Vec<Arc<Resources>>) {
    if let Ok(_no_launches) = FREEING.try_write()
        && alive().iter().all(|it| it.is_idle())
    {
        retired.clear();
    }
}

/// Call it with `RETIRED` locked, so that no lease mistakes these holds for leases.
fn alive() -> Vec<Arc<Resources>> {
    lock(&ALIVE).iter().filter_map(Weak::upgrade).collect()
}
