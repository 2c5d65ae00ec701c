//! A descriptor that a console writer writes to. What a full disk refuses is tried again with each
//! later write.

use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{Whence, lseek};

use super::backlog::Backlog;
use crate::base::log;
use crate::registry::output;

pub const WRITE_SIZE: usize = 64 << 10;
const NO_ROOM: [ErrorKind; 3] =
    [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::FileTooLarge];

/// When the write in progress began.
pub type WriteStart = Arc<Mutex<Option<Instant>>>;

pub struct Destination {
    /// `None` once a write has failed for good.
    descriptor: Option<Descriptor>,
    /// Set for a detached job's file. It is rcx's own, so no fault there may fail the job.
    path: Option<PathBuf>,
    /// Set once a write has failed that is worth trying again, with its error.
    backlog: Option<(Backlog, ErrorKind)>,
    /// The offset that the next byte will have, once the backlog has been written.
    end: u64,
}

impl Destination {
    pub fn new(
        file: impl AsFd + Send + 'static,
        path: Option<PathBuf>,
        start: &WriteStart,
    ) -> Self {
        let descriptor = Some(Descriptor { file: Box::new(file), start: Arc::clone(start) });
        Self { descriptor, path, backlog: None, end: 0 }
    }

    /// Returns the offset at which the next `length` bytes will lie, or `None` if they must be
    /// dropped. Call it before [`Self::write`].
    pub fn reserve(&mut self, length: usize) -> Option<u64> {
        let descriptor = self.descriptor.as_mut()?;
        if let Some((backlog, _)) = &mut self.backlog
            && backlog.drain(descriptor).is_ok()
            && let Some(note) = backlog.end_gap()
        {
            backlog.push(note.as_bytes());
            self.end += note.len() as u64;
        }
        if let Some((backlog, _)) = self.backlog.as_mut().filter(|it| !it.0.is_empty()) {
            return backlog.make_room(length).then_some(self.end);
        }
        if self.path.is_some() {
            // Other threads and the relay write their messages to the same file.
            self.end = lseek(&descriptor.file, 0, Whence::SeekCur).map_or(self.end, |it| it as u64);
        }
        Some(self.end)
    }

    /// After an error it discards all that it is given.
    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.end += bytes.len() as u64;
        let Some(descriptor) = &mut self.descriptor else { return Ok(()) };
        while !bytes.is_empty() && self.backlog.as_ref().is_none_or(|it| it.0.is_empty()) {
            match descriptor.write(bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(error) if self.path.is_some() || NO_ROOM.contains(&error.kind()) => {
                    self.backlog.get_or_insert((Backlog::default(), error.kind()));
                    break;
                }
                Err(error) => {
                    self.descriptor = None;
                    return Err(error);
                }
            }
        }
        self.backlog.iter_mut().for_each(|(backlog, _)| backlog.push(bytes));
        Ok(())
    }

    /// For a file of fixed-size records, in which a mark for a gap would misalign all that follow.
    /// So the first gap is its end.
    pub fn write_records(&mut self, records: &[u8]) {
        if let Some((backlog, _)) = &mut self.backlog {
            if !backlog.make_room(records.len()) {
                self.descriptor = None;
            }
            self.descriptor.as_mut().map(|it| backlog.drain(it));
        }
        let _ = self.write(records);
    }

    /// Fails if the user's own destination lacks some of what it was given.
    pub fn check_complete(&self) -> io::Result<()> {
        match self.backlog.as_ref().filter(|_| self.path.is_none()) {
            Some((backlog, cause)) if backlog.has_gap || !backlog.is_empty() => {
                Err((*cause).into())
            }
            _ => Ok(()),
        }
    }

    /// Saves what there was never room for, and says or links where.
    pub fn keep_rest(&mut self) {
        let unwritten = self.backlog.take().filter(|it| !it.0.is_empty());
        let (Some((backlog, _)), Some(_)) = (unwritten, &self.descriptor) else { return };
        self.descriptor = None;
        let rest = backlog.keep();
        // A link that leads nowhere tells `rcx logs` that the end is missing.
        let target = rest.as_deref().unwrap_or(Path::new("lost"));
        if self.path.as_ref().is_none_or(|it| symlink(target, output::rest_of(it)).is_err()) {
            log::say(match &rest {
                Ok(rest) => {
                    format!("the output that could not be written is in {}", rest.display())
                }
                Err(error) => format!("cannot save the rest of the output in $TMPDIR: {error}"),
            });
        }
    }
}

struct Descriptor {
    file: Box<dyn AsFd + Send>,
    start: WriteStart,
}

impl Write for Descriptor {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        *self.start.lock().unwrap() = Some(Instant::now());
        let written = loop {
            match nix::unistd::write(&self.file, &bytes[..bytes.len().min(WRITE_SIZE)]) {
                Err(Errno::EINTR) => {}
                // Whoever shares the descriptor may have made it non-blocking.
                Err(Errno::EAGAIN) => {
                    let room = PollFd::new(self.file.as_fd(), PollFlags::POLLOUT);
                    let _ = poll(&mut [room], PollTimeout::NONE);
                }
                result => break result,
            }
        };
        *self.start.lock().unwrap() = None;
        Ok(written?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
