//! The task that serves one agent, over one connection after another: it reads and writes frames,
//! and sends heartbeats.

mod isolation;
mod outage;
mod wire;

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use self::isolation::Isolation;
pub use self::isolation::is_heads_fault;
use self::outage::{Outage, finished};
use self::wire::{Transfer, Wire, transfer};
use super::pool::{AgentEvent, Notice};
use super::source::Source;
use super::tree::{Gathering, Tree};
use super::{Connector, RemoteProcess};
use crate::base::error::Error;
use crate::base::os;
use crate::protocol::resume::{Liveness, Outbox};
use crate::protocol::{
    AgentId, ConnReport, ConnRequest, LEASE_ENDED, RunReport, ToAgent, ToHead, heartbeat_interval,
};
use crate::spec::Host;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// What the agents of one process share.
#[derive(Clone)]
pub struct Context {
    pub connector: Connector,
    pub notices: UnboundedSender<Notice>,
    /// Set while the head does not take the notices. Nothing is acknowledged meanwhile, so the
    /// agents hold back.
    pub is_backed_up: Rc<Cell<bool>>,
    pub tree: Rc<Tree>,
    isolation: Rc<Isolation>,
}

impl Context {
    pub fn new(connector: Connector, notices: UnboundedSender<Notice>) -> Self {
        let isolation =
            Rc::new(Isolation::new(connector.timeout, connector.is_handed_over, isolation::now()));
        Self { connector, notices, is_backed_up: Rc::default(), tree: Rc::default(), isolation }
    }

    /// Runs for ever, so that a gap between its turns shows that this machine slept.
    pub async fn watch_for_sleep(self) {
        // Its copy must not keep the queue of notices open.
        let (isolation, pause) =
            (Rc::clone(&self.isolation), heartbeat_interval(self.connector.timeout));
        drop(self);
        loop {
            isolation.tick(isolation::now());
            sleep(pause).await;
        }
    }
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

enum End {
    /// The agent finished, or the head closed the connection.
    Closed,
    /// The agent and its processes are dead.
    Dead(Error),
    /// The agent may live on until its lease runs out.
    Unreachable(Error),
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
        let Context { tree, connector, .. } = &self.context;
        let connection = tokio::select! {
            connection = Box::pin(tree.connect(self.index, &self.host, connector)) => connection,
            _ = &mut closed => return,
        };
        match connection {
            Ok(connection) => self.wire = Some(Wire::new(connection, false)),
            Err(error) => return self.emit(AgentEvent::Lost(error), None),
        }
        self.context.isolation.connected(self.index);
        self.liveness.received(None);
        self.last_contact = Instant::now();
        self.outbox.push_unnumbered(&ToAgent::Conn(self.context.connector.init(&self.host)));
        let end = tokio::select! {
            end = self.run(&mut source) => end,
            _ = closed => End::Closed,
        };
        let request = match end {
            End::Unreachable(_) => ConnRequest::Abandon,
            End::Closed | End::Dead(_) => ConnRequest::Close,
        };
        match end {
            End::Closed => {}
            End::Dead(error) => self.emit(AgentEvent::Lost(error), None),
            End::Unreachable(error) => {
                let lease = self.context.connector.longest_lease();
                self.emit(
                    AgentEvent::Lost(error),
                    Some(lease.saturating_sub(self.last_contact.elapsed())),
                );
            }
        }
        self.context.isolation.closed(self.index, isolation::now());
        self.outage = Outage::default();
        // A host that is cut off needs this too: if the network comes back, the delayed heartbeats
        // would renew its lease.
        if let Some(process) = self.close(request).await {
            process.close().await;
        }
    }

