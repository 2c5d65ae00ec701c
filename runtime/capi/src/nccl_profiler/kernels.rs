//! Follows a communicator's kernels: which collective the GPU has reached, and for how long some
//! kernel has been running. The library sends one event for each channel of each call.

use std::time::{Duration, Instant};

use rcx_runtime::raw::recording::Recorder;
use rcx_runtime::recorder::{KernelProgress, Step};

/// Further events are dropped. A launch has at most a few calls on each of its channels.
const MOST_RUNNING: usize = 1024;
/// Nanoseconds in a tick of the GPU's timer: NVIDIA's, and those of AMD's generations.
const TICKS: [u64; 3] = [1, 10, 40];
/// The GPU's timer is taken to drift from the host's clock by less than one part in this many.
const DRIFT: i128 = 10_000;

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

/// Converts the GPU's timer to the host's clock. An event is reported some time after it happened,
/// so the one that was reported soonest gives the best offset.
#[derive(Default)]
struct GpuClock {
    /// The first reading: ticks, and the host's time.
    first: Option<(u64, Duration)>,
    /// Nanoseconds in a tick, once readings far enough apart have shown it.
    tick: Option<u64>,
    /// In nanoseconds, with the host's time at which it was last updated.
    offset: Option<(i128, Duration)>,
}

impl GpuClock {
    /// The result is never after `now`.
    fn on_host(&mut self, ticks: u64, now: Duration) -> Duration {
        // NCCL may report a slot that the GPU has not written.
        if ticks == 0 {
            return now;
        }
        let (first_ticks, first_time) = *self.first.get_or_insert((ticks, now));
        if self.tick.is_none() && now > first_time + Duration::from_secs(1) && ticks > first_ticks {
            let measured = (now - first_time).as_nanos() as f64 / (ticks - first_ticks) as f64;
            let error = |tick: &u64| (measured / *tick as f64).ln().abs();
            self.tick = TICKS.into_iter().min_by(|a, b| error(a).total_cmp(&error(b)));
            self.offset.take_if(|_| self.tick != Some(1));
        }
        let on_gpu = i128::from(ticks) * i128::from(self.tick.unwrap_or(1));
        let seen = now.as_nanos() as i128 - on_gpu;
        let drifted =
            |(offset, at): (i128, Duration)| offset + (now - at).as_nanos() as i128 / DRIFT;
        let offset = self.offset.map_or(seen, |it| drifted(it).min(seen));
        self.offset = Some((offset, now));
        Duration::from_nanos((on_gpu + offset).max(0) as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_report_gets_the_gpus_time_whatever_the_timers_rate() {
        for tick in TICKS {
            let ticks = |millis: u64| 77_000_000_000 + millis * 1_000_000 / tick;
            let mut clock = GpuClock::default();
            for millis in [10, 500, 1500, 2000] {
                clock.on_host(ticks(millis), Duration::from_millis(millis));
            }
            let late = clock.on_host(ticks(2100), Duration::from_millis(2400));
            assert_eq!(late.as_millis(), 2100, "{tick} ns a tick");
        }
    }
}
