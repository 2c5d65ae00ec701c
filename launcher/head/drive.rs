//! Connects the supervisor to the world while ranks run: agents, signals, the console and the clock.

use std::collections::BTreeSet;
use std::time::Duration;

use super::console::Trouble;
use super::control::Asker;
use super::session::Session;
use super::setup::credit;
use crate::base::error::Error;
use crate::base::signals::Request;
use crate::protocol::mpi::ToServer;
use crate::protocol::{Stream, ToAgent, ToHead, credit_cost};
use crate::registry::{Stage, TIME_TO_ANSWER};
use crate::remote::links::{Frames, Heard, Links};
use crate::supervise::relay::{Relay, Step};
use crate::supervise::{Action, Event, HostState, Supervisor};

/// How long rcx waits for the hosts to stop their ranks before it suspends itself.
const TIME_TO_SUSPEND: Duration = Duration::from_secs(2);

pub struct Driver<'a> {
    session: &'a mut Session,
    links: &'a mut Links,
    supervisor: &'a mut Supervisor,
    mpi: Relay,
    /// By host and stream: credit that has been used and not yet promised back.
    owed: Vec<[u64; 2]>,
    /// The host of rank 0, while it is ready for input.
    wants_input: Option<usize>,
    /// While the hosts stop their ranks.
    suspending: Option<Poll>,
    /// While the hosts are surveyed for `rcx status`.
    asking: Option<(Poll, Vec<Asker>)>,
}

/// Something that all hosts were asked.
struct Poll {
    began: Duration,
    until: Duration,
    pending: BTreeSet<usize>,
}

impl Poll {
    fn is_over(&self, now: Duration) -> bool {
        self.pending.is_empty() || self.until <= now
    }
}

impl<'a> Driver<'a> {
    pub fn new(
        session: &'a mut Session,
        links: &'a mut Links,
        supervisor: &'a mut Supervisor,
    ) -> Self {
        let owed = vec![[0; 2]; supervisor.roster().hosts.len()];
        let mpi = Relay::new(supervisor.roster().ranks.iter().map(|rank| rank.host).collect());
        Self {
            session,
            links,
            supervisor,
            mpi,
            owed,
            wants_input: None,
            suspending: None,
            asking: None,
        }
    }

    pub async fn run(mut self) {
        while !self.supervisor.is_over() {
            let has_no_processes = self.supervisor.roster().count(HostState::Active) == 0;
            if has_no_processes && self.session.abandons_output() {
                return;
            }
            let deadline = self.deadline();
            let Session { signals, console, clock, input, control, .. } = &mut *self.session;
            tokio::select! {
                heard = self.links.next() => self.hear(heard),
                request = signals.next() => self.obey(request),
                Some(trouble) = console.troubles.recv() => self.cope(trouble),
                chunk = input.next(), if self.wants_input.is_some() => self.forward(chunk),
                Some(asker) = control.next() => self.ask(asker),
                () = clock.until(deadline) => self.feed(Event::Tick),
            }
            self.end_rounds(self.session.clock.now());
        }
        self.answer_askers();
    }

    fn deadline(&self) -> Option<Duration> {
        let rounds = self.suspending.iter().chain(self.asking.iter().map(|(round, _)| round));
        let others = self.supervisor.deadline().into_iter().chain(self.session.next_look());
        rounds.map(|round| round.until).chain(others).min()
    }

    fn begin_poll(&self, patience: Duration) -> Poll {
        let began = self.session.clock.now();
        Poll {
            began,
            until: began + patience,
            pending: self.supervisor.roster().active_hosts().collect(),
        }
    }

    fn end_rounds(&mut self, now: Duration) {
        if self.asking.as_ref().is_some_and(|(round, _)| round.is_over(now)) {
            self.answer_askers();
        }
        if self.suspending.take_if(|round| round.is_over(now)).is_some() {
            self.session.clock.suspend();
            self.links.broadcast(&ToAgent::Resume);
        }
    }

    fn ask(&mut self, asker: Asker) {
        let (round, mut askers) = self.asking.take().unwrap_or_else(|| {
            let round = self.begin_poll(TIME_TO_ANSWER);
            self.links.broadcast(&ToAgent::Survey(round.began));
            (round, Vec::new())
        });
        askers.push(asker);
        self.asking = Some((round, askers));
    }

