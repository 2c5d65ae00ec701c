//! The state of one rank of a communicator that its calling threads and the service thread share.
//!
//! It holds the parts of the control plane, and does what involves several of them: guarding a
//! wait, and failing the communicator.
//!
//! A rank that finds a failure tells the ranks 1, 2, 4, … places after it, and each of those does
//! the same. Only then does its program see the error: a program may exit at once, and would
//! otherwise be mistaken for the cause.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::abort::AbortState;
use super::call_checker::CallChecker;
use super::connector::{Connector, PendingAccepts};
use super::finalize::{FinalizeState, MessageCounts};
use super::gpu_connector::{NetAccepts, SharedFifos};
use super::id_exchange::IdExchange;
use super::request::{self, TIME_TO_ANSWER};
use super::wait_tracker::WaitTracker;
use super::{FailedCalls, KernelStatus, PeerTable, PendingPeer};
use crate::base::os::{lock, random_number};
use crate::base::wait::{self, Doorbell};
use crate::base::{log, settings};
use crate::bootstrap::{Secret, pm};
use crate::recorder::{Failure, Recorder};
use crate::transport::NetTransport;
use crate::{Error, ErrorKind, Result, Signature};

/// The longest that a wait sleeps without polling, before the back-off multiplies it.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// Caps the back-off, because the agent trusts a wait only if the rank polled in the last second.
pub(super) const MOST_BACKOFF: u32 = 8;
/// The back-off grows by one for every this many ranks on a core.
const RANKS_PER_CORE: u32 = 32;
const TIME_IN_INIT: Duration = Duration::from_millis(250);
/// How long a rank that has lost a peer waits for the error broadcast that says why.
pub(super) const TIME_TO_SETTLE: Duration = Duration::from_millis(150);

static HAS_RETURNED_MISMATCH: AtomicBool = AtomicBool::new(false);

pub(crate) struct CommShared {
    pub(crate) key_name: u64,
    pub(crate) doorbell: Doorbell,
    pub(crate) recorder: Recorder,
    pub(crate) ids: IdExchange,
    pub(super) secret: OnceLock<Secret>,
    pub(super) peers: OnceLock<PeerTable>,
    pub(super) kernels: OnceLock<Arc<dyn KernelStatus>>,
    pub(super) error: AbortState,
    pub(super) waits: WaitTracker,
    pub(super) accepts: PendingAccepts,
    pub(super) fifos: SharedFifos,
    pub(super) transport: OnceLock<Arc<dyn NetTransport>>,
    /// The transport between hosts, unless that is TCP.
    pub(crate) rdma: OnceLock<Arc<dyn NetTransport>>,
    pub(super) net_accepts: Arc<NetAccepts>,
    pub(super) finalize: FinalizeState,
    stall_timeout: Mutex<Option<Duration>>,
    mismatch_peer: Mutex<Option<(u32, Signature)>>,
    /// Whether calls that had already returned were unfinished on the GPU at the failure.
    has_failed_calls: AtomicBool,
    has_returned_failure: AtomicBool,
    is_closed: AtomicBool,
    opened: Instant,
}

impl CommShared {
    pub(super) fn new() -> Result<Self> {
        // A program that brings its own ID needs no agent, so an unreachable one is no error here.
        let page = pm::attach().ok().flatten().map(|reply| &reply.page);
        Ok(Self {
            key_name: random_number()?,
            doorbell: Doorbell::new()?,
            recorder: Recorder::new(page),
            stall_timeout: Mutex::new(settings::stall_timeout()?),
            ids: IdExchange::default(),
            secret: OnceLock::new(),
            peers: OnceLock::new(),
            kernels: OnceLock::new(),
            error: AbortState::default(),
            waits: WaitTracker::default(),
            accepts: PendingAccepts::default(),
            fifos: SharedFifos::default(),
            transport: OnceLock::new(),
            rdma: OnceLock::new(),
            net_accepts: Arc::default(),
            finalize: FinalizeState::default(),
            mismatch_peer: Mutex::default(),
            has_failed_calls: AtomicBool::new(false),
            has_returned_failure: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            opened: Instant::now(),
        })
    }

    pub(crate) fn stall_timeout(&self) -> Option<Duration> {
        *lock(&self.stall_timeout)
    }

    /// Sets the program's own limit, which `RCX_STALL_TIMEOUT` overrides.
    pub(crate) fn set_stall_timeout(&self, limit: Duration) {
        if settings::text(&["RCX_STALL_TIMEOUT"]).is_none() {
            *lock(&self.stall_timeout) = Some(limit);
        }
    }

