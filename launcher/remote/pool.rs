//! The head's connections to its agents: one task each, all reporting to one queue.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Connector;
use super::conn::AgentConn;
use crate::base::error::Error;
use crate::protocol::{ToAgent, ToHead, frame};
use crate::spec::{Host, RemoteOptions};

pub enum AgentEvent {
    Message(ToHead),
    /// The agent has sent nothing for this long, and is being probed.
    Silent(Duration),
    /// The connection has ended, or could not be made. No event follows.
    Lost(Error),
}

/// Sends to one agent, from any thread. Messages for an agent that has gone are dropped.
#[derive(Clone)]
pub struct AgentSender(UnboundedSender<Outgoing>);

/// Messages that are encoded once and can be sent to any number of agents.
#[derive(Clone)]
pub struct Frames(Arc<Vec<u8>>);

pub enum Outgoing {
    Frames(Frames),
    /// A file that is read piece by piece as it is sent.
    File {
        from: PathBuf,
        to: OsString,
    },
}

pub struct AgentPool {
    senders: Vec<AgentSender>,
    /// By host. Dropping one closes its connection.
    open: Vec<Option<oneshot::Sender<()>>>,
    events: UnboundedReceiver<(usize, AgentEvent)>,
    /// The hosts that have not said anything yet.
    unreached: BTreeSet<usize>,
    tasks: JoinSet<()>,
}

impl Frames {
    pub fn new(messages: impl IntoIterator<Item = impl Into<ToAgent>>) -> Self {
        let mut bytes = Vec::new();
        messages.into_iter().for_each(|message| frame::encode(&message.into(), &mut bytes));
        Self(Arc::new(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl AgentSender {
    pub fn send(&self, message: impl Into<ToAgent>) {
        self.send_frames(&Frames::new([message]));
    }

    pub fn send_frames(&self, frames: &Frames) {
        let _ = self.0.send(Outgoing::Frames(frames.clone()));
    }

    pub fn send_file(&self, from: PathBuf, to: OsString) {
        let _ = self.0.send(Outgoing::File { from, to });
    }
}

impl AgentPool {
    /// Starts connecting to the hosts. Messages may be queued at once.
    pub fn open(hosts: &[Host], options: &RemoteOptions) -> Self {
        let connector = Connector::new(options);
        let (event_sender, events) = mpsc::unbounded_channel();
        let mut pool = Self {
            senders: Vec::new(),
            open: Vec::new(),
            events,
            unreached: (0..hosts.len()).collect(),
            tasks: JoinSet::new(),
        };
        for (index, host) in hosts.iter().enumerate() {
            let ((sender, outgoing), (open, closed)) =
                (mpsc::unbounded_channel(), oneshot::channel());
            let conn = AgentConn {
                index,
                host: host.clone(),
                connector: connector.clone(),
                events: event_sender.clone(),
                agent_id: OnceCell::new(),
            };
            pool.tasks.spawn_local(conn.serve(outgoing, closed));
            let sender = AgentSender(sender);
            sender.send(connector.init(host));
            pool.senders.push(sender);
            pool.open.push(Some(open));
        }
        pool
    }

    pub fn to(&self, host: usize) -> &AgentSender {
        &self.senders[host]
    }

    pub fn broadcast(&self, message: impl Into<ToAgent>) {
        let frames = Frames::new([message]);
        self.senders.iter().for_each(|sender| sender.send_frames(&frames));
    }

    pub async fn next(&mut self) -> (usize, AgentEvent) {
        loop {
            match self.events.recv().await {
                Some(event) if self.open[event.0].is_some() => {
                    self.unreached.remove(&event.0);
                    return event;
                }
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    }

    pub fn first_unreached(&self) -> Option<usize> {
        self.unreached.first().copied()
    }

    /// Closes one connection, upon which its agent cleans up and exits.
    pub fn close(&mut self, host: usize) {
        self.open[host] = None;
    }

    /// Closes all connections, and waits briefly for the agents to exit.
    pub async fn finish(mut self) {
        self.open.clear();
        while self.tasks.join_next().await.is_some() {}
    }
}
