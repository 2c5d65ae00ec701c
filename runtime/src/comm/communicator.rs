//! The Rust API's communicator: its life, and calls on raw addresses.

use std::sync::Arc;

use rcx_algorithms::{Algorithm, Memory, Request};

use super::algo_cache::AlgoCache;
use super::{Comm, Config, GroupOp, InitKind, Pending, run_group};
use crate::base::os::lock;
use crate::bootstrap::InitArgs;
use crate::bootstrap::pm;
use crate::gpu::Gpu;
use crate::{Call, Error, Result, UniqueId};

/// One rank's handle on a set of ranks. All of them make the same collectives in the same order.
///
/// ```
/// use rcx_runtime::{Communicator, Reduction};
///
/// let world = Communicator::world()?;
/// let mut gradient = vec![1.0_f32; 1024];
/// world.all_reduce_in_place(&mut gradient, Reduction::Sum).run()?;
/// assert_eq!(gradient[0], world.size() as f32);
/// # Ok::<(), rcx_runtime::Error>(())
/// ```
pub struct Communicator {
    pub(super) comm: Arc<Comm>,
    rank: u32,
    size: u32,
}

impl Communicator {
    /// All ranks of the job. A program that no launcher started is a job of one rank.
    /// Select the GPU first, if any.
    pub fn world() -> Result<Self> {
        Self::make_one(Gpu::current()?, InitKind::Given(pm::world()?))
    }

    /// Waits until all `size` ranks have passed the same ID.
    pub fn new(id: &UniqueId, rank: u32, size: u32) -> Result<Self> {
        Self::make_one(Gpu::current()?, InitKind::Given(InitArgs::new(*id, 0, rank, size)?))
    }

    /// All `size` ranks, for one process to drive, each with the calling thread's GPU if any.
    pub fn new_all(size: u32) -> Result<Vec<Self>> {
        let id = UniqueId::new()?;
        let kind = |rank| InitArgs::new(id, 0, rank, size).map(InitKind::Given);
        let kinds = (0..size.max(1)).map(kind).collect::<Result<_>>()?;
        make(Gpu::current()?, kinds)?.into_iter().map(Self::wrap).collect()
    }

    /// The ranks that pass the same colour, ordered by key and then by their present ranks.
    pub fn split(&self, color: Option<i32>, key: i32) -> Result<Option<Self>> {
        let mut made = make(self.comm.gpu.clone(), vec![InitKind::split(&self.comm, color, key)?])?;
        made.pop().filter(|_| color.is_some()).map(Self::wrap).transpose()
    }

    /// All but the excluded ranks, which do not call it. It works after a failure too.
    pub fn shrink(&self, excluded: &[u32]) -> Result<Self> {
        Self::make_one(self.comm.gpu.clone(), InitKind::shrink(&self.comm, excluded)?)
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    /// The communicator's failure, which for a call on a GPU shows only after it was enqueued.
    pub fn check(&self) -> Result<()> {
        self.comm.check()
    }

    /// Makes running and later calls fail. It is meant for another thread.
    pub fn abort(&self) {
        self.comm.abort();
    }

    /// Like dropping it, but returns a failure that no call has reported.
    pub fn finalize(self) -> Result<()> {
        self.check().and_then(|()| self.comm.close()).inspect(|()| self.abort())
    }

    /// Runs a call on host memory, or enqueues one on device memory.
    ///
    /// # Safety
    /// The call's addresses are valid for its counts. Nothing else writes to its buffers, or reads
    /// its output, until it has returned or its stream has run it.
    #[inline]
    pub unsafe fn submit(&self, call: Call) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.comm.run_alone(self.comm.prepare(call)?) }.map(drop)
    }

    /// Like [`Self::submit`], for a [`group`](crate::group).
    ///
    /// # Safety
    /// As for [`Self::submit`], whenever the result is run.
    pub unsafe fn prepare(&self, call: Call) -> Pending<'_> {
        Pending::new(self, self.comm.prepare(call))
    }

    /// The algorithm that such a call gets.
    pub fn algorithm(&self, memory: Memory, request: &Request) -> Result<Algorithm> {
        self.with_algo_cache(memory, |algo_cache| algo_cache.predict(request))
    }

    /// Every algorithm that could carry out such a call.
    pub fn candidates(&self, memory: Memory, request: &Request) -> Result<Vec<Algorithm>> {
        self.with_algo_cache(memory, |algo_cache| algo_cache.selector.candidates(request))
    }

    /// Gives `algorithm` to later calls that it can carry out. All ranks must do the same.
    pub fn force(&self, memory: Memory, algorithm: Option<Algorithm>) -> Result<()> {
        self.with_algo_cache(memory, |algo_cache| algo_cache.force(algorithm))
    }

    fn with_algo_cache<T>(
        &self,
        memory: Memory,
        use_it: impl FnOnce(&mut AlgoCache) -> T,
    ) -> Result<T> {
        let mut engine = lock(&self.comm.engine);
        let engine = engine.as_mut().ok_or_else(|| Error::usage("the communicator was aborted"))?;
        engine.algo_cache(memory).map(use_it)
    }

    fn make_one(gpu: Option<Gpu>, kind: InitKind) -> Result<Self> {
        Self::wrap(make(gpu, vec![kind])?.remove(0))
    }

    fn wrap(comm: Arc<Comm>) -> Result<Self> {
        comm.place().map(|(rank, size)| Self { comm, rank, size })
    }
}

fn make(gpu: Option<Gpu>, kinds: Vec<InitKind>) -> Result<Vec<Arc<Comm>>> {
    let comms = kinds.iter().map(|_| Comm::new(gpu.clone(), Config::default()));
    let comms = comms.collect::<Result<Vec<_>>>()?;
    let work = comms.iter().cloned().zip(kinds).map(|(comm, kind)| GroupOp::Init(comm, kind));
    // SAFETY: an init has no buffers.
    unsafe { run_group(work.collect()) }.map(|_| comms)
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A failure is on stderr by the time it is returned.
        let _ = self.comm.close();
    }
}
