//! Follows a communicator's kernels: which collective the GPU has reached, and for how long some
//! kernel has been running. The library sends one event for each channel of each call.

use std::time::{Duration, Instant};

use rcx_runtime::raw::recording::Recorder;
use rcx_runtime::recorder::{GpuClock, KernelProgress, Step};

/// Further events are dropped. A launch has at most a few calls on each of its channels.
const MOST_RUNNING: usize = 1024;

pub(super) struct Kernels {
    running: Vec<Running>,
    last_id: u64,
    progress: KernelProgress,
    began: Instant,
    clock: GpuClock,
    /// Time before this has been counted, since channels run side by side.
    counted_until: Duration,
}

/// Times are on the host's clock, from [`Kernels::began`].
struct Running {
    id: u64,
    /// The collective's number, or 0 for a message.
    number: u64,
    started: Duration,
}

impl Kernels {
    pub(super) fn new() -> Self {
        Self {
            running: Vec::new(),
            last_id: 0,
            progress: KernelProgress::default(),
            began: Instant::now(),
            clock: GpuClock::default(),
            counted_until: Duration::ZERO,
        }
    }

    pub(super) fn are_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Returns the event's ID.
    pub(super) fn start(&mut self, recorder: &Recorder, number: u64, ticks: u64) -> Option<u64> {
        if self.running.len() == MOST_RUNNING {
            return None;
        }
        let now = self.began.elapsed();
        let started = self.clock.on_host(ticks, now);
        // A handle has 40 bits for it.
        self.last_id = (self.last_id + 1) % (1 << 40);
        self.running.push(Running { id: self.last_id, number, started });
        if number > self.progress.started {
            self.progress.started = number;
            recorder.trace_earlier(Step::Started(number), now - started);
        }
        self.publish(recorder);
        Some(self.last_id)
    }

    pub(super) fn stop(&mut self, recorder: &Recorder, id: u64, ticks: Option<u64>) -> Option<()> {
        let ended = self.running.swap_remove(self.running.iter().position(|it| it.id == id)?);
        let now = self.began.elapsed();
        let stopped = ticks.map_or(now, |ticks| self.clock.on_host(ticks, now));
        let uncounted = stopped.saturating_sub(ended.started.max(self.counted_until));
        self.counted_until = self.counted_until.max(stopped);
        recorder.pace().waited_on_gpu(uncounted);
        recorder.pace().progressed_on_gpu();
        let before = self.progress.finished;
        self.publish(recorder);
        if self.progress.finished > before {
            recorder
                .trace_earlier(Step::Finished(self.progress.finished), now - self.counted_until);
        }
        Some(())
    }

    fn publish(&mut self, recorder: &Recorder) {
        let before_running = self.running.iter().filter_map(|it| it.number.checked_sub(1)).min();
        self.progress.finished = before_running.unwrap_or(self.progress.started);
        recorder.call_history().write_kernels(self.progress);
    }
}
