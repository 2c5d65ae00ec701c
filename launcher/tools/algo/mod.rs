//! `rcx algo`: check, write, list and draw algorithms.

mod check;
mod generate;
mod list;
mod show;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;
use std::process::ExitCode;

use rcx_algorithms::{FileAlgorithm, Protocol};

use crate::base::error::{Error, Result};
use crate::base::log;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Prove MSCCL files correct: exit 0 if all are, else 1
    Check(check::Args),
    /// Write a built-in algorithm as an MSCCL file
    Gen(generate::Args),
    /// List the built-in algorithms and bundled directories, or what one directory holds
    List(list::Args),
    /// Print a file's steps and bytes per link, and draw it as SVG
    Show(show::Args),
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.action {
        Action::Check(args) => return check::main(args),
        Action::Gen(args) => generate::main(args)?,
        Action::List(args) => list::main(args)?,
        Action::Show(args) => show::main(args)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print(text: impl Display) -> Result<()> {
    log::print(text.to_string())
}

fn save(path: &Path, text: impl Display) -> Result<()> {
    std::fs::write(path, text.to_string())
        .map_err(|error| Error::usage(format!("cannot write {}: {error}", path.display())))
}

/// What a file computes, and for which calls.
fn summary(file: &FileAlgorithm) -> String {
    let (header, shape) = (file.header(), file.shape());
    let root = match header.collective {
        Some(collective) if collective.has_root() => format!(" with root {}", file.schedule().root),
        _ => String::new(),
    };
    let placement = match (shape.in_place, shape.out_of_place) {
        (true, true) => "in and out of place",
        (true, false) => "in place",
        _ => "out of place",
    };
    let calls = match header.collective {
        Some(_) => sizes(&file.bytes()),
        None => "no result to prove, so only for mscclRunAlgo or a plug-in".to_owned(),
    };
    let protocol = match shape.protocol {
        Protocol::LL => "low-latency",
        Protocol::LL128 => "LL128",
        Protocol::Simple => "bulk",
    };
    format!(
        "{} on {} ranks{root}, {placement}, {calls}, counts in multiples of {}, {protocol}, depth {}",
        header.purpose, header.ranks, shape.chunks_per_block, shape.depth
    )
}

fn sizes(bytes: &RangeInclusive<u64>) -> String {
    match (*bytes.start(), *bytes.end()) {
        (0, u64::MAX) => "any size".to_owned(),
        (from, u64::MAX) => format!("from {from} bytes"),
        (from, to) => format!("{from} to {to} bytes"),
    }
}
