//! Connects the job's sources of input (the head's standard input and each `rcx attach`) to the
//! ranks that read them. The event loop passes it the agents' reports, and carries out its effects.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::typing::{Action, KeyboardId, TERMINAL, Typing};
use super::{Input, Kind};
use crate::base::log;
use crate::head::console::{ClientSender, Console};
use crate::protocol::{PromptId, PromptReport, PromptRequest, RunRequest, frame};
use crate::registry::Name;
use crate::registry::attach::ToClient;
use crate::spec::Timeout;

/// What the router waited for. Pass it to [`Router::handle`].
pub enum Arrival {
    Chunk(io::Result<Vec<u8>>),
    Client(KeyboardId, ClientEvent),
}

pub enum ClientEvent {
    /// With the rank that it chose.
    Attached(UnixStream, Option<u32>),
    Line(Vec<u8>),
    Detached,
}

pub enum Effect {
    /// To the agent of this rank.
    Send(u32, RunRequest),
    /// Whether the stall and silence limits stand still from now on.
    HoldLimits(bool),
    /// Standard input failed, and this rank must not take part of it for all of it.
    Failed(u32, io::Error),
}

/// The router's end for the control socket, which hands it each `rcx attach`.
#[derive(Clone)]
pub struct Clients(UnboundedSender<(KeyboardId, ClientEvent)>);

impl Clients {
    /// `socket` must be blocking. `id` must be higher than any before it, and not 0.
    pub fn add(&self, id: KeyboardId, socket: UnixStream) {
        let events = self.0.clone();
        thread::spawn(move || {
            let read = || {
                let rank = frame::read(&mut &socket).ok()?;
                events.send((id, ClientEvent::Attached(socket.try_clone().ok()?, rank))).ok()?;
                while let Ok(line) = frame::read(&mut &socket) {
                    events.send((id, ClientEvent::Line(line))).ok()?;
                }
                events.send((id, ClientEvent::Detached)).ok()
            };
            read();
        });
    }
}

pub struct Router {
    pub stdin: Input,
    name: Name,
    typing: Typing,
    patience: Option<Duration>,
    /// The rank that reads standard input is ready for a chunk that is not typed.
    wants_chunk: bool,
    ranks: u32,
    clients: BTreeMap<KeyboardId, ClientSender>,
    events: (Clients, UnboundedReceiver<(KeyboardId, ClientEvent)>),
    holds_limits: bool,
    effects: VecDeque<Effect>,
}

impl Router {
    /// `patience` is how long a debugger waits for someone to attach.
    pub fn new(stdin: Input, name: Name, patience: Option<Duration>) -> Self {
        let (mut typing, (sender, events)) = (Typing::new(patience), unbounded_channel());
        if stdin.kind == Kind::Terminal {
            typing.add_keyboard(TERMINAL, None);
        }
        Self {
            stdin,
            name,
            typing,
            patience,
            wants_chunk: false,
            ranks: 0,
            clients: BTreeMap::new(),
            events: (Clients(sender), events),
            holds_limits: false,
            effects: VecDeque::new(),
        }
    }

    pub fn clients(&self) -> Clients {
        self.events.0.clone()
    }

    /// Prepares for an attempt with this many ranks.
    pub fn begin(&mut self, ranks: u32) {
        (self.ranks, self.holds_limits) = (ranks, false);
        self.effects.clear();
        self.forget(|_| true);
    }

    pub fn forget(&mut self, have_gone: impl Fn(u32) -> bool) {
        self.wants_chunk &= !have_gone(self.stdin.rank);
        self.typing.forget(have_gone);
    }

    /// It is cancel-safe.
    pub async fn next(&mut self) -> Arrival {
        let reads = self.wants_chunk || self.typing.is_reading(TERMINAL);
        tokio::select! {
            chunk = self.stdin.next(), if reads => Arrival::Chunk(chunk),
            Some((id, event)) = self.events.1.recv() => Arrival::Client(id, event),
        }
    }

