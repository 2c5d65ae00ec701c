//! The GPU memory of one rank of one communicator. `freeing.rs` frees it.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rcx_kernels::gpu::abi::{Status, Timings};
use rcx_kernels::gpu::{Buffer, Gpu, Imported, Stream};

use super::fork::Fork;
use super::freeing;
use super::launch_order::LastLaunch;
use super::node_page::{Contents, NodeSharedPage};
use super::pinned::PinnedMemory;
use super::plan_store::PlanStore;
use super::reg_table::RegTable;
use super::scratch::ScratchBuf;
use super::stream_order::LaunchTracker;
use crate::Result;
use crate::base::os::lock;

/// How long an abort and a destroy wait for the freeing, which a kernel of the program's may delay.
/// What is freed by then cannot meet a device reset that follows.
const TIME_TO_FREE_ABORTED: Duration = Duration::from_secs(1);
const TIME_TO_FREE_DRAINED: Duration = Duration::from_secs(10);

/// A counted reference to a rank's resources. When the last is dropped, their freeing is deferred.
#[derive(Clone)]
pub(super) struct ResourceRef(Option<Arc<Resources>>);

pub(super) struct Resources {
    pub arena: Buffer,
    pub plan_store: Mutex<PlanStore>,
    pub plan_scratch: Mutex<ScratchBuf>,
    /// Scratch for send/recv arguments that overflow a launch. The second is the forked stream's.
    pub spilled_args: [Mutex<ScratchBuf>; 2],
    /// Scratch for input that its call overwrites.
    pub saved_input: Mutex<ScratchBuf>,
    pub fork: Mutex<Fork>,
    /// The arenas of ranks in other processes.
    pub imports: Mutex<Vec<Imported>>,
    pub node_page: Option<NodeSharedPage>,
    /// Set where calls can take the zero-copy path.
    pub reg_table: OnceLock<Mutex<RegTable>>,
    /// The memory of the FIFOs to peers without peer access.
    pub fifo_memory: Mutex<Vec<PinnedMemory>>,
    /// The states of the connections for which the arena has no room.
    pub more_states: Mutex<Vec<Buffer>>,
    /// For the library's own copies, which must not queue behind the program's work.
    pub side_stream: Stream,
    pub launches: LaunchTracker,
    /// Set where launches are ordered among the GPU's communicators.
    pub last_on_gpu: OnceLock<Arc<LastLaunch>>,
    /// This rank's part of the CTAs that the communicator may keep resident on the GPU.
    pub reserved_ctas: u32,
    /// Whether all enqueued work was waited for, so that the last owner waits longer for the freeing.
    pub was_drained: AtomicBool,
    /// A graph may start a kernel at any moment, which waits for another rank of this process.
    pub may_replay_with_neighbours: AtomicBool,
    pub status_page: PinnedMemory,
    /// The kernel's `Timings`, if the job is traced.
    pub timings: Option<PinnedMemory>,
}

impl Resources {
    pub fn create(
        gpu: Gpu,
        arena_bytes: usize,
        reserved_ctas: u32,
        node_page: Option<NodeSharedPage>,
        is_traced: bool,
    ) -> Result<ResourceRef> {
        let resources = Arc::new(Self {
            arena: gpu.allocate_coherent(arena_bytes)?,
            plan_store: Mutex::new(PlanStore::new(gpu)),
            plan_scratch: Mutex::default(),
            spilled_args: Default::default(),
            saved_input: Mutex::default(),
            fork: Mutex::new(Fork::new(gpu)?),
            imports: Mutex::default(),
            node_page,
            reg_table: OnceLock::new(),
            fifo_memory: Mutex::default(),
            more_states: Mutex::default(),
            side_stream: gpu.stream()?,
            launches: LaunchTracker::new(gpu)?,
            last_on_gpu: OnceLock::new(),
            reserved_ctas,
            was_drained: AtomicBool::new(false),
            may_replay_with_neighbours: AtomicBool::new(false),
            status_page: PinnedMemory::new(gpu, size_of::<Status>() + size_of::<u32>())?,
            timings: is_traced.then(|| PinnedMemory::new(gpu, size_of::<Timings>())).transpose()?,
        });
        freeing::registry().add(&resources);
        Ok(ResourceRef(Some(resources)))
    }

