//! Decides which candidates run in each round of a measurement, and turns their batches into times.
//!
//! A host's speed changes within a measurement: clocks follow the temperature, and a virtual machine's
//! cores move. So candidates are compared only within a round, by the median of the rounds' ratios.

/// The rounds that settle a measurement in which the selected candidate is about the best.
const ROUNDS: usize = 15;
/// Otherwise a rule would change or a check fail, so the measurement goes on for up to this many.
const MOST_ROUNDS: usize = 75;
/// Besides the selected one, only this many of the fastest candidates take part in those rounds.
const FINALISTS: usize = 2;
const ABOUT_THE_BEST: f64 = 1.04;
/// From this round on, a candidate retires if it takes `RETIRE_FACTOR` times the best one's time.
const RETIRE_ROUND: usize = 5;
const RETIRE_FACTOR: f64 = 1.5;
/// A median this far above the same candidate's best batch means that something interfered.
const NOISY_FACTOR: f64 = 1.5;

pub struct Rounds {
    /// For each candidate, the seconds of one call in each round so far. The first is the selected one.
    seconds: Vec<Vec<f64>>,
}

impl Rounds {
    pub fn new(candidates: usize) -> Self {
        Self { seconds: vec![Vec::new(); candidates] }
    }

    /// Returns the candidates that run in the next round, in order, or `None` at the end.
    pub fn next_turns(&self) -> Option<Vec<usize>> {
        let done: usize = self.seconds.iter().map(Vec::len).max()?;
        let mut turns: Vec<usize> =
            (0..self.seconds.len()).filter(|&it| self.seconds[it].len() == done).collect();
        if done >= RETIRE_ROUND {
            let times: Vec<f64> = self.times();
            let best: f64 = times.iter().copied().fold(f64::INFINITY, f64::min);
            turns.retain(|&it| times[it] <= best * RETIRE_FACTOR);
            if done >= ROUNDS {
                let mut ranked: Vec<usize> = turns.iter().copied().filter(|&it| it > 0).collect();
                ranked.sort_by(|&a, &b| times[a].total_cmp(&times[b]));
                ranked.truncate(FINALISTS);
                turns.retain(|it| *it == 0 || ranked.contains(it));
            }
            let is_settled: bool = times[0] <= best * ABOUT_THE_BEST;
            if turns.len() < 2 || done >= if is_settled { ROUNDS } else { MOST_ROUNDS } {
                return None;
            }
        }
        // In a fixed order, a periodic disturbance would keep hitting the same one.
        let first: usize = done % turns.len();
        turns.rotate_left(first);
        Some(turns)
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
        let ratio = |own: &Vec<f64>| median(own.iter().zip(leader).map(|(own, its)| own / its));
        self.seconds.iter().map(|own| median_of(leader) * ratio(own)).collect()
    }

    pub fn is_noisy(&self) -> bool {
        self.seconds.iter().any(|seconds| {
            let typical: f64 = median(seconds.iter().copied());
            seconds.iter().any(|fast| typical > fast * NOISY_FACTOR)
        })
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `seconds` gives a candidate's time in a round. Returns the times, and each one's rounds.
    fn measure(candidates: usize, seconds: impl Fn(usize, usize) -> f64) -> (Vec<f64>, Vec<usize>) {
        let mut rounds = Rounds::new(candidates);
        while let Some(turns) = rounds.next_turns() {
            for it in turns {
                rounds.record(it, seconds(it, rounds.seconds[it].len()));
            }
        }
        (rounds.times(), rounds.seconds.iter().map(Vec::len).collect())
    }

    #[test]
    fn neither_a_lucky_batch_nor_a_change_of_the_hosts_speed_changes_the_order() {
        let (times, rounds) = measure(3, |candidate, round| match (candidate, round) {
            (1, 2) => 0.25,
            _ => [1.0, 1.25, 2.0][candidate] * if round < RETIRE_ROUND { 1.0 } else { 4.0 },
        });
        assert_eq!((times, rounds), (vec![4.0, 5.0, 8.0], vec![ROUNDS, ROUNDS, RETIRE_ROUND]));
    }

    #[test]
    fn a_selection_that_seems_slow_is_measured_until_that_is_sure() {
        let slow_until = |end: usize| {
            measure(
                2,
                move |candidate, round| if candidate == 0 && round < end { 1.25 } else { 1.0 },
            )
        };
        assert_eq!(slow_until(12), (vec![1.0, 1.0], vec![25, 25]));
        assert_eq!(slow_until(usize::MAX), (vec![1.25, 1.0], vec![MOST_ROUNDS; 2]));
        let (_, rounds) = measure(4, |candidate, _| [1.25, 1.0, 1.2, 1.1][candidate]);
        assert_eq!(rounds, [MOST_ROUNDS, MOST_ROUNDS, ROUNDS, MOST_ROUNDS]);
    }
}
