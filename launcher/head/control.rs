//! The head's side of the job's control socket: answers `rcx status`, `stop` and `wait`, and
//! passes `rcx attach` on. `registry` has the client.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::rc::{Rc, Weak};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::sys::socket::{Backlog, listen};
use rcx_runtime::recorder::{CommunicatorState, Phase};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::spawn_local;

use super::Head;
use super::input::Clients;
use super::report::stacks;
use crate::base::os;
use crate::registry::{JobPhase, Name, Overview, RankOverview, request};
use crate::supervise::{JobState, RankState, Stall};

pub struct Control {
    requests: RefCell<UnboundedReceiver<StatusRequest>>,
    listener: UnixListener,
    waiting: Waiting,
}

/// The connections that may be waiting for the exit code.
type Waiting = Rc<RefCell<Vec<Weak<UnixStream>>>>;

/// An `rcx status` that waits for its answer.
pub struct StatusRequest {
    pub wants_stacks: bool,
    name: Name,
    socket: UnixStream,
}

impl Control {
    /// Clients that connect again at once must not keep the head from exiting.
    const MOST_UNACCEPTED: usize = 256;

    pub fn serve(
        name: Name,
        listener: &UnixListener,
        stops: UnboundedSender<Signal>,
        clients: Clients,
    ) -> io::Result<Self> {
        // A client's `SO_PEERCRED` gives the pid that last called `listen`. After the fork of
        // --detach that must be this process.
        listen(listener, Backlog::MAXCONN)?;
        listener.set_nonblocking(true)?;
        let accepting = tokio::net::UnixListener::from_std(listener.try_clone()?)?;
        let ((report, requests), waiting) = (mpsc::unbounded_channel(), Waiting::default());
        spawn_local(accept(accepting, name, report, stops, clients, Rc::clone(&waiting)));
        Ok(Self { requests: requests.into(), listener: listener.try_clone()?, waiting })
    }

    /// Sends the code to every `rcx wait`, also to one whose request has not been read yet.
    pub fn announce_exit(&self, code: u8) {
        for socket in self.waiting.take().iter().filter_map(Weak::upgrade) {
            let _ = nix::unistd::write(&*socket, &[code]);
        }
        let unaccepted = self.listener.incoming().map_while(Result::ok).take(Self::MOST_UNACCEPTED);
        unaccepted.filter(|it| os::own_peer(it).is_some()).for_each(|mut it| _ = it.write(&[code]));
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
    clients: Clients,
    waiting: Waiting,
) {
    for number in 1.. {
        let Ok((socket, _)) = listener.accept().await else { return };
        if os::own_peer(&socket).is_none() {
            continue;
        }
        let (name, report, stops, clients) =
            (name.clone(), report.clone(), stops.clone(), clients.clone());
        let socket = Rc::new(socket);
        waiting.borrow_mut().retain(|it| it.strong_count() > 0);
        waiting.borrow_mut().push(Rc::downgrade(&socket));
        // A client that stops or waits keeps its connection open until this process exits.
        spawn_local(async move {
            loop {
                match next_request(&socket).await? {
                    request::STOP => stops.send(Signal::SIGTERM).ok()?,
                    request::KILL => stops.send(Signal::SIGQUIT).ok()?,
                    request::WAIT => {}
                    request::ATTACH => {
                        let socket = Rc::into_inner(socket)?.into_std().ok()?;
                        return socket
                            .set_nonblocking(false)
                            .ok()
                            .map(|()| clients.add(number, socket));
                    }
                    other => {
                        let wants_stacks = other == request::STACKS;
                        let socket = Rc::into_inner(socket)?;
                        return report.send(StatusRequest { wants_stacks, name, socket }).ok();
                    }
                }
            }
        });
    }
}

/// `None` once the client has left.
async fn next_request(socket: &UnixStream) -> Option<u8> {
    let mut byte = [0];
    let read = || Ok(nix::unistd::read(socket, &mut byte)?);
    (socket.async_io(Interest::READABLE, read).await.ok()? == 1).then_some(byte[0])
}

impl StatusRequest {
    pub fn answer(mut self, phase: JobPhase, head: &Head<'_>, job: Option<&JobState>) {
        let ranks = job.map(|job| ranks(job, &head.input.at_breakpoints())).unwrap_or_default();
        let mut overview = Overview {
            seconds: Some(seconds(head.clock.now())),
            attempt: Some(head.attempt),
            stragglers: job.map(super::report::stragglers::costs).unwrap_or_default(),
            may_hang: job.is_some_and(|it| it.stacks.hang.is_some()),
            ranks,
            ..Overview::bare(&self.name, phase)
        };
        if let Some(job) = job.filter(|_| self.wants_stacks) {
            (overview.stacks, overview.stacks_text) = (stacks::records(job), stacks::in_full(job));
        }
        let text = serde_json::to_vec(&overview).expect("an overview is plain data");
        spawn_local(async move { self.socket.write_all(&text).await });
    }
}

fn ranks(job: &JobState, at_breakpoints: &[u32]) -> Vec<RankOverview> {
    // In a healthy job, some ranks are waited for at any moment.
    let stall = Stall::find(job, Duration::from_secs(1));
    let slowest = stall.map(|it| it.culprits).or(job.stacks.hang.clone()).unwrap_or_default();
    let describe = |rank: u32| {
        let rank_state = job.exit(rank).map_or(job.rank_state(rank), RankState::Ended);
        let status = if let RankState::Running(status) = rank_state { Some(status) } else { None };
        let communicators = status.map_or(&[][..], |status| &status.snapshot.communicators);
        RankOverview {
            rank,
            host: job.host_of(rank).name.clone(),
            pid: job.ranks[rank as usize].pid,
            process: match rank_state {
                RankState::Running(_) if at_breakpoints.contains(&rank) => "at a breakpoint".into(),
                RankState::Running(status) => status.activity.to_string(),
                RankState::Ended(exit) => exit.status.to_string(),
                RankState::Lost => "lost".into(),
                RankState::Unknown => "unknown".into(),
            },
            current_call: (communicators
                .iter()
                .filter(|it| it.is_in_call())
                .find_map(current_call))
            .or_else(|| communicators.iter().find_map(|it| Some(it.running()?.to_string()))),
            last_collective: rank_state
                .snapshot()
                .and_then(|it| it.last_call())
                .map(|it| it.to_string()),
            idle_seconds: status
                .filter(|_| !communicators.is_empty())
                .map(|it| seconds(it.unchanged)),
            waiting_share: (job.ranks[rank as usize].pace.as_ref().filter(|_| status.is_some()))
                .map(|it| (it.waiting_share() * 1000.0).round() / 1000.0),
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
