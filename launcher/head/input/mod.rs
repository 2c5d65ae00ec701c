//! The head's standard input, which goes to rank 0 as a file or one chunk at a time.
//!
//! Of a file or a pipe, rcx consumes only what rank 0 has read, and a restart gets all of it again.
//! Anything else, such as a terminal or a socket, is read ahead.

mod pipe;
mod stream;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};

use nix::fcntl::{FcntlArg, fcntl};

use self::pipe::Pipe;
use self::stream::Stream;
use crate::protocol::InputFile;

/// The first chunk is small, since most programs never read it.
const FIRST_CHUNK: usize = 64 << 10;
const CHUNK: usize = 1 << 20;

pub struct Input {
    source: Source,
    /// Where the chunk that was sent last starts and ends, in this attempt.
    chunk: (u64, u64),
    /// The most that any attempt has read.
    consumed: u64,
}

enum Source {
    /// With its offset when rcx started.
    File(File, u64),
    Pipe(Pipe),
    Stream(Stream),
}

impl Input {
    pub fn new(is_forwarded: bool, may_restart: bool) -> Self {
        let exact = || {
            let mut file = File::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
            let mode = fcntl(&file, FcntlArg::F_GETFL).ok()? & libc::O_ACCMODE;
            let kind = file.metadata().ok().filter(|_| mode != libc::O_WRONLY)?.file_type();
            if kind.is_fifo() {
                return Pipe::new(file, may_restart).ok().map(Source::Pipe);
            }
            let start = file.stream_position().ok().filter(|_| kind.is_file())?;
            Some(Source::File(file, start))
        };
        let source = is_forwarded.then(exact).flatten();
        let source = source.unwrap_or_else(|| Source::Stream(Stream::new(is_forwarded)));
        Self { source, chunk: (0, 0), consumed: 0 }
    }

    /// How rank 0's host may get the input as a file. If it cannot, it asks for chunks.
    pub fn as_file(&self, is_local: bool) -> Option<InputFile> {
        let Source::File(file, start) = &self.source else { return None };
        let path = fs::canonicalize("/proc/self/fd").ok()?.join(file.as_raw_fd().to_string());
        if is_local {
            return Some(InputFile::Original { path: path.into(), start: *start });
        }
        let bytes = read_at(file, *start, CHUNK).ok()?;
        if read_at(file, start + bytes.len() as u64, 1).ok()?.is_empty() {
            return Some(InputFile::Copy(bytes));
        }
        let (path, stamp) = (fs::read_link(path).ok()?.into(), file.metadata().ok()?.into());
        Some(InputFile::Shared { path, start: *start, stamp })
    }

    /// Returns the next chunk, which is empty at the end of the input. Call [`Self::was_read`] for
    /// the last one first. It is cancel-safe.
    pub async fn next(&mut self) -> io::Result<Vec<u8>> {
        let offset = self.chunk.1;
        let most = if offset == 0 { FIRST_CHUNK } else { CHUNK };
        let bytes = match &mut self.source {
            Source::File(file, start) => read_at(file, *start + offset, most)?,
            Source::Pipe(pipe) if offset < self.consumed => pipe.replay(offset, most)?,
            Source::Pipe(pipe) => pipe.peek(most).await?,
            Source::Stream(stream) => stream.next().await,
        };
        self.chunk = (offset, offset + bytes.len() as u64);
        Ok(bytes)
    }

    /// Consumes what rank 0 has read of the last chunk: `length` bytes, or else all of it.
    pub fn was_read(&mut self, length: Option<u64>) -> io::Result<()> {
        let end = length.map_or(self.chunk.1, |length| self.chunk.0 + length);
        let more = end.saturating_sub(self.consumed);
        self.consumed += more;
        match &mut self.source {
            Source::File(file, start) if more > 0 => {
                file.seek(SeekFrom::Start(*start + end)).map(drop)
            }
            Source::Pipe(pipe) if more > 0 => pipe.consume(more as usize),
            _ => Ok(()),
        }
    }

    /// Goes back to the start, for a new attempt. The error says why that is not possible.
    pub fn rewind(&mut self) -> Result<(), String> {
        self.chunk = (0, 0);
        if let Source::Pipe(pipe) = &self.source { pipe.can_replay() } else { Ok(()) }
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

fn read_at(file: &File, offset: u64, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; most];
    let length = file.read_at(&mut bytes, offset)?;
    bytes.truncate(length);
    Ok(bytes)
}
