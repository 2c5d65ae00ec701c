//! `rcx algo check`: verifies each file, and goes on after a bad one.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rcx_algorithms::{AlgoSet, FileAlgorithm};

use super::{print, summary};
use crate::base::error::{Result, code};
use crate::base::log;

#[derive(clap::Args)]
pub struct Args {
    /// MSCCL XML files, or directories of them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut all_correct = true;
    for path in &args.paths {
        all_correct &= if path.is_dir() { check_directory(path)? } else { check_file(path)? };
    }
    Ok(if all_correct { ExitCode::SUCCESS } else { ExitCode::from(code::FAILED) })
}

fn check_file(path: &Path) -> Result<bool> {
    let Ok(file) = FileAlgorithm::load(path).map_err(log::say) else { return Ok(false) };
    print(format_args!("{file}: ok: {}\n", summary(&file)))?;
    file.warnings().iter().for_each(log::warn);
    Ok(true)
}

fn check_directory(path: &Path) -> Result<bool> {
    let Ok(names) = AlgoSet::algorithm_names(path).map_err(log::say) else {
        return Ok(false);
    };
    let mut all_correct = true;
    for name in &names {
        all_correct &= check_file(&path.join(name))?;
    }
    // Loading the directory checks its index, but would only repeat the error of a bad file.
    if !all_correct {
        return Ok(false);
    }
    let Ok(directory) = AlgoSet::load(path).map_err(log::say) else { return Ok(false) };
    match directory.index().rules.len() {
        0 if names.is_empty() => {
            log::say(format_args!("{} has no .xml file and no index", path.display()));
            return Ok(false);
        }
        0 => {}
        rules => print(format_args!("{}: ok: an index of {rules} rules\n", path.display()))?,
    }
    Ok(true)
}
