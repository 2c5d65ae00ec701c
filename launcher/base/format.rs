//! Formats quantities, lists and tables for the reports of every command.

use std::fmt::Display;
use std::time::Duration;

const MOST_NAMES: usize = 4;

/// Escapes control characters and joins lines. Names and messages come from other hosts, and must
/// not be able to drive the terminal.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => shown.push(' '),
            ' '..='~' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// Formats `value` with two or three digits, in the unit that suits it.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    format!("{value:.*} {}", usize::from(value < 9.95 && unit > 0), units[unit])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
}

pub fn rate(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, 1000.0, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

pub fn operations(per_second: f64) -> String {
    scaled(per_second, 1000.0, &["op/s", "kop/s", "Mop/s", "Gop/s"])
}

pub fn megabits(per_second: u32) -> String {
    scaled(per_second.into(), 1000.0, &["Mb/s", "Gb/s", "Tb/s"])
}

pub fn time(time: Duration) -> String {
    scaled(time.as_secs_f64() * 1e6, 1000.0, &["us", "ms", "s"])
}

/// `a, b, c, d and 5 more`
pub fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let mut names = names.into_iter();
    let shown = names.by_ref().take(MOST_NAMES).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// `1 host`, `2 hosts`
pub fn counted<N: Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}

/// How long something has lasted, like `4.2s`, `17m` or `3h5m`.
pub fn elapsed(time: Duration) -> String {
    match time.as_secs() {
        0..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Left-aligned columns under a header.
pub fn table<const N: usize>(
    header: [String; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = [header].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_direction_marks_are_spelled_out_and_letters_are_kept() {
        assert_eq!(plain("a\x1b[2J\r\u{9b}\u{202e}\"é\"\nb"), r#"a\u{1b}[2J\r\u{9b}\u{202e}"é" b"#);
    }

    #[test]
    fn figures_have_at_most_three_digits() {
        assert_eq!([rate(999.6e6), rate(12.34e6), bytes(0)], ["1.0 GB/s", "12 MB/s", "0 B"]);
    }
}
