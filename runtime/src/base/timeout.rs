//! Parses and prints time limits, for the library's settings and the launcher's flags.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Milliseconds in each unit, largest first.
const UNITS: [(&str, u64); 5] =
    [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
/// The longest limit. It is far beyond any job, and can be added to any clock without overflow.
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// A time limit, written as `500ms`, `30s`, `10m`, `2h`, `1h30m`, bare seconds, or `off` for
/// `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase().replace(' ', "");
        if text == "off" {
            return Ok(Self(None));
        }
        let seconds = seconds(&text).ok_or("write it like 500ms, 30s, 10m, 2h or off")?;
        match Duration::try_from_secs_f64(seconds) {
            Ok(time) if time <= LONGEST => Ok(Self(Some(time))),
            _ => Err("that is over ten years; write off for no limit".into()),
        }
    }
}

fn seconds(text: &str) -> Option<f64> {
    let numeric = |it: char| it.is_ascii_digit() || it == '.';
    if text.chars().all(numeric) {
        return text.parse().ok();
    }
    let (mut rest, mut milliseconds) = (text, 0.0);
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|it| !numeric(it))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let (_, size) = UNITS.iter().find(|(name, _)| *name == unit)?;
        milliseconds += number.parse::<f64>().ok()? * *size as f64;
        rest = tail;
    }
    Some(milliseconds / 1000.0)
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(time) = self.0 else { return f.write_str("off") };
        let milliseconds = (time.as_micros() as u64 + 500) / 1000;
        match UNITS.iter().find(|(_, size)| milliseconds > 0 && milliseconds.is_multiple_of(*size))
        {
            Some((unit, size)) => write!(f, "{}{unit}", milliseconds / size),
            None => f.write_str("0s"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_read_and_shown_in_their_largest_unit() {
        let cases = [
            ("500ms", "500ms"),
            ("90", "90s"),
            ("0.1", "100ms"),
            ("120s", "2m"),
            ("1h30m", "90m"),
            ("1.5 H", "90m"),
            ("0", "0s"),
            ("OFF", "off"),
        ];
        for (typed, shown) in cases {
            assert_eq!(typed.parse::<Timeout>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "-1", "s", "1h30", "10x", "1e3", "inf", "1:30", "99999999999999999999h"] {
            assert!(text.parse::<Timeout>().is_err(), "{text}");
        }
    }
}
