//! The algorithm directories that are built into rcx, one for each kind of topology.

mod recipes;

use std::collections::BTreeSet;
use std::sync::OnceLock;

use crate::AlgoSet;
use recipes::TOPOLOGIES;

/// Each file's directory, name and contents, from the build script.
static FILES: &[(&str, &str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/bundled.rs"));

static LOADED: [OnceLock<AlgoSet>; TOPOLOGIES.len()] = [const { OnceLock::new() }; _];

pub fn names() -> Vec<&'static str> {
    TOPOLOGIES.iter().map(|topology| topology.name).collect()
}

pub(crate) fn contains(directory: &AlgoSet) -> bool {
    LOADED.iter().filter_map(OnceLock::get).any(|it| it.is_same_as(directory))
}

pub fn directory(name: &str) -> Option<AlgoSet> {
    let position = TOPOLOGIES.iter().position(|topology| topology.name == name)?;
    let directory = LOADED[position].get_or_init(|| {
        let files = FILES.iter().filter(|file| file.0 == name);
        let files = files.map(|&(_, name, contents)| (name.to_owned(), contents.into())).collect();
        AlgoSet::new(&format!("bundled/{name}"), files).expect("a test loads every directory")
    });
    Some(directory.clone())
}

/// The pairs of ranks that a directory for a sparse fabric needs linked, the lower rank first.
pub fn required_links(name: &str) -> Vec<(u32, u32)> {
    let cycles = TOPOLOGIES.iter().filter(|it| it.name == name).flat_map(|it| it.cycles());
    let links = cycles.flat_map(|cycle| cycle.iter().zip(cycle.iter().cycle().skip(1)));
    let links: BTreeSet<_> = links.map(|(&one, &other)| (one.min(other), one.max(other))).collect();
    links.into_iter().collect()
}

/// Writes every directory anew: each file's directory, name and text. A name that ends in `.gz`
/// is to be stored compressed.
pub fn generate() -> Vec<(&'static str, String, String)> {
    let directories = TOPOLOGIES.iter().map(|topology| (topology.name, topology.files()));
    directories
        .flat_map(|(directory, files)| files.into_iter().map(move |it| (directory, it.0, it.1)))
        .collect()
}
