//! The head's standard input, which goes to one rank as a file or one chunk at a time.
//!
//! Of a file or a pipe, rcx consumes only what the rank has read, and a restart gets all of it again.
//! Anything else, such as a terminal or a socket, is read ahead.

mod inherited;
mod pipe;
mod router;
mod stream;
mod typing;

use std::fs::{self, File};
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};

use nix::fcntl::{FcntlArg, fcntl};

use self::inherited::Inherited;
pub use self::inherited::inherited_pipe;
use self::pipe::Pipe;
pub use self::router::{Clients, Effect, Router};
use self::stream::Stream;
use super::{Settings, Stdin};
use crate::base::error::Error;
use crate::protocol::InputFile;

/// The first chunk is small, since most programs never read it.
const FIRST_CHUNK: usize = 64 << 10;
const CHUNK: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Empty,
    /// A file, a pipe or a socket.
    Data,
    Terminal,
    /// It stays open for what is typed into `rcx attach`.
    Attached,
}

impl Kind {
    fn of(settings: &Settings) -> Self {
        let is_null = || {
            let device = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
            device("/proc/self/fd/0") == device("/dev/null")
        };
        match settings.stdin {
            Stdin::Nobody => Self::Empty,
            _ if io::stdin().is_terminal() => Self::Terminal,
            Stdin::Rank(_) if settings.detaches && is_null() => Self::Attached,
            _ if is_null() => Self::Empty,
            _ => Self::Data,
        }
    }

    fn is_typed(self) -> bool {
        matches!(self, Self::Terminal | Self::Attached)
    }
}

pub struct Input {
    /// The rank that reads it.
    pub rank: u32,
    pub kind: Kind,
    inherited: Inherited,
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
    pub fn new(settings: &Settings) -> Self {
        let (kind, may_restart) = (Kind::of(settings), settings.restarts > 0);
        let is_forwarded = matches!(kind, Kind::Data | Kind::Terminal);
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
        let rank = if let Stdin::Rank(rank) = settings.stdin { rank } else { 0 };
        let inherited = may_restart.then(Inherited::note).unwrap_or_default();
        Self { rank, kind, inherited, source, chunk: (0, 0), consumed: 0 }
    }

    pub fn check_rank(&self, ranks: usize) -> Result<(), Error> {
        if (self.rank as usize) < ranks {
            return Ok(());
        }
        let (rank, last) = (self.rank, ranks - 1);
        Err(Error::usage(format!("--stdin names rank {rank}, but the job's ranks are 0 to {last}")))
    }

    /// How the rank's host may get the input as a file. If it cannot, it asks for chunks.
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
    async fn next(&mut self) -> io::Result<Vec<u8>> {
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

    /// Consumes what the rank has read of the last chunk: `length` bytes, or else all of it.
    fn was_read(&mut self, length: Option<u64>) -> io::Result<()> {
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
        self.inherited.rewind()?;
        if let Source::Pipe(pipe) = &self.source { pipe.can_replay() } else { Ok(()) }
    }
}

fn read_at(file: &File, offset: u64, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; most];
    let length = file.read_at(&mut bytes, offset)?;
    bytes.truncate(length);
    Ok(bytes)
}
