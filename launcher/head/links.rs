//! The head's connections to its agents: one task each, all reporting to one queue.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::job::{Host, Limit};
use crate::protocol::frame::{self, Decoder};
use crate::protocol::{ToAgent, ToHead, beat_interval};
use crate::reach::{self, Connection, Reader, Writer};
use crate::system;

const FILE_CHUNK: u64 = 256 << 10;

/// From which host, and what it said or why it will say no more.
pub type Heard = (usize, Result<ToHead>);

/// Sends to one agent, from any thread. What is sent to one that has gone is dropped.
#[derive(Clone)]
pub struct Sender(UnboundedSender<Outgoing>);

/// Encoded once, for any number of hosts.
#[derive(Clone)]
pub struct Frames(Arc<Vec<u8>>);

enum Outgoing {
    Frames(Frames),
    /// Read as it is sent, however large it is.
    File {
        from: PathBuf,
        to: OsString,
    },
}

pub struct Links {
    senders: Vec<Sender>,
    /// Dropping one closes its connection.
    open: Vec<Option<oneshot::Sender<()>>>,
    heard: UnboundedReceiver<Heard>,
    /// The hosts that have not said anything yet.
    unreached: BTreeSet<usize>,
    tasks: JoinSet<()>,
}

impl Frames {
    pub fn new<'a>(messages: impl IntoIterator<Item = &'a ToAgent>) -> Self {
        let mut bytes = Vec::new();
        messages.into_iter().for_each(|message| frame::encode(message, &mut bytes));
        Self(Arc::new(bytes))
    }
}

impl Sender {
    pub fn send(&self, message: &ToAgent) {
        self.send_frames(&Frames::new([message]));
    }

    pub fn send_frames(&self, frames: &Frames) {
        let _ = self.0.send(Outgoing::Frames(frames.clone()));
    }

    pub fn send_file(&self, from: PathBuf, to: OsString) {
        let _ = self.0.send(Outgoing::File { from, to });
    }
}

impl Links {
    /// Starts to reach the hosts. Messages may be sent at once.
    pub fn open(hosts: &[Host], settings: &reach::Settings) -> Self {
        let (report, heard) = mpsc::unbounded_channel();
        let mut links = Self {
            senders: Vec::new(),
            open: Vec::new(),
            heard,
            unreached: (0..hosts.len()).collect(),
            tasks: JoinSet::new(),
        };
        for (index, host) in hosts.iter().enumerate() {
            let ((sender, outgoing), (open, closed)) =
                (mpsc::unbounded_channel(), oneshot::channel());
            let link = Link {
                index,
                host: host.clone(),
                settings: settings.clone(),
                report: report.clone(),
            };
            links.tasks.spawn_local(link.serve(outgoing, closed));
            links.senders.push(Sender(sender));
            links.open.push(Some(open));
        }
        links
    }

    pub fn to(&self, host: usize) -> &Sender {
        &self.senders[host]
    }

    pub fn broadcast(&self, message: &ToAgent) {
        let frames = Frames::new([message]);
        self.senders.iter().for_each(|sender| sender.send_frames(&frames));
    }

