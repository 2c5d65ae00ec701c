//! Converts a GPU's timer to the host's clock.

use std::time::Duration;

/// Nanoseconds in a tick of the GPU's timer: NVIDIA's, and those of AMD's generations.
const TICKS: [u64; 3] = [1, 10, 40];
/// The GPU's timer is taken to drift from the host's clock by less than one part in this many.
const DRIFT: i128 = 10_000;

/// An event is reported some time after it happened, so the one that was reported soonest gives the
/// best offset.
#[derive(Default)]
pub struct GpuClock {
    /// The first reading: ticks, and the host's time.
    first: Option<(u64, Duration)>,
    /// Nanoseconds in a tick, once readings far enough apart have shown it.
    tick: Option<u64>,
    /// In nanoseconds, with the host's time at which it was last updated.
    offset: Option<(i128, Duration)>,
}

impl GpuClock {
    /// The result is never after `now`.
    pub fn on_host(&mut self, ticks: u64, now: Duration) -> Duration {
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
