//! The GPU memory of one rank of one communicator, and when it is safe to free.
//!
//! Freeing waits for every kernel on the GPU, and a kernel of another communicator may be waiting
//! for a call that this very thread has yet to make. So memory is retired first, and freed once
//! none of rcx's kernels in the process is unfinished. It also waits for the program's own kernels,
//! which an abort must not do; what that retires is freed by the next init or destroy.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard, Weak};

use rcx_kernels::gpu::layout::Status;
use rcx_kernels::gpu::{Buffer, Gpu, Imported};

use super::commons::Commons;
use super::geometry::Geometry;
use super::listings::Listings;
use super::order::Progress;
use super::page::HostPage;
use super::spare::Spare;
use super::store::Store;
use crate::Result;
use crate::base::os::lock;

/// A hold on a rank's resources. Those that lose their last hold are retired.
#[derive(Clone)]
pub(super) struct Lease(Option<Arc<Resources>>);

#[derive(Default)]
struct Retired {
    resources: Vec<Arc<Resources>>,
    imports: Vec<Imported>,
}

static ALIVE: Mutex<Vec<Weak<Resources>>> = Mutex::new(Vec::new());
static RETIRED: Mutex<Retired> = Mutex::new(Retired { resources: Vec::new(), imports: Vec::new() });
/// Shared by launches, so that none slips in between finding the GPU idle and freeing.
static FREEING: RwLock<()> = RwLock::new(());

pub(super) struct Resources {
    pub arena: Buffer,
    pub store: Mutex<Store>,
    /// For messages that overflow a launch, and for input that its call overwrites.
    pub stash: Mutex<Spare>,
    pub saved_input: Mutex<Spare>,
    /// The arenas of ranks in other processes.
    pub imports: Mutex<Vec<Imported>>,
    pub commons: Option<Commons>,
    /// Set where calls can take the zero-copy path.
    pub listings: OnceLock<Mutex<Listings>>,
    /// Set where calls go through host memory.
    pub dock: OnceLock<HostPage>,
    pub progress: Progress,
    /// This rank's part of the blocks that the communicator may keep resident on the GPU.
    pub reserved_blocks: u32,
    /// The communicator ended in good order.
    pub was_drained: AtomicBool,
    /// A graph may start a kernel at any moment, which waits for another rank of this process.
    pub may_replay_with_neighbours: AtomicBool,
    pub status_page: HostPage,
}

impl Resources {
    pub fn lease(
        gpu: Gpu,
        geometry: &Geometry,
        reserved_blocks: u32,
        commons: Option<Commons>,
    ) -> Result<Lease> {
        let resources = Arc::new(Self {
            arena: gpu.allocate_coherent(geometry.arena_bytes)?,
            store: Mutex::new(Store::new(gpu)),
            stash: Mutex::default(),
            saved_input: Mutex::default(),
            imports: Mutex::default(),
            commons,
            listings: OnceLock::new(),
            dock: OnceLock::new(),
            progress: Progress::new(gpu)?,
            reserved_blocks,
            was_drained: AtomicBool::new(false),
            may_replay_with_neighbours: AtomicBool::new(false),
            status_page: HostPage::new(gpu, size_of::<Status>())?,
        });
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

    pub fn for_each(visit: impl Fn(&Self)) {
        let _retired = lock(&RETIRED);
        alive().iter().for_each(|it| visit(it));
    }

    /// The blocks that this process's communicators may keep resident on a GPU, after those that
    /// have ended gave theirs back.
    pub fn blocks_reserved_on(gpu: Gpu) -> u32 {
        free_if_idle(lock(&RETIRED), std::mem::take);
        let _retired = lock(&RETIRED);
        alive().iter().filter(|it| it.arena.gpu() == gpu).map(|it| it.reserved_blocks).sum()
    }

    pub fn hold_off_freeing() -> RwLockReadGuard<'static, ()> {
        FREEING.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> &Status {
        // SAFETY: the page is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.status_page.at(0) }
    }

    /// A GPU that reports an error runs nothing any more.
    pub fn is_idle(&self) -> bool {
        self.progress.is_finished(self.status()).unwrap_or(true)
    }

    pub fn withdraw_listings(&self) {
        if let (Some(listings), Some(commons)) = (self.listings.get(), &self.commons) {
            lock(listings).withdraw(commons.contents(), || self.is_idle());
        }
    }

    /// Maps what peers have registered since the last call. What they have withdrawn stays
    /// allocated until it is unmapped here, so that is done at the first idle moment.
    pub fn follow_listings(&self) {
        let (Some(listings), Some(commons)) = (self.listings.get(), &self.commons) else { return };
        self.withdraw_listings();
        let withdrawn = lock(listings).follow_peers(commons.contents());
        let mut retired = lock(&RETIRED);
        retired.imports.extend(withdrawn);
        if !retired.imports.is_empty() {
            free_if_idle(retired, |it| std::mem::take(&mut it.imports));
        }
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
        retired.resources.push(last);
        if may_wait {
            free_if_idle(retired, std::mem::take);
        }
    }
}

/// Drops what `take` gives, unless a kernel of rcx's is unfinished. That may wait for the program's
/// kernels, so the lock, which an abort needs, is released first.
fn free_if_idle<T>(mut retired: MutexGuard<'_, Retired>, take: impl FnOnce(&mut Retired) -> T) {
    let Ok(_no_launches) = FREEING.try_write() else { return };
    let is_quiet = |it: &Arc<Resources>| {
        let is_retired = retired.resources.iter().any(|retired| Arc::ptr_eq(retired, it));
        it.is_idle() && (is_retired || !it.may_replay_with_neighbours.load(Ordering::Relaxed))
    };
    if alive().iter().all(is_quiet) {
        let freed = take(&mut retired);
        drop(retired);
        drop(freed);
    }
}

/// Call it with `RETIRED` locked, so that no lease mistakes these holds for leases.
fn alive() -> Vec<Arc<Resources>> {
    lock(&ALIVE).iter().filter_map(Weak::upgrade).collect()
}
