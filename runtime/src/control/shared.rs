//! One rank of one communicator, as its callers and the service thread share it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use rcx_algorithms::PeerChannel;

use super::failure::AsyncError;
use super::finalize::FinalizeState;
use super::waiting::CpuWait;
use super::{ConnectHandle, KernelStatus, PeerTable};
use crate::base::os::random_number;
use crate::base::settings;
use crate::base::wait::{self, Doorbell};
use crate::bootstrap::Secret;
use crate::bootstrap::pm;
use crate::recorder::Recorder;
use crate::{Result, UniqueId};

/// The longest that anything sleeps without looking again, before it is stretched.
const NAP: Duration = Duration::from_millis(50);
/// The agent trusts a wait only if it was looked at in the last second.
pub(super) const MOST_BACKOFF: u32 = 8;
/// For each step of stretch.
const RANKS_PER_CORE: u32 = 32;
const TIME_IN_INIT: Duration = Duration::from_millis(250);

pub(crate) struct CommShared {
    pub(crate) key_name: u64,
    pub(crate) doorbell: Doorbell,
    pub(crate) recorder: Recorder,
    pub(crate) stall_timeout: Option<Duration>,
    pub(super) secret: OnceLock<Secret>,
    pub(super) peers: OnceLock<PeerTable>,
    pub(super) kernels: OnceLock<Arc<dyn KernelStatus>>,
    pub(super) error: AsyncError,
    pub(super) cpu_wait: Mutex<CpuWait>,
    /// What peers have sent to open links.
    pub(super) pending_accepts: Mutex<HashMap<PeerChannel, ConnectHandle>>,
    /// The IDs of communicators derived from this one, and how many ranks have yet to fetch each.
    pub(super) published: Mutex<HashMap<u64, (UniqueId, usize)>>,
    pub(super) finalize: Mutex<FinalizeState>,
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
            stall_timeout: settings::stall_timeout()?,
            secret: OnceLock::new(),
            peers: OnceLock::new(),
            kernels: OnceLock::new(),
            error: AsyncError::default(),
            cpu_wait: Mutex::default(),
            pending_accepts: Mutex::default(),
            published: Mutex::default(),
            finalize: Mutex::default(),
            is_closed: AtomicBool::new(false),
            opened: Instant::now(),
        })
    }

    /// From now on, peers that know the secret can reach this rank.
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

    /// How many times longer than usual to pause between looks. Hundreds of waiting ranks on a core
    /// would otherwise use all of it for looking. In init the crowd shows only in the time taken.
    pub(super) fn poll_backoff(&self) -> u32 {
        let poll_backoff = match self.peers.get() {
            Some(peers) => peers.ranks_per_core.div_ceil(RANKS_PER_CORE),
            None => self.opened.elapsed().div_duration_f32(TIME_IN_INIT) as u32,
        };
        poll_backoff.clamp(1, MOST_BACKOFF)
    }

    pub(super) fn limit_sleep(&self) {
        wait::wake_at(Instant::now() + NAP * self.poll_backoff());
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
