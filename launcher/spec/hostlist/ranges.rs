//! Slurm's bracket ranges, as in `n[01-03,7]` and `r[0-1]b[0-3]`.

use super::{MAX_HOSTS, too_many_hosts};

/// The longest name that DNS allows.
const LONGEST_NAME: usize = 255;

struct Range {
    first: u64,
    last: u64,
    /// Numbers are padded with zeros to this width.
    width: usize,
}

/// Every name that `pattern` stands for; the last bracket changes fastest.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    loop {
        let (literal, tail) = rest.split_at(rest.find('[').unwrap_or(rest.len()));
        if names[0].len() + literal.len() > LONGEST_NAME {
            return Err(format!("a host name is longer than {LONGEST_NAME} characters"));
        }
        names.iter_mut().for_each(|name| name.push_str(literal));
        let Some(tail) = tail.strip_prefix('[') else { return Ok(names) };
        let (inside, tail) = tail.split_once(']').ok_or("a [ is not closed")?;
        let mut numbers: Vec<String> = Vec::new();
        for range in inside.split(',') {
            let Range { first, last, width } = parse_range(range.trim())?;
            if (numbers.len() as u64 + last - first + 1) * names.len() as u64 > MAX_HOSTS as u64 {
                return Err(too_many_hosts());
            }
            numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
        }
        if let [number] = &numbers[..] {
            names.iter_mut().for_each(|name| name.push_str(number));
        } else {
            let longer =
                names.iter().flat_map(|it| numbers.iter().map(move |n| [it, &**n].concat()));
            names = longer.collect();
        }
        rest = tail;
    }
}

fn parse_range(text: &str) -> Result<Range, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let number = |digits: &str| {
        let plain = digits.len() <= 12 && digits.bytes().all(|it| it.is_ascii_digit());
        digits.parse::<u64>().ok().filter(|_| plain)
    };
    match (number(first.trim()), number(last.trim())) {
        (Some(low), Some(high)) if low <= high => {
            Ok(Range { first: low, last: high, width: first.trim().len() })
        }
        _ => Err(format!("{} is not a range; write it like n[01-16,20]", super::shown(text))),
    }
}
