//! Decides which candidates run in each round of a measurement, and turns their batches into times.
//!
//! A host's speed changes: clocks follow the temperature, and a virtual machine's cores move. So
//! candidates are compared only within a round. The order of close candidates changes too, for seconds
//! at a time, and with the pages that a buffer gets. So a call has only a few rounds in each *sweep*
//! through all calls, and its sweeps are averaged.

use std::iter;

const ROUNDS_IN_SWEEP: usize = 3;
/// The sweeps that settle a measurement in which the selected candidate is about the best.
pub const SWEEPS: usize = 5;
/// Otherwise a rule would change or a check fail, so the measurement goes on for up to this many.
const MOST_SWEEPS: usize = 15;
const ABOUT_THE_BEST: f64 = 1.04;
/// Besides the selected one, only candidates within this factor of the best take part in those.
const FINALIST_FACTOR: f64 = 1.15;
/// After this many sweeps, a candidate retires if it took `RETIRE_FACTOR` times another's time in each.
const RETIRE_SWEEPS: usize = 2;
const RETIRE_FACTOR: f64 = 1.5;
/// A median this far above the same candidate's best batch of a sweep means that something interfered.
const NOISY_FACTOR: f64 = 1.5;

pub struct Rounds {
    /// For each candidate, the seconds of one call in each round so far. The first is the selected one.
    seconds: Vec<Vec<f64>>,
}

impl Rounds {
    pub fn new(candidates: usize) -> Self {
        Self { seconds: vec![Vec::new(); candidates] }
    }

    /// Returns the candidates of the next sweep's batches, in order, or `None` at the end.
    pub fn next_turns(&self) -> Option<Vec<usize>> {
        let done: usize = self.seconds.iter().map(Vec::len).max()?;
        let sweeps: usize = done / ROUNDS_IN_SWEEP;
        let mut running: Vec<usize> =
            (0..self.seconds.len()).filter(|&it| self.seconds[it].len() == done).collect();
        if sweeps >= RETIRE_SWEEPS {
            let times: Vec<f64> = self.times();
            let best: f64 = times.iter().copied().fold(f64::INFINITY, f64::min);
            running.retain(|&it| {
                let is_finalist: bool =
                    sweeps < SWEEPS || it == 0 || times[it] <= best * FINALIST_FACTOR;
                is_finalist && !self.is_always_slow(it)
            });
            let is_settled: bool = times[0] <= best * ABOUT_THE_BEST;
            if running.len() < 2 || sweeps >= if is_settled { SWEEPS } else { MOST_SWEEPS } {
                return None;
            }
        }
        // In a fixed order, each would always find the caches as the same other one has left them, and
        // a periodic disturbance would keep hitting the same one.
        let order = |round: usize| {
            let mut turns: Vec<usize> = running.clone();
            turns.rotate_left(round % running.len());
            if round % 2 == 1 {
                turns[1..].reverse();
            }
            turns
        };
        Some((done..done + ROUNDS_IN_SWEEP).flat_map(order).collect())
    }

    pub fn record(&mut self, candidate: usize, seconds: f64) {
        self.seconds[candidate].push(seconds);
    }

    /// Returns each candidate's seconds: the leader's median, times the candidate's ratio to it.
    pub fn times(&self) -> Vec<f64> {
        let median_of = |seconds: &Vec<f64>| median(seconds.iter().copied());
        let longest_then_fastest = |a: &&Vec<f64>, b: &&Vec<f64>| {
            b.len().cmp(&a.len()).then(median_of(a).total_cmp(&median_of(b)))
        };
        let leader = self.seconds.iter().min_by(longest_then_fastest).expect("one is selected");
        let ratio = |own: &Vec<f64>| trimmed_mean(ratios_by_sweep(own, leader).collect());
        self.seconds.iter().map(|own| median_of(leader) * ratio(own)).collect()
    }

    /// One disturbed sweep must not retire a candidate.
    fn is_always_slow(&self, candidate: usize) -> bool {
        let own: &[f64] = &self.seconds[candidate];
        let mut rivals = self.seconds.iter().filter(|it| it.len() == own.len());
        rivals.any(|other| ratios_by_sweep(own, other).all(|it| it > RETIRE_FACTOR))
    }

