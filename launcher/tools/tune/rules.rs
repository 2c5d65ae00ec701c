//! Turns measurements into the rules of an index.

use std::mem;
use std::ops::RangeInclusive;

use rcx_algorithms::{Basis, Choice, Memory, Rule};

use super::Measurement;

/// The previous size's winner stays if it is within this factor of the best, so that noise does not
/// fragment a range.
const TIE: f64 = 1.03;

/// `measurements` are grouped by collective, with ascending sizes.
pub fn from_measurements(measurements: &[Measurement], ranks: u32, memory: Memory) -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    for series in measurements.chunk_by(|a, b| a.collective == b.collective) {
        let rule = |(bytes, choice): (RangeInclusive<u64>, &Choice)| {
            let (collective, choice) = (series[0].collective, choice.clone());
            Rule { collective, ranks, memory, bytes, choice, basis: Basis::Measured }
        };
        let mut first: Vec<Rule> = winners(series, |_| true).into_iter().map(rule).collect();
        // A file serves only some counts and roots, so add the best built-in algorithm as its
        // fallback.
        let is_file = |choice: &Choice| matches!(choice, Choice::File(_));
        if first.iter().any(|rule| is_file(&rule.choice)) {
            first.extend(winners(series, |it| !is_file(it)).into_iter().map(rule));
        }
        for rule in first {
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }
    }
    rules
}

/// Each size's winner serves up to half way to the next size, on a logarithmic scale. A size whose
/// measurement is inconclusive has no winner.
fn winners(
    series: &[Measurement],
    may_win: impl Fn(&Choice) -> bool,
) -> Vec<(RangeInclusive<u64>, &Choice)> {
    let mut ranges: Vec<(RangeInclusive<u64>, &Choice)> = Vec::new();
    let mut next_start: u64 = series[0].bytes;
    for (index, measurement) in series.iter().enumerate() {
        let next: u64 = series.get(index + 1).unwrap_or(measurement).bytes;
        let end: u64 = (u128::from(measurement.bytes) * u128::from(next)).isqrt() as u64;
        let start: u64 = mem::replace(&mut next_start, end + 1);
        if measurement.is_inconclusive() {
            continue;
        }
        let times = || measurement.times.iter().filter(|time| may_win(&time.choice));
        let Some(best) = times().min_by(|a, b| a.seconds.total_cmp(&b.seconds)) else { continue };
        let is_close = |choice: &Choice| {
            times().any(|it| it.choice == *choice && it.seconds <= best.seconds * TIE)
        };
        match ranges.last_mut() {
            Some((range, held)) if range.end() + 1 == start && is_close(held) => {
                *range = *range.start()..=end;
            }
            _ => ranges.push((start..=end, &best.choice)),
        }
    }
    ranges
}

/// Puts `new` in place of the parts of `old` that it covers.
pub fn merge(old: &[Rule], new: Vec<Rule>) -> Vec<Rule> {
    let mut kept: Vec<Rule> = old.to_vec();
    for rule in &new {
        kept = kept.iter().flat_map(|it| parts_outside(it, rule)).collect();
    }
    [new, kept].concat()
}

