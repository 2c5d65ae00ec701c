//! Prints a running job's output and rcx's messages in order. The head queues items here, and
//! writer threads write them.

mod backlog;
mod destination;
mod logs;
mod merger;
mod viewers;
mod writer;

use std::cell::RefCell;
use std::fmt::Display;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use self::logs::Logs;
use self::merger::Style;
pub use self::viewers::ClientSender;
use self::viewers::Viewers;
use self::writer::{Item, Shown, Writer};
use super::OutputOptions;
use crate::base::{log, os};
use crate::protocol::{OutputStream, WindowSize};
use crate::registry::attach::ToClient;

pub enum ConsoleError {
    /// A write to stdout or stderr failed.
    Output(io::Error),
    /// A write to a log file failed. The text is a warning for the user.
    Logs(String),
}

pub struct Console {
    /// By stream. Both are the same writer if stdout and stderr go to the same file.
    writers: [Writer; 2],
    options: OutputOptions,
    viewers: RefCell<Viewers>,
    pub errors: mpsc::UnboundedReceiver<ConsoleError>,
}

impl Console {
    /// `detached` is the directory of a detached job, in which stdout and stderr are files.
    pub fn new(options: OutputOptions, detached: Option<&Path>) -> Self {
        let (report, errors) = mpsc::unbounded_channel();
        let stdout = match (detached, options.stdout.clone()) {
            (Some(directory), _) => Writer::start_detached(directory, report.clone()),
            (None, Some(pipe)) => Writer::start(pipe, report.clone()),
            (None, None) => Writer::start(io::stdout(), report.clone()),
        };
        let is_shared = detached.is_some() || options.stdout.is_none() && os::streams_are_merged();
        let stderr = if is_shared { stdout.clone() } else { Writer::start(io::stderr(), report) };
        Self { writers: [stdout, stderr], options, viewers: RefCell::default(), errors }
    }

    /// Copies all later output to an `rcx attach`.
    pub fn add_viewer(&self, socket: UnixStream) -> ClientSender {
        self.viewers.borrow_mut().add(socket)
    }

    /// The size of the terminal that `stream` goes to, if it is one.
    fn window(&self, stream: OutputStream) -> Option<WindowSize> {
        let term = match stream {
            OutputStream::Stdout if self.options.stdout.is_some() => return None,
            OutputStream::Stdout => console::Term::stdout(),
            OutputStream::Stderr => console::Term::stderr(),
        };
        let (rows, columns) = term.is_term().then(|| term.size())?;
        Some(WindowSize { rows, columns })
    }

    /// The part of that terminal which is left to each of `ranks` ranks, beside the prefix.
    pub fn rank_window(&self, stream: OutputStream, ranks: u32) -> Option<WindowSize> {
        let (window, mut widest) = (self.window(stream)?, Vec::new());
        self.style(stream, ranks).write_prefix(ranks - 1, &mut widest);
        let taken = widest.len() as u16;
        Some(WindowSize { columns: window.columns.saturating_sub(taken).max(1), ..window })
    }

    fn style(&self, stream: OutputStream, ranks: u32) -> Style {
        let is_terminal = self.window(OutputStream::Stdout).is_some();
        Style {
            tags: self.options.tags.unwrap_or(ranks > 1 && is_terminal),
            timestamps: self.options.timestamps,
            columns: self.window(stream).map(|window| window.columns.into()),
            alone: ranks == 1,
        }
    }

    /// Prepares for an attempt's output, with its logs in `directory`.
    pub fn begin(&self, ranks: u32, directory: Option<&Path>) {
        let logs = directory.filter(|directory| {
            let warn = |error: &io::Error| {
                let directory = directory.display();
                self.warn(format!(
                    "cannot write in {directory}: {error}; the job goes on without its logs"
                ));
            };
            Logs::create(directory, ranks).inspect_err(warn).is_ok()
        });
        self.viewers.borrow_mut().send(|| ToClient::Begin(ranks));
        for stream in OutputStream::BOTH {
            let style = self.style(stream, ranks);
            self.send(stream, Item::Begin { style, logs: logs.map(Path::to_owned) });
        }
    }

    /// `is_prompt` says that the rank is in a debugger, which is shown whatever the options say.
    pub fn output(&self, rank: u32, stream: OutputStream, bytes: Vec<u8>, is_prompt: bool) {
        let shown = match &self.options.ranks {
            _ if is_prompt => Shown::AtOnce,
            Some(ranks) if !ranks.contains(rank) => Shown::No,
            _ => Shown::InLines,
        };
        if shown != Shown::No {
            let copy = || ToClient::Output { rank, stream, bytes: bytes.clone(), is_prompt };
            self.viewers.borrow_mut().send(copy);
        }
        self.send(stream, Item::Output { source: (rank, stream), bytes, shown });
    }

    /// Prints the lines that the attempt's ranks left unfinished.
    pub fn end(&self) {
        OutputStream::BOTH.into_iter().for_each(|stream| self.send(stream, Item::End));
    }

    pub fn say(&self, text: impl Display) {
        self.print_message(log::format(text));
    }

    /// `lines` are from [`log::format`].
    pub fn print_message(&self, lines: String) {
        self.viewers.borrow_mut().send(|| ToClient::Message(lines.clone()));
        self.send(OutputStream::Stderr, Item::Message(lines));
    }

    /// Ends all output. What a full disk still refuses is saved elsewhere.
    pub fn close(&self) {
        OutputStream::BOTH.into_iter().for_each(|stream| self.send(stream, Item::Close));
        self.viewers.borrow_mut().close();
    }

    pub fn warn(&self, text: impl Display) {
        self.say(format_args!("warning: {text}"));
    }

    /// Runs `action` once all that was sent to `stream` has been written.
    pub fn then(&self, stream: OutputStream, action: impl FnOnce() + Send + 'static) {
        self.send(stream, Item::Then(Box::new(action)));
    }

    /// Returns a channel for each stream, which closes once all that was sent there is written.
    fn when_written(&self) -> [oneshot::Receiver<()>; 2] {
        OutputStream::BOTH.map(|stream| {
            let (done, written) = oneshot::channel();
            self.then(stream, || drop(done));
            written
        })
    }

    pub fn flushed(&self) -> impl Future<Output = ()> + use<> {
        let written = self.when_written();
        async move {
            for stream in written {
                let _ = stream.await;
            }
        }
    }

    /// Like [`Self::flushed`], outside a runtime.
    pub fn wait_until_flushed(&self) {
        for stream in self.when_written() {
            let _ = stream.blocking_recv();
        }
    }

    /// How long the current write has been blocked.
    pub fn blocked_for(&self) -> Duration {
        self.writers[0].blocked_for().max(self.writers[1].blocked_for())
    }

    fn send(&self, stream: OutputStream, item: Item) {
        self.writers[stream as usize].send(stream, item);
    }
}
