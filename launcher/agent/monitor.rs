//! Reads what a rank is doing from its recorder page and from /proc, for the summaries and
//! statuses that the agent sends to the supervisor.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use rcx_runtime::recorder::{CommunicatorState, Page, Phase, Snapshot};

use super::blocked::{BlockedEvidence, Sockets};
use super::conn::HeadConn;
use super::descendants::{Process, Tree, threads};
use super::pace::PaceMeter;
use super::progress::Progress;
use super::stack::is_stopped_by_another;
use super::trace::TraceSender;
use crate::base::os;
use crate::protocol::pace::PaceSample;
use crate::protocol::{Activity, RankStatus, RanksSummary};

/// An OOM kill explains an exit up to this much later, since freeing a large process takes time.
const MEMORY_KILL_WINDOW: Duration = Duration::from_secs(30);
/// Reading the kernel's counts is the larger part of an idle agent's work.
const BETWEEN_MEMORY_SAMPLES: Duration = Duration::from_secs(3);

/// Once no page of the host has changed for this long, they are read less often.
const AT_REST_AFTER: Duration = Duration::from_secs(5);

pub struct RankMonitor {
    rank: Pid,
    /// The process that last asked for the page. Behind a wrapper it is a descendant of `rank`.
    client: Pid,
    page: Option<Page>,
    /// The index of the next trace event to send, if the rank is traced.
    traced: Option<u64>,
    /// The next status is to hold the page's whole call history.
    pub wants_history: bool,
    last: Snapshot,
    changed: Instant,
    blocked_evidence: BlockedEvidence,
    progress: Progress,
    progressed: Option<Instant>,
    started: Instant,
    pace: PaceMeter,
}

impl RankMonitor {
    pub fn new(rank: Pid) -> Self {
        let (last, changed) = (Snapshot::default(), Instant::now());
        Self {
            rank,
            client: rank,
            page: None,
            traced: None,
            wants_history: false,
            last,
            changed,
            blocked_evidence: BlockedEvidence::default(),
            progress: Progress::default(),
            progressed: None,
            started: changed,
            pace: PaceMeter::default(),
        }
    }

    pub fn attach(&mut self, client: Pid, is_traced: bool) -> Option<&Page> {
        self.client = client;
        self.page = self.page.take().or_else(|| Page::create().ok());
        let page = self.page.as_ref()?;
        if is_traced {
            page.start_trace();
            self.traced.get_or_insert(0);
        }
        Some(page)
    }

    pub fn page(&self) -> Option<&Page> {
        self.page.as_ref()
    }

    pub fn send_trace(&mut self, rank: u32, sender: &mut TraceSender, head: &mut HeadConn) {
        let Some((page, next)) = self.page.as_ref().zip(self.traced.as_mut()) else { return };
        let (events, lost) = page.trace(next);
        if !events.is_empty() {
            sender.send(rank, events, lost, head);
        }
    }

    /// The process that has used the library. It may have exited since.
    pub fn client(&self) -> Option<Pid> {
        self.page.as_ref().map(|_| self.client)
    }

    pub fn snapshot(&self) -> Snapshot {
        self.page.as_ref().map(Page::snapshot).unwrap_or_default()
    }

    pub fn discount(&mut self, time: Duration) {
        self.changed = (self.changed + time).min(Instant::now());
        self.progressed = self.progressed.map(|at| at + time);
        self.pace.restart();
    }

    pub fn take_pace(&mut self) -> Option<PaceSample> {
        // Without its kernels' times, a vendor's library would seem never to wait.
        let is_timed = |it: &CommunicatorState| {
            it.history.as_ref().is_none_or(|it| it.kernels.is_some_and(|it| it.started > 0))
        };
        self.last.communicators.iter().find(|it| is_timed(it))?;
        let waits = |it: &CommunicatorState| it.is_in_call() || it.running().is_some();
        let is_waiting = self.last.communicators.iter().any(waits);
        let waiting = if is_waiting { self.changed.elapsed() } else { Duration::ZERO };
        self.pace.take(self.started.elapsed(), waiting)
    }

