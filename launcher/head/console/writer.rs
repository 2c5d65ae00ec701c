//! The console's thread for one destination, so that a slow reader cannot block the head's event
//! loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::mpsc::UnboundedSender;

use super::ConsoleError;
use super::backlog::Backlog;
use super::logs::Logs;
use super::merger::{Merger, Source, Style};

/// How often progress bars and prompts are brought up to date.
const REDRAW: Duration = Duration::from_millis(50);
const WRITE_SIZE: usize = 64 << 10;
const NO_ROOM: [io::ErrorKind; 3] =
    [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded, io::ErrorKind::FileTooLarge];

pub enum Item {
    /// Empty `bytes` end the source.
    Output {
        source: Source,
        bytes: Vec<u8>,
        shown: bool,
    },
    Message(String),
    /// An attempt at the job starts.
    Begin {
        style: Style,
        logs: Option<PathBuf>,
    },
    /// The attempt's ranks will write no more.
    End,
    /// Runs once all that came before has been written.
    Then(Box<dyn FnOnce() + Send>),
}

#[derive(Clone)]
pub struct Writer {
    items: Sender<Item>,
    /// When the write in progress began.
    writing: Arc<Mutex<Option<Instant>>>,
}

impl Writer {
    /// What a full disk refuses is tried again later, and is an error only if some is missing at the
    /// end of an attempt. With `keeps_trying` that holds for every failed write, and none is an error.
    pub fn start(
        destination: impl AsFd + Send + 'static,
        keeps_trying: bool,
        errors: UnboundedSender<ConsoleError>,
    ) -> Self {
        let (items, queue) = mpsc::channel();
        let writer = Self { items, writing: Arc::default() };
        let writing = Arc::clone(&writer.writing);
        thread::spawn(move || {
            let destination = Some(destination.as_fd());
            Worker {
                destination,
                keeps_trying,
                backlog: None,
                merger: Merger::default(),
                logs: None,
                writing,
                errors,
            }
            .run(&queue);
        });
        writer
    }

    pub fn send(&self, item: Item) {
        // This cannot fail, since the thread runs until every sender is dropped.
        let _ = self.items.send(item);
    }

    /// How long the reader has kept the current write waiting.
    pub fn blocked_for(&self) -> Duration {
        self.writing.lock().unwrap().map_or(Duration::ZERO, |since| since.elapsed())
    }
}

struct Worker<'a> {
    /// `None` once a write has failed.
    destination: Option<BorrowedFd<'a>>,
    keeps_trying: bool,
    /// Set once a write has failed that is worth trying again, with its error.
    backlog: Option<(Backlog, io::ErrorKind)>,
    merger: Merger,
    logs: Option<Logs>,
    writing: Arc<Mutex<Option<Instant>>>,
    errors: UnboundedSender<ConsoleError>,
}

impl Worker<'_> {
    fn run(&mut self, queue: &Receiver<Item>) {
        let mut redraw: Option<Instant> = None;
        loop {
            let item = queue.try_recv().or_else(|_| {
                self.flush();
                match redraw {
                    Some(at) => queue.recv_timeout(at.saturating_duration_since(Instant::now())),
                    None => Ok(queue.recv()?),
                }
            });
            match item {
                Ok(item) => self.handle(item),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if redraw.take_if(|at| *at <= Instant::now()).is_some() {
                self.merger.show_live_lines();
            }
            if self.merger.output.len() >= WRITE_SIZE {
                self.flush();
            }
            let next = || redraw.unwrap_or_else(|| Instant::now() + REDRAW);
            redraw = self.merger.has_live_lines().then(next);
        }
    }

    fn handle(&mut self, item: Item) {
        match item {
            Item::Output { source, bytes, .. } if bytes.is_empty() => self.merger.close(source),
            Item::Output { source, bytes, shown } => {
                if let Some(Err(warning)) = self.logs.as_mut().map(|it| it.append(source, &bytes)) {
                    self.logs = None;
                    let _ = self.errors.send(ConsoleError::Logs(warning));
                }
                if shown {
                    self.merger.push(source, &bytes);
                }
            }
            Item::Message(lines) => self.merger.message(&lines),
            Item::Begin { style, logs } => {
                self.merger.style = style;
                self.logs = logs.map(Logs::new);
            }
            Item::End => {
                self.merger.close_all();
                self.flush();
                if let Some((backlog, cause)) = self.backlog.as_ref().filter(|_| !self.keeps_trying)
                    && (backlog.has_gap || !backlog.bytes.is_empty())
                {
                    let _ = self.errors.send(ConsoleError::Output((*cause).into()));
                }
            }
            Item::Then(action) => {
                self.flush();
                action();
            }
        }
    }

    fn flush(&mut self) {
        if let Some((mut backlog, cause)) = self.backlog.take() {
            // The old bytes go first, which may make room for the new.
            for more in [&[][..], &self.merger.output] {
                backlog.push(more);
                let mut rest = backlog.bytes.as_slice();
                let _ = self.write(&mut rest);
                backlog.bytes.drain(..backlog.bytes.len() - rest.len());
            }
            self.backlog = Some((backlog, cause));
        } else {
            let mut rest = self.merger.output.as_slice();
            match self.write(&mut rest) {
                Ok(()) => {}
                Err(error) if self.keeps_trying || NO_ROOM.contains(&error.kind()) => {
                    self.backlog.insert((Backlog::default(), error.kind())).0.push(rest);
                }
                Err(error) => {
                    self.destination = None;
                    let _ = self.errors.send(ConsoleError::Output(error));
                }
            }
        }
        *self.writing.lock().unwrap() = None;
        self.merger.output.clear();
        self.merger.output.shrink_to(4 * WRITE_SIZE);
    }

    /// Leaves in `rest` what it could not write.
    fn write(&self, rest: &mut &[u8]) -> io::Result<()> {
        let Some(destination) = self.destination else { return Ok(()) };
        while !rest.is_empty() {
            *self.writing.lock().unwrap() = Some(Instant::now());
            match nix::unistd::write(destination, &rest[..rest.len().min(WRITE_SIZE)]) {
                Ok(written) => *rest = &rest[written..],
                Err(Errno::EINTR) => {}
                // Whoever shares the descriptor may have made it non-blocking.
                Err(Errno::EAGAIN) => {
                    let _ = poll(
                        &mut [PollFd::new(destination, PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    );
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
