//! What a program's name means, alike on the head and on the hosts.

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

pub fn on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    let search = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    env::split_paths(&search)
        .map(|it| Path::new(".").join(it).join(&name))
        .find(|it| is_executable(it))
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