    pub fn sample(&mut self, summary: &mut RanksSummary) {
        let unchanged = self.refresh();
        self.page.iter().for_each(|page| self.pace.add(self.started.elapsed(), &page.paces()));
        summary.uses_library |= self.page.is_some();
        summary.is_active |= self.page.is_some() && unchanged < AT_REST_AFTER;
        summary.uses_vendors_library |=
            self.last.communicators.iter().any(|it| it.history.is_some());
        let broken =
            self.last.communicators.iter().find(|it| it.has_failed && it.phase != Phase::Closed);
        let mismatch = || Some((broken?.id, self.last.mismatch()?));
        summary.mismatch = summary.mismatch.take().or_else(mismatch);
        if self.last.communicators.iter().any(CommunicatorState::is_in_call) {
            summary.longest_wait = summary.longest_wait.max(unchanged);
        }
    }

    /// Reads the page, and returns how long it has been unchanged.
    fn refresh(&mut self) -> Duration {
        self.page.iter().for_each(|page| self.blocked_evidence.sample(page));
        let snapshot = self.snapshot();
        if snapshot == self.last {
            return self.changed.elapsed();
        }
        (self.last, self.changed) = (snapshot, Instant::now());
        Duration::ZERO
    }

    /// `printed` is how much of its output the agent has read.
    pub fn status(
        &mut self,
        tree: &mut Tree,
        sockets: &Sockets,
        traffic: &HashMap<u64, u64>,
        printed: u64,
        is_held_up: bool,
    ) -> RankStatus {
        let unchanged = self.refresh();
        let processes: Vec<Process> =
            Process::read(self.rank).into_iter().chain(tree.take_below(self.rank)).collect();
        let states: Vec<char> =
            processes.iter().flat_map(|it| threads(it.pid)).map(|it| it.state).collect();
        let progress = self.progress.sample(&processes, printed, traffic);
        let client = processes.iter().find(|it| it.pid == self.client).or(processes.first());
        // Until a process uses the library, any stopped process behind a wrapper counts.
        let activity = if client.is_some_and(is_stopped_by_another)
            || (self.page.is_none() && processes.iter().any(is_stopped_by_another))
        {
            Activity::Stopped
        } else if is_held_up {
            Activity::HeldUp
        } else if let Some(activity) = progress {
            activity
        } else if states.contains(&'D') {
            Activity::InIo
        } else if states.contains(&'R') {
            Activity::Running
        } else {
            Activity::Sleeping
        };
        if !matches!(activity, Activity::Stopped | Activity::Running | Activity::Sleeping) {
            self.progressed = Some(Instant::now());
        }
        let (all_threads_blocked, stuck_comms) = match client.zip(self.page.as_ref()) {
            Some((client, page)) if !sockets.have_unacked_data(client.pid) => {
                self.blocked_evidence.evaluate(client.pid, page)
            }
            _ => Default::default(),
        };
        let history_page = self.page.as_ref().filter(|_| std::mem::take(&mut self.wants_history));
        RankStatus {
            snapshot: history_page.map_or_else(|| self.last.clone(), Page::long_snapshot),
            unchanged,
            activity,
            since_progress: self.progressed.map(|at| at.elapsed()),
            all_threads_blocked,
            stuck_comms,
        }
    }
}

/// Notices when the kernel kills for lack of memory, on the host or in a control group.
pub struct MemoryKills {
    count: Option<u64>,
    latest: Option<Instant>,
    sampled: Instant,
}

impl MemoryKills {
    pub fn new() -> Self {
        Self { count: Self::count(), latest: None, sampled: Instant::now() }
    }

    fn count() -> Option<u64> {
        os::keyed_number("/proc/vmstat", "oom_kill ")
    }

    pub fn sample_if_due(&mut self) {
        if self.sampled.elapsed() >= BETWEEN_MEMORY_SAMPLES {
            self.sample();
        }
    }

    fn sample(&mut self) {
        self.sampled = Instant::now();
        let count = Self::count();
        if count > self.count {
            (self.count, self.latest) = (count, Some(Instant::now()));
        }
    }

    pub fn is_recent(&mut self) -> bool {
        self.sample();
        self.latest.is_some_and(|at| at.elapsed() < MEMORY_KILL_WINDOW)
    }
}
