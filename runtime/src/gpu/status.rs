//! Reads the kernels' status page for the watchdog, and releases waiting kernels after a failure.
//!
//! A program that was built for NCCL expects a failed call to hold its stream, since frameworks
//! look for errors only from another thread. So its kernels go on waiting until it ends the
//! communicator or exits. Any other program's kernels exit as soon as the error is set.

use std::collections::HashSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Once, Weak};

use rcx_kernels::gpu::abi::{Status, StreamWaitFlags, Suspends, Wait};

use super::reg_offer;
use super::resources::{ResourceRef, Resources};
use super::setup::DeviceComm;
use crate::Signature;
use crate::base::os::{forks, lock};
use crate::bootstrap::ControlSocket;
use crate::control::{FailedCalls, KernelReport, KernelStatus, PendingPeer, WaitState};
use crate::proxy::ProxyStatus;

/// A GPU that other processes use too may not run a waiting kernel between two reports. So a wait
/// counts as over only after this many reports without it.
const QUIET_REPORTS: u32 = 5;
const MOST_REMEMBERED: usize = 4096;

/// The communicators whose kernels are held after a failure.
static HELD: Mutex<Vec<Weak<StatusReader>>> = Mutex::new(Vec::new());
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub(super) struct StatusReader {
    this: Weak<Self>,
    rank: u32,
    ranks: u32,
    suspends: bool,
    holds_after_failure: bool,
    proxy: Arc<ProxyStatus>,
    forks: u32,
    /// `None` once the executor is gone, so that the service thread never frees GPU memory.
    state: Mutex<Option<State>>,
}

struct State {
    resources: ResourceRef,
    waiting: WaitState,
    quiet_reports: u32,
    finished: u64,
    /// CTAs may be stuck in different calls, so only a wait not seen before counts as progress.
    seen: HashSet<(u32, [u64; 3])>,
}

/// The driver's own exit handlers may wait for running kernels. They were registered earlier, and
/// so run after this one.
extern "C" fn release_at_exit() {
    IS_EXITING.store(true, SeqCst);
    // In a forked child, the lock may have been taken by a thread that is gone.
    if let Ok(held) = HELD.try_lock() {
        held.iter()
            .filter_map(Weak::upgrade)
            .filter(|it| it.forks == forks())
            .for_each(|it| it.release());
    }
}

fn signature(words: &[AtomicU64; 3]) -> Signature {
    Signature(words.each_ref().map(|it| it.load(Relaxed)))
}

impl StatusReader {
    pub fn new(comm: &DeviceComm) -> Arc<Self> {
        static EXIT_HANDLER: Once = Once::new();
        if comm.stands_in_for_vendor {
            // SAFETY: the handler is a plain function of a library that is never unloaded.
            EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(release_at_exit) });
        }
        let state = State {
            resources: comm.resources.clone(),
            waiting: WaitState::default(),
            quiet_reports: 0,
            finished: 0,
            seen: HashSet::new(),
        };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            rank: comm.rank,
            ranks: comm.layout.ranks,
            suspends: comm.suspends,
            holds_after_failure: comm.stands_in_for_vendor,
            proxy: Arc::clone(&comm.proxy_status),
            forks: forks(),
            state: Mutex::new(Some(state)),
        })
    }

    pub fn detach(&self) {
        *lock(&self.state) = None;
    }

    /// Returns the waits since the last report. Ranks that have not entered a collective hide those
    /// that owe data, which are waiting for them too.
    fn take_needs(&self, status: &Status) -> Vec<PendingPeer> {
        let take = |Wait { call, peer }: &Wait| {
            let number = Some(call[0].swap(0, Acquire)).filter(|&it| it > 0)?;
            let (peer, Signature([_, count, fields])) =
                (peer.load(Relaxed) as u32, signature(call));
            (peer != self.rank).then(|| self.need(peer, Signature([number, count, fields])))
        };
        let [entry, data, senders, receivers] =
            status.waits.each_ref().map(|waits| waits.iter().filter_map(take).collect::<Vec<_>>());
        [if entry.is_empty() { data } else { entry }, senders, receivers].concat()
    }

    /// Returns what the stream waits for between two launches, where no kernel runs to say so.
    fn suspended_needs(&self, status: &Status, flags: &[StreamWaitFlags]) -> Vec<PendingPeer> {
        let (reason, own) = (status.suspend_reason.load(Acquire), &flags[self.rank as usize]);
        let is_at = |it: Suspends, flag: &AtomicU64| reason == it as u64 && flag.load(Relaxed) == 0;
        let is_awaited = |&peer: &u32| {
            let is_late = flags[peer as usize].arrivals.load(Relaxed) < own.arrivals.load(Relaxed);
            (is_at(Suspends::AtBarrier, &own.after_barrier) && is_late)
                || (is_at(Suspends::WhenBlocked, &own.after_messages)
                    && status.suspended.peer.load(Relaxed) == peer.into())
        };
        let call = signature(&status.suspended.call);
        (0..self.ranks).filter(is_awaited).map(|peer| self.need(peer, call)).collect()
    }

    fn wait_flags<'a>(&self, resources: &'a Resources) -> Option<&'a [StreamWaitFlags]> {
        Some(&resources.node_page.as_ref().filter(|_| self.suspends)?.contents().wait_flags)
    }

    fn need(&self, peer: u32, call: Signature) -> PendingPeer {
        PendingPeer { peer, call: Some(call), is_on_socket: self.proxy.is_connected_from(peer) }
    }
}

