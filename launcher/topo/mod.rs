//! Hosts' topologies: how they are shown, and the algorithm directory that a job on them gets.

mod drawing;
mod json;
mod target;

use rcx_runtime::topology::HostTopology;

pub use self::drawing::draw;
pub use self::json::describe;
pub use self::target::Target;
use crate::job::Host;

/// What detection had to say, once for all hosts that said the same.
pub fn warnings(hosts: &[Host], topologies: &[HostTopology]) -> Vec<String> {
    let notes = hosts
        .iter()
        .zip(topologies)
        .flat_map(|(host, topology)| topology.notes.iter().map(move |note| (host, note.clone())));
    gather(notes)
}

/// `hosts: text` for each different text, in the order in which they first appear.
fn gather<'a>(texts: impl Iterator<Item = (&'a Host, String)>) -> Vec<String> {
    const MOST_NAMES: usize = 8;
    let mut groups: Vec<(Vec<String>, String)> = Vec::new();
    for (host, text) in texts {
        match groups.iter_mut().find(|(_, known)| *known == text) {
            Some((names, _)) => names.push(host.to_string()),
            None => groups.push((vec![host.to_string()], text)),
        }
    }
    let line = |(names, text): (Vec<String>, String)| match names.split_at_checked(MOST_NAMES) {
        Some((named, more @ [_, ..])) => {
            format!("{} and {} more: {text}", named.join(", "), more.len())
        }
        _ => format!("{}: {text}", names.join(", ")),
    };
    groups.into_iter().map(line).collect()
}