    /// Sets the secret with which peers authenticate to this rank's service thread.
    pub(crate) fn admit_callers_with(&self, secret: Secret) {
        self.secret.get_or_init(|| secret);
    }

    pub(crate) fn install(&self, peers: PeerTable) -> &PeerTable {
        self.peers.get_or_init(|| peers)
    }

    /// # Panics
    /// Before the rendezvous has ended.
    pub(crate) fn peers(&self) -> &PeerTable {
        self.peers.get().expect("the ranks have met")
    }

    pub(crate) fn attach_kernels(&self, kernels: Arc<dyn KernelStatus>) {
        self.kernels.get_or_init(|| kernels);
    }

    /// Sets the transport over which peers connect their GPUs' FIFOs to this rank.
    pub(crate) fn attach_transport(&self, transport: Arc<dyn NetTransport>) {
        self.transport.get_or_init(|| transport);
    }

    pub(crate) fn net_accepts(&self) -> Arc<NetAccepts> {
        Arc::clone(&self.net_accepts)
    }

    /// Sets up connections for `call`, which is `None` in init.
    pub(crate) fn connector(&self, call: Option<Signature>) -> Connector<'_> {
        let Self { accepts, fifos, waits, .. } = self;
        Connector {
            peers: self.peers(),
            accepts,
            fifos,
            waits: Some(waits),
            rdma: self.rdma.get().map(|it| &**it),
            call,
        }
    }

    pub(crate) fn checker(&self) -> CallChecker<'_> {
        let Self { recorder, mismatch_peer, .. } = self;
        CallChecker { peers: self.peers(), recorder, mismatch_peer }
    }

    /// Tells the watchdog of an awaited peer. Every future that is pending on a peer calls this.
    pub(crate) fn waiting_for(&self, pending: PendingPeer) {
        wait::set_spin_policy(self.peers().spin_policy());
        self.waits.add(pending);
    }

    /// Compares this rank's last calls with its neighbours'.
    pub(crate) async fn finalize_check(&self, counts: &MessageCounts) -> Result<()> {
        self.finalize.check(self.checker(), counts).await
    }

    /// Returns the communicator's failure, if it has one.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.error.check().inspect_err(|it| self.note_returned(it))
    }

    #[cold]
    fn note_returned(&self, error: &Error) {
        self.has_returned_failure.store(true, Ordering::Relaxed);
        HAS_RETURNED_MISMATCH.fetch_or(error.kind() == ErrorKind::Mismatch, Ordering::Relaxed);
    }

    /// Returns whether calls on the GPU have failed, and no function has returned that failure yet.
    pub(crate) fn has_unreported_failure(&self) -> bool {
        self.has_failed_calls.load(Ordering::Acquire)
            && !self.has_returned_failure.load(Ordering::Relaxed)
    }

    /// Returns whether any communicator of this process has returned a mismatch to the program.
    pub(crate) fn has_returned_mismatch() -> bool {
        HAS_RETURNED_MISMATCH.load(Ordering::Relaxed)
    }

    /// Fails the communicator on this rank alone. Peers find out if and when they need the rank.
    pub(crate) fn abort(&self) {
        self.error.set(Error::new(ErrorKind::Aborted, "the communicator was aborted"));
        // A started call that never ends must not count as a wait.
        self.recorder.abandoned();
        self.publish_error();
    }

    /// Makes a failed communicator's kernels exit, so that their streams continue.
    pub(crate) fn release_streams(&self) {
        self.kernels.get().inspect(|it| it.release());
        self.recorder.released();
    }

    /// Runs `work` until it ends or the communicator fails. Its own error fails the communicator.
    /// A communicator has one guard at a time.
    pub(crate) async fn guard<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        let mut is_shown = false;
        let result = poll_fn(|context| {
            let about_to_sleep = wait::about_to_sleep();
            if about_to_sleep {
                self.doorbell.listen();
                // At the rendezvous a rank waits only for sockets and timers, and may wait long.
                if self.secret.get().is_none() || self.peers.get().is_some() {
                    self.limit_sleep();
                }
            }
            let progress_count = wait::progress_count();
            let poll = match self.check() {
                Ok(()) => work.as_mut().poll(context),
                Err(error) => Poll::Ready(Err(error)),
            };
            if is_shown || about_to_sleep {
                let has_moved = poll.is_ready() || wait::progress_count() != progress_count;
                is_shown = self.waits.end_poll(about_to_sleep, has_moved);
            }
            poll
        })
        .await;
        match result {
            Ok(value) => Ok(value),
            Err(error) => {
                Err(Box::pin(self.fail(error)).await).inspect_err(|it| self.note_returned(it))
            }
        }
    }

    /// Fails the communicator on all ranks. Returns its first failure, which may be an earlier one.
    pub(crate) async fn fail(&self, error: Error) -> Error {
        let published = || wait::until(|| self.error.check().err());
        let better = match (error.kind(), self.peers.get()) {
            (ErrorKind::Mismatch, Some(_)) => self.checker().explain().await,
            (ErrorKind::LostPeer, Some(_)) => wait::timeout(TIME_TO_SETTLE, published()).await,
            _ => None,
        };
        self.broadcast_error(better.unwrap_or(error)).await;
        published().await
    }

    /// Like [`Self::fail`], but broadcasts `error` as it is, without looking for its root cause.
    pub(super) async fn broadcast_error(&self, error: Error) {
        /// Publishes the failure even if the future is dropped half way.
        struct Publish<'a>(&'a CommShared);
        impl Drop for Publish<'_> {
            fn drop(&mut self) {
                self.0.publish_error();
            }
        }

        let peers = self.peers.get();
        let for_peers = peers.map(|peers| peers.error_for_peers(&error));
        let error = match peers {
            Some(peers) => peers.error_for_self(error, self.finalize.has_begun()),
            None => error,
        };
        if !self.error.set(error.clone()) {
            return;
        }
        let _publish = Publish(self);
        let Some((peers, for_peers)) = peers.zip(for_peers) else {
            self.recorder.failed(&Failure { error: error.clone(), culprit: None });
            return log::failure(None, &error);
        };
        let culprit = error.culprit().or(for_peers.culprit());
        let culprit = culprit.and_then(|rank| peers.info(rank).job_rank);
        self.recorder.failed(&Failure { error: error.clone(), culprit });
        log::failure(Some(&peers.name(peers.rank)), &error);

        let distances = (0..u32::BITS).map(|bit| 1 << bit).take_while(|&it| it < peers.size());
        let neighbours = distances.map(|distance| (peers.rank + distance) % peers.size());
        let sends = neighbours.map(|peer| request::send_error(peers, peer, for_peers.clone()));
        wait::timeout(TIME_TO_ANSWER, wait::join_all(sends)).await;
    }

    fn publish_error(&self) {
        self.error.publish();
        self.doorbell.notify();
        self.accepts.close();
        self.net_accepts.clear();
        let Some(kernels) = self.kernels.get() else { return };
        let kind = self.error.cause().map(|it| it.kind());
        // The flag is set first, since the program may continue as soon as its kernels exit.
        self.has_failed_calls.store(kind != Some(ErrorKind::Aborted), Ordering::Release);
        match kernels.on_failure() {
            FailedCalls::None => self.has_failed_calls.store(false, Ordering::Release),
            // The launcher ends a job for a mismatch by itself.
            FailedCalls::Held if kind != Some(ErrorKind::Mismatch) => self.recorder.held(),
            FailedCalls::Held | FailedCalls::Released => {}
        }
    }

    /// The multiplier for poll intervals. Hundreds of waiting ranks on a core would otherwise use
    /// all of it for polling. Before the peer info arrives, it is estimated from the time in init.
    pub(super) fn poll_backoff(&self) -> u32 {
        let backoff = match self.peers.get() {
            Some(peers) => peers.ranks_per_core.div_ceil(RANKS_PER_CORE),
            None => self.opened.elapsed().div_duration_f32(TIME_IN_INIT) as u32,
        };
        backoff.clamp(1, MOST_BACKOFF)
    }

    fn limit_sleep(&self) {
        wait::wake_at(Instant::now() + LONGEST_SLEEP * self.poll_backoff());
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
    }

    /// Runs a task of the service thread, and drops it soon after the communicator has gone.
    pub(super) async fn while_open<F: Future>(&self, task: F) {
        let mut task = pin!(task);
        poll_fn(|context| {
            if self.is_closed.load(Ordering::Acquire) {
                return Poll::Ready(());
            }
            self.limit_sleep();
            task.as_mut().poll(context).map(drop)
        })
        .await;
    }
}
