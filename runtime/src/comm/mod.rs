//! Communicators: init, the validation and numbering of calls, and groups. The Rust API and the C
//! ABI call this module, and it drives the bootstrap, the control plane and the executors.

mod algo_cache;
mod buffer;
mod communicator;
mod config;
mod derive;
mod element;
mod engine;
mod exit;
mod group;
mod in_flight;
mod init;
mod lone_call;
mod mailbox;
mod message;
mod network;
mod outcome;
mod prepare;
mod query;
mod queue;
mod typed;

pub use buffer::{DeviceBuffer, HostBuffer};
pub use communicator::Communicator;
pub use config::{CommConfig, PendingInit};
pub use element::{Element, F8E4M3, F8E5M2};
pub use group::{GroupOp, estimate, run_group};
pub use in_flight::InFlight;
pub use init::InitKind;
pub use message::{Direction, Message, Received};
pub use prepare::Prepared;
pub use typed::{Pending, estimate_group, group, start};

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::task::Poll;
use std::time::{Duration, Instant};

use rcx_kernels::gpu::MemoryKind;

use crate::base::os::registered::{HostRegistration, Owner};
use crate::base::os::{buffers, lock};
use crate::base::wait::{self, SpinPolicy};
use crate::control::{CommShared, ServiceRegistration};
use crate::gpu::{Gpu, Registration};
use crate::{Error, ErrorKind, Result};
use engine::Engine;
use mailbox::Mailbox;
use queue::Queue;

type HeldEngine<'a> = MutexGuard<'a, Option<Engine>>;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// If false, work that would wait for a peer runs on a background thread.
    pub is_blocking: bool,
    /// The most CTAs that one GPU kernel may use.
    pub most_blocks: Option<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self { is_blocking: true, most_blocks: None }
    }
}

/// One rank's state of a communicator. It exists from before init until the last reference drops.
pub struct Comm {
    /// `None` until init has ended, and after an abort.
    engine: Mutex<Option<Engine>>,
    queue: Arc<Queue>,
    mailbox: Mailbox,
    service: ServiceRegistration,
    pub gpu: Option<Gpu>,
    pub config: Config,
    /// This rank and the number of ranks, once init has ended.
    place: OnceLock<(u32, u32)>,
    /// The number of this communicator's operations that are running in the background.
    background: AtomicUsize,
    /// The number of earlier shrinks, keyed by the fingerprint of the excluded ranks.
    shrinks: Mutex<HashMap<u64, u64>>,
}

