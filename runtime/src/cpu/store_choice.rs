//! Chooses the stores with which a rooted collective writes to shared memory, by timing both kinds.
//!
//! Data flows one way, so a cached store must first invalidate the readers' copies of its line.
//! That costs little between cores that share a cache, and between others it can cost more than
//! going through memory. A virtual machine does not tell which it is, and its cores move.
//! The choice is each writer's own, and changes no result.

use std::time::Duration;

use super::store_mode::StoreMode;

/// Of this many writes, the last [`SAMPLES`] try the mode that is not the faster one.
const PERIOD: u32 = 256;
/// A mode's time is the shortest of its last ones, since a preemption may lengthen any.
const SAMPLES: usize = 3;
/// Streamed stores must be this many times faster, because their readers then fetch from memory.
const STREAMED_HANDICAP: f32 = 1.25;

#[derive(Default)]
pub(super) struct StoreChoice {
    writes: u32,
    cached: Samples,
    streamed: Samples,
}

/// The latest nanoseconds for a byte. `None` where there has been no write yet.
#[derive(Default)]
struct Samples([Option<f32>; SAMPLES]);

impl Samples {
    fn shortest(&self) -> Option<f32> {
        self.0.into_iter().flatten().reduce(f32::min)
    }
}

impl StoreChoice {
    pub(super) fn next(&self) -> StoreMode {
        let times = self.streamed.shortest().zip(self.cached.shortest());
        let streams = times.is_some_and(|(streamed, cached)| streamed * STREAMED_HANDICAP < cached);
        let is_trial = self.writes % PERIOD >= PERIOD - SAMPLES as u32;
        StoreMode::streamed_if(streams != is_trial)
    }

    pub(super) fn record(&mut self, mode: StoreMode, bytes: usize, time: Duration) {
        self.writes = self.writes.wrapping_add(1);
        let Samples(samples) = match mode {
            StoreMode::Cached => &mut self.cached,
            StoreMode::Streamed => &mut self.streamed,
        };
        samples.rotate_left(1);
        samples[SAMPLES - 1] = Some(time.as_nanos() as f32 / bytes as f32);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// Makes a period of writes, and counts those that are streamed.
    fn streamed(choice: &mut StoreChoice, cached_nanoseconds: impl Fn(u32) -> u64) -> usize {
        let mut write = |index: u32| {
            let mode = choice.next();
            let time = if mode == StoreMode::Cached { cached_nanoseconds(index) } else { 4000 };
            choice.record(mode, 65536, Duration::from_nanos(time));
            mode == StoreMode::Streamed
        };
        (0..PERIOD).filter(|&index| write(index)).count()
    }

    #[test]
    fn the_choice_follows_the_cores_as_they_move_and_ignores_a_preemption() {
        let (mut choice, all) = (StoreChoice::default(), PERIOD as usize);
        assert_eq!(streamed(&mut choice, |_| 1500), SAMPLES);
        assert_eq!(streamed(&mut choice, |it| if it % 50 == 0 { 900_000 } else { 1500 }), SAMPLES);
        assert_eq!(streamed(&mut choice, |_| 16_000), all - 2 * SAMPLES);
        assert!(streamed(&mut choice, |_| 1500) >= all - SAMPLES);
        assert_eq!(streamed(&mut choice, |_| 1500), SAMPLES);
    }
}
