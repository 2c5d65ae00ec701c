//! `rcxCommInitWorld` under launchers other than rcx.

mod mpi;
mod slurm;
mod torch;
mod variables;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Cluster, Finished, REPOSITORY, Run, rcx};

/// Builds `tests/programs/world.c` in `folder`, beside a copy of the library: a cluster's hosts do not
/// see the cache.
fn build(folder: &Path, name: &str, compiler: &mut Command) -> PathBuf {
    let flags = rcx().args(["cc", "--show"]).finish().success().stdout;
    let flag = |start| flags.split(' ').find_map(|it| it.strip_prefix(start)).unwrap();
    for entry in fs::read_dir(flag("-L")).unwrap().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("librcx") {
            fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
        }
    }
    let program = folder.join(name);
    compiler.arg(Path::new(REPOSITORY).join("tests/programs/world.c")).arg("-o").arg(&program);
    compiler.args(["-I", flag("-I"), "-L"]).arg(folder).args(["-lrcx", "-Wl,-rpath,$ORIGIN"]);
    compiler.finish().success();
    program
}

/// `./world` is in its shared directory.
fn cluster(hosts: u32) -> Cluster {
    let cluster = Cluster::up(hosts);
    build(&cluster.shared(), "world", &mut Command::new("cc"));
    cluster
}

/// Without the settings of whoever runs the tests.
fn command(program: impl AsRef<Path>) -> Command {
    crate::support::without_settings(program.as_ref())
}

/// Asserts a clean exit, and that each of `size` ranks got the right sum `times` times.
#[track_caller]
fn added_up(run: Finished, size: u32, times: usize) {
    let run = run.success();
    let line = |rank| format!("rank {rank} of {size}: {}", size * (size - 1) / 2);
    let expected: Vec<_> = (0..size).flat_map(|rank| vec![line(rank); times]).collect();
    assert_eq!(run.sorted_lines(), expected, "{}", run.stderr);
}