impl Comm {
    /// Creates a communicator, which is usable once [`GroupOp::Init`] has run.
    pub fn new(gpu: Option<Gpu>, config: Config) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            engine: Mutex::new(None),
            queue: Arc::default(),
            mailbox: Mailbox::default(),
            service: ServiceRegistration::new()?,
            gpu,
            config,
            place: OnceLock::new(),
            background: AtomicUsize::new(0),
            shrinks: Mutex::default(),
        }))
        .inspect(exit::register)
    }

    fn shared(&self) -> &Arc<CommShared> {
        &self.service.shared
    }

    /// Returns this rank and the number of ranks. Fails unless the communicator can take a call
    /// now.
    #[inline]
    pub fn place(&self) -> Result<(u32, u32)> {
        if !self.service.is_in_own_process() {
            return Err(Error::usage(
                "a forked child cannot use its parent's communicator; make a new one",
            ));
        }
        match self.place.get().filter(|_| !self.is_in_progress()) {
            Some(&place) => Ok(place),
            None => self.check().and(Err(not_ready())),
        }
    }

    /// Like [`Self::place`], but succeeds while background work is running.
    fn place_after_init(&self) -> Result<(u32, u32)> {
        let known = self.place.get().filter(|_| self.service.is_in_own_process());
        known.map_or_else(|| self.place(), |&place| Ok(place))
    }

    /// Fails while background work is running, unless the communicator has failed already.
    pub fn check_idle(&self) -> Result<()> {
        let is_busy =
            self.is_in_progress() && self.service.is_in_own_process() && self.check().is_ok();
        if is_busy { Err(not_ready()) } else { Ok(()) }
    }

    pub fn is_in_progress(&self) -> bool {
        self.background.load(Ordering::Acquire) > 0
    }

    /// Returns the communicator's failure, if it has one.
    pub fn check(&self) -> Result<()> {
        self.shared().check()
    }

    /// Lets peers use this device memory directly, for as long as the result lives.
    pub fn register(&self, start: *const u8, bytes: usize) -> Option<Registration> {
        self.gpu.as_ref().filter(|_| self.service.is_in_own_process())?.register(start, bytes)
    }

    /// Lets RDMA use this host memory without a copy in large calls, for as long as the result lives.
    /// Returns `None` for a GPU's memory, and for rcx's own buffers, which are registered already.
    pub fn register_on_host(&self, start: *const u8, bytes: usize) -> Option<HostRegistration> {
        let is_wanted = self.service.is_in_own_process()
            && !matches!(MemoryKind::of(start), MemoryKind::Device | MemoryKind::Managed)
            && buffers::find(start, bytes).is_none();
        let owner = Owner::Communicator(Arc::as_ptr(self.shared()).addr());
        is_wanted.then(|| HostRegistration::new(start, bytes, owner))
    }

    /// The first half of [`Self::abort`], which does not wait. One communicator's kernels may be
    /// queued behind another's, so a group of aborts does this for all before it waits for any.
    pub fn interrupt(&self) {
        if self.service.is_in_own_process() {
            self.shared().abort();
            self.shared().release_streams();
        }
    }

    /// Ends running calls and kernels, and returns once none touches the caller's buffers.
    pub fn abort(&self) {
        if self.service.is_in_own_process() {
            self.interrupt();
            let engine = lock(&self.engine).take();
            drop(engine);
        }
    }

    /// Finalizes a communicator that is about to be dropped. It does not repeat a failure that an
    /// earlier function has returned.
    pub fn close(&self) -> Result<()> {
        if self.service.is_in_own_process() {
            self.end_requests();
        }
        let is_unreported = self.shared().has_unreported_failure();
        if self.place().is_err() || self.check().is_err() {
            self.abort();
            return if is_unreported { self.check() } else { Ok(()) };
        }
        wait::block_on(self.finalize())
    }

    /// Waits for enqueued work, and compares this rank's last calls with its neighbours'.
    async fn finalize(&self) -> Result<()> {
        self.with_engine(async |engine| engine.finalize(self.shared(), &self.mailbox).await).await
    }

    /// Runs `work` under the communicator's failure guard, with the engine to itself.
    #[inline]
    async fn with_engine<T>(&self, work: impl AsyncFnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        self.with_held_engine(None, work).await
    }

    /// Like [`Self::with_engine`], for a caller that may hold the engine already.
    #[inline]
    #[expect(
        clippy::await_holding_lock,
        reason = "futures stay on one thread, and nothing blocks on it but abort"
    )]
    async fn with_held_engine<T>(
        &self,
        held: Option<HeldEngine<'_>>,
        work: impl AsyncFnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        let mut engine = match held.or_else(|| self.try_engine()) {
            Some(engine) => engine,
            None => Box::pin(self.wait_for_engine()).await,
        };
        let Some(engine) = engine.as_mut() else {
            return self.check().and(Err(Error::new(ErrorKind::Internal, "init has not ended")));
        };
        let unfinished = AbortOnDrop(self.shared(), engine);
        let result = self.guard(pin!(work(unfinished.1))).await;
        // The peers know of the failure by now, so they do not blame a connection that closes.
        if result.is_err() {
            unfinished.1.withdraw();
        }
        std::mem::forget(unfinished);
        result
    }

    /// Runs `work` under the failure guard, and moves tagged messages meanwhile. The caller holds
    /// the engine.
    #[inline]
    async fn guard<T>(&self, mut work: Pin<&mut impl Future<Output = Result<T>>>) -> Result<T> {
        let both = poll_fn(|context| {
            if self.mailbox.is_active() {
                self.mailbox.poll(self.shared(), context)?;
            }
            work.as_mut().poll(context)
        });
        self.shared().guard(pin!(both)).await
    }

    #[inline]
    fn try_engine(&self) -> Option<HeldEngine<'_>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Locks the engine without blocking, since another future of this thread's group may hold it.
    async fn wait_for_engine(&self) -> HeldEngine<'_> {
        let _contender = self.contend();
        poll_fn(|_| {
            wait::set_spin_policy(SpinPolicy::Yield);
            wait::wake_at(Instant::now() + Duration::from_millis(1));
            self.try_engine().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Locks the engine outside a future.
    fn lock_engine(&self) -> HeldEngine<'_> {
        self.try_engine().unwrap_or_else(|| {
            let _contender = self.contend();
            lock(&self.engine)
        })
    }
}

fn not_ready() -> Error {
    Error::argument(
        "the communicator is not ready; end the group that makes it, and if it is non-blocking \
         wait until ncclCommGetAsyncError no longer says ncclInProgress",
    )
}

/// Aborts the communicator if a call is dropped half done, by a panic or by the abort of its split.
/// Such a call leaves connections and shared buffers in a state that no later call can use.
struct AbortOnDrop<'a>(&'a CommShared, &'a mut Engine);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        self.0.abort();
        self.1.withdraw();
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if self.service.is_in_own_process() {
            self.queue.close();
        } else {
            // A forked child must not free the GPU memory or the connections of its parent.
            std::mem::forget((lock(&self.engine).take(), std::mem::take(&mut self.mailbox)));
        }
    }
}