    fn answer_askers(&mut self) {
        let stage = if self.supervisor.is_stopping() { Stage::Stopping } else { Stage::Running };
        for asker in self.asking.take().into_iter().flat_map(|(_, askers)| askers) {
            asker.answer(stage, self.session.clock.now(), Some(self.supervisor.roster()));
        }
    }

    fn forward(&mut self, input: Vec<u8>) {
        if let Some(host) = self.wants_input.take() {
            self.links.to(host).send(&ToAgent::Input(input));
        }
    }

    fn hear(&mut self, (host, heard): Heard) {
        match heard {
            Ok(ToHead::Output { rank, stream, bytes }) => self.print(host, rank, stream, bytes),
            Ok(ToHead::WantInput) => self.wants_input = Some(host),
            Ok(ToHead::Suspended) => {
                _ = self.suspending.as_mut().map(|it| it.pending.remove(&host))
            }
            Ok(ToHead::Trace { rank, events, lost }) => {
                if let Some(trace) = &mut self.session.trace {
                    trace.add(rank, &self.supervisor.roster().hosts[host].name, events, lost);
                }
            }
            Ok(survey @ ToHead::Survey(asked, _)) => {
                if let Some((round, _)) = self.asking.as_mut().filter(|(it, _)| it.began <= asked) {
                    round.pending.remove(&host);
                }
                self.feed(Event::Message(host, survey));
            }
            Ok(ToHead::Cancelled) => self.obey(Request::Stop(nix::sys::signal::Signal::SIGTERM)),
            Ok(ToHead::Mpi(message)) => {
                let step = self.mpi.hear(host, message);
                self.take(step);
            }
            Ok(ToHead::Exited(rank, exit)) => {
                let step = self.mpi.exited(rank, exit.status.is_success() && !exit.was_stopped);
                self.feed(Event::Message(host, ToHead::Exited(rank, exit)));
                self.take(step);
            }
            Ok(message) => self.feed(Event::Message(host, message)),
            Err(error) => self.feed(Event::Lost(host, error)),
        }
    }

    fn take(&mut self, step: Option<Step>) {
        match step {
            None => {}
            Some(Step::Release(hosts, fence)) => {
                let frames = Frames::new([&ToAgent::Mpi(ToServer::Fenced(fence))]);
                hosts.into_iter().for_each(|host| self.links.to(host).send_frames(&frames));
            }
            Some(Step::End { rank, code, deed }) => {
                let host = &self.supervisor.roster().host_of(rank).name;
                self.feed(Event::Hopeless(Error::new(
                    code,
                    format!("rank {rank} on {host} {deed}"),
                )));
            }
            Some(Step::Warn(text)) => self.session.console.warn(text),
        }
    }

    fn print(&mut self, host: usize, rank: u32, stream: Stream, bytes: Vec<u8>) {
        let batch = credit(self.owed.len()) / 4;
        let owed = &mut self.owed[host][stream as usize];
        *owed += credit_cost(&bytes);
        self.session.console.output(rank, stream, bytes);
        if *owed >= batch {
            let (agent, credit) = (self.links.to(host).clone(), std::mem::take(owed));
            self.session.console.then(stream, move || agent.send(&ToAgent::Credit(stream, credit)));
        }
        self.feed(Event::Output);
    }

    fn obey(&mut self, request: Request) {
        match request {
            Request::Stop(signal) => {
                self.session.interrupt = Some(signal);
                self.feed(Event::Interrupt(signal));
            }
            Request::Forward(signal) => self.links.broadcast(&ToAgent::Signal(signal as i32)),
            Request::Suspend => {
                self.links.broadcast(&ToAgent::Suspend);
                self.suspending = Some(self.begin_poll(TIME_TO_SUSPEND));
            }
            Request::Resume => {
                self.suspending = None;
                self.links.broadcast(&ToAgent::Resume);
            }
        }
    }

    fn cope(&mut self, trouble: Trouble) {
        if let Some(cause) = self.session.cope(trouble) {
            self.feed(Event::CannotPrint(cause));
        }
    }

    fn feed(&mut self, event: Event) {
        // Ranks that cannot print are not silent by choice.
        if matches!(event, Event::Tick) && !self.session.console.blocked_for().is_zero() {
            self.feed(Event::Output);
        }
        for action in self.supervisor.handle(self.session.clock.now(), event) {
            match action {
                Action::Send(host, message) => self.links.to(host).send(&message),
                Action::Broadcast(message) => self.links.broadcast(&message),
                Action::Say(text) => self.session.console.say(text),
                Action::Warn(text) => self.session.console.warn(text),
            }
        }
    }
}
