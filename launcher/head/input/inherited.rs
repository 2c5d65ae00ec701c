//! Descriptors other than standard input that ranks on this machine inherit from rcx and read, as
//! after `3< list` or `<(...)`. A restart must not get only what the last attempt left of them.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

#[derive(Default)]
pub struct Inherited {
    /// The files that are open for reading only, each with its offset when rcx started.
    files: Vec<(RawFd, libc::off_t)>,
    /// Each pipe, with an inotify descriptor that becomes readable once the pipe has been read.
    pipes: Vec<(RawFd, File)>,
}

impl Inherited {
    pub fn note() -> Self {
        let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let describe = |entry: fs::DirEntry| {
            let number: RawFd = entry.file_name().to_str()?.parse().ok()?;
            // SAFETY: these requests take no pointers and change nothing.
            let (flags, mode) =
                unsafe { (libc::fcntl(number, libc::F_GETFD), libc::fcntl(number, libc::F_GETFL)) };
            // rcx's own descriptors close on exec.
            let status = fs::metadata(entry.path()).ok().filter(|_| number > 2 && flags == 0)?;
            Some((number, status, mode & libc::O_ACCMODE == libc::O_RDONLY))
        };
        let (read, written): (Vec<_>, Vec<_>) = entries.filter_map(describe).partition(|it| it.2);
        let mut inherited = Self::default();
        for (number, status, _) in read {
            if status.is_file() {
                // SAFETY: this takes no pointers and changes nothing.
                inherited.files.push((number, unsafe { libc::lseek(number, 0, libc::SEEK_CUR) }));
            }
            // A pipe of which both ends are passed on, such as make's, carries no input.
            if status.file_type().is_fifo() && written.iter().all(|it| it.1.ino() != status.ino()) {
                inherited.pipes.extend(watch_reads(number).map(|reads| (number, reads)));
            }
        }
        inherited
    }

    /// The error says why that is not possible.
    pub fn rewind(&self) -> Result<(), String> {
        for &(number, offset) in &self.files {
            // SAFETY: this takes no pointers, and nothing in rcx owns or closes the descriptor.
            unsafe { libc::lseek(number, offset, libc::SEEK_SET) };
        }
        let was_read = self.pipes.iter().find(|(_, reads)| (&*reads).read(&mut [0; 64]).is_ok());
        was_read.map_or(Ok(()), |(number, _)| Err(format!("descriptor {number} is a pipe")))
    }
}

fn watch_reads(pipe: RawFd) -> Option<File> {
    let path = CString::new(format!("/proc/self/fd/{pipe}")).ok()?;
    // SAFETY: the new descriptor has no other owner, and `path` ends in NUL and outlives the call.
    unsafe {
        let number = libc::inotify_init1(libc::IN_NONBLOCK | libc::IN_CLOEXEC);
        let reads = (number >= 0).then(|| File::from_raw_fd(number))?;
        (libc::inotify_add_watch(number, path.as_ptr(), libc::IN_ACCESS) >= 0).then_some(reads)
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