    fn emit(&self, event: AgentEvent, lease: Option<Duration>) {
        let explain = |error| self.context.isolation.explain(&self.host, error, isolation::now());
        let event = match event {
            AgentEvent::Lost(error) if self.agent_id.is_some() => AgentEvent::Lost(explain(error)),
            AgentEvent::Message(ToHead::Failed(error))
                if error.to_string().contains(LEASE_ENDED) =>
            {
                AgentEvent::Message(ToHead::Failed(explain(error)))
            }
            other => other,
        };
        let _ = self.context.notices.send(Notice { host: self.index, event, lease });
    }

    async fn run(&mut self, source: &mut Source) -> End {
        let mut ticks = interval(heartbeat_interval(self.context.connector.timeout));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let (backlog, was_gathered) = (self.outbox.backlog(), self.relayed_silence().is_none());
            let is_idle = was_gathered && self.liveness.acknowledged() == self.received;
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
                    self.on_connection(connection).await;
                    None
                }
                reason = finished(&mut self.outage.ending) => self.on_last_words(reason),
                // The link may just have recovered, and then its silence is no reason for a verdict.
                _ = ticks.tick(), if !is_idle => match was_gathered || self.relayed_silence().is_none() {
                    true => None,
                    false => self.check_silence().await,
                },
            };
            if let Some(end) = end {
                return end;
            }
            self.after_turn(was_gathered);
        }
    }

    /// Updates the evidence for the lease, and sends a heartbeat if one is due.
    fn after_turn(&mut self, was_gathered: bool) {
        let silence = self.relayed_silence();
        if was_gathered || silence.is_none() {
            // The relay may have renewed the lease until now.
            self.last_contact = Instant::now();
            self.liveness.set_silence(silence.unwrap_or_default());
        }
        if silence.is_none() {
            self.outage = Outage::default();
        }
        if !self.context.is_backed_up.get() {
            self.acknowledged = self.received;
        }
        if (silence.is_some() || self.liveness.acknowledged() < self.acknowledged)
            && let Some(heartbeat) = self.liveness.heartbeat(self.acknowledged, &self.outbox)
        {
            self.outbox.push_unnumbered(&ToAgent::Conn(ConnRequest::Heartbeat(heartbeat)));
        }
    }

    /// `None` while a relay gathers the heartbeats. Otherwise the silence at which it stopped, which
    /// is zero without a relay.
    fn relayed_silence(&self) -> Option<Duration> {
        self.gathering().map_or(Some(Duration::ZERO), Gathering::silence)
    }

    fn gathering(&self) -> Option<&Gathering> {
        self.wire.as_ref()?.gathering.as_ref()
    }

    async fn on_transfer(&mut self, transfer: Transfer) -> Option<End> {
        let wire = self.wire.as_mut()?;
        match transfer {
            Transfer::LinkChanged => {}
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
                    self.agent_id = Some(agent_id);
                    self.emit(AgentEvent::Message(ConnReport::AgentId(agent_id).into()), None);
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
                Ok((ToHead::Conn(ConnReport::SilenceAtRelay(silence)), _)) => {
                    self.wire.as_mut()?.gathering.as_mut()?.set_agent_silence(silence);
                }
                Ok((ToHead::Conn(ConnReport::Gone), _)) => return Some(self.on_gone().await),
                Ok((message, length)) => {
                    self.received += length;
                    let is_last = matches!(message, ToHead::Run(RunReport::Done));
                    self.emit(AgentEvent::Message(message), None);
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

    /// Tells the agent not to wait for another connection, and closes the streams.
    async fn close(&mut self, request: ConnRequest) -> Option<RemoteProcess> {
        self.outbox.pause();
        self.outbox.push_unnumbered(&ToAgent::Conn(request));
        let Wire { writer, process, .. } = self.wire.take()?;
        let write = async {
            let mut writer = writer?;
            while self.outbox.has_unwritten() {
                let length = writer.write(&mut self.outbox).await.ok()?;
                self.outbox.wrote(length);
            }
            Some(())
        };
        let _ = timeout(CLOSE_TIMEOUT, write).await;
        Some(process)
    }
}
