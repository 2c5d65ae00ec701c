//! Parses and writes a directory's `index.txt`, which assigns size ranges to its files and to
//! built-in algorithms. `rcx tune` writes one, and the selector follows it.

use std::fmt;
use std::ops::RangeInclusive;

use crate::error::{Defect, Fault};
use crate::{Choice, Collective, Memory, limits};

const FORMAT: &str = "rcx-index";
const VERSION: &str = "1";
const COLUMNS: &str = "collective ranks memory from to algorithm basis";

/// An index, which displays as the text of its file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index {
    /// The first rule that applies, and whose algorithm can serve the call, wins.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub collective: Collective,
    pub ranks: u32,
    pub memory: Memory,
    /// The sizes of the larger buffer to which the rule applies.
    pub bytes: RangeInclusive<u64>,
    pub choice: Choice,
    pub basis: Basis,
}

/// Where a rule's range comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Measured,
    Model,
}

impl Index {
    pub const FILE_NAME: &str = "index.txt";

    /// Returns `None` for a file that only happens to have an index's name.
    pub(super) fn parse(text: &str) -> Result<Option<Self>, Fault> {
        let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
        let mut lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
        let first = lines.next().map_or("", |(_, line)| line);
        match without_comment(first).strip_prefix(FORMAT).map(str::trim) {
            Some(VERSION) => {}
            Some(version) => {
                return Err(Defect::Malformed.because(format!(
                    "it is version {:?} of the index format, and this rcx reads version \
                     {VERSION}; upgrade rcx, or run rcx tune again",
                    version.chars().take(40).collect::<String>()
                )));
            }
            None if lines.clone().any(|(_, line)| Rule::parse(line).is_ok())
                || Rule::parse(first).is_ok() =>
            {
                let reason = format!("its first line must be \"{FORMAT} {VERSION}\"");
                return Err(Defect::Malformed.because(reason));
            }
            None => return Ok(None),
        }
        limits::check(lines.clone().count() as u64, limits::RULES, "rules")?;
        let rules = lines.map(|(number, line)| {
            Rule::parse(line)
                .map_err(|it| Defect::Malformed.because(format!("line {number}: {it}")))
        });
        Ok(Some(Self { rules: rules.collect::<Result<_, _>>()? }))
    }
}

impl Rule {
    /// Parses a rule. A `#` starts a comment, unless it is part of a file's name.
    fn parse(line: &str) -> Result<Self, String> {
        let mut ends = line.match_indices('#').take(2).map(|(at, _)| at).chain([line.len()]);
        let first = Self::from_columns(&line[..ends.next().unwrap_or(0)]);
        first.or_else(|flaw| ends.find_map(|end| Self::from_columns(&line[..end]).ok()).ok_or(flaw))
    }

    fn from_columns(line: &str) -> Result<Self, String> {
        let malformed = || format!("a rule has these columns: {COLUMNS}");
        let mut rest = line.trim_end();
        let mut columns = [""; 5];
        for column in &mut columns {
            (*column, rest) =
                rest.trim_start().split_once(char::is_whitespace).ok_or_else(malformed)?;
        }
        // A file's name may have spaces in it.
        let (choice, basis) = rest.rsplit_once(char::is_whitespace).ok_or_else(malformed)?;
        let [collective, ranks, memory, from, to] = columns;
        let bytes = parse_size(from)?..=if to == "-" { u64::MAX } else { parse_size(to)? };
        if bytes.is_empty() {
            return Err(format!("the range from {from} to {to} is empty"));
        }
        Ok(Self {
            collective: collective.parse()?,
            ranks: ranks.parse().map_err(|_| format!("{ranks:?} is not a number of ranks"))?,
            memory: one_of(memory, [Memory::Host, Memory::Device])?,
            bytes,
            basis: one_of(basis, [Basis::Measured, Basis::Model])?,
            choice: choice.trim().parse()?,
        })
    }
}

fn without_comment(line: &str) -> &str {
    line.split_once('#').map_or(line, |(before, _)| before)
}

fn one_of<T: fmt::Display + Copy>(text: &str, [first, second]: [T; 2]) -> Result<T, String> {
    let found = [first, second].into_iter().find(|it| it.to_string().eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("{text:?} is neither {first} nor {second}"))
}

/// Reads `8`, `64K`, `16M` or `1G`, in powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let suffixes = [(['K', 'k'], 10), (['M', 'm'], 20), (['G', 'g'], 30)];
    let suffixed = suffixes.iter().find_map(|&(it, shift)| Some((text.strip_suffix(it)?, shift)));
    let (digits, shift) = suffixed.unwrap_or((text, 0));
    let bytes = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(1 << shift));
    bytes.ok_or_else(|| format!("{text:?} is not a size such as 8, 64K, 16M or 1G"))
}

impl fmt::Display for Index {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{FORMAT} {VERSION}\n# {COLUMNS}")?;
        self.rules.iter().try_for_each(|rule| writeln!(formatter, "{rule}"))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, ranks, memory, bytes, choice, basis } = self;
        let to = if *bytes.end() == u64::MAX { "-".to_owned() } else { bytes.end().to_string() };
        let (collective, from, choice) = (collective.name(), bytes.start(), choice.to_string());
        write!(
            formatter,
            "{collective:13} {ranks} {memory} {from:>10} {to:>10}  {choice:26} {basis}"
        )
    }
}

impl fmt::Display for Basis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Measured => "measured",
            Self::Model => "model",
        })
    }
}
