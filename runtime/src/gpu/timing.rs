//! For `--trace`: gives each call the times at which the GPU started and ended its group's kernels.
//!
//! A launch writes its times and its group's number to pinned memory, also when a graph replays it.
//! A thread matches them with the group's calls. It polls quickly after any activity, because a
//! time that is read soon after it was written shows how the GPU's timer relates to the host's clock.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rcx_kernels::gpu::abi::{TIMING_SLOTS, Timings};

use super::pinned::PinnedMemory;
use crate::base::os::{SharedMemory, forks, lock, spawn_thread};
use crate::recorder::{GpuCall, GpuClock, Step, Tracer};
use crate::types::scheduled::Scheduled;
use crate::{Operation, Result};

const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Numbers the launches of one group. The default is for a group that is not timed.
#[derive(Clone, Copy, Default)]
pub(super) struct TimedLaunches {
    group: u64,
    count: u32,
}

impl TimedLaunches {
    /// Counts a launch, and returns its `timed_group`.
    pub fn add(&mut self) -> u64 {
        self.count += 1;
        self.group
    }
}

pub(super) struct Timer {
    tracer: Tracer,
    collector: Arc<Mutex<Collector>>,
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    forks: u32,
}

impl Timer {
    pub fn start(tracer: Tracer, timings: &PinnedMemory) -> Result<Self> {
        let collector = Arc::new(Mutex::new(Collector::new(tracer, Arc::clone(&timings.mapping))));
        let is_stopped = Arc::<AtomicBool>::default();
        let (polled, stops) = (Arc::clone(&collector), Arc::clone(&is_stopped));
        let thread = spawn_thread("rcx/timing", move || {
            while !stops.load(Relaxed) {
                let idle = lock(&polled).collect();
                thread::park_timeout((idle / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            }
        })?;
        Ok(Self { tracer, collector, is_stopped, thread, forks: forks() })
    }

    pub fn entered(&self, calls: &[Scheduled]) {
        self.tracer.push(traced(calls).map(Step::Enqueued), Duration::ZERO);
    }

    /// [`Self::launched`] must follow before the next call.
    pub fn next_group(&self) -> TimedLaunches {
        TimedLaunches { group: lock(&self.collector).last_group + 1, count: 0 }
    }

    pub fn launched(&self, launches: TimedLaunches, calls: &[Scheduled], is_captured: bool) {
        if is_captured {
            self.tracer.push(traced(calls).map(Step::Captured), Duration::ZERO);
        }
        let group = Group { calls: traced(calls).collect(), launches: launches.count };
        lock(&self.collector).add(launches.group, group, is_captured);
        self.thread.thread().unpark();
    }

    /// Traces all launches that have ended.
    pub fn collect(&self) {
        // A forked child has no such thread, and may find its lock taken.
        if self.forks == forks() {
            lock(&self.collector).collect();
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.collect();
        self.is_stopped.store(true, Relaxed);
        self.thread.thread().unpark();
    }
}

fn traced<'a>(calls: &'a [Scheduled]) -> impl Iterator<Item = GpuCall> + 'a {
    calls.iter().filter(|it| !it.is_empty()).map(|it| match it.call.operation {
        Operation::Send { peer } => GpuCall::Send(peer, it.signature),
        Operation::Receive { peer } => GpuCall::Receive(peer, it.signature),
        _ => GpuCall::Collective(it.signature),
    })
}

struct Group {
    calls: Vec<GpuCall>,
    launches: u32,
}

/// One launch's entry in the ring, or several of one group taken together.
#[derive(Clone, Copy)]
struct Span {
    group: u64,
    launches: u32,
    started: u64,
    ended: u64,
}

struct Collector {
    tracer: Tracer,
    timings: Arc<SharedMemory>,
    /// The number of the next launch to read.
    next: u32,
    eager: BTreeMap<u64, Group>,
    captured: BTreeMap<u64, Group>,
    /// A launch of a later group may have ended before its group is added.
    last_group: u64,
    /// The launches so far of a group that has more.
    unfinished: Option<Span>,
    clock: GpuClock,
    began: Instant,
    last_activity: Instant,
}

impl Collector {
    fn new(tracer: Tracer, timings: Arc<SharedMemory>) -> Self {
        Self {
            tracer,
            timings,
            next: 1,
            eager: BTreeMap::new(),
            captured: BTreeMap::new(),
            last_group: 0,
            unfinished: None,
            clock: GpuClock::default(),
            began: Instant::now(),
            last_activity: Instant::now(),
        }
    }

    fn add(&mut self, number: u64, group: Group, is_captured: bool) {
        if is_captured { &mut self.captured } else { &mut self.eager }.insert(number, group);
        (self.last_group, self.last_activity) = (number, Instant::now());
    }

    /// Returns for how long nothing has happened.
    fn collect(&mut self) -> Duration {
        let spans = Vec::from_iter(std::iter::from_fn(|| self.take_span()).take(TIMING_SLOTS));
        if let Some(newest) = spans.last() {
            // The newest time gives the best offset, which the older ones then use too.
            self.clock.on_host(newest.ended, self.began.elapsed());
            self.last_activity = Instant::now();
        }
        spans.into_iter().for_each(|span| self.trace(span));
        self.last_activity.elapsed()
    }

    fn take_span(&mut self) -> Option<Span> {
        // SAFETY: the mapping is aligned and holds the ring, and any bytes are valid atomics.
        let timings: &Timings = unsafe { &*self.timings.at(0) };
        loop {
            let slot = &timings.slots[self.next as usize % TIMING_SLOTS];
            let version = slot.version.load(Acquire);
            let [group, started, ended] =
                [&slot.group, &slot.started, &slot.ended].map(|it| it.load(Acquire));
            let is_overwritten = (version as u32).wrapping_sub(self.next).cast_signed() > 0;
            let is_ready = version == 1 << 32 | u64::from(self.next)
                && slot.version.load(Relaxed) == version
                && group <= self.last_group;
            if !is_overwritten && !is_ready {
                return None;
            }
            self.next = self.next.wrapping_add(1);
            if is_ready {
                return Some(Span { group, launches: 1, started, ended });
            }
            // A call has two events.
            self.tracer.note_lost(2);
        }
    }

    fn trace(&mut self, mut span: Span) {
        if let Some(earlier) = self.unfinished.take().filter(|it| it.group == span.group) {
            span.launches += earlier.launches;
            span.started = span.started.min(earlier.started);
        }
        let Some(group) = self.eager.get(&span.group).or(self.captured.get(&span.group)) else {
            return;
        };
        if span.launches < group.launches {
            self.unfinished = Some(span);
            return;
        }
        let now = self.began.elapsed();
        let [ended, started] = [span.ended, span.started].map(|it| self.clock.on_host(it, now));
        let nanoseconds = ended.saturating_sub(started).as_nanos() as u64;
        self.tracer.push(group.calls.iter().map(|&it| Step::Ran(it, nanoseconds)), now - ended);
        if self.eager.contains_key(&span.group) {
            // Eager groups run in order, so the times of any earlier one have been lost.
            self.eager = self.eager.split_off(&(span.group + 1));
        }
    }
}
