//! Parses and prints sets of CPUs, in the kernel's list and mask formats.

/// Linux supports at most this many CPUs.
pub(super) const MAX_CPUS: u32 = 8192;

/// Reads `0-3,8`.
pub(super) fn parse(text: &str) -> Option<Vec<u32>> {
    let mut cpus: Vec<u32> = Vec::new();
    for range in text.trim().split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let last: u32 = last.parse().ok().filter(|&last| last < MAX_CPUS)?;
        cpus.extend(first.parse().ok()?..=last);
    }
    Some(cpus)
}

/// Reads `000000ff,ffff0000`: hexadecimal words of 32 bits, the most significant first.
pub(super) fn parse_mask(text: &str) -> Option<Vec<u32>> {
    let mut cpus: Vec<u32> = Vec::new();
    for (word, first) in text.rsplit(',').filter(|word| !word.is_empty()).zip((0..).step_by(32)) {
        let bits: u32 = u32::from_str_radix(word.trim(), 16).ok().filter(|_| first < MAX_CPUS)?;
        cpus.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit));
    }
    Some(cpus)
}

/// Writes ascending numbers as `0-3,8`.
pub fn format_cpu_list(cpus: &[u32]) -> String {
    let ranges = cpus.chunk_by(|&a, &b| a + 1 == b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<String>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_back_as_it_was_written() {
        assert_eq!(parse("0-2,8,10-11\n"), Some(vec![0, 1, 2, 8, 10, 11]));
        assert_eq!(format_cpu_list(&[0, 1, 2, 8, 10, 11]), "0-2,8,10-11");
        assert_eq!(parse("\n"), Some(vec![]));
        assert_eq!(parse("0-4000000000"), None);
    }
}
