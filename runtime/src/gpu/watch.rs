//! Tells the service thread what the kernels have written to their status block.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rcx_kernels::gpu::layout::{Gate, NONE, Parks, Status};

use super::open::Opened;
use super::resources::{Lease, Resources};
use crate::Signature;
use crate::base::os::lock;
use crate::control::{KernelReport, KernelStatus, PendingPeer, WaitState};

/// A GPU that other processes use too may not run a waiting kernel between two reports. A wait
/// counts as over after this many without word from it.
const QUIET_REPORTS: u32 = 5;
const MOST_REMEMBERED: usize = 4096;

pub(super) struct Watch {
    /// Kernels count ranks within the team.
    team: Vec<u32>,
    rank: u32,
    parks: bool,
    /// `None` once the executor is gone, so that the service thread never frees GPU memory.
    state: Mutex<Option<State>>,
}

struct State {
    resources: Lease,
    waiting: WaitState,
    quiet_reports: u32,
    finished: u64,
    /// Blocks may wait in different calls for good, so only a wait not seen before is progress.
    seen: HashSet<(u32, [u64; 3])>,
}

impl Watch {
    pub fn new(opened: &Opened) -> Self {
        let state = State {
            resources: opened.resources.clone(),
            waiting: WaitState::default(),
            quiet_reports: 0,
            finished: 0,
            seen: HashSet::new(),
        };
        Self {
            team: opened.team.clone(),
            rank: opened.rank,
            parks: opened.geometry.parks(),
            state: Mutex::new(Some(state)),
        }
    }

    pub fn detach(&self) {
        *lock(&self.state) = None;
    }

    /// The waits since the last report. If a rank has not entered a collective, the others that
    /// owe data are waiting for it too.
    fn take_needs(&self, status: &Status) -> Vec<PendingPeer> {
        let [entry, data, senders, receivers] = status.waits.each_ref().map(|waits| {
            let needs = (0..self.team.len() as u32).zip(waits).filter_map(
                |(peer, [number, count, fields])| {
                    let number =
                        Some(number.swap(0, Acquire)).filter(|&it| it > 0 && peer != self.rank)?;
                    let call = Signature([number, count.load(Relaxed), fields.load(Relaxed)]);
                    Some(self.need(peer, call))
                },
            );
            needs.collect::<Vec<_>>()
        });
        [if entry.is_empty() { data } else { entry }, senders, receivers].concat()
    }

    /// What the stream waits for at a shut gate, where no kernel runs to say so again.
    fn parked_needs(&self, status: &Status, gates: &[Gate]) -> Vec<PendingPeer> {
        let (parked, own) = (&status.parked, &gates[self.rank as usize]);
        let reason = parked.reason.load(Acquire);
        let is_at =
            |parks: Parks, gate: &AtomicU64| reason == parks as u64 && gate.load(Relaxed) == 0;
        let is_awaited = |&peer: &u32| {
            let is_late = gates[peer as usize].arrivals.load(Relaxed) < own.arrivals.load(Relaxed);
            (is_at(Parks::AtMeeting, &own.to_meeting) && is_late)
                || (is_at(Parks::WhenBlocked, &own.to_messages)
                    && parked.peer.load(Relaxed) == peer.into())
        };
        let call = Signature(parked.call.each_ref().map(|it| it.load(Relaxed)));
        (0..self.team.len() as u32).filter(is_awaited).map(|peer| self.need(peer, call)).collect()
    }

    fn gates<'a>(&self, resources: &'a Resources) -> Option<&'a [Gate]> {
        Some(&resources.commons.as_ref().filter(|_| self.parks)?.contents().gates)
    }

    fn need(&self, peer: u32, call: Signature) -> PendingPeer {
        PendingPeer { peer: self.team[peer as usize], call: Some(call), is_on_socket: false }
    }

    fn mismatch(&self, status: &Status) -> Option<(u32, Signature, Signature)> {
        let mismatch = Some(&status.mismatch).filter(|it| it.ready.load(Acquire) != 0)?;
        let of = |rank: u32| {
            Signature(
                mismatch.of_rank[rank as usize].each_ref().map(|it: &AtomicU64| it.load(Relaxed)),
            )
        };
        let peer = match mismatch.peer.load(Relaxed) as u32 {
            NONE => (0..self.team.len() as u32).find(|&peer| of(peer) != of(self.rank))?,
            sender => sender,
        };
        Some((self.team[peer as usize], of(self.rank), of(peer)))
    }
}

impl KernelStatus for Watch {
    fn report(&self) -> KernelReport {
        let mut state = lock(&self.state);
        let Some(State { resources, waiting, quiet_reports, finished, seen }) = &mut *state else {
            return KernelReport::default();
        };
        let status = resources.status();
        let mut needs = self.take_needs(status);
        if let Some(gates) = self.gates(resources).filter(|_| needs.is_empty()) {
            needs = self.parked_needs(status, gates);
        }
        // A replayed graph repeats its numbers, so it is the write that shows progress.
        let latest = status.finished.swap(0, Relaxed);
        let has_finished_more = (latest | status.messages_moved.swap(0, Relaxed)) != 0;
        // A launch may have left it to the one that now waits to report.
        let awaited = needs.iter().filter_map(|it| it.call).filter(|it| !it.is_message());
        let before_awaited = awaited.map(|it| it.number().saturating_sub(1)).min();
        *finished = latest.max(*finished).max(before_awaited.unwrap_or(0));
        *quiet_reports = if needs.is_empty() { quiet_reports.saturating_add(1) } else { 0 };
        if has_finished_more || *quiet_reports >= QUIET_REPORTS || seen.len() > MOST_REMEMBERED {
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
        KernelReport {
            finished: *finished,
            waiting: waiting.clone(),
            mismatch: self.mismatch(status),
        }
    }

    fn abort(&self) {
        if let Some(state) = &*lock(&self.state) {
            state.resources.status().abort.store(1, Release);
            if let Some(gates) = self.gates(&state.resources) {
                gates[self.rank as usize].to_meeting.store(1, Release);
                gates[self.rank as usize].to_messages.store(1, Release);
            }
        }
    }
}
