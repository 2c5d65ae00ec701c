//! What follows when a connection breaks or falls silent: new connections until one resumes, or the
//! verdict that the host is lost.

use std::future::pending;
use std::pin::Pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::wire::Wire;
use super::{AgentConn, End, isolation};
use crate::base::error::{Error, Result};
use crate::protocol::{
    AGENT_KILLED, ConnRequest, RECONNECT_FOR, Resume, ToAgent, frame, heartbeat_interval, last_try,
};
use crate::remote::pool::AgentEvent;
use crate::remote::tree::{Gathering, Sink};
use crate::remote::{Connection, connect};
use crate::spec::Timeout;

/// TCP doubles its retransmission timeout during an outage, and a firewall may drop one connection
/// for good. So after this much silence a new connection is tried beside the old one.
const RECONNECT_AFTER: Duration = Duration::from_secs(5);
/// How often an agent is started again whose connection broke or fell silent before its first
/// answer.
const NEW_STARTS: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// The limit for the connection that kills a frozen agent.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

type Task<T> = Option<Pin<Box<dyn Future<Output = T>>>>;

/// What has been done since the agent was last heard.
#[derive(Default)]
pub struct Outage {
    pub connecting: Task<Result<Connection<Sink>>>,
    tries: u32,
    /// The last words of a broken connection, while they are collected and afterwards.
    pub ending: Task<String>,
    reason: Option<String>,
    /// Why the last new connection failed.
    refusal: Option<Error>,
    has_warned: bool,
    is_last_try: bool,
}

/// Awaits an optional task and clears it. It is cancel-safe.
pub async fn finished<T>(task: &mut Task<T>) -> T {
    let Some(future) = task else { return pending().await };
    let result = future.await;
    *task = None;
    result
}

impl AgentConn {
    pub(super) fn on_break(&mut self, error: String) {
        let Some(Wire { process, is_resuming, .. }) = self.wire.take() else { return };
        self.outbox.disconnect();
        if !is_resuming {
            self.outage.ending = Some(Box::pin(async move {
                Some(process.stderr_tail().await).filter(|it| !it.is_empty()).unwrap_or(error)
            }));
        } else {
            self.outage.reason.get_or_insert_with(|| "it fell silent".into());
        }
        if self.outage.connecting.is_none() {
            self.reconnect();
        }
    }

    pub(super) fn on_last_words(&mut self, reason: String) -> Option<End> {
        // The reaper says this once it has killed the ranks. Under Slurm it may be another host's.
        let is_dead = reason.contains(AGENT_KILLED) && !self.context.connector.shares_stderr();
        let end = (is_dead || (self.agent_id.is_none() && !self.may_start_anew())).then(|| {
            End::Dead(Error::launch(format!(
                "lost {}: {reason}\n\
                 See whether it was restarted, ran out of memory or had the agent killed.",
                self.host
            )))
        });
        self.outage.reason = Some(reason);
        if self.wire.is_none() && self.outage.connecting.is_none() {
            self.reconnect();
        }
        end
    }

    pub(super) async fn on_gone(&mut self) -> End {
        if let Some(ending) = self.outage.ending.take()
            && let Some(end) = self.on_last_words(ending.await)
        {
            return end;
        }
        End::Dead(Error::launch(format!(
            "lost {}: {}, and its agent has gone\n\
             See whether it was restarted or ran out of memory.",
            self.host,
            self.outage.reason.as_deref().unwrap_or("it fell silent")
        )))
    }

    fn may_start_anew(&self) -> bool {
        self.serial < NEW_STARTS && !self.host.is_local()
    }

    fn reconnect(&mut self) {
        // If the agent never answered, its last words decide whether another is started.
        if self.agent_id.is_none() && (self.outage.ending.is_some() || !self.may_start_anew()) {
            return;
        }
        let pause = (FIRST_PAUSE * ((1 << self.outage.tries.min(8)) - 1)).min(LONGEST_PAUSE);
        self.outage.tries += 1;
        let (host, connector) = (self.host.clone(), self.context.connector.without_prompts());
        let (tree, index) = (Rc::clone(&self.context.tree), self.index);
        self.outage.connecting = Some(Box::pin(async move {
            sleep(pause).await;
            tree.reconnect(index, &host, &connector).await
        }));
    }

    pub(super) async fn on_connection(&mut self, connection: Result<Connection<Sink>>) {
        let connection = match connection {
            Ok(connection) => connection,
            Err(error) => {
                self.outage.refusal = Some(error);
                return self.reconnect();
            }
        };
        if self.agent_id.is_none() {
            // Should the silent agent ever hear this, it need not wait for its lease to end.
            if let Some(process) = self.close(ConnRequest::Close).await {
                tokio::spawn(process.close());
            }
            self.outage.ending = None;
        }
        let old = self.wire.replace(Wire::new(connection, self.agent_id.is_some()));
        // Nothing reads the old connection, so its relay must renew the lease no more.
        let old = old.map(|wire| Wire { gathering: None, ..wire });
        self.replaced = self.replaced.take().or(old);
        (self.serial, self.last_contact) = (self.serial + 1, Instant::now());
        self.outbox.disconnect();
        let request = match self.agent_id {
            Some(agent) => {
                ConnRequest::Resume(Resume { agent, serial: self.serial, received: self.received })
            }
            // An agent that never answered has no ranks, so a new one can start from the beginning.
            None => {
                self.outbox.resume(0);
                self.context.connector.init(&self.host)
            }
        };
        self.outbox.push_unnumbered(&ToAgent::Conn(request));
    }

    pub(super) async fn check_silence(&mut self) -> Option<End> {
        let (silence, limit) = (self.liveness.silence(), self.context.connector.timeout);
        let half = limit.map_or(Duration::MAX, |limit| limit / 2);
        // A new connection's relay may fall silent too.
        let has_silent_relay = self.outage.connecting.is_none()
            && self.gathering().is_some_and(Gathering::is_link_silent);
        if silence >= half.min(RECONNECT_AFTER) && (self.outage.tries == 0 || has_silent_relay) {
            self.reconnect();
        }
        if silence >= half && !std::mem::replace(&mut self.outage.has_warned, true) {
            self.context.isolation.fell_silent(self.index, isolation::now());
            self.emit(AgentEvent::Silent(half), None);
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
        Some(match is_frozen && timeout(KILL_TIMEOUT, self.kill()).await == Ok(Some(())) {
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
        let mut connection = Box::pin(connect(&self.host, &connector)).await.ok()?;
        let mut request = Vec::new();
        frame::encode(&ToAgent::Conn(ConnRequest::Kill(self.agent_id?)), &mut request);
        connection.writer.write_all(&request).await.ok()?;
        // It answers only once the agent is dead.
        connection.reader.read_u8().await.ok().map(drop)
    }
}
