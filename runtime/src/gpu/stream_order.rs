//! Keeps a communicator's launches in order, whichever streams and graphs they are in.
//!
//! An event after each launch costs as much as a small launch itself. So until the communicator is
//! first captured, launches are numbered and write their number to the status as they end, and only
//! a change of stream enqueues a wait. A graph cannot renew its numbers, and needs events.
//!
//! Even that write is slow where many processes share a GPU. So a launch leaves it to the next one,
//! if that is already queued behind it. Such launches form a *run*.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rcx_kernels::gpu::abi::Status;
use rcx_kernels::gpu::{Event, Gpu, Result, Stream, StreamRef};

use super::launch_order::{LastLaunch, LaunchOrder};
use super::resources::Resources;

/// At least one launch in this many reports, so that the host sees a long run move.
const LONGEST_SILENCE: u64 = 64;

/// The address of the [`LaunchTracker`] that launched last. A launch behind another communicator's
/// may never start, so it cannot report for an earlier one.
static LAST_LAUNCHER: AtomicUsize = AtomicUsize::new(0);

/// How far the launches have got. Any thread may ask.
pub(super) struct LaunchTracker {
    pub counts: Arc<LaunchCounts>,
    first_of_run: AtomicU64,
    last_launch: LastLaunch,
}

#[derive(Default)]
pub(super) struct LaunchCounts {
    last_number: AtomicU64,
    uses_events: AtomicBool,
    /// A launch may not return until its kernel has run, as under `CUDA_LAUNCH_BLOCKING`.
    pub is_launching: AtomicBool,
}

impl LaunchCounts {
    /// Once events are in use, a graph may start a kernel at any moment.
    pub fn may_be_running(&self, status: &Status) -> bool {
        self.is_launching.load(Acquire)
            || self.uses_events.load(Acquire)
            || self.unfinished_number(status).is_some()
    }

    fn unfinished_number(&self, status: &Status) -> Option<u64> {
        Some(self.last_number.load(Acquire)).filter(|&it| status.launch_seq.load(Acquire) < it)
    }
}

impl LaunchTracker {
    pub fn new(gpu: Gpu) -> Result<Self> {
        let last_launch = LastLaunch::new(gpu)?;
        Ok(Self { counts: Arc::default(), first_of_run: AtomicU64::new(1), last_launch })
    }

    /// Calls `launch` with its number, or 0 once events are in use, and with whether it queues
    /// behind an unfinished launch of its run and so may leave its report to the next.
    pub fn with_number(
        &self,
        status: &Status,
        launch: impl FnOnce(u64, bool) -> Result<()>,
    ) -> Result<()> {
        let own = &raw const *self as usize;
        if LAST_LAUNCHER.swap(own, Relaxed) != own {
            self.end_run();
        }
        if self.counts.uses_events.load(Relaxed) {
            return launch(0, false);
        }
        let (number, first) =
            (self.counts.last_number.load(Relaxed) + 1, self.first_of_run.load(Relaxed));
        let is_in_queue = number > first && self.counts.unfinished_number(status).is_some();
        launch(number, is_in_queue && !number.is_multiple_of(LONGEST_SILENCE))?;
        self.counts.last_number.store(number, Release);
        let first = first.max(number.saturating_sub(i32::MAX as u64));
        status.followed.store((number - first) << 32 | u64::from(first as u32), Relaxed);
        Ok(())
    }

    /// Ends the run, so that the last launch so far writes its own number.
    pub fn end_run(&self) {
        self.first_of_run.store(self.counts.last_number.load(Relaxed) + 1, Relaxed);
    }

    /// Whether all launches have ended. Fails if the GPU reports an error.
    pub fn is_finished(&self, status: &Status) -> Result<bool> {
        Ok(self.last_launch.event.is_reached()? && self.counts.unfinished_number(status).is_none())
    }
}

pub(super) struct StreamOrder {
    /// Carries one stream's position to another, in a capture too.
    join: Event,
    /// The id of the stream that has the last numbered launch.
    last_stream: Option<u64>,
    among_communicators: Option<LaunchOrder>,
    /// The stream that first recorded the last launch's event. HIP 6.1 reads it in a wait for that.
    bridge: Option<Stream>,
}

impl StreamOrder {
    pub fn new(gpu: Gpu, among_communicators: Option<LaunchOrder>) -> Result<Self> {
        Ok(Self { join: gpu.event()?, last_stream: None, among_communicators, bridge: None })
    }

    /// Puts what `enqueue` adds to `stream` after the earlier launches and after the work in
    /// `others`, and puts those streams' later work after it.
    pub fn around(
        &mut self,
        resources: &Resources,
        (stream, capture): (StreamRef, Option<u64>),
        others: &[StreamRef],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        for other in others {
            other.record(&self.join, false)?;
            stream.wait_for(&self.join, false)?;
        }
        let has_numbers = capture.is_none()
            && self.among_communicators.is_none()
            && !resources.launches.counts.uses_events.load(Relaxed);
        let result = match if has_numbers { stream.id()? } else { None } {
            Some(id) => {
                if self.last_stream != Some(id) {
                    resources.launches.end_run();
                    wait_for_last_launch(resources, stream)?;
                    self.last_stream = Some(id);
                }
                enqueue()
            }
            None => self.between_events(resources, stream, capture, enqueue),
        };
        if !others.is_empty() {
            stream.record(&self.join, false)?;
        }
        others.iter().try_for_each(|other| other.wait_for(&self.join, false)).and(result)
    }

    fn between_events(
        &mut self,
        resources: &Resources,
        stream: StreamRef,
        capture: Option<u64>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let LaunchTracker { counts, last_launch, .. } = &resources.launches;
        if !counts.uses_events.swap(true, Relaxed) {
            let bridge = self.bridge.insert(resources.arena.gpu().stream()?);
            wait_for_last_launch(resources, bridge.as_ref())?;
            bridge.as_ref().record(&last_launch.event, false)?;
        }
        last_launch.wait(stream, capture)?;

        // Whatever did get enqueued must be waited for.
        let result = match &self.among_communicators {
            Some(order) => order.around(stream, capture, enqueue),
            None => enqueue(),
        };
        last_launch.record(stream, capture).and(result)
    }
}

fn wait_for_last_launch(resources: &Resources, stream: StreamRef) -> Result<()> {
    let status = resources.status();
    let Some(number) = resources.launches.counts.unfinished_number(status) else { return Ok(()) };
    let address = resources.status_page.on_gpu(&status.launch_seq);
    // SAFETY: a launch or an event follows the wait, and the page is freed only after that.
    unsafe { stream.wait_value(address as *const u64, number) }
}
