//! Answers `rcx status` and `rcx stop` on the job's socket.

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

use crate::base::system;
use crate::registry::{Name, Overview, RankOverview, Stage, request};
use crate::supervise::{Roster, Stall, Standing};

pub struct Control {
    askers: UnboundedReceiver<Asker>,
}

/// Someone who waits for an overview.
pub struct Asker {
    name: Name,
    socket: UnixStream,
}

impl Control {
    pub fn serve(
        name: Name,
        listener: &UnixListener,
        stops: UnboundedSender<Signal>,
    ) -> io::Result<Self> {
        // Callers learn the pid of whoever listened last, which after a fork must be this process.
        listen(listener, Backlog::MAXCONN)?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener.try_clone()?)?;
        let (report, askers) = mpsc::unbounded_channel();
        spawn_local(accept(listener, name, report, stops));
        Ok(Self { askers })
    }

    pub async fn next(&mut self) -> Option<Asker> {
        self.askers.recv().await
    }
}

async fn accept(
    listener: tokio::net::UnixListener,
    name: Name,
    report: UnboundedSender<Asker>,
    stops: UnboundedSender<Signal>,
) {
    while let Ok((mut socket, _)) = listener.accept().await {
        let (name, report, stops) = (name.clone(), report.clone(), stops.clone());
        // One that asks for no overview is waiting for this process to end.
        spawn_local(async move {
            system::own_peer(&socket)?;
            loop {
                match socket.read_u8().await.ok()? {
                    request::STOP => stops.send(Signal::SIGTERM).ok()?,
                    request::KILL => stops.send(Signal::SIGQUIT).ok()?,
                    _ => return report.send(Asker { name, socket }).ok(),
                }
            }
        });
    }
}

impl Asker {
    pub fn answer(mut self, stage: Stage, now: Duration, roster: Option<&Roster>) {
        let ranks = roster.map(ranks).unwrap_or_default();
        let overview =
            Overview { seconds: Some(seconds(now)), ranks, ..Overview::bare(&self.name, stage) };
        let text = serde_json::to_vec(&overview).expect("an overview is plain data");
        spawn_local(async move { self.socket.write_all(&text).await });
    }
}

fn ranks(roster: &Roster) -> Vec<RankOverview> {
    let slowest =
        Stall::find(roster, Duration::ZERO).map(|stall| stall.culprits).unwrap_or_default();
    let describe = |rank: u32| {
        let standing = roster.exit(rank).map_or(roster.standing(rank), Standing::Ended);
        let view = if let Standing::Running(view) = standing { Some(view) } else { None };
        let communicators = view.map_or(&[][..], |view| &view.snapshot.communicators);
        RankOverview {
            rank,
            host: roster.host_of(rank).name.clone(),
            pid: roster.ranks[rank as usize].pid,
            process: match standing {
                Standing::Running(view) => view.activity.to_string(),
                Standing::Ended(exit) => exit.status.to_string(),
                Standing::Lost => "lost".into(),
                Standing::Unknown => "unknown".into(),
            },
            current_call: communicators.iter().filter(|it| it.is_in_call()).find_map(current_call),
            last_collective: standing
                .snapshot()
                .and_then(|it| it.last_call())
                .map(|it| it.to_string()),
            idle_seconds: view
                .filter(|_| !communicators.is_empty())
                .map(|it| seconds(it.unchanged)),
            slowest: slowest.binary_search(&rank).is_ok(),
        }
    };
    (0..roster.size()).map(describe).collect()
}

fn current_call(state: &CommunicatorState) -> Option<String> {
    let call = state.current.or_else(|| state.awaited.first()?.call);
    if state.phase == Phase::Joining { Some("init".into()) } else { call.map(|it| it.to_string()) }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
