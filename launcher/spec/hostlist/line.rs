//! One line of a host list, in any launcher's spelling.
//!
//! A name starts an entry. The numbers and `key=value` words after it belong to that entry.

use std::net::Ipv6Addr;

use super::{MAX_RANKS, ranges, shown};

const COUNT_KEYS: [&str; 4] = ["slots", "slot", "cpu", "count"];
const MAX_COUNT_KEYS: [&str; 3] = ["max_slots", "max-slots", "maxslots"];
/// Words that a heading or a forgotten `=` would otherwise turn into hosts.
const NO_NAMES: [&str; 6] = ["slots", "max_slots", "port", "user", "hostname", "hosts"];

#[derive(Default)]
pub struct HostEntry {
    pub names: Vec<String>,
    pub user: Option<String>,
    pub port: Option<u16>,
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
    /// A warning about keys that only another launcher uses.
    pub ignored: Option<&'static str>,
}

/// Calls `found` with each entry. In a file, a space alone does not separate two names.
pub fn parse(
    line: &str,
    in_file: bool,
    mut found: impl FnMut(HostEntry) -> Result<(), String>,
) -> Result<(), String> {
    let mut words = Words { rest: line };
    let mut open: Option<HostEntry> = None;
    while let Some((word, after_comma)) = words.next() {
        let value = words.value();
        let is_count = word.bytes().all(|it| it.is_ascii_digit());
        match (&mut open, value) {
            (Some(entry), Some(value)) => {
                entry.set(&word.to_ascii_lowercase(), value)?;
                if word.eq_ignore_ascii_case("binding") {
                    words.skip_numbers();
                }
            }
            (Some(entry), None) if is_count => entry.set("slots", word)?,
            (None, value) if is_count || value.is_some() => {
                return Err(format!("{} must come after a host name", shown(word)));
            }
            (Some(entry), None) if in_file && !after_comma && entry.slots.is_none() => {
                return Err(format!(
                    "cannot tell what {} is; put one host on each line, like \"gpu1 slots=8\", \
                     and start a comment with #",
                    shown(word)
                ));
            }
            _ => open.replace(HostEntry::new(word)?).map_or(Ok(()), &mut found)?,
        }
    }
    open.map_or(Ok(()), found)
}

struct Words<'a> {
    rest: &'a str,
}

impl<'a> Words<'a> {
    /// The next word, and whether a comma or semicolon came before it.
    fn next(&mut self) -> Option<(&'a str, bool)> {
        let start = self.rest.find(|it| !is_gap(it))?;
        let (gap, rest) = self.rest.split_at(start);
        let mut in_brackets = false;
        let ends = |&(at, it): &(usize, char)| {
            in_brackets = it == '[' || (in_brackets && it != ']');
            at > 0 && !in_brackets && (is_gap(it) || it == '=')
        };
        let end = rest.char_indices().find(ends).map_or(rest.len(), |(at, _)| at);
        self.rest = &rest[end..];
        Some((&rest[..end], gap.contains([',', ';'])))
    }

    /// Passes over the rest of a list of CPUs, as in `binding=user:0,1+2`.
    fn skip_numbers(&mut self) {
        let is_listed = |it: char| it.is_ascii_digit() || matches!(it, '+' | '-');
        while let Some(after) = self.rest.strip_prefix(',') {
            let rest = after.trim_start_matches(is_listed);
            if rest.len() == after.len() || rest.starts_with(|it| !is_gap(it)) {
                return;
            }
            self.rest = rest;
        }
    }

    /// What follows the `=`, if one comes next.
    fn value(&mut self) -> Option<&'a str> {
        self.rest = self.rest.trim_start().strip_prefix('=')?;
        Some(self.next().map_or("", |(word, _)| word))
    }
}

/// Quotes come from spreadsheets, and the invisible characters from web pages.
fn is_gap(it: char) -> bool {
    it.is_whitespace() || matches!(it, ',' | ';' | '"' | '\'' | '\u{feff}' | '\u{200b}')
}

impl HostEntry {
    /// `[user@]name[:count]`, or `ssh://[user@]name[:port]`.
    fn new(word: &str) -> Result<Self, String> {
        let mut entry = Self::default();
        let url = word.strip_prefix("ssh://");
        let mut rest = url.unwrap_or(word);
        if let Some((user, host)) = rest.rsplit_once('@') {
            entry.set("user", user)?;
            rest = host;
        }
        let (name, number) = match rest.rsplit_once(':') {
            Some((name, number)) if !is_ipv6(rest) && !rest.ends_with(']') => (name, number),
            _ => (rest, ""),
        };
        match number {
            "" => {}
            port if url.is_some() => entry.set("port", port)?,
            count if count.parse().is_ok_and(|it: u16| it > 1024 && !it.is_power_of_two()) => {
                return Err(format!(
                    "{count} in {} may be a port or a count; write \"port={count}\" or \
                     \"slots={count}\" after the name and a space",
                    shown(word)
                ));
            }
            count => entry.set("slots", count)?,
        }
        let bare = name.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(name);
        if is_ipv6(bare) {
            entry.names = vec![bare.into()];
            return Ok(entry);
        }
        entry.names = ranges::expand(name)?;
        // Ranges add only digits, so checking one name checks them all.
        let first = &entry.names[0];
        let numeric = first.bytes().all(|it| it.is_ascii_digit());
        if numeric || !is_word(first, b"._-+") {
            return Err(format!(
                "{} is not a host name, which has letters, digits, dots and dashes",
                shown(word)
            ));
        }
        if NO_NAMES.iter().any(|it| first.eq_ignore_ascii_case(it)) {
            return Err(format!(
                "{} is not a host name; write hosts like \"gpu1 slots=8\", and start a heading \
                 with #",
                shown(word)
            ));
        }
        Ok(entry)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let count = || match value.parse::<u32>() {
            Ok(count) if count <= MAX_RANKS => Ok(count),
            _ => Err(format!("{} is not a count from 0 to {MAX_RANKS}", shown(value))),
        };
        let repeated = match key {
            _ if COUNT_KEYS.contains(&key) => self.slots.replace(count()?).is_some(),
            _ if MAX_COUNT_KEYS.contains(&key) => self.max_slots.replace(count()?).is_some(),
            "port" => match value.parse::<u16>() {
                Ok(port @ 1..) => self.port.replace(port).is_some(),
                _ => return Err(format!("{} is not a port from 1 to 65535", shown(value))),
            },
            "user" | "username" if is_word(value, b"._-@") => {
                self.user.replace(value.into()).is_some()
            }
            "user" | "username" => return Err(format!("{} is not a user name", shown(value))),
            "binding" | "ifhn" => {
                self.ignored = Some("binding= and ifhn= are ignored; use --bind and --iface");
                false
            }
            _ => {
                let key = shown(key);
                return Err(format!("{key} is not one of slots, max_slots, user and port"));
            }
        };
        if repeated { Err(format!("a host has its {key} given twice")) } else { Ok(()) }
    }
}

fn is_word(text: &str, also: &[u8]) -> bool {
    text.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
        && text.len() <= 255
        && text.bytes().all(|it| it.is_ascii_alphanumeric() || also.contains(&it))
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "0"));
    text.contains(':') && address.parse::<Ipv6Addr>().is_ok() && is_word(zone, b"._-")
}
