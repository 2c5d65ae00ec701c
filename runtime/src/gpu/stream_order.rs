//! Keeps a communicator's launches in order, whichever streams and graphs they are in.
//!
//! An event after each launch costs as much as a small launch itself. So until the communicator is
//! first captured, launches are numbered and write their number to the status as they end, and only
//! a change of stream enqueues a wait. A graph cannot renew its numbers, and needs events.
//!
//! Even that write is slow where many processes share a GPU. So a launch leaves it to the next one,
//! if that is already queued behind it. Such launches form a *run*.
//!
//! Kernels of different communicators need no order while all of them fit on the GPU at once. If
//! they do not, `NCCL_LAUNCH_ORDER_IMPLICIT=1` runs them one after another, as they were launched.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use rcx_kernels::gpu::abi::Status;
use rcx_kernels::gpu::{Event, Gpu, Result, Stream, StreamRef};

use super::freeing;
use super::resources::Resources;
use super::setup::DeviceComm;
use crate::base::os::lock;
use crate::base::settings;

/// At least one launch in this many reports, so that the host sees a long run move.
const LONGEST_SILENCE: u64 = 64;

/// The address of the [`LaunchTracker`] that launched last. A launch behind another communicator's
/// may never start, so it cannot report for an earlier one.
static LAST_LAUNCHER: AtomicUsize = AtomicUsize::new(0);

/// How far the launches have got. Any thread may ask.
pub(super) struct LaunchTracker {
    pub counts: Arc<LaunchCounts>,
    first_of_run: AtomicU64,
    last_launch: Event,
    /// An event after the latest captured launch, and the id of that capture.
    last_captured: Mutex<(Event, Option<u64>)>,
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
        let (last_launch, last_captured) = (gpu.event()?, Mutex::new((gpu.event()?, None)));
        Ok(Self {
            counts: Arc::default(),
            first_of_run: AtomicU64::new(1),
            last_launch,
            last_captured,
        })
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

    /// Puts the stream's later work after the launches so far. Events must be in use.
    fn order_before(&self, stream: StreamRef, capture: Option<u64>) -> Result<()> {
        match &*lock(&self.last_captured) {
            (event, id) if capture.is_some() && capture == *id => stream.wait_for(event, false),
            _ => stream.wait_for(&self.last_launch, capture.is_some()),
        }
    }

    /// Whether all launches have ended. Fails if the GPU reports an error.
    pub fn is_finished(&self, status: &Status) -> Result<bool> {
        Ok(self.last_launch.is_reached()? && self.counts.unfinished_number(status).is_none())
    }
}

pub(super) struct StreamOrder {
    /// Carries one stream's position to another, in a capture too.
    join: Event,
    /// The id of the stream that has the last numbered launch.
    last_stream: Option<u64>,
    /// The CTAs that fit on the GPU, if launches may have to wait for other communicators'.
    resident_ctas: Option<u32>,
    /// The stream that first recorded the last launch's event. HIP 6.1 reads it in a wait for that.
    bridge: Option<Stream>,
}

impl StreamOrder {
    pub fn new(comm: &DeviceComm) -> Result<Self> {
        // Ranks of one process that share a GPU wait for each other, and so must run at once.
        let is_ordered = settings::is_one("NCCL_LAUNCH_ORDER_IMPLICIT") && !comm.shares_process;
        let resident_ctas = is_ordered.then_some(comm.kernel.resident_ctas);
        Ok(Self { join: comm.gpu().event()?, last_stream: None, resident_ctas, bridge: None })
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
            && self.resident_ctas.is_none()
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
        let LaunchTracker { counts, last_launch, last_captured, .. } = &resources.launches;
        if !counts.uses_events.swap(true, Relaxed) {
            let bridge = self.bridge.insert(resources.arena.gpu().stream()?);
            wait_for_last_launch(resources, bridge.as_ref())?;
            bridge.as_ref().record(last_launch, false)?;
        }
        resources.launches.order_before(stream, capture)?;
        if let Some(resident_ctas) = self.resident_ctas {
            let registry = freeing::registry();
            let on_gpu = || registry.in_use().filter(|it| it.arena.gpu() == resources.arena.gpu());
            if on_gpu().map(|it| it.reserved_ctas).sum::<u32>() > resident_ctas {
                let mut launchers =
                    on_gpu().filter(|it| it.launches.counts.uses_events.load(Relaxed));
                launchers.try_for_each(|it| it.launches.order_before(stream, capture))?;
            }
        }

        // Whatever did get enqueued must be waited for.
        let result = enqueue();
        stream.record(last_launch, capture.is_some())?;
        if capture.is_some() {
            let (event, last_capture) = &mut *lock(last_captured);
            stream.record(event, false)?;
            *last_capture = capture;
        }
        result
    }
}

fn wait_for_last_launch(resources: &Resources, stream: StreamRef) -> Result<()> {
    let status = resources.status();
    let Some(number) = resources.launches.counts.unfinished_number(status) else { return Ok(()) };
    let address = resources.status_page.on_gpu(&status.launch_seq);
    // SAFETY: a launch or an event follows the wait, and the page is freed only after that.
    unsafe { stream.wait_value(address as *const u64, number) }
}
