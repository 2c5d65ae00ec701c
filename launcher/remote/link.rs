//! One connection to an agent, from reaching its host to the reason for its end.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::links::{Frames, Heard, Outgoing};
use super::visit::visit;
use super::{Connection, Reader, Writer};
use crate::base::error::{Error, Result};
use crate::base::system;
use crate::protocol::frame::Decoder;
use crate::protocol::{Mark, ToAgent, ToHead, beat_interval, visit_limit};
use crate::remote;
use crate::spec::{Host, Timeout};

const FILE_CHUNK: u64 = 256 << 10;
/// After a break, TCP's next try comes within about as long again. A connection that stays silent
/// through more visits than this is dead, though its host is not.
const MOST_VISITS: u32 = 2;
/// For reaching a host whose agent has died, and ending what that left.
const TIME_TO_CLEAR: Duration = Duration::from_secs(10);

pub struct Link {
    pub index: usize,
    pub host: Host,
    pub settings: remote::Settings,
    pub report: UnboundedSender<Heard>,
    pub mark: OnceCell<Mark>,
}

enum End {
    /// As it should.
    Closed,
    Silent(Duration),
    Broken(io::Error),
    Unreadable(Error),
}

impl Link {
    pub async fn serve(
        self,
        outgoing: UnboundedReceiver<Outgoing>,
        mut closed: oneshot::Receiver<()>,
    ) {
        let connection = tokio::select! {
            connection = Box::pin(remote::connect(&self.host, &self.settings)) => connection,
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
                Timeout(Some(limit))
            )),
            End::Broken(error) => {
                let words = carrier.last_words().await;
                let reason = if words.is_empty() { system::reason(&error) } else { words };
                self.tell(Err(Error::launch(format!(
                    "lost {host}: {reason}\n\
                     See whether it was restarted, ran out of memory or had the agent killed."
                ))));
                // Its guardian may have been killed with it.
                let _ = self.visit(TIME_TO_CLEAR).await;
                return;
            }
        };
        self.tell(Err(error));
    }

    fn tell(&self, heard: Result<ToHead>) {
        let _ = self.report.send((self.index, heard));
    }

    /// It goes on even if nobody waits for it, since the agent may need it too.
    fn visit(&self, limit: Duration) -> JoinHandle<bool> {
        let (host, settings, mark) =
            (self.host.clone(), self.settings.clone(), self.mark.get().copied());
        spawn_local(async move {
            let Some(mark) = mark else { return false };
            timeout(limit, visit(&host, &settings, mark)).await == Ok(Some(true))
        })
    }

    /// Returns the host timeout, once silence from now on must mean that the host is lost.
    async fn outwait_silence(&self) -> Duration {
        let Some(limit) = self.settings.timeout else { return std::future::pending().await };
        let beat = beat_interval(Some(limit));
        for visits in 0..=MOST_VISITS {
            // Counted in beats, so that time for which this process was itself stopped is left out.
            for _ in 0..limit.as_nanos().div_ceil(beat.as_nanos()) {
                sleep(beat).await;
            }
            if self.host.is_local() || visits == MOST_VISITS {
                break;
            }
            if visits == 0 {
                self.tell(Ok(ToHead::Silent(limit)));
            }
            // The break may have begun this long after the agent's last beat.
            sleep(beat).await;
            if !self.visit(visit_limit(limit)).await.unwrap_or(false) {
                break;
            }
        }
        limit
    }

    async fn read(&self, mut reader: Reader) -> End {
        let mut decoder = Decoder::default();
        loop {
            tokio::select! {
                biased;
                read = reader.read(decoder.space()) => match read {
                    Ok(0) => return End::Broken(io::Error::other("the connection closed")),
                    Ok(length) => decoder.filled(length),
                    Err(error) => return End::Broken(error),
                },
                limit = self.outwait_silence() => return End::Silent(limit),
            }
            while let Some(message) = decoder.message().transpose() {
                match message {
                    Ok(ToHead::Done) => {
                        self.tell(Ok(ToHead::Done));
                        return End::Closed;
                    }
                    Ok(ToHead::Mark(mark)) => _ = self.mark.set(mark),
                    Ok(ToHead::Unheard) => {
                        _ = self.settings.timeout.map(|limit| self.visit(visit_limit(limit)))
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
    writer.write_all(frames.bytes()).await.is_ok() && writer.flush().await.is_ok()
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