    pub fn handle(&mut self, arrival: Arrival, console: &Console) {
        let rank = self.stdin.rank;
        match arrival {
            Arrival::Chunk(Ok(line)) if self.stdin.kind == Kind::Terminal => {
                self.typing.on_line(TERMINAL, line)
            }
            Arrival::Chunk(chunk) => {
                self.wants_chunk = false;
                self.effects.push_back(match chunk {
                    Ok(bytes) => Effect::Send(rank, RunRequest::Input(bytes)),
                    Err(error) => Effect::Failed(rank, error),
                });
            }
            Arrival::Client(id, ClientEvent::Attached(socket, rank)) => {
                self.attach(id, console.add_viewer(socket), rank)
            }
            Arrival::Client(id, ClientEvent::Line(line)) => self.typing.on_line(id, line),
            Arrival::Client(id, ClientEvent::Detached) => {
                self.clients.remove(&id);
                self.typing.remove_keyboard(id);
            }
        }
    }

    fn attach(&mut self, id: KeyboardId, client: ClientSender, rank: Option<u32>) {
        let (name, last) = (&self.name, self.ranks - 1);
        if let Some(rank) = rank.filter(|&rank| rank > last) {
            client.send(&ToClient::Refused(format!(
                "{name} has no rank {rank}; its ranks are 0 to {last}"
            )));
            return;
        }
        let reader = self.stdin.kind.is_typed().then_some(self.stdin.rank);
        let receiver = match (rank, reader) {
            (Some(rank), reader) if reader != Some(rank) => {
                format!("rank {rank} once it stops at a breakpoint")
            }
            (_, Some(reader)) => format!("rank {reader}"),
            (_, None) => "a rank that stops at a breakpoint".into(),
        };
        client.send(&ToClient::Begin(self.ranks));
        client.send(&ToClient::Message(log::format(format_args!(
            "attached to {name}; what you type goes to {receiver}\n\
             The stall and silence limits stand still until you leave. Ctrl-C leaves, and the job goes on."
        ))));
        self.clients.insert(id, client);
        self.typing.add_keyboard(id, rank);
    }

    /// The rank that reads standard input has read `length` bytes of the last chunk and ended, or
    /// else has read all of it.
    pub fn on_read(&mut self, length: Option<u64>) {
        let rank = self.stdin.rank;
        if self.stdin.kind.is_typed() {
            self.typing.stdin_wanted_by = length.is_none().then_some(rank);
            return;
        }
        match self.stdin.was_read(length) {
            Ok(()) => self.wants_chunk = length.is_none(),
            Err(error) => self.effects.push_back(Effect::Failed(rank, error)),
        }
    }

    pub fn on_prompt(&mut self, id: PromptId, report: PromptReport, now: Duration) {
        // As in `echo continue | rcx run ...`.
        if self.stdin.kind == Kind::Data && id.rank == self.stdin.rank {
            let decline = RunRequest::Prompt(id, PromptRequest::Decline);
            return self.effects.push_back(Effect::Send(id.rank, decline));
        }
        self.typing.on_report(id, report, now);
    }

    pub fn is_prompting(&self, rank: u32) -> bool {
        self.typing.is_prompting(rank)
    }

    pub fn at_breakpoints(&self) -> Vec<u32> {
        self.typing.at_breakpoints()
    }

    pub fn holds_limits(&self) -> bool {
        self.holds_limits
    }

    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        self.typing.deadline(now)
    }

    /// Returns what the events so far call for.
    pub fn effects(&mut self, now: Duration, console: &Console) -> VecDeque<Effect> {
        for action in self.typing.advance(now) {
            self.act(action, console);
        }
        if self.holds_limits != self.typing.is_attended(now) {
            self.holds_limits = !self.holds_limits;
            self.effects.push_back(Effect::HoldLimits(self.holds_limits));
        }
        std::mem::take(&mut self.effects)
    }

    fn act(&mut self, action: Action, console: &Console) {
        match action {
            // `next` reads the terminal.
            Action::ReadLine(id) => {
                _ = self.clients.get(&id).map(|it| it.send(&ToClient::WantLine))
            }
            Action::ToPrompt(id, request) => {
                self.effects.push_back(Effect::Send(id.rank, RunRequest::Prompt(id, request)))
            }
            Action::ToStdin(bytes) => {
                self.effects.push_back(Effect::Send(self.stdin.rank, RunRequest::Input(bytes)))
            }
            Action::Switched(rank) => {
                console.say(format_args!("rank {rank} is at a breakpoint, and gets what you type"))
            }
            Action::Unattended(rank) => {
                let limit = self.patience.map(|it| format!(" within {}", Timeout(Some(it))));
                console.say(format_args!(
                    "rank {rank} waits at a breakpoint\nFor its prompt, run `rcx attach {} --rank {rank}`{}.",
                    self.name,
                    limit.unwrap_or_default()
                ));
            }
        }
    }
}
