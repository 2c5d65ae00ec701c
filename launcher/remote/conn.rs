//! The task that serves one agent: it connects, reads and writes frames, sends heartbeats, resumes
//! on a new connection if the old one breaks or falls silent, and decides when the host is lost.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::pool::{AgentEvent, Notice};
use super::source::Source;
use super::{Connection, Connector, Reader, RemoteProcess, Writer};
use crate::base::error::{Error, Result};
use crate::base::os;
use crate::protocol::frame::Decoder;
use crate::protocol::resume::{Liveness, Outbox};
use crate::protocol::{
    self, AGENT_KILLED, AgentId, CLOSED_LEASE, ConnReport, ConnRequest, Resume, RunReport, ToAgent,
    ToHead, heartbeat_interval, last_try,
};
use crate::spec::{Host, Timeout};

/// TCP doubles its retransmission timeout during an outage, and a firewall may drop one connection
/// for good. So after this much silence a new connection is tried beside the old one.
const RECONNECT_AFTER: Duration = Duration::from_secs(5);
/// Without a host timeout, how long a broken connection is tried again.
const RECONNECT_FOR: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

type Task<T> = Option<Pin<Box<dyn Future<Output = T>>>>;

/// What the agents of one process share.
#[derive(Clone)]
pub struct Context {
    pub connector: Connector,
    pub notices: UnboundedSender<Notice>,
    /// Set while the head does not take the notices. Nothing is acknowledged meanwhile, so the
    /// agents hold back.
    pub is_backed_up: Rc<Cell<bool>>,
}

pub struct AgentConn {
    index: usize,
    host: Host,
    context: Context,
    agent_id: Option<AgentId>,
    outbox: Outbox,
    received: u64,
    acknowledged: u64,
    liveness: Liveness,
    /// When anything last came from the host. The agent's lease cannot have been renewed much later.
    last_contact: Instant,
    serial: u32,
    wire: Option<Wire>,
    /// A silent connection stays open until the next has been resumed, or the agent's lease would
    /// be cut short.
    replaced: Option<Wire>,
    outage: Outage,
}

struct Wire {
    reader: Reader,
    /// `None` after a failed write. The reader reports the end, after the agent's last messages.
    writer: Option<Writer>,
    process: RemoteProcess,
    decoder: Decoder,
    /// `Resume` has not been answered yet.
    is_resuming: bool,
}

/// What has been done since the agent was last heard.
#[derive(Default)]
struct Outage {
    connecting: Task<Result<Connection>>,
    tries: u32,
    /// The last words of a broken connection, while they are collected and afterwards.
    ending: Task<String>,
    reason: Option<String>,
    /// Why the last new connection failed.
    refusal: Option<Error>,
    has_warned: bool,
    is_last_try: bool,
}

enum End {
    /// The agent finished, or the head closed the connection.
    Closed,
    /// The agent and its processes are dead.
    Dead(Error),
    /// The agent may live on until its lease runs out.
    Unreachable(Error),
}

impl Wire {
    fn new(Connection { reader, writer, process }: Connection, is_resuming: bool) -> Self {
        Self { reader, writer: Some(writer), process, decoder: Decoder::default(), is_resuming }
    }
}

/// Awaits an optional task and clears it. It is cancel-safe.
async fn finished<T>(task: &mut Task<T>) -> T {
    let Some(future) = task else { return pending().await };
    let result = future.await;
    *task = None;
    result
}

enum Transfer {
    Read(io::Result<usize>),
    Wrote(io::Result<usize>),
}

/// One read or one write, whichever is possible first. It is cancel-safe.
async fn transfer(wire: &mut Option<Wire>, outbox: &mut Outbox) -> Transfer {
    let Some(Wire { reader, writer, decoder, .. }) = wire else { return pending().await };
    let write = async {
        match writer.as_mut().filter(|_| outbox.has_unwritten()) {
            Some(writer) => writer.write(outbox.unwritten()).await,
            None => pending().await,
        }
    };
    tokio::select! {
        result = reader.read(decoder.space()) => Transfer::Read(result),
        result = write => Transfer::Wrote(result),
    }
}

impl AgentConn {
    pub fn new(index: usize, host: Host, context: Context) -> Self {
        Self {
            liveness: Liveness::new(heartbeat_interval(context.connector.timeout)),
            index,
            host,
            context,
            agent_id: None,
            outbox: Outbox::default(),
            received: 0,
            acknowledged: 0,
            last_contact: Instant::now(),
            serial: 0,
            wire: None,
            replaced: None,
            outage: Outage::default(),
        }
    }

