//! Tells the service thread what the kernels have written to their status block.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rcx_kernels::gpu::layout::{NONE, Status};

use super::resources::Lease;
use crate::Signature;
use crate::os::lock;
use crate::service::{KernelReport, KernelWatch, Need, Waiting};

/// A GPU that other processes use too may not run a waiting kernel between two reports. A wait
/// counts as over after this many without word from it.
const QUIET_REPORTS: u32 = 5;
const MOST_REMEMBERED: usize = 4096;

pub(super) struct Watch {
    rank: u32,
    ranks: u32,
    /// `None` once the executor is gone, so that the service thread never frees GPU memory.
    state: Mutex<Option<State>>,
}

struct State {
    resources: Lease,
    waiting: Waiting,
    quiet_reports: u32,
    finished: u64,
    /// Blocks may wait in different calls for good, so only a wait not seen before is progress.
    seen: HashSet<(u32, [u64; 3])>,
}

impl Watch {
    pub fn new(resources: Lease, rank: u32, ranks: u32) -> Self {
        let state = State {
            resources,
            waiting: Waiting::default(),
            quiet_reports: 0,
            finished: 0,
            seen: HashSet::new(),
        };
        Self { rank, ranks, state: Mutex::new(Some(state)) }
    }

    pub fn detach(&self) {
        *lock(&self.state) = None;
    }

    /// The waits since the last report. If a rank has not entered a collective, the others that
    /// owe data are waiting for it too.
    fn take_needs(&self, status: &Status) -> Vec<Need> {
        let [entry, data, senders, receivers] = status.waits.each_ref().map(|waits| {
            let needs = (0..self.ranks).zip(waits).filter_map(|(peer, [number, count, fields])| {
                let number =
                    Some(number.swap(0, Acquire)).filter(|&it| it > 0 && peer != self.rank)?;
                let call = Signature([number, count.load(Relaxed), fields.load(Relaxed)]);
                Some(Need { peer, call: Some(call), is_on_socket: false })
            });
            needs.collect::<Vec<_>>()
        });
        [if entry.is_empty() { data } else { entry }, senders, receivers].concat()
    }

    fn mismatch(&self, status: &Status) -> Option<(u32, Signature, Signature)> {
        let mismatch = Some(&status.mismatch).filter(|it| it.ready.load(Acquire) != 0)?;
        let of = |rank: u32| {
            Signature(
                mismatch.of_rank[rank as usize].each_ref().map(|it: &AtomicU64| it.load(Relaxed)),
            )
        };
        let peer = match mismatch.peer.load(Relaxed) as u32 {
            NONE => (0..self.ranks).find(|&peer| of(peer) != of(self.rank))?,
            sender => sender,
        };
        Some((peer, of(self.rank), of(peer)))
    }
}

impl KernelWatch for Watch {
    fn report(&self) -> KernelReport {
        let mut state = lock(&self.state);
        let Some(State { resources, waiting, quiet_reports, finished, seen }) = &mut *state else {
            return KernelReport::default();
        };
        let status = resources.status();
        let needs = self.take_needs(status);
        // A replayed graph repeats its numbers, so it is the write that shows progress.
        let latest = status.finished.swap(0, Relaxed);
        let has_finished_more = (latest | status.messages_moved.swap(0, Relaxed)) != 0;
        *finished = latest.max(*finished);
        *quiet_reports = if needs.is_empty() { quiet_reports.saturating_add(1) } else { 0 };
        if has_finished_more || *quiet_reports >= QUIET_REPORTS || seen.len() > MOST_REMEMBERED {
            waiting.moves += 1;
            waiting.needs.clear();
            seen.clear();
        }
        if !needs.is_empty() {
            let known = seen.len();
            seen.extend(needs.iter().map(|need| (need.peer, need.call.unwrap_or_default().0)));
            waiting.moves += u64::from(seen.len() > known);
            waiting.looks += 1;
            waiting.needs = needs;
        }
        KernelReport {
            finished: *finished,
            waiting: waiting.clone(),
            mismatch: self.mismatch(status),
        }
    }

    fn abort(&self) {
        if let Some(state) = &*lock(&self.state) {
            state.resources.status().abort.store(1, Release);
        }
    }
}
