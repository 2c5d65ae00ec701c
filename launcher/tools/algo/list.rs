//! `rcx algo list`: prints the built-in algorithms, or the files and rules of a directory.

use std::path::{Path, PathBuf};

use rcx_algorithms::{AlgoSet, Collective, Generator, NodeMap, bundled};

use super::{print, sizes, summary};
use crate::base::error::{Error, Result};
use crate::base::log;

#[derive(clap::Args)]
pub struct Args {
    /// A directory, or the name of a bundled one
    directory: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<()> {
    match args.directory {
        Some(path) => list_directory(&open(&path)?),
        None => print(overview()),
    }
}

/// Opens a directory on disk, or else the bundled one of that name.
pub fn open(path: &Path) -> Result<AlgoSet> {
    let name = path.strip_prefix("bundled").unwrap_or(path).to_string_lossy();
    match bundled::directory(&name).filter(|_| !path.exists()) {
        Some(directory) => Ok(directory),
        None => AlgoSet::load(path).map_err(Error::usage),
    }
}

fn overview() -> String {
    let mut text = String::from("Direct paths, for ranks that can map each other's memory:\n");
    text += &format!("  {:19}every collective\n", "one-shot");
    text += &format!("  {:19}allreduce, reduce\n\nGenerators:\n", "two-shot");
    for generator in Generator::ALL {
        let nodes = NodeMap::uniform(2, 2);
        let served = Collective::ALL.into_iter().filter(|&it| generator.serves(it, &nodes));
        let names: Vec<_> = served.map(Collective::name).collect();
        text += &format!("  {:19}{}\n", generator.name(), names.join(", "));
    }
    text += "\nBundled directories (rcx algo list NAME shows one):\n";
    for name in bundled::names() {
        let Some(directory) = bundled::directory(name) else { continue };
        let files: Vec<_> = directory.headers().map(|(name, _)| name).collect();
        text += &format!("  {name:19}{}\n", files.join(", "));
    }
    text
}

fn list_directory(directory: &AlgoSet) -> Result<()> {
    let files = directory.files().map_err(Error::usage)?;
    let rules = &directory.index().rules;
    if files.is_empty() && rules.is_empty() {
        log::say(format_args!("{} has no .xml file and no index", directory.label()));
    }
    for file in &files {
        print(format_args!("{}: {}\n", file.name(), summary(file)))?;
    }
    if !rules.is_empty() {
        print("Index:\n")?;
    }
    rules.iter().try_for_each(|rule| {
        let (collective, ranks, memory) = (rule.collective, rule.ranks, rule.memory);
        let calls =
            format!("{collective} on {ranks} ranks, {memory} memory, {}", sizes(&rule.bytes));
        print(format_args!("  {calls}: {} ({})\n", rule.choice, rule.basis))
    })
}
