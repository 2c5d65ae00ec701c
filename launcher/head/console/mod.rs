//! Everything that a running job prints: the ranks' output and rcx's lines among it.

mod logs;
mod merger;
mod writer;

use std::fmt::Display;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use nix::sys::stat::fstat;
use tokio::sync::{mpsc, oneshot};

use self::logs::Logs;
use self::merger::Style;
use self::writer::{Item, Writer};
use super::Shown;
use crate::base::message;
use crate::protocol::{Stream, Window};

pub enum Trouble {
    /// stdout or stderr takes no more.
    Output(io::Error),
    /// A log file takes no more.
    Logs(String),
}

pub struct Console {
    /// By stream. They are one writer where both streams go to the same place.
    writers: [Writer; 2],
    shown: Shown,
    pub troubles: mpsc::UnboundedReceiver<Trouble>,
}

impl Console {
    pub fn new(shown: Shown) -> Self {
        let (report, troubles) = mpsc::unbounded_channel();
        let stdout = match shown.stdout.clone() {
            Some(pipe) => Writer::start(pipe, report.clone()),
            None => Writer::start(io::stdout(), report.clone()),
        };
        let stderr =
            match shown.stdout.is_none() && identity(io::stdout()) == identity(io::stderr()) {
                true => stdout.clone(),
                false => Writer::start(io::stderr(), report),
            };
        Self { writers: [stdout, stderr], shown, troubles }
    }

    /// The size of the terminal that `stream` goes to, if it is one.
    pub fn window(&self, stream: Stream) -> Option<Window> {
        let term = match stream {
            Stream::Stdout if self.shown.stdout.is_some() => return None,
            Stream::Stdout => console::Term::stdout(),
            Stream::Stderr => console::Term::stderr(),
        };
        let (rows, columns) = term.is_term().then(|| term.size())?;
        Some(Window { rows, columns })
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
        let tags = self.shown.tags.unwrap_or(ranks > 1 && self.window(Stream::Stdout).is_some());
        for stream in Stream::BOTH {
            let columns = self.window(stream).map(|window| window.columns.into());
            let style =
                Style { tags, timestamps: self.shown.timestamps, columns, alone: ranks == 1 };
            self.send(stream, Item::Begin { style, logs: logs.map(Path::to_owned) });
        }
    }

    pub fn output(&self, rank: u32, stream: Stream, bytes: Vec<u8>) {
        let shown = self.shown.ranks.as_ref().is_none_or(|ranks| ranks.contains(rank));
        self.send(stream, Item::Output { source: (rank, stream), bytes, shown });
    }

    /// Lets out what the attempt's ranks left unfinished.
    pub fn end(&self) {
        Stream::BOTH.into_iter().for_each(|stream| self.send(stream, Item::End));
    }

    pub fn say(&self, text: impl Display) {
        self.send(Stream::Stderr, Item::Message(message::format(text)));
    }

    pub fn warn(&self, text: impl Display) {
        self.say(format_args!("warning: {text}"));
    }

    /// Runs `action` once all that was sent to `stream` has been written.
    pub fn then(&self, stream: Stream, action: impl FnOnce() + Send + 'static) {
        self.send(stream, Item::Then(Box::new(action)));
    }

    pub fn flushed(&self) -> impl Future<Output = ()> + use<> {
        let written = Stream::BOTH.map(|stream| {
            let (done, written) = oneshot::channel::<()>();
            self.then(stream, || drop(done));
            written
        });
        async move {
            for stream in written {
                let _ = stream.await;
            }
        }
    }

    /// How long a reader has been taking nothing.
    pub fn blocked_for(&self) -> Duration {
        self.writers[0].blocked_for().max(self.writers[1].blocked_for())
    }

    fn send(&self, stream: Stream, item: Item) {
        self.writers[stream as usize].send(item);
    }
}

fn identity(file: impl AsFd) -> Option<(u64, u64)> {
    fstat(file).ok().map(|status| (status.st_dev, status.st_ino))
}
