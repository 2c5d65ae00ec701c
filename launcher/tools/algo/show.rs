//! `rcx algo show`: one file, step by step and link by link.

use std::path::{Path, PathBuf};

use rcx_algorithms::{Drawing, FileAlgorithm, parse_size};

use super::{list, print, save, summary};
use crate::base::error::{Error, Result};
use crate::base::log;

#[derive(clap::Args)]
pub struct Args {
    /// An MSCCL file, or a bundled one such as bundled/cpu-2x2/allreduce-hierarchical.xml
    file: PathBuf,
    /// Draw the schedule into this file
    #[arg(long, short = 'o', visible_alias = "out", value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Count the bytes per link for a call whose larger buffer has this size
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "1M")]
    size: u64,
}

pub fn main(args: Args) -> Result<()> {
    let file = open(&args.file)?;
    file.warnings().iter().for_each(log::warn);
    if let Some(path) = &args.svg {
        crate::base::output_file::check("--svg", path, "<svg ")?;
        save(path, Drawing::new(&file))?;
    }
    print(format_args!(
        "{file}: {}\n\n{}\n{}",
        summary(&file),
        steps(&file),
        links(&file, args.size)
    ))
}

fn open(path: &Path) -> Result<FileAlgorithm> {
    let bundled = || {
        let directory = path.parent().filter(|it| !it.exists())?;
        let files = list::open(directory).ok()?.files().ok()?;
        files.into_iter().find(|file| path.ends_with(file.name()))
    };
    FileAlgorithm::load(path).or_else(|error| bundled().ok_or_else(|| Error::usage(error)))
}

fn steps(file: &FileAlgorithm) -> String {
    let mut text = String::new();
    for (rank, plan) in file.schedule().plans.iter().enumerate() {
        for (id, sequence) in plan.sequences.iter().enumerate() {
            let mut actions = sequence.steps.iter().map(|step| step.action);
            let port = actions.find_map(|action| action.sends_to().or(action.receives_from()));
            let channel = port.map(|it| format!(", channel {}", it.channel)).unwrap_or_default();
            text += &format!("rank {rank}, thread block {id}{channel}\n");
            for (index, step) in sequence.steps.iter().enumerate() {
                text += &format!("{index:5}  {:5} {step}\n", step.action.msccl_type());
            }
        }
    }
    text
}

fn links(file: &FileAlgorithm, size: u64) -> String {
    let schedule = file.schedule();
    let blocks = schedule.collective.map_or(1, |collective| collective.blocks(schedule.ranks()));
    let chunks_per_call = u128::from(blocks * file.shape().chunks_per_block);
    let mut text =
        format!("Bytes per link, in a call of {size} bytes\n from    to  chunks  bytes\n");
    for ((from, to), chunks) in schedule.chunks_between_ranks() {
        let bytes = u128::from(chunks) * u128::from(size) / chunks_per_call;
        text += &format!("{from:5} {to:5} {chunks:7}  {bytes}\n");
    }
    text
}