    /// Whether the batches of the selected or the best candidate are far apart in most sweeps. Between
    /// sweeps their buffers differ.
    pub fn is_noisy(&self) -> bool {
        let spread = |sweep: &[f64]| {
            median(sweep.iter().copied()) / sweep.iter().copied().fold(f64::INFINITY, f64::min)
        };
        let times: Vec<f64> = self.times();
        let best: Option<usize> = (0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b]));
        let mut compared = iter::once(0).chain(best).map(|it| &self.seconds[it]);
        compared.any(|it| median(it.chunks(ROUNDS_IN_SWEEP).map(spread)) > NOISY_FACTOR)
    }
}

fn ratios_by_sweep(own: &[f64], other: &[f64]) -> impl Iterator<Item = f64> {
    let sweeps = own.chunks(ROUNDS_IN_SWEEP).zip(other.chunks(ROUNDS_IN_SWEEP));
    sweeps.map(|(own, other)| median(own.iter().zip(other).map(|(own, other)| own / other)))
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The geometric mean, without the highest and the lowest fifth. A median would hide that a candidate
/// is slow in a good part of the sweeps.
fn trimmed_mean(mut ratios: Vec<f64>) -> f64 {
    ratios.sort_by(f64::total_cmp);
    let kept: &[f64] = &ratios[ratios.len() / 5..ratios.len() - ratios.len() / 5];
    (kept.iter().map(|it| it.ln()).sum::<f64>() / kept.len() as f64).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `seconds` gives a candidate's time in a sweep and a round. Returns the times in hundredths, and
    /// each one's sweeps.
    fn measure(
        candidates: usize,
        seconds: impl Fn(usize, usize, usize) -> f64,
    ) -> (Vec<u32>, Vec<usize>) {
        let mut rounds = Rounds::new(candidates);
        while let Some(turns) = rounds.next_turns() {
            for it in turns {
                let round = rounds.seconds[it].len();
                rounds.record(it, seconds(it, round / ROUNDS_IN_SWEEP, round));
            }
        }
        let times = rounds.times().into_iter().map(|it| (it * 100.0).round() as u32);
        (times.collect(), rounds.seconds.iter().map(|it| it.len() / ROUNDS_IN_SWEEP).collect())
    }

    #[test]
    fn neither_a_lucky_batch_nor_a_change_of_the_hosts_speed_changes_the_order() {
        let measured = measure(3, |candidate, _, round| match (candidate, round) {
            (1, 2) => 0.25,
            _ => [1.0, 1.25, 2.0][candidate] * if round < 5 { 1.0 } else { 4.0 },
        });
        assert_eq!(measured, (vec![400, 500, 800], vec![SWEEPS, SWEEPS, RETIRE_SWEEPS]));
    }

    #[test]
    fn a_selection_that_seems_slow_is_measured_until_that_is_sure() {
        let slow_until = |end: usize| {
            measure(2, move |it, sweep, _| if it == 0 && sweep < end { 1.25 } else { 1.0 })
        };
        assert_eq!(slow_until(2), (vec![100, 96], vec![8, 8]));
        assert_eq!(slow_until(usize::MAX), (vec![125, 100], vec![MOST_SWEEPS; 2]));
        let (_, sweeps) = measure(4, |candidate, _, _| [1.25, 1.0, 1.2, 1.1][candidate]);
        assert_eq!(sweeps, [MOST_SWEEPS, MOST_SWEEPS, SWEEPS, MOST_SWEEPS]);
    }

    #[test]
    fn one_disturbed_sweep_retires_no_candidate() {
        for disturbed in [0, 1] {
            let (times, sweeps) = measure(2, |candidate, sweep, _| {
                [1.0, 1.25][candidate]
                    * if (candidate, sweep) == (0, disturbed) { 8.0 } else { 1.0 }
            });
            assert_eq!((times, sweeps), (vec![100, 125], vec![SWEEPS; 2]));
        }
    }

    #[test]
    fn only_the_selected_and_the_best_candidate_make_a_measurement_noisy() {
        let is_noisy_with = |unsteady: usize| {
            let mut seconds = [1.4, 1.0, 5.0].map(|it| vec![it; ROUNDS_IN_SWEEP]);
            seconds[unsteady][0] /= 2.0;
            Rounds { seconds: seconds.into() }.is_noisy()
        };
        assert_eq!([0, 1, 2].map(is_noisy_with), [true, true, false]);
    }

    #[test]
    fn a_steady_candidate_beats_one_that_is_mostly_a_little_faster_and_else_far_slower() {
        let (times, _) = measure(2, |candidate, sweep, _| match (candidate, sweep % 5) {
            (0, _) => 1.0,
            (_, 0..3) => 0.97,
            _ => 1.5,
        });
        assert!(times[1] > times[0] * 11 / 10, "{times:?}");
    }
}