    /// The resources of a rank in this process. A peer holds them while its kernels may use them.
    pub fn with_arena_at(address: u64) -> Option<ResourceRef> {
        let registry = freeing::registry();
        let found = registry.in_use().find(|it| it.arena.as_ptr() as u64 == address);
        found.map(|it| ResourceRef(Some(Arc::clone(it))))
    }

    pub fn for_each(visit: impl Fn(&Self)) {
        freeing::registry().in_use().for_each(|it| visit(it));
    }

    /// The CTAs that this process's communicators may keep resident on a GPU. For an init, which
    /// may also need the memory of those that have ended, so it waits for that.
    pub fn ctas_reserved_on(gpu: Gpu) -> u32 {
        freeing::wait(Duration::MAX);
        let registry = freeing::registry();
        let resident = registry.in_use().chain(registry.ended().filter(|it| !it.is_idle()));
        resident.filter(|it| it.arena.gpu() == gpu).map(|it| it.reserved_ctas).sum()
    }

    pub fn status(&self) -> &Status {
        // SAFETY: the page is aligned and of this size, and any bytes are valid atomics.
        unsafe { &*self.status_page.at(0) }
    }

    /// A pinned word for the side stream's copies.
    pub fn side_word(&self) -> &AtomicU32 {
        // SAFETY: the page has room for it after the status, and any bytes are a valid atomic.
        unsafe { &*self.status_page.at(size_of::<Status>()) }
    }

    /// Returns a test of whether a kernel may be running. The test does not call the driver, and
    /// holds no GPU memory, so that the proxy's threads can keep it.
    pub fn activity(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let (counts, page) =
            (Arc::clone(&self.launches.counts), Arc::clone(&self.status_page.mapping));
        // SAFETY: the page is aligned and holds the status, and any bytes are valid atomics.
        move || counts.may_be_running(unsafe { &*page.at(0) })
    }

    pub fn gpu_bytes(&self) -> usize {
        let scratch = [&self.plan_scratch, &self.saved_input].into_iter().chain(&self.spilled_args);
        let scratch = scratch.map(|it| lock(it).bytes()).sum::<usize>();
        let states = lock(&self.more_states).iter().map(Buffer::bytes).sum::<usize>();
        self.arena.bytes() + lock(&self.plan_store).bytes() + scratch + states
    }

    /// Whether no kernel is unfinished. A GPU that reports an error counts as idle: it runs nothing
    /// more.
    pub fn is_idle(&self) -> bool {
        self.launches.is_finished(self.status()).unwrap_or(true)
    }

    /// Returns `None` where calls cannot take the zero-copy path.
    pub fn with_reg_table<T>(
        &self,
        action: impl FnOnce(&mut RegTable, &Contents) -> T,
    ) -> Option<T> {
        Some(action(&mut lock(self.reg_table.get()?), self.node_page.as_ref()?.contents()))
    }

    pub fn withdraw_registrations(&self) {
        self.with_reg_table(|table, page| table.withdraw(page, || self.is_idle()));
    }
}

impl Deref for ResourceRef {
    type Target = Resources;

    fn deref(&self) -> &Resources {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl Drop for ResourceRef {
    fn drop(&mut self) {
        let mut registry = freeing::registry();
        // The registry has the other reference.
        let Some(last) = self.0.take().filter(|it| Arc::strong_count(it) == 2) else { return };
        let was_drained = last.was_drained.load(Ordering::Relaxed);
        registry.end(last);
        drop(registry);
        freeing::wait(if was_drained { TIME_TO_FREE_DRAINED } else { TIME_TO_FREE_ABORTED });
    }
}
