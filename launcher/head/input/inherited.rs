//! Descriptors other than standard input that ranks on this machine inherit from rcx and read, as
//! after `3< list` or `<(...)`. A restart must not get only what the last attempt left of them.

use std::ffi::OsString;
use std::fs;
use std::os::fd::RawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

/// The files that were open for reading only when rcx started, each with its offset then.
pub struct InheritedFiles(Vec<(RawFd, libc::off_t)>);

impl InheritedFiles {
    pub fn note() -> Self {
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let files = entries.filter(|it| fs::metadata(it.path()).is_ok_and(|it| it.is_file()));
        let numbers = files.filter_map(|it| it.file_name().to_str()?.parse().ok());
        let offset = |number: RawFd| {
            // SAFETY: these calls take no pointers and change nothing. rcx's own descriptors are
            // left out, since they close on exec.
            unsafe {
                let is_inherited = number > 2 && libc::fcntl(number, libc::F_GETFD) == 0;
                let mode = libc::fcntl(number, libc::F_GETFL) & libc::O_ACCMODE;
                (is_inherited && mode == libc::O_RDONLY)
                    .then(|| (number, libc::lseek(number, 0, libc::SEEK_CUR)))
            }
        };
        Self(numbers.filter_map(offset).collect())
    }

    pub fn rewind(&self) {
        for &(number, offset) in &self.0 {
            // SAFETY: this takes no pointers, and nothing in rcx owns or closes the descriptor.
            unsafe { libc::lseek(number, offset, libc::SEEK_SET) };
        }
    }
}

/// A pipe to read from that an argument names, as the shell's `<(...)` does. Ranks on this machine
/// inherit it, and what they read is gone.
pub fn inherited_pipe<'a>(arguments: impl Iterator<Item = &'a OsString>) -> Option<String> {
    let pieces = arguments.filter_map(|it| it.to_str()).flat_map(|it| it.split("/fd/").skip(1));
    let numbers = pieces.filter_map(|it| it.split(|c: char| !c.is_ascii_digit()).next());
    let numbers = numbers.flat_map(str::parse::<u32>).filter(|&number| number > 2);
    numbers.map(|number| format!("/dev/fd/{number}")).find(|path| {
        // The link's own mode shows how the descriptor was opened.
        fs::symlink_metadata(path).is_ok_and(|link| link.mode() & libc::S_IRUSR != 0)
            && fs::metadata(path).is_ok_and(|it| it.file_type().is_fifo())
    })
}