impl KernelStatus for StatusReader {
    fn report(&self) -> KernelReport {
        let mut state = lock(&self.state);
        let Some(State { resources, waiting, quiet_reports, finished, seen }) = &mut *state else {
            return KernelReport::default();
        };
        let status = resources.status();
        let mut needs = self.take_needs(status);
        if let Some(flags) = self.wait_flags(resources).filter(|_| needs.is_empty()) {
            needs = self.suspended_needs(status, flags);
        }
        // A replayed graph repeats its numbers, so it is the write that shows progress.
        let latest = status.finished.swap(0, Relaxed);
        let has_progressed =
            self.proxy.take_progress() | ((latest | status.has_progressed.swap(0, Relaxed)) != 0);
        // A launch may leave its report to the next, so a wait in a call implies that earlier ones
        // ended.
        let awaited = needs.iter().filter_map(|it| it.call).filter(|it| !it.is_message());
        let before_awaited = awaited.map(|it| it.number().saturating_sub(1)).min();
        *finished = latest.max(*finished).max(before_awaited.unwrap_or(0));
        *quiet_reports = if needs.is_empty() { quiet_reports.saturating_add(1) } else { 0 };
        if has_progressed || *quiet_reports >= QUIET_REPORTS || seen.len() > MOST_REMEMBERED {
            waiting.progress_count += 1;
            waiting.needs.clear();
            seen.clear();
        }
        if !needs.is_empty() {
            let known = seen.len();
            seen.extend(needs.iter().map(|need| (need.peer, need.call.unwrap_or_default().0)));
            waiting.progress_count += u64::from(seen.len() > known);
            waiting.idle_polls += 1;
            waiting.needs = needs;
        }
        let mismatch = Some(&status.mismatch).filter(|it| it.is_ready.load(Acquire) != 0);
        KernelReport {
            finished: *finished,
            has_progressed,
            waiting: waiting.clone(),
            mismatch: mismatch.map(|it| {
                (it.peer.load(Relaxed) as u32, signature(&it.ours), signature(&it.theirs))
            }),
            broken: self.proxy.failure(),
        }
    }

    fn has_waited(&self) -> bool {
        // A report overwrites the peer, and so clears this mark. Other readers ignore it.
        const SEEN: u64 = 1 << 63;
        let is_new = |wait: &&Wait| {
            wait.peer.load(Relaxed) & SEEN == 0 && wait.peer.fetch_or(SEEN, Relaxed) & SEEN == 0
        };
        let count =
            |it: &State| it.resources.status().waits.iter().flatten().filter(is_new).count();
        lock(&self.state).as_ref().map_or(0, count) > 0
    }

    fn on_failure(&self) -> FailedCalls {
        let calls = match lock(&self.state).as_ref().map(|it| &it.resources) {
            Some(it) if it.launches.counts.may_be_running(it.status()) => {
                let is_held = self.holds_after_failure && it.status().abort.load(Relaxed) == 0;
                if is_held { FailedCalls::Held } else { FailedCalls::Released }
            }
            _ => FailedCalls::None,
        };
        if self.holds_after_failure {
            let mut held = lock(&HELD);
            held.retain(|it| it.strong_count() > 0);
            held.push(self.this.clone());
        }
        if !self.holds_after_failure || IS_EXITING.load(SeqCst) {
            self.release();
        }
        calls
    }

    fn accept_memory(&self, socket: ControlSocket) {
        if let Some(state) = &*lock(&self.state) {
            reg_offer::accept(state.resources.clone(), socket);
        }
    }

    fn release(&self) {
        self.proxy.withdraw_buffers();
        if let Some(state) = &*lock(&self.state) {
            state.resources.status().abort.store(1, Release);
            if let Some(flags) = self.wait_flags(&state.resources) {
                flags[self.rank as usize].after_barrier.store(1, Release);
                flags[self.rank as usize].after_messages.store(1, Release);
            }
        }
    }
}
