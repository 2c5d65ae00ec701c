//! The head's side of the job's control socket: answers `rcx status` and `rcx stop`. `registry` has
//! the client.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::socket::{Backlog, listen};
use rcx_runtime::recorder::{CommunicatorState, Phase};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::spawn_local;

use crate::base::os;
use crate::registry::{JobPhase, Name, Overview, RankOverview, request};
use crate::supervise::{JobState, RankState, Stall};

pub struct Control {
    requests: RefCell<UnboundedReceiver<StatusRequest>>,
}

/// An `rcx status` that waits for its answer.
pub struct StatusRequest {
    name: Name,
    socket: UnixStream,
}

impl Control {
    pub fn serve(
        name: Name,
        listener: &UnixListener,
        stops: UnboundedSender<Signal>,
    ) -> io::Result<Self> {
        // A client's `SO_PEERCRED` gives the pid that last called `listen`. After the fork of
        // --detach that must be this process.
        listen(listener, Backlog::MAXCONN)?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener.try_clone()?)?;
        let (report, requests) = mpsc::unbounded_channel();
        spawn_local(accept(listener, name, report, stops));
        Ok(Self { requests: requests.into() })
    }

    pub async fn next(&self) -> Option<StatusRequest> {
        poll_fn(|context| self.requests.borrow_mut().poll_recv(context)).await
    }
}

async fn accept(
    listener: tokio::net::UnixListener,
    name: Name,
    report: UnboundedSender<StatusRequest>,
    stops: UnboundedSender<Signal>,
) {
    while let Ok((mut socket, _)) = listener.accept().await {
        let (name, report, stops) = (name.clone(), report.clone(), stops.clone());
        // A client that sent a stop keeps its connection open, to wait for this process to exit.
        spawn_local(async move {
            os::own_peer(&socket)?;
            loop {
                match socket.read_u8().await.ok()? {
                    request::STOP => stops.send(Signal::SIGTERM).ok()?,
                    request::KILL => stops.send(Signal::SIGQUIT).ok()?,
                    _ => return report.send(StatusRequest { name, socket }).ok(),
                }
            }
        });
    }
}

impl StatusRequest {
    pub fn answer(mut self, phase: JobPhase, now: Duration, job: Option<&JobState>) {
        let ranks = job.map(ranks).unwrap_or_default();
        let overview =
            Overview { seconds: Some(seconds(now)), ranks, ..Overview::bare(&self.name, phase) };
        let text = serde_json::to_vec(&overview).expect("an overview is plain data");
        spawn_local(async move { self.socket.write_all(&text).await });
    }
}

fn ranks(job: &JobState) -> Vec<RankOverview> {
    let slowest = Stall::find(job, Duration::ZERO).map(|stall| stall.culprits).unwrap_or_default();
    let describe = |rank: u32| {
        let rank_state = job.exit(rank).map_or(job.rank_state(rank), RankState::Ended);
        let status = if let RankState::Running(status) = rank_state { Some(status) } else { None };
        let communicators = status.map_or(&[][..], |status| &status.snapshot.communicators);
        RankOverview {
            rank,
            host: job.host_of(rank).name.clone(),
            pid: job.ranks[rank as usize].pid,
            process: match rank_state {
                RankState::Running(status) => status.activity.to_string(),
                RankState::Ended(exit) => exit.status.to_string(),
                RankState::Lost => "lost".into(),
                RankState::Unknown => "unknown".into(),
            },
            current_call: communicators.iter().filter(|it| it.is_in_call()).find_map(current_call),
            last_collective: rank_state
                .snapshot()
                .and_then(|it| it.last_call())
                .map(|it| it.to_string()),
            idle_seconds: status
                .filter(|_| !communicators.is_empty())
                .map(|it| seconds(it.unchanged)),
            slowest: slowest.binary_search(&rank).is_ok(),
        }
    };
    (0..job.size()).map(describe).collect()
}

fn current_call(state: &CommunicatorState) -> Option<String> {
    let call = state.current.or_else(|| state.awaited.first()?.call);
    if state.phase == Phase::Joining { Some("init".into()) } else { call.map(|it| it.to_string()) }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