    pub async fn next(&mut self) -> Heard {
        loop {
            match self.heard.recv().await {
                Some(heard) if self.open[heard.0].is_some() => {
                    self.unreached.remove(&heard.0);
                    return heard;
                }
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    }

    pub fn first_unreached(&self) -> Option<usize> {
        self.unreached.first().copied()
    }

    /// The agent cleans up and exits.
    pub fn close(&mut self, host: usize) {
        self.open[host] = None;
    }

    /// Closes all, and waits briefly for the agents to exit.
    pub async fn finish(mut self) {
        self.open.clear();
        while self.tasks.join_next().await.is_some() {}
    }
}

struct Link {
    index: usize,
    host: Host,
    settings: reach::Settings,
    report: UnboundedSender<Heard>,
}

enum End {
    /// As it should.
    Closed,
    Silent(Duration),
    Broken(io::Error),
    Unreadable(Error),
}

impl Link {
    async fn serve(self, outgoing: UnboundedReceiver<Outgoing>, mut closed: oneshot::Receiver<()>) {
        let connection = tokio::select! {
            connection = reach::connect(&self.host, &self.settings) => connection,
            _ = &mut closed => return,
        };
        let Connection { reader, writer, carrier } = match connection {
            Ok(connection) => connection,
            Err(error) => return self.tell(Err(error)),
        };
        let end = tokio::select! {
            end = self.read(reader) => end,
            end = self.write(writer, outgoing) => end,
            _ = closed => End::Closed,
        };
        let host = &self.host;
        let error = match end {
            End::Closed => return carrier.close().await,
            End::Unreadable(error) => error,
            End::Silent(limit) => Error::launch(format!(
                "lost {host}: it has been silent for {}\n\
                 Check that it is up and on the network, or raise --host-timeout. \
                 Its agent ends the ranks there by itself.",
                Limit(Some(limit))
            )),
            End::Broken(error) => {
                let words = carrier.last_words().await;
                let reason = if words.is_empty() { system::reason(&error) } else { words };
                Error::launch(format!(
                    "lost {host}: {reason}\n\
                     See whether it was restarted, ran out of memory or had the agent killed."
                ))
            }
        };
        self.tell(Err(error));
    }

    fn tell(&self, heard: Result<ToHead>) {
        let _ = self.report.send((self.index, heard));
    }

    async fn read(&self, mut reader: Reader) -> End {
        let beat = beat_interval(self.settings.timeout);
        let mut decoder = Decoder::default();
        // Counted in beats, so that time for which this process was itself stopped is left out.
        let mut silence = Duration::ZERO;
        loop {
            match timeout(beat, reader.read(decoder.space())).await {
                Ok(Ok(0)) => return End::Broken(io::Error::other("the connection closed")),
                Ok(Ok(length)) => decoder.filled(length),
                Ok(Err(error)) => return End::Broken(error),
                Err(_) => {
                    silence += beat;
                    match self.settings.timeout {
                        Some(limit) if silence >= limit => return End::Silent(limit),
                        _ => continue,
                    }
                }
            }
            silence = Duration::ZERO;
            while let Some(message) = decoder.message().transpose() {
                match message {
                    Ok(ToHead::Done) => {
                        self.tell(Ok(ToHead::Done));
                        return End::Closed;
                    }
                    Ok(message) => self.tell(Ok(message)),
                    Err(error) => return End::Broken(error),
                }
            }
        }
    }

    async fn write(&self, mut writer: Writer, mut outgoing: UnboundedReceiver<Outgoing>) -> End {
        let beat = beat_interval(self.settings.timeout);
        loop {
            let written = match timeout(beat, outgoing.recv()).await {
                Ok(None) => return End::Closed,
                Ok(Some(Outgoing::Frames(frames))) => put(&mut writer, &frames).await,
                Ok(Some(Outgoing::File { from, to })) => {
                    match put_file(&mut writer, &from, to).await {
                        Ok(written) => written,
                        Err(error) => {
                            return End::Unreadable(Error::launch(format!(
                                "cannot read {}: {error}",
                                from.display()
                            )));
                        }
                    }
                }
                Err(_) => put(&mut writer, &Frames::new([&ToAgent::Beat])).await,
            };
            if !written {
                // The reader has the agent's last messages still to deliver, and will then notice.
                outgoing.close();
                return std::future::pending().await;
            }
        }
    }
}

async fn put(writer: &mut Writer, frames: &Frames) -> bool {
    writer.write_all(&frames.0).await.is_ok() && writer.flush().await.is_ok()
}

async fn put_file(writer: &mut Writer, from: &Path, to: OsString) -> io::Result<bool> {
    let file = File::open(from)?;
    loop {
        let mut bytes = Vec::new();
        let is_last = (&file).take(FILE_CHUNK).read_to_end(&mut bytes)? < FILE_CHUNK as usize;
        let written = put(writer, &Frames::new([&ToAgent::File { path: to.clone(), bytes }])).await;
        if is_last || !written {
            return Ok(written);
        }
    }
}
