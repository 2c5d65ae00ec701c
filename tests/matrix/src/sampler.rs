//! Enumerates a matrix of choices, wholly or as a sample that is spread over every axis.

use std::collections::HashMap;

use fastrand::Rng;

use crate::options::Amount;

pub struct Sampler {
    /// The source of choices that are not axes.
    pub random: Rng,
    mode: Mode,
}

enum Mode {
    /// Values are drawn without replacement, so all of an axis's come up before any repeats.
    Sample { unused: HashMap<(&'static str, usize), Vec<usize>> },
    /// For each choice of the current case, the index taken and the number of values.
    Every { digits: Vec<(usize, usize)>, next: usize },
}

impl Sampler {
    /// Returns the cases that `make` builds from its choices, which may depend on each other.
    pub fn cases<T>(amount: Amount, seed: u64, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let random = Rng::with_seed(seed);
        match amount {
            Amount::Sample(count) => {
                let mut sampler = Self { random, mode: Mode::Sample { unused: HashMap::new() } };
                (0..count.get()).map(|_| make(&mut sampler)).collect()
            }
            Amount::All => {
                let mut sampler =
                    Self { random, mode: Mode::Every { digits: Vec::new(), next: 0 } };
                let mut cases = vec![make(&mut sampler)];
                while sampler.advance() {
                    cases.push(make(&mut sampler));
                }
                sampler.random.shuffle(&mut cases);
                cases
            }
        }
    }

    pub fn pick<T: Clone>(&mut self, axis: &'static str, values: &[T]) -> T {
        let index = match &mut self.mode {
            Mode::Sample { unused } => {
                let unused = unused.entry((axis, values.len())).or_default();
                if unused.is_empty() {
                    unused.extend(0..values.len());
                }
                unused.swap_remove(self.random.usize(..unused.len()))
            }
            Mode::Every { digits, next } => {
                if *next == digits.len() {
                    digits.push((0, values.len()));
                }
                *next += 1;
                digits[*next - 1].0
            }
        };
        values[index].clone()
    }

    /// Like [`Self::pick`], but a sample has each value as often as its weight says.
    pub fn pick_weighted<T: Clone>(
        &mut self,
        axis: &'static str,
        values: &[T],
        weight: impl Fn(&T) -> usize,
    ) -> T {
        let copies =
            |value: &T| if matches!(self.mode, Mode::Every { .. }) { 1 } else { weight(value) };
        let values: Vec<T> = values.iter().flat_map(|it| vec![it.clone(); copies(it)]).collect();
        self.pick(axis, &values)
    }

    fn advance(&mut self) -> bool {
        let Mode::Every { digits, next } = &mut self.mode else { return false };
        *next = 0;
        while let Some((index, count)) = digits.pop() {
            if index + 1 < count {
                digits.push((index + 1, count));
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_gives_each_combination_once_and_a_sample_gives_each_value() {
        let make = |sampler: &mut Sampler| match sampler.pick("tens", &[10, 20]) {
            10 => 10 + sampler.pick("ones", &[1, 2, 3]),
            tens => tens,
        };
        for (amount, expected) in
            [("all", &[11, 12, 13, 20][..]), ("6", &[11, 12, 13, 20, 20, 20][..])]
        {
            let mut cases = Sampler::cases(amount.parse().unwrap(), 1, make);
            cases.sort();
            assert_eq!(cases, expected);
        }
    }
}
