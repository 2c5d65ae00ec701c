//! The task behind one connection of the agent pool: connects, reads and writes frames, sends
//! heartbeats, and decides when a silent host is lost.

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

use super::pool::{AgentEvent, Frames, Outgoing};
use super::probe::probe;
use super::{Connection, Reader, Writer};
use crate::base::error::Error;
use crate::base::os;
use crate::protocol::frame::Decoder;
use crate::protocol::{
    AgentId, ConnReport, ConnRequest, RunReport, SetupRequest, ToHead, heartbeat_interval,
    probe_timeout,
};
use crate::spec::{Host, Timeout};

const FILE_CHUNK: u64 = 256 << 10;
/// After an outage, TCP retransmits within about the outage's length. A connection that stays
/// silent through more successful probes than this is dead, although its host is up.
const MAX_PROBES: u32 = 2;
/// The limit for the probe that cleans up after a dead agent.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct AgentConn {
    pub index: usize,
    pub host: Host,
    pub(super) connector: super::Connector,
    pub events: UnboundedSender<(usize, AgentEvent)>,
    pub agent_id: OnceCell<AgentId>,
}

enum End {
    /// The agent finished, or the head closed the connection.
    Closed,
    Silent(Duration),
    Broken(io::Error),
    Unreadable(Error),
}

impl AgentConn {
    pub async fn serve(
        self,
        outgoing: UnboundedReceiver<Outgoing>,
        mut closed: oneshot::Receiver<()>,
    ) {
        let connection = tokio::select! {
            connection = Box::pin(super::connect(&self.host, &self.connector)) => connection,
            _ = &mut closed => return,
        };
        let Connection { reader, writer, process } = match connection {
            Ok(connection) => connection,
            Err(error) => return self.emit(AgentEvent::Lost(error)),
        };
        let end = tokio::select! {
            end = self.read(reader) => end,
            end = self.write(writer, outgoing) => end,
            _ = closed => End::Closed,
        };
        let host = &self.host;
        let error = match end {
            End::Closed => return process.close().await,
            End::Unreadable(error) => error,
            End::Silent(limit) => Error::launch(format!(
                "lost {host}: it has been silent for {}\n\
                 Check that it is up and on the network, or raise --host-timeout. \
                 Its agent ends the ranks there by itself.",
                Timeout(Some(limit))
            )),
            End::Broken(error) => {
                let words = process.stderr_tail().await;
                let reason = if words.is_empty() { os::reason(&error) } else { words };
                self.emit(AgentEvent::Lost(Error::launch(format!(
                    "lost {host}: {reason}\n\
                     See whether it was restarted, ran out of memory or had the agent killed."
                ))));
                // The reaper may have been killed too, so have a second agent clean up.
                let _ = self.probe(CLEANUP_TIMEOUT).await;
                return;
            }
        };
        self.emit(AgentEvent::Lost(error));
    }

    fn emit(&self, event: AgentEvent) {
        let _ = self.events.send((self.index, event));
    }

    /// Probes the agent in a task that outlives this call, since a probe also tells the agent that
    /// the head is alive.
    fn probe(&self, limit: Duration) -> JoinHandle<bool> {
        let (host, connector, agent_id) =
            (self.host.clone(), self.connector.clone(), self.agent_id.get().copied());
        spawn_local(async move {
            let Some(agent_id) = agent_id else { return false };
            timeout(limit, probe(&host, &connector, agent_id)).await == Ok(Some(true))
        })
    }

    /// Completes, with the host timeout, once the host must be taken for lost. The caller drops it
    /// whenever data arrives.
    async fn wait_for_silence(&self) -> Duration {
        let Some(limit) = self.connector.timeout else { return std::future::pending().await };
        let interval = heartbeat_interval(Some(limit));
        for probes in 0..=MAX_PROBES {
            // Sleep in short steps, so that time for which this process was stopped counts as only
            // one.
            for _ in 0..limit.as_nanos().div_ceil(interval.as_nanos()) {
                sleep(interval).await;
            }
            if self.host.is_local() || probes == MAX_PROBES {
                break;
            }
            if probes == 0 {
                self.emit(AgentEvent::Silent(limit));
            }
            // The outage may have begun up to one interval after the agent's last heartbeat.
            sleep(interval).await;
            if !self.probe(probe_timeout(limit)).await.unwrap_or(false) {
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
                limit = self.wait_for_silence() => return End::Silent(limit),
            }
            while let Some(message) = decoder.message().transpose() {
                match message {
                    Ok(ToHead::Conn(report)) => self.on_report(report),
                    Ok(done @ ToHead::Run(RunReport::Done)) => {
                        self.emit(AgentEvent::Message(done));
                        return End::Closed;
                    }
                    Ok(message) => self.emit(AgentEvent::Message(message)),
                    Err(error) => return End::Broken(error),
                }
            }
        }
    }

    fn on_report(&self, report: ConnReport) {
        match report {
            ConnReport::AgentId(agent_id) => _ = self.agent_id.set(agent_id),
            ConnReport::HeadSilent => {
                _ = self.connector.timeout.map(|limit| self.probe(probe_timeout(limit)))
            }
            // Only a probe's own connection gets this.
            ConnReport::AgentProbed(_) => {}
        }
    }

    async fn write(&self, mut writer: Writer, mut outgoing: UnboundedReceiver<Outgoing>) -> End {
        let interval = heartbeat_interval(self.connector.timeout);
        loop {
            let written = match timeout(interval, outgoing.recv()).await {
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
                Err(_) => put(&mut writer, &Frames::new([ConnRequest::Heartbeat])).await,
            };
            if !written {
                // Leave it to the reader to report the end, after it has delivered the agent's last
                // messages.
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
        let written =
            put(writer, &Frames::new([SetupRequest::File { path: to.clone(), bytes }])).await;
        if is_last || !written {
            return Ok(written);
        }
    }
}
