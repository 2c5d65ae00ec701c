//! The head's connections to its agents, all reporting to one queue. It serves an agent on this
//! machine itself, and all others through a `relay`.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::conn::{AgentConn, Context};
use super::source::{FileToSend, Source};
use super::{Connector, relay, tree};
use crate::base::error::Error;
use crate::protocol::resume::Chunk;
use crate::protocol::{AgentId, ConnReport, ToAgent, ToHead, frame};
use crate::spec::{Host, RemoteOptions};

#[derive(Serialize, Deserialize)]
pub enum AgentEvent {
    Message(ToHead),
    /// The agent has been out of reach for this long, and new connections are being tried.
    Silent(Duration),
    /// The agent is dead or cannot be reached. No event follows.
    Lost(Error),
}

#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub host: usize,
    pub event: AgentEvent,
    /// For a lost host whose agent may be alive: what is left of its lease.
    pub lease: Option<Duration>,
}

/// Sends to one agent, from any thread. Messages for an agent that has gone are dropped.
#[derive(Clone)]
pub struct AgentSender {
    host: usize,
    queue: UnboundedSender<(usize, Request)>,
}

/// Messages that are encoded once and can be sent to any number of agents.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "ByteBuf", into = "ByteBuf")]
pub struct Frames(pub(super) Chunk);

#[derive(Serialize, Deserialize)]
pub enum Request<F = Frames> {
    Frames(F),
    File(FileToSend),
    /// Takes effect at once, whatever is queued before it.
    Close,
}

pub struct AgentPool {
    /// The agents that have answered, each with its host.
    pub ids: Vec<(usize, AgentId)>,
    /// Whether hosts are reached through the relays of a launch tree, as far as that works.
    pub has_tree: bool,
    /// By host, for messages.
    pub names: Vec<String>,
    senders: Vec<AgentSender>,
    is_open: Vec<bool>,
    notices: UnboundedReceiver<Notice>,
    /// The hosts that have not said anything yet.
    unreached: BTreeSet<usize>,
    /// The lost hosts whose agents may still live, and when their leases run out.
    leases: HashMap<usize, Instant>,
    tasks: JoinSet<()>,
}

impl Frames {
    pub fn new(messages: impl IntoIterator<Item = impl Into<ToAgent>>) -> Self {
        let mut bytes = Vec::new();
        messages.into_iter().for_each(|message| frame::encode(&message.into(), &mut bytes));
        Self(Arc::new(bytes))
    }

    pub(super) fn into_chunk(self) -> Chunk {
        self.0
    }
}

impl From<ByteBuf> for Frames {
    fn from(bytes: ByteBuf) -> Self {
        Self(Arc::new(bytes.into_vec()))
    }
}

impl From<Frames> for ByteBuf {
    fn from(frames: Frames) -> Self {
        Arc::unwrap_or_clone(frames.0).into()
    }
}

impl<F> Request<F> {
    pub(super) fn map<G>(self, convert: impl FnOnce(F) -> G) -> Request<G> {
        match self {
            Self::Frames(frames) => Request::Frames(convert(frames)),
            Self::File(file) => Request::File(file),
            Self::Close => Request::Close,
        }
    }
}

impl AgentSender {
    pub fn send(&self, message: impl Into<ToAgent>) {
        self.send_frames(&Frames::new([message]));
    }

    pub fn send_frames(&self, frames: &Frames) {
        self.request(Request::Frames(frames.clone()));
    }

    pub fn send_file(&self, from: PathBuf, to: OsString) {
        self.request(Request::File(FileToSend { from: from.into(), to, pieces: Arc::default() }));
    }

    fn request(&self, request: Request) {
        let _ = self.queue.send((self.host, request));
    }
}

impl AgentPool {
    /// Starts connecting to the hosts. Messages may be queued at once.
    pub fn open(hosts: &[Host], options: &RemoteOptions) -> Self {
        let (report, notices) = mpsc::unbounded_channel();
        let ((to_local, for_local), (to_relay, for_relay)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let sender = |(host, record): (usize, &Host)| AgentSender {
            host,
            queue: if record.is_local() { &to_local } else { &to_relay }.clone(),
        };
        let senders = hosts.iter().enumerate().map(sender).collect();
        let (local, remote): (Vec<_>, Vec<_>) =
            hosts.iter().cloned().enumerate().partition(|(_, host)| host.is_local());
        let (mut tasks, has_tree) = (JoinSet::new(), tree::is_used(&remote, options));
        if !remote.is_empty() {
            tasks.spawn_local(relay::start(remote, options.clone(), for_relay, report.clone()));
        }
        let context = Context::new(Connector::new(options), report);
        tasks.spawn_local(serve(local, context, for_local));
        Self {
            ids: Vec::new(),
            has_tree,
            names: hosts.iter().map(Host::to_string).collect(),
            senders,
            is_open: vec![true; hosts.len()],
            notices,
            unreached: (0..hosts.len()).collect(),
            leases: HashMap::new(),
            tasks,
        }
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
            match self.notices.recv().await {
                Some(Notice { host, event, lease }) if self.is_open[host] => {
                    self.unreached.remove(&host);
                    if let AgentEvent::Message(ToHead::Conn(ConnReport::AgentId(id))) = event {
                        self.ids.push((host, id));
                        continue;
                    }
                    self.is_open[host] = !matches!(event, AgentEvent::Lost(_));
                    if let Some(lease) = lease {
                        self.leases.insert(host, Instant::now() + lease);
                    }
                    return (host, event);
                }
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    }

    pub fn unreached(&self) -> impl ExactSizeIterator<Item = usize> {
        self.unreached.iter().copied()
    }

    /// For a lost host whose agent may still live: when that agent stops its ranks by itself.
    pub fn lease_end(&self, host: usize) -> Option<Instant> {
        self.leases.get(&host).copied()
    }

    /// Closes one connection, upon which its agent cleans up and exits.
    pub fn close(&mut self, host: usize) {
        self.is_open[host] = false;
        self.senders[host].request(Request::Close);
    }

    /// Closes all connections, and waits briefly for the agents to exit.
    pub async fn finish(mut self) {
        (0..self.senders.len()).for_each(|host| self.close(host));
        while self.tasks.join_next().await.is_some() {}
    }
}

/// Serves the agents of `hosts` until each has ended. The end of `requests` closes them all.
pub(super) async fn serve(
    hosts: Vec<(usize, Host)>,
    context: Context,
    mut requests: UnboundedReceiver<(usize, Request)>,
) {
    let (mut open, mut tasks, count) = (HashMap::new(), JoinSet::new(), hosts.len());
    for (index, host) in hosts {
        let ((queue, queued), (keep_open, closed)) =
            (mpsc::unbounded_channel(), oneshot::channel::<()>());
        let conn = AgentConn::new(index, host, context.clone());
        tasks.spawn_local(conn.serve(Source::new(queued, count), closed));
        open.insert(index, (queue, keep_open));
    }
    while !tasks.is_empty() {
        tokio::select! {
            _ = tasks.join_next() => {}
            request = requests.recv(), if !open.is_empty() => match request {
                Some((host, Request::Close)) => _ = open.remove(&host),
                Some((host, request)) => _ = open.get(&host).map(|(queue, _)| queue.send(request)),
                None => open.clear(),
            }
        }
    }
}
