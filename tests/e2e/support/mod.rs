//! What the end-to-end tests share.

mod cluster;
mod process;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub use cluster::Cluster;
pub use process::{Finished, Run, Running, wait_until};

pub const RCX: &str = env!("CARGO_BIN_EXE_rcx");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The command under test, as in `rcx().args(["run", "-n", "2", "true"]).finish().success()`.
pub fn rcx() -> Command {
    // A shell starts a background job with these ignored, and rcx would inherit that.
    for signal in [libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let mut command = Command::new(RCX);
    // What a developer has tuned must not change a test.
    command.env("XDG_DATA_HOME", Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-data"));
    for (name, _) in env::vars_os() {
        let prefixes = ["RCX_", "NCCL_", "RCCL_", "MSCCL_", "SLURM_"];
        if prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    command
}

/// Any other program, without the variables that [`rcx`] sets or removes.
pub fn without_settings(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for (variable, _) in rcx().get_envs() {
        command.env_remove(variable);
    }
    command
}

/// rcx and sshd refuse directories that the group can write to, as a umask of 002 makes them.
fn keep_new_files_private() {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}

/// A directory for one test, removed when dropped.
pub fn scratch() -> tempfile::TempDir {
    keep_new_files_private();
    tempfile::tempdir().unwrap()
}

/// Builds `tests/programs/NAME.c` with `rcx cc`.
pub fn program(name: &str) -> PathBuf {
    compile(name, &[Path::new(REPOSITORY).join(format!("tests/programs/{name}.c"))])
}

/// Builds a program with `rcx cc`, unless an earlier test did and nothing has changed since.
pub fn compile(name: &str, sources: &[PathBuf]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("programs");
    fs::create_dir_all(&folder).unwrap();
    let lock = fs::File::create(folder.join(format!("{name}.lock"))).unwrap();
    lock.lock().unwrap();

    let program = folder.join(name);
    let modified = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
    // The sources' neighbours count too: their headers are among them.
    let neighbours = sources.iter().flat_map(|it| fs::read_dir(it.parent().unwrap()).unwrap());
    let inputs = neighbours.map(|entry| entry.unwrap().path()).chain([RCX.into()]);
    if modified(&program) <= inputs.filter_map(|input| modified(&input)).max() {
        let flags = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"];
        rcx().args(flags).arg(&program).args(sources).args(["-lm", "-ldl"]).finish().success();
    }
    program
}

/// The public MSCCL and topology files, which are not in the repository. A test that calls this is
/// `#[ignore]`d and has "corpus" in its name, by which scripts/test runs it if the files are there.
pub fn corpus() -> PathBuf {
    let corpus = env::var_os("RCX_CORPUS").expect("RCX_CORPUS must name the corpus");
    fs::canonicalize(corpus).unwrap()
}

/// Writes past the harness, which hides `eprintln!` in tests that pass.
pub fn not_run(test: &str, reason: &str) {
    io::stderr().write_all(format!("not run: {test}: {reason}\n").as_bytes()).unwrap();
}
