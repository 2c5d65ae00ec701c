//! The one parser of host lists: Open MPI's, MPICH's, DeepSpeed's, PBS's, LSF's and Slurm's.

mod line;
mod ranges;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::Path;

use super::{Host, MAX_HOSTS, MAX_RANKS, text};
use crate::base::error::{Error, Result};
use crate::base::log;

/// Large enough for a line for each rank.
pub const LARGEST_FILE_MIB: u64 = 32;
const FILE_ENDINGS: [&str; 7] =
    [".txt", ".csv", ".hosts", ".list", "hosts", "hostfile", "nodefile"];

/// Reads a flag's value, which is the name of a file or else the list itself.
pub fn from_argument(flag: &str, argument: &OsStr) -> Result<Vec<Host>> {
    match argument.to_str() {
        Some(list) if !names_file(list, Path::new(list)) => from_text(flag, list),
        _ => from_file(Path::new(argument)),
    }
}

/// Whether `argument`, which resolves to `path`, is meant as a file, even if none exists.
pub fn names_file(argument: &str, path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_dir())
        || (argument.contains('/') && !argument.contains("ssh://"))
        || FILE_ENDINGS.iter().any(|ending| argument.ends_with(ending))
}

pub fn from_file(path: &Path) -> Result<Vec<Host>> {
    let label = path.display().to_string();
    let text = text::read(path, LARGEST_FILE_MIB)
        .map_err(|error| Error::usage(format!("cannot read the host list {label}: {error}")))?;
    parse(&label, &text, true)
}

/// `label` names the flag or variable that held `list`.
pub fn from_text(label: &str, list: &str) -> Result<Vec<Host>> {
    parse(label, list, false)
}

/// Checks one line of a job file's hosts, and returns how many names it stands for. The caller adds
/// the location to the error.
pub fn check(line: &str) -> std::result::Result<usize, String> {
    let (mut list, mut names) = (List::default(), 0);
    line::parse(line, false, |entry| {
        names += entry.names.len();
        list.add(entry)
    })?;
    Ok(names)
}

fn parse(label: &str, text: &str, in_file: bool) -> Result<Vec<Host>> {
    let refuse = |number: usize, problem: String| {
        let place = if in_file { format!(":{number}") } else { String::new() };
        Error::usage(format!("{label}{place}: {problem}"))
    };
    let lines = (1..).zip(text::lines(text)).filter_map(|(number, line)| {
        let line = line.trim_start_matches([' ', '\t', ',', ';']);
        let has_content = !line.is_empty() && !line.starts_with('#');
        has_content.then(|| (number, line.split_once('#').map_or(line, |(content, _)| content)))
    });
    // Each line is at least one slot, so a list with too many is refused before any is parsed.
    let lines: Vec<(usize, &str)> = lines.take(MAX_RANKS as usize + 1).collect();
    if let Some(&(number, _)) = lines.get(MAX_RANKS as usize) {
        return Err(refuse(number, too_many_slots()));
    }
    let mut list = List::default();
    for (number, line) in lines {
        line::parse(line, in_file, |entry| list.add(entry)).map_err(|it| refuse(number, it))?;
    }
    if let Some(advice) = list.ignored {
        log::warn(format_args!("{label}: {advice}"));
    }
    if list.hosts.is_empty() {
        return Err(Error::usage(format!("{label} names no host; write one like gpu1:8")));
    }
    Ok(list.finish())
}

#[derive(Default)]
struct List {
    hosts: Vec<Host>,
    /// For each host, how often it was listed without a count.
    bare: Vec<u32>,
    index: HashMap<(String, Option<u16>), usize>,
    /// The slots so far. Every entry counts at least one, which bounds the work that a list can
    /// cause.
    slots: u64,
    ignored: Option<&'static str>,
}

impl List {
    fn add(&mut self, entry: line::HostEntry) -> std::result::Result<(), String> {
        let slots = entry.slots.or(entry.max_slots);
        if entry.max_slots.is_some_and(|most| Some(most) < slots) {
            return Err("max_slots is less than slots".into());
        }
        self.ignored = self.ignored.or(entry.ignored);
        self.slots += entry.names.len() as u64 * u64::from(slots.unwrap_or(1).max(1));
        if self.slots > u64::from(MAX_RANKS) {
            return Err(too_many_slots());
        }
        for name in entry.names {
            let next = self.hosts.len();
            let at = *self.index.entry((name.to_ascii_lowercase(), entry.port)).or_insert(next);
            if at == MAX_HOSTS {
                return Err(too_many_hosts());
            }
            if at == next {
                self.hosts.push(Host { name, port: entry.port, ..Host::default() });
                self.bare.push(0);
            }
            let host = &mut self.hosts[at];
            match (&host.user, &entry.user) {
                (Some(old), Some(new)) if old != new => {
                    return Err(format!(
                        "{host} is listed for both {old} and {new}; keep one user"
                    ));
                }
                (None, Some(new)) => host.user = Some(new.clone()),
                _ => {}
            }
            let sum = |old: Option<u32>, new: u32| Some(old.unwrap_or(0).saturating_add(new));
            match slots {
                Some(slots) => host.slots = sum(host.slots, slots),
                None => self.bare[at] += 1,
            }
            if let Some(most) = entry.max_slots {
                host.max_slots = sum(host.max_slots, most);
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Vec<Host> {
        // A repeated bare name marks a list with a line for each slot, as PBS and LSF write.
        let line_per_slot = self.bare.iter().any(|&mentions| mentions > 1);
        for (host, mentions) in self.hosts.iter_mut().zip(self.bare) {
            if line_per_slot || host.slots.is_some() {
                host.slots = Some(host.slots.unwrap_or(0) + mentions);
            }
            host.max_slots = host.max_slots.and(host.max_slots.max(host.slots));
        }
        self.hosts
    }
}

fn too_many_slots() -> String {
    format!("the list has more slots than the limit of {MAX_RANKS} ranks")
}

fn too_many_hosts() -> String {
    format!("the list has more than the limit of {MAX_HOSTS} hosts")
}

/// Quotes the start of a word for an error message, with control characters escaped.
fn shown(word: &str) -> String {
    format!("{:?}", word.chars().take(60).collect::<String>())
}