/// Returns the parts of `rule` that serve calls which `other` does not.
fn parts_outside(rule: &Rule, other: &Rule) -> Vec<Rule> {
    let subject = |rule: &Rule| (rule.collective, rule.ranks, rule.memory);
    if subject(rule) != subject(other) {
        return vec![rule.clone()];
    }
    let (start, end) = rule.bytes.clone().into_inner();
    let (first, last) = other.bytes.clone().into_inner();
    let below = (start < first).then(|| start..=end.min(first - 1));
    let above = (end > last).then(|| start.max(last + 1)..=end);
    below.into_iter().chain(above).map(|bytes| Rule { bytes, ..rule.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use rcx_algorithms::{
        AlgoSet, Collective, Index, NodeMap, Preferences, Request, Selector, bundled,
    };

    use super::*;
    use crate::tools::tune::Time;

    fn measured(bytes: u64, times: &[(&str, f64)]) -> Measurement {
        let time = |&(name, seconds): &(&str, f64)| Time { choice: name.parse().unwrap(), seconds };
        let times = times.iter().map(time).collect();
        Measurement { collective: Collective::AllReduce, bytes, times, is_noisy: false }
    }

    fn ranges(rules: &[Rule]) -> Vec<String> {
        rules.iter().map(|rule| format!("{:?} {}", rule.bytes, rule.choice)).collect()
    }

    #[test]
    fn ranges_meet_between_sizes_and_a_built_in_stands_behind_a_file() {
        let series = [
            measured(16, &[("one-shot", 1.0), ("ring", 2.0)]),
            measured(64, &[("one-shot", 1.02), ("ring", 1.0)]),
            measured(256, &[("one-shot", 3.0), ("ring", 2.0), ("a.xml", 1.0)]),
        ];
        let rules = from_measurements(&series, 4, Memory::Host);
        assert_eq!(ranges(&rules), ["16..=128 one-shot", "129..=256 a.xml", "129..=256 ring"]);
    }

    #[test]
    fn a_noisy_measurement_changes_a_rule_only_for_a_gain_beyond_its_noise() {
        let noisy = |bytes, seconds| Measurement {
            is_noisy: true,
            ..measured(bytes, &[("one-shot", seconds), ("ring", 1.0)])
        };
        let series =
            [measured(16, &[("one-shot", 1.4), ("ring", 1.0)]), noisy(64, 1.4), noisy(256, 1.6)];
        let rules = from_measurements(&series, 4, Memory::Host);
        assert_eq!(ranges(&rules), ["16..=32 ring", "129..=256 ring"]);

        let quiet = [16, 256].map(|it| measured(it, &[("a.xml", 1.0), ("tree", 2.0)]));
        assert_eq!(
            ranges(&merge(&from_measurements(&quiet, 4, Memory::Host), rules)),
            ["16..=32 ring", "129..=256 ring", "33..=128 a.xml", "33..=128 tree"]
        );
    }

    #[test]
    fn tuning_some_sizes_again_keeps_the_others() {
        let tuned = |sizes: [u64; 2], name| {
            from_measurements(&sizes.map(|it| measured(it, &[(name, 1.0)])), 4, Memory::Host)
        };
        let mut old = tuned([8, 1024], "ring");
        old.push(Rule { ranks: 8, ..old[0].clone() });
        assert_eq!(
            ranges(&merge(&old, tuned([64, 128], "two-shot"))),
            ["64..=128 two-shot", "8..=63 ring", "129..=1024 ring", "8..=1024 ring"]
        );
    }

    #[test]
    fn whatever_the_times_selection_then_gives_one_that_ties_with_the_best() {
        let mut random = fastrand::Rng::with_seed(7);
        let bundled = bundled::directory("gpu-full-4").unwrap();
        let selector = |directories| {
            let (nodes, preferences) = (NodeMap::uniform(1, 4), Preferences::default());
            Selector::new(nodes, Memory::Device, true, directories, preferences).unwrap()
        };
        let before = selector(vec![bundled.clone()]);
        let request = |bytes: u64| Request {
            collective: Collective::AllReduce,
            count: bytes as usize / 4,
            element_size: 4,
            is_float: true,
            root: 0,
        };
        for spread in [0.05, 0.2, 3.0] {
            let mut measure = |bytes| {
                let candidates = before.candidates(&request(bytes)).into_iter();
                let times = candidates
                    .map(|it| Time { choice: it.choice(), seconds: 1.0 + spread * random.f64() });
                Measurement { times: times.collect(), ..measured(bytes, &[]) }
            };
            let series: Vec<Measurement> = (2..30).map(|power| measure(1 << power)).collect();
            let index = Index { rules: from_measurements(&series, 4, Memory::Device) };
            let files = bundled.files().unwrap();
            let files = files.iter().map(|file| (file.name().into(), file.contents().into()));
            let files = files.chain([(Index::FILE_NAME.into(), index.to_string().into())]);
            let tuned = AlgoSet::from_files("tuned", files.collect()).unwrap();
            let after = selector(vec![tuned, bundled.clone()]);
            for measurement in &series {
                let choice = after.choose(&request(measurement.bytes)).choice();
                let time = measurement.times.iter().find(|it| it.choice == choice).unwrap();
                assert!(time.seconds <= measurement.best().seconds * TIE);
            }
        }
    }
}