    pub async fn serve(mut self, mut source: Source, mut closed: oneshot::Receiver<()>) {
        let connection = tokio::select! {
            connection = Box::pin(super::connect(&self.host, &self.context.connector)) => connection,
            _ = &mut closed => return,
        };
        match connection {
            Ok(connection) => self.wire = Some(Wire::new(connection, false)),
            Err(error) => return self.emit(AgentEvent::Lost(error), Duration::ZERO),
        }
        self.liveness.received(None);
        self.last_contact = Instant::now();
        self.outbox.push_unnumbered(&ToAgent::Conn(self.context.connector.init(&self.host)));
        let end = tokio::select! {
            end = self.run(&mut source) => end,
            _ = closed => End::Closed,
        };
        match end {
            End::Closed => {}
            End::Dead(error) => self.emit(AgentEvent::Lost(error), Duration::ZERO),
            End::Unreachable(error) => {
                let lease = self.context.connector.longest_lease();
                self.emit(
                    AgentEvent::Lost(error),
                    lease.saturating_sub(self.last_contact.elapsed()),
                );
            }
        }
        // A host that is cut off needs this too: if the network comes back, the delayed heartbeats
        // would renew its lease.
        if let Some(process) = self.close().await {
            process.close().await;
        }
    }

    fn emit(&self, event: AgentEvent, lease: Duration) {
        let _ = self.context.notices.send(Notice { host: self.index, event, lease });
    }

