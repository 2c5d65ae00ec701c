//! Gives one rank the head's standard input, as a file or in chunks. It asks for the next chunk only
//! when the last has been read, since the head leaves unread input to whoever reads after rcx.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::fstat;
use nix::unistd::Pid;

use super::conn::HeadConn;
use super::stdio::StdioPipe;
use crate::base::os;
use crate::protocol::{InputFile, IoReport};

const END_OF_FILE: u8 = 0x04;

#[derive(Default)]
pub struct Input {
    /// `None` before the rank has started, and once its input is closed.
    destination: Option<OwnedFd>,
    is_terminal: bool,
    /// The current chunk, until all of it has been read, and how much of it has been written.
    chunk: Vec<u8>,
    written: usize,
    /// The rank has closed its end.
    is_refused: bool,
    /// In place of all the above: a file whose offset the rank shares, and where that started.
    file: Option<(File, u64)>,
    /// The device and inode of the rank's end of `destination`.
    rank_end: Option<(u64, u64)>,
}

impl Input {
    /// Returns the rank's descriptor. After an error, [`Self::connect`] still works.
    pub fn open(&mut self, input: InputFile) -> io::Result<OwnedFd> {
        let (mut file, start) = match input {
            InputFile::Original { path, start } => (File::open(path)?, start),
            InputFile::Shared { path, start, stamp } if stamp == fs::metadata(&path)?.into() => {
                (File::open(path)?, start)
            }
            InputFile::Shared { .. } => return Err(io::ErrorKind::NotFound.into()),
            InputFile::Copy(bytes) => {
                let mut copy = File::from(memfd_create(c"stdin", MFdFlags::MFD_CLOEXEC)?);
                copy.write_all(&bytes)?;
                (copy, 0)
            }
        };
        file.seek(SeekFrom::Start(start))?;
        self.file = Some((file.try_clone()?, start));
        Ok(file.into())
    }

    /// Returns the rank's descriptor.
    pub fn connect(&mut self, pipe: StdioPipe, head: &mut HeadConn) -> OwnedFd {
        let StdioPipe { agent_end: destination, rank_end, is_terminal } = pipe;
        if !is_terminal {
            // `poll` cannot wait for an empty pipe, but SIGIO wakes the agent after each read.
            //
            // SAFETY: this request takes no pointers.
            unsafe { libc::fcntl(destination.as_raw_fd(), libc::F_SETOWN, Pid::this().as_raw()) };
            let _ = fcntl(&destination, FcntlArg::F_SETFL(OFlag::O_NONBLOCK | OFlag::O_ASYNC));
        }
        *self = Self { destination: Some(destination), is_terminal, ..Self::default() };
        self.rank_end = fstat(&rank_end).ok().map(|it| (it.st_dev, it.st_ino));
        head.send(IoReport::WantInput);
        rank_end
    }

    /// Whether a process has a standard input that the job gave it, as with `python x.py <commands`.
    pub fn is_redirected(&self, process: Pid) -> bool {
        let identity = |path: &str| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        let stdin = identity(&format!("/proc/{process}/fd/0"));
        stdin.is_some() && stdin != self.rank_end && stdin != identity("/dev/null")
    }

    /// Empty `bytes` are the end of the input.
    pub fn push(&mut self, bytes: Vec<u8>) {
        match (bytes.is_empty(), self.is_terminal) {
            (false, _) => self.chunk = bytes,
            // Closing a pty would be a hang-up, so send Ctrl-D. The first may only flush a partial
            // line.
            (true, true) => self.chunk = vec![END_OF_FILE; 2],
            (true, false) => self.destination = None,
        }
    }

    fn writable(&self) -> Option<&OwnedFd> {
        self.destination.as_ref().filter(|_| self.written < self.chunk.len() && !self.is_refused)
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        Some(PollFd::new(self.writable()?.as_fd(), PollFlags::POLLOUT))
    }

    pub fn pump(&mut self, head: &mut HeadConn) {
        match self.writable().map(|it| nix::unistd::write(it, &self.chunk[self.written..])) {
            Some(Ok(length)) => self.written += length,
            Some(Err(Errno::EAGAIN)) | None => {}
            Some(Err(_)) => self.is_refused = true,
        }
        if !self.chunk.is_empty() && self.bytes_read() == self.chunk.len() {
            (self.chunk, self.written) = Default::default();
            head.send(IoReport::WantInput);
        }
    }

    /// How much of the chunk or the file has been read. What is typed counts as read at once.
    fn bytes_read(&self) -> usize {
        if let Some((file, start)) = &self.file {
            return (&*file).stream_position().map_or(0, |it| it.saturating_sub(*start) as usize);
        }
        let pipe = self.destination.as_ref().filter(|_| !self.is_terminal);
        self.written.saturating_sub(pipe.map_or(0, os::bytes_in_pipe))
    }

    /// Call this once no process is left that could read.
    pub fn finish(&mut self, head: &mut HeadConn) {
        if let length @ 1.. = self.bytes_read() {
            head.send(IoReport::InputRead(length as u64));
        }
        *self = Self::default();
    }
}
