//! Connects the supervisor to the world while ranks run: agents, signals, the console and the clock.

use std::collections::BTreeSet;
use std::time::Duration;

use super::console::Trouble;
use super::links::{Heard, Links};
use super::session::Session;
use super::setup::credit;
use super::signals::Request;
use super::supervisor::{Action, Event, HostState, Supervisor};
use crate::protocol::{Stream, ToAgent, ToHead, credit_cost};

/// How long rcx waits for the hosts to stop their ranks before it suspends itself.
const TIME_TO_SUSPEND: Duration = Duration::from_secs(2);

pub struct Driver<'a> {
    session: &'a mut Session,
    links: &'a mut Links,
    supervisor: &'a mut Supervisor,
    /// By host and stream: credit that has been used and not yet promised back.
    owed: Vec<[u64; 2]>,
    /// The host of rank 0, while it is ready for input.
    wants_input: Option<usize>,
    /// The hosts that have yet to stop their ranks, and until when they are waited for.
    suspending: Option<(BTreeSet<usize>, Duration)>,
}

impl<'a> Driver<'a> {
    pub fn new(
        session: &'a mut Session,
        links: &'a mut Links,
        supervisor: &'a mut Supervisor,
    ) -> Self {
        let owed = vec![[0; 2]; supervisor.roster().hosts.len()];
        Self { session, links, supervisor, owed, wants_input: None, suspending: None }
    }

    pub async fn run(mut self) {
        while !self.supervisor.is_over() {
            let has_no_processes = self.supervisor.roster().count(HostState::Active) == 0;
            if has_no_processes && self.session.abandons_output() {
                return;
            }
            let suspension = self.suspending.as_ref().map(|&(_, until)| until);
            let deadline = [self.supervisor.deadline(), suspension, self.session.next_look()]
                .into_iter()
                .flatten()
                .min();
            let Session { signals, console, clock, input, .. } = &mut *self.session;
            tokio::select! {
                heard = self.links.next() => self.hear(heard),
                request = signals.next() => self.obey(request),
                Some(trouble) = console.troubles.recv() => self.cope(trouble),
                chunk = input.next(), if self.wants_input.is_some() => {
                    self.wants_input.take().inspect(|&host| self.links.to(host).send(&ToAgent::Input(chunk)));
                }
                () = clock.until(deadline) => self.feed(Event::Tick),
            }
            let now = self.session.clock.now();
            if self.suspending.take_if(|(hosts, until)| hosts.is_empty() || *until <= now).is_some()
            {
                self.session.clock.suspend();
                self.links.broadcast(&ToAgent::Resume);
            }
        }
    }

    fn hear(&mut self, (host, heard): Heard) {
        match heard {
            Ok(ToHead::Output { rank, stream, bytes }) => self.print(host, rank, stream, bytes),
            Ok(ToHead::WantInput) => self.wants_input = Some(host),
            Ok(ToHead::Suspended) => {
                _ = self.suspending.as_mut().map(|(hosts, _)| hosts.remove(&host))
            }
            Ok(message) => self.feed(Event::Message(host, message)),
            Err(error) => self.feed(Event::Lost(host, error)),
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
                let hosts = self.supervisor.roster().active_hosts().collect();
                self.suspending = Some((hosts, self.session.clock.now() + TIME_TO_SUSPEND));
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