    async fn run(&mut self, source: &mut Source) -> End {
        let mut ticks = interval(heartbeat_interval(self.context.connector.timeout));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let backlog = self.outbox.backlog();
            let end = tokio::select! {
                transfer = transfer(&mut self.wire, &mut self.outbox) => self.on_transfer(transfer).await,
                chunk = source.next(backlog) => match chunk {
                    Ok(chunk) => {
                        self.outbox.push(chunk);
                        None
                    }
                    Err(error) => Some(End::Dead(error)),
                },
                connection = finished(&mut self.outage.connecting) => {
                    self.on_connection(connection);
                    None
                }
                reason = finished(&mut self.outage.ending) => self.on_last_words(reason),
                _ = ticks.tick() => self.check_silence().await,
            };
            if let Some(end) = end {
                return end;
            }
            if !self.context.is_backed_up.get() {
                self.acknowledged = self.received;
            }
            if let Some(heartbeat) = self.liveness.heartbeat(self.acknowledged, &self.outbox) {
                self.outbox.push_unnumbered(&ToAgent::Conn(ConnRequest::Heartbeat(heartbeat)));
            }
        }
    }

    async fn on_transfer(&mut self, transfer: Transfer) -> Option<End> {
        let wire = self.wire.as_mut()?;
        match transfer {
            Transfer::Wrote(Ok(length)) => self.outbox.wrote(length),
            Transfer::Wrote(Err(_)) => wire.writer = None,
            Transfer::Read(Ok(0)) => self.on_break("the connection closed".into()),
            Transfer::Read(Err(error)) => self.on_break(os::reason(&error)),
            Transfer::Read(Ok(length)) => {
                wire.decoder.filled(length);
                return self.decode().await;
            }
        }
        None
    }

    async fn decode(&mut self) -> Option<End> {
        self.last_contact = Instant::now();
        let mut is_heard = None;
        while let Some(frame) = self.wire.as_mut()?.decoder.sized().transpose() {
            match frame {
                Ok((ToHead::Conn(ConnReport::AgentId(agent_id)), _)) => {
                    self.agent_id = Some(agent_id)
                }
                Ok((ToHead::Conn(ConnReport::Heartbeat(heartbeat)), _)) => {
                    self.outbox.acknowledge(heartbeat.received);
                    is_heard = Some(heartbeat.hears_peer);
                }
                Ok((ToHead::Conn(ConnReport::Resumed(offset)), _)) => {
                    self.outbox.resume(offset);
                    self.wire.as_mut()?.is_resuming = false;
                    (self.replaced, is_heard) = (None, Some(true));
                }
                Ok((ToHead::Conn(ConnReport::Gone), _)) => return Some(self.on_gone().await),
                Ok((message, length)) => {
                    self.received += length;
                    let is_last = matches!(message, ToHead::Run(RunReport::Done));
                    self.emit(AgentEvent::Message(message), Duration::ZERO);
                    if is_last {
                        return Some(End::Closed);
                    }
                }
                Err(error) => self.on_break(error.to_string()),
            }
        }
        if !self.wire.as_ref()?.is_resuming && self.liveness.received(is_heard) {
            self.outage = Outage::default();
        }
        None
    }

    fn on_break(&mut self, error: String) {
        let Some(Wire { process, is_resuming, .. }) = self.wire.take() else { return };
        self.outbox.disconnect();
        if !is_resuming {
            self.outage.ending = Some(Box::pin(async move {
                Some(process.stderr_tail().await).filter(|it| !it.is_empty()).unwrap_or(error)
            }));
        }
        if self.outage.connecting.is_none() {
            self.reconnect();
        }
    }

    fn on_last_words(&mut self, reason: String) -> Option<End> {
        // The reaper says this once it has killed the ranks. Under Slurm it may be another host's.
        let is_dead = reason.contains(AGENT_KILLED) && !self.context.connector.shares_stderr();
        let end = (is_dead || self.agent_id.is_none()).then(|| {
            End::Dead(Error::launch(format!(
                "lost {}: {reason}\n\
                 See whether it was restarted, ran out of memory or had the agent killed.",
                self.host
            )))
        });
        self.outage.reason = Some(reason);
        end
    }

    async fn on_gone(&mut self) -> End {
        if let Some(ending) = self.outage.ending.take()
            && let Some(end) = self.on_last_words(ending.await)
        {
            return end;
        }
        End::Dead(Error::launch(format!(
            "lost {}: {}, and its agent has gone\n\
             See whether it was restarted or ran out of memory, or whether this machine was asleep.",
            self.host,
            self.outage.reason.as_deref().unwrap_or("it fell silent")
        )))
    }

    fn reconnect(&mut self) {
        if self.agent_id.is_none() {
            return;
        }
        let pause = (FIRST_PAUSE * ((1 << self.outage.tries.min(8)) - 1)).min(LONGEST_PAUSE);
        self.outage.tries += 1;
        let (host, connector) = (self.host.clone(), self.context.connector.without_prompts());
        self.outage.connecting = Some(Box::pin(async move {
            sleep(pause).await;
            super::connect(&host, &connector).await
        }));
    }

    fn on_connection(&mut self, connection: Result<Connection>) {
        let (connection, agent) = match (connection, self.agent_id) {
            (Ok(connection), Some(agent)) => (connection, agent),
            (failure, _) => {
                self.outage.refusal = failure.err();
                return self.reconnect();
            }
        };
        let old = self.wire.replace(Wire::new(connection, true));
        self.replaced = self.replaced.take().or(old);
        (self.serial, self.last_contact) = (self.serial + 1, Instant::now());
        let resume = Resume { agent, serial: self.serial, received: self.received };
        self.outbox.disconnect();
        self.outbox.push_unnumbered(&ToAgent::Conn(ConnRequest::Resume(resume)));
    }

    async fn check_silence(&mut self) -> Option<End> {
        let (silence, limit) = (self.liveness.silence(), self.context.connector.timeout);
        let half = limit.map_or(Duration::MAX, |limit| limit / 2);
        if silence >= half.min(RECONNECT_AFTER) && self.outage.tries == 0 {
            self.reconnect();
        }
        if silence >= half && !std::mem::replace(&mut self.outage.has_warned, true) {
            self.emit(AgentEvent::Silent(half), Duration::ZERO);
        }
        let limit = limit.or(self.outage.reason.as_ref().map(|_| RECONNECT_FOR))?;
        // The outage may have begun up to one interval after the agent's last heartbeat.
        let overdue = silence.checked_sub(limit + heartbeat_interval(Some(limit)))?;
        if !std::mem::replace(&mut self.outage.is_last_try, true) {
            // The try that is under way may be waiting out TCP's own pauses.
            self.outage.tries = 0;
            self.reconnect();
        }
        if overdue < last_try(limit) {
            return None;
        }
        let error = self.silence_error(limit);
        // The host answers and the agent does not, so it would not end its ranks either.
        let is_frozen = self.wire.as_ref().is_some_and(|wire| wire.is_resuming);
        Some(match is_frozen && timeout(CLOSED_LEASE, self.kill()).await == Ok(Some(())) {
            true => End::Dead(error),
            false => End::Unreachable(error),
        })
    }

    fn silence_error(&self, limit: Duration) -> Error {
        let (host, limit) = (&self.host, Timeout(Some(limit)));
        let cause = match &self.outage.reason {
            Some(reason) => format!("{reason}, and no new connection worked within {limit}"),
            None => format!("it has been silent for {limit}"),
        };
        let remedy = self.outage.refusal.as_ref().filter(|_| self.outage.reason.is_some()).map_or(
            "Check that it is up and on the network, or raise --host-timeout.".into(),
            Error::to_string,
        );
        Error::launch(format!("lost {host}: {cause}\n{remedy}"))
    }

    async fn kill(&self) -> Option<()> {
        let connector = self.context.connector.without_prompts();
        let mut connection = Box::pin(super::connect(&self.host, &connector)).await.ok()?;
        let mut request = Vec::new();
        protocol::frame::encode(&ToAgent::Conn(ConnRequest::Kill(self.agent_id?)), &mut request);
        connection.writer.write_all(&request).await.ok()?;
        // The only answer is `Gone`.
        connection.reader.read_u8().await.ok().map(drop)
    }

    /// Tells the agent not to wait for another connection, and closes the streams.
    async fn close(&mut self) -> Option<RemoteProcess> {
        self.outage = Outage::default();
        self.outbox.pause();
        self.outbox.push_unnumbered(&ToAgent::Conn(ConnRequest::Close));
        let Wire { writer, process, .. } = self.wire.take()?;
        let write = async {
            let mut writer = writer?;
            while self.outbox.has_unwritten() {
                let length = writer.write(self.outbox.unwritten()).await.ok()?;
                self.outbox.wrote(length);
            }
            Some(())
        };
        let _ = timeout(CLOSE_TIMEOUT, write).await;
        Some(process)
    }
}
