//! The console's thread for one destination, so that a slow reader cannot block the head's event
//! loop. A detached job has one thread for both streams, which also records their order.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::mpsc::UnboundedSender;

use super::ConsoleError;
use super::destination::{Destination, WRITE_SIZE, WriteStart};
use super::logs::Logs;
use super::merger::{Merger, Source, Style};
use crate::protocol::OutputStream;
use crate::registry::output::{ORDER, Piece, STREAMS};

/// How often progress bars and prompts are brought up to date.
const REDRAW: Duration = Duration::from_millis(50);

pub enum Item {
    /// Empty `bytes` end the source.
    Output {
        source: Source,
        bytes: Vec<u8>,
        shown: Shown,
    },
    Message(String),
    /// An attempt at the job starts.
    Begin {
        style: Style,
        logs: Option<PathBuf>,
    },
    /// The attempt's ranks will write no more.
    End,
    /// Nothing more will be written.
    Close,
    /// Runs once all that came before has been written.
    Then(Box<dyn FnOnce() + Send>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shown {
    No,
    InLines,
    /// Without waiting for the end of the line, since it may be a debugger's prompt.
    AtOnce,
}

#[derive(Clone)]
pub struct Writer {
    items: Sender<(OutputStream, Item)>,
    write_start: WriteStart,
}

impl Writer {
    /// Merges all that it is sent into `file`.
    pub fn start(file: impl AsFd + Send + 'static, errors: UnboundedSender<ConsoleError>) -> Self {
        let start = WriteStart::default();
        Self::spawn(vec![Destination::new(file, None, &start)], None, start, errors)
    }

    /// For a detached job, whose stdout and stderr are files in `directory`.
    pub fn start_detached(directory: &Path, errors: UnboundedSender<ConsoleError>) -> Self {
        let start = WriteStart::default();
        let [stdout, stderr] = STREAMS.map(|name| Some(directory.join(name)));
        let streams = vec![
            Destination::new(io::stdout(), stdout, &start),
            Destination::new(io::stderr(), stderr, &start),
        ];
        let path = directory.join(ORDER);
        let order = File::options().write(true).open(&path);
        let order = order.ok().map(|file| Destination::new(file, Some(path), &start));
        Self::spawn(streams, order, start, errors)
    }

    fn spawn(
        destinations: Vec<Destination>,
        order: Option<Destination>,
        write_start: WriteStart,
        errors: UnboundedSender<ConsoleError>,
    ) -> Self {
        let (items, queue) = mpsc::channel();
        let streams = destinations.into_iter().map(|it| (Merger::default(), it)).collect();
        let mut worker = Worker { streams, current: 0, order, logs: None, errors };
        thread::spawn(move || worker.run(&queue));
        Self { items, write_start }
    }

    pub fn send(&self, stream: OutputStream, item: Item) {
        // This cannot fail, since the thread runs until every sender is dropped.
        let _ = self.items.send((stream, item));
    }

    /// How long the reader has kept the current write waiting.
    pub fn blocked_for(&self) -> Duration {
        self.write_start.lock().unwrap().map_or(Duration::ZERO, |since| since.elapsed())
    }
}

struct Worker {
    /// One for all items, or one for each stream.
    streams: Vec<(Merger, Destination)>,
    /// The only one of `streams` whose merger may have output that is still to be written.
    current: usize,
    order: Option<Destination>,
    logs: Option<Logs>,
    errors: UnboundedSender<ConsoleError>,
}

impl Worker {
    fn run(&mut self, queue: &Receiver<(OutputStream, Item)>) {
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
                Ok((stream, item)) => {
                    self.select(stream as usize % self.streams.len());
                    self.handle(item);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if redraw.take_if(|at| *at <= Instant::now()).is_some() {
                for index in 0..self.streams.len() {
                    self.select(index);
                    self.streams[index].0.show_live_lines();
                }
            }
            if self.streams[self.current].0.output.len() >= WRITE_SIZE {
                self.flush();
            }
            let next = || redraw.unwrap_or_else(|| Instant::now() + REDRAW);
            redraw = self.streams.iter().any(|(merger, _)| merger.has_live_lines()).then(next);
        }
    }

    fn select(&mut self, index: usize) {
        if index != self.current {
            self.flush();
            self.current = index;
        }
    }

    fn handle(&mut self, item: Item) {
        let merger = &mut self.streams[self.current].0;
        match item {
            Item::Output { source, bytes, .. } if bytes.is_empty() => merger.close(source),
            Item::Output { source, bytes, shown } => {
                if let Some(Err(warning)) = self.logs.as_mut().map(|it| it.append(source, &bytes)) {
                    self.logs = None;
                    let _ = self.errors.send(ConsoleError::Logs(warning));
                }
                if shown != Shown::No {
                    merger.push(source, &bytes);
                }
                if shown == Shown::AtOnce {
                    merger.make_live(source);
                }
            }
            Item::Message(lines) => merger.message(&lines),
            Item::Begin { style, logs } => {
                merger.style = style;
                self.logs = logs.map(Logs::new);
            }
            Item::End => {
                merger.close_all();
                self.flush();
                self.report(self.streams[self.current].1.check_complete());
            }
            Item::Close => {
                self.flush();
                self.streams[self.current].1.keep_rest();
                // Stderr is closed last.
                self.order
                    .iter_mut()
                    .filter(|_| self.current == 1)
                    .for_each(Destination::keep_rest);
            }
            Item::Then(action) => {
                self.flush();
                action();
            }
        }
    }

    fn flush(&mut self) {
        let (merger, destination) = &mut self.streams[self.current];
        let written = destination.reserve(merger.output.len()).map_or(Ok(()), |start| {
            if let Some(order) = &mut self.order {
                let stream = OutputStream::BOTH[self.current];
                let records = merger.authors().flat_map(|(rank, bytes)| {
                    let bytes = start + bytes.start as u64..start + bytes.end as u64;
                    Piece { stream, rank, bytes }.record()
                });
                order.write_records(&records.collect::<Vec<u8>>());
            }
            destination.write(&merger.output)
        });
        merger.clear_output(4 * WRITE_SIZE);
        self.report(written);
    }

    fn report(&self, result: io::Result<()>) {
        if let Err(error) = result {
            let _ = self.errors.send(ConsoleError::Output(error));
        }
    }
}
