//! Interprets a program's name, in the same way on the head and on the hosts.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

/// As a job's program, this is rcx itself, wherever each host keeps it.
pub const ITSELF: &str = "/proc/self/exe";

pub fn is_python(program: &OsStr) -> bool {
    program.as_encoded_bytes().ends_with(b".py")
}

/// Whether `program` names a file, rather than something to look for on the `PATH`.
pub fn is_path(program: &OsStr) -> bool {
    program.as_encoded_bytes().contains(&b'/') || is_python(program)
}

/// Finds a program on this process's `PATH`.
pub fn on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    search(env::var_os("PATH").as_deref(), name)
}

/// Finds a program as a shell would with `path` as its `PATH`.
pub fn search(path: Option<&OsStr>, name: impl AsRef<Path>) -> Option<PathBuf> {
    env::split_paths(path.unwrap_or("/usr/bin:/bin".as_ref()))
        .map(|it| Path::new(".").join(it).join(&name))
        .find(|it| is_executable(it))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
