//! The Rust API's communicator: queries, calls on raw addresses, and its end. It wraps the same
//! [`Comm`] as the C ABI does.

use std::sync::Arc;
use std::time::Duration;

use rcx_algorithms::{Algorithm, FileAlgorithm, Memory, Request};

use super::algo_cache::AlgoCache;
use super::{Comm, CommConfig, Pending};
use crate::{Call, Error, Registration, Result, UniqueId};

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
    /// Joins all ranks of the job. A program that no launcher started is a job of one rank.
    /// Select the GPU first, if any, or name it in a [`CommConfig`].
    pub fn world() -> Result<Self> {
        CommConfig::default().world().run()
    }

    /// Waits until all `size` ranks have passed the same ID.
    pub fn new(id: &UniqueId, rank: u32, size: u32) -> Result<Self> {
        CommConfig::default().join(id, rank, size).run()
    }

    /// Creates all `size` ranks for one process to drive, each on the calling thread's GPU if any.
    pub fn new_all(size: u32) -> Result<Vec<Self>> {
        CommConfig::all(std::iter::repeat_n(CommConfig::default(), size as usize)).run()
    }

    /// Joins the ranks that pass the same colour, ordered by key and then by their present ranks.
    pub fn split(&self, color: Option<i32>, key: i32) -> Result<Option<Self>> {
        CommConfig::default().split(self, color, key).run()
    }

    /// Joins all but the excluded ranks, which do not call it. It works after a failure too.
    pub fn shrink(&self, excluded: &[u32]) -> Result<Self> {
        CommConfig::default().shrink(self, excluded).run()
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    /// Returns the ordinal of this rank's GPU, if it has one.
    pub fn gpu(&self) -> Option<u32> {
        self.comm.gpu.as_ref().map(|gpu| gpu.ordinal() as u32)
    }

    /// Returns what carries this rank's data to other hosts, such as "verbs on mlx5_0", if it has
    /// peers there.
    pub fn transport(&self) -> Option<String> {
        let shared = self.comm.shared();
        let name = || shared.rdma.get().map_or("TCP".into(), |it| it.name());
        (shared.peers().nodes.hosts().len() > 1).then(name)
    }

    /// Returns the size of this rank's GPU arena, or 0 if it has none.
    pub fn gpu_bytes(&self) -> usize {
        self.comm.gpu_bytes()
    }

    /// Lets peers use this GPU memory in place, until the result is
    /// dropped. Returns `None` for memory that they cannot map, which calls stage as usual.
    pub fn register(&self, start: *const u8, bytes: usize) -> Option<Registration> {
        self.comm.register(start, bytes)
    }

    /// Returns the communicator's failure. A call on a GPU may fail after it has been enqueued.
    pub fn check(&self) -> Result<()> {
        self.comm.check()
    }

    /// Changes the limit of [`CommConfig::timeout`].
    pub fn set_timeout(&self, limit: Duration) {
        self.comm.shared().set_stall_timeout(limit);
    }

    /// Makes running and later calls fail. It is meant for another thread.
    pub fn abort(&self) {
        self.comm.abort();
    }

    /// The first half of [`Self::abort`]: calls may still use their buffers until they return.
    pub fn interrupt(&self) {
        self.comm.interrupt();
    }

    /// Like dropping it, but returns a failure that no call has reported.
    pub fn finalize(self) -> Result<()> {
        self.check().and_then(|()| self.close())
    }

    /// Like dropping it, for a communicator that is shared, but returns a failure that this finds.
    /// Later calls fail.
    pub fn close(&self) -> Result<()> {
        self.comm.close().inspect(|()| self.abort())
    }

    /// Runs a call on host memory, or enqueues one on device memory.
    ///
    /// # Safety
    /// The call's addresses are valid for its counts. Nothing else writes to its buffers, or reads
    /// its output, until it has returned or its stream has run it.
    #[inline]
    pub unsafe fn submit(&self, mut call: Call) -> Result<()> {
        // SAFETY: the call's buffers stay valid until it has returned or its stream has run it.
        unsafe { self.comm.submit(&mut call, |_| ()) }.map(drop)
    }

    /// Like [`Self::submit`], for a [`group`](crate::group).
    ///
    /// # Safety
    /// As for [`Self::submit`], whenever the result is run.
    pub unsafe fn prepare(&self, call: Call) -> Pending<'_> {
        Pending::new(self, self.comm.prepare(call))
    }

    /// Like [`Self::prepare`], but `file` runs the call, whatever its size range.
    ///
    /// # Safety
    /// As for [`Self::submit`], whenever the result is run. For a file that computes no collective,
    /// each buffer holds the chunks that this rank's steps name.
    pub unsafe fn prepare_with_file(&self, file: FileAlgorithm, call: Call) -> Pending<'_> {
        Pending::new(self, self.comm.prepare_with(file, call, false))
    }

    /// Returns the algorithm that such a call gets.
    pub fn algorithm(&self, memory: Memory, request: &Request) -> Result<Algorithm> {
        self.with_algo_cache(memory, |algo_cache| algo_cache.predict(request))
    }

    /// Returns every algorithm that could carry out such a call.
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
        let mut engine = self.comm.lock_engine();
        let engine = engine.as_mut().ok_or_else(|| Error::usage("the communicator was aborted"))?;
        engine.algo_cache(memory).map(use_it)
    }

    pub(super) fn wrap(comm: Arc<Comm>) -> Result<Self> {
        comm.place().map(|(rank, size)| Self { comm, rank, size })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A failure is on stderr by the time it is returned.
        let _ = self.comm.close();
    }
}
