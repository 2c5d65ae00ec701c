//! The head's loop while ranks run. It turns agents' messages, signals and timers into events for
//! the supervisor and carries out its actions. Output and input it handles itself.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::console::ConsoleError;
use super::control::StatusRequest;
use super::input::Effect;
use super::metrics::State;
use super::setup::credit;
use super::{Head, report};
use crate::base::error::Error;
use crate::base::os;
use crate::base::signals::SignalAction;
use crate::protocol::{IoReport, OutputStream, RunReport, RunRequest, ToHead, credit_cost};
use crate::registry::{JobPhase, TIME_TO_ANSWER};
use crate::remote::pool::{AgentEvent, AgentPool, Frames};
use crate::supervise::{Action, Cause, Event, HostState, JobState, Supervisor};

/// How long rcx waits for the hosts to stop their ranks before it suspends itself.
const TIME_TO_SUSPEND: Duration = Duration::from_secs(2);

/// One attempt at a job, from the start of its ranks until every host has finished.
pub struct EventLoop<'a, 'h> {
    head: &'a mut Head<'h>,
    agents: &'a mut AgentPool,
    supervisor: Supervisor,
    /// By host and stream: credit that the agent has used and that is not yet queued for return.
    owed: Vec<[u64; 2]>,
    /// Set while the agents suspend their ranks.
    suspending: Option<PendingQuery>,
    /// Set while the agents are queried for `rcx status`.
    status_query: Option<(PendingQuery, Vec<StatusRequest>)>,
    /// Each `rcx status --stacks` that waits for the supervisor to read them.
    stack_requests: Vec<StatusRequest>,
}

/// A request to all agents, and the hosts that have yet to reply.
struct PendingQuery {
    began: Duration,
    until: Duration,
    pending: BTreeSet<usize>,
}

impl PendingQuery {
    fn is_over(&self, now: Duration) -> bool {
        self.pending.is_empty() || self.until <= now
    }
}

impl<'a, 'h> EventLoop<'a, 'h> {
    pub fn new(head: &'a mut Head<'h>, agents: &'a mut AgentPool, job: JobState) -> Self {
        let owed = vec![[0; 2]; job.hosts.len()];
        head.input.begin(job.size());
        let supervisor = Supervisor::new(head.settings.policy.clone(), job, head.clock.now());
        Self {
            head,
            agents,
            supervisor,
            owed,
            suspending: None,
            status_query: None,
            stack_requests: Vec::new(),
        }
    }

    /// Returns what ended the job, or `None` if it succeeded, and the final state.
    pub async fn run(mut self) -> (Option<Cause>, JobState) {
        while !self.supervisor.is_over() {
            let has_no_processes = self.supervisor.job().count(HostState::Active) == 0;
            if has_no_processes && self.head.abandons_output() {
                return self.supervisor.finish();
            }
            self.route_input();
            self.update_metrics();
            let deadline = self.deadline();
            let Head { signals, console, clock, input, control, .. } = &mut *self.head;
            tokio::select! {
                (host, event) = self.agents.next() => self.on_agent_event(host, event),
                request = signals.next() => self.on_signal(request),
                Some(error) = console.errors.recv() => self.on_console_error(error),
                arrival = input.next() => self.head.input.handle(arrival, &self.head.console),
                Some(request) = control.next() => self.on_status_request(request),
                () = clock.until(deadline) => self.dispatch(Event::Tick),
            }
            self.finish_queries(self.head.clock.now());
        }
        self.answer_status_requests();
        self.supervisor.finish()
    }

    fn update_metrics(&mut self) {
        if self.head.metrics.as_ref().is_some_and(|it| it.next_update <= self.head.clock.now()) {
            let state =
                if self.supervisor.is_stopping() { State::Stopping } else { State::Running };
            self.head.update_metrics(state, self.supervisor.job());
        }
    }

    fn deadline(&self) -> Option<Duration> {
        let queries =
            self.suspending.iter().chain(self.status_query.iter().map(|(query, _)| query));
        let others = self.supervisor.deadline().into_iter().chain(self.head.next_check());
        let others = others.chain(self.head.input.deadline(self.head.clock.now()));
        let others = others.chain(self.head.metrics.as_ref().map(|it| it.next_update));
        queries.map(|query| query.until).chain(others).min()
    }

    fn begin_query(&self, limit: Duration) -> PendingQuery {
        let began = self.head.clock.now();
        PendingQuery {
            began,
            until: began + limit,
            pending: self.supervisor.job().active_hosts().collect(),
        }
    }

    fn finish_queries(&mut self, now: Duration) {
        if !self.supervisor.is_reading_stacks() {
            std::mem::take(&mut self.stack_requests).into_iter().for_each(|it| self.answer(it));
        }
        if self.status_query.as_ref().is_some_and(|(query, _)| query.is_over(now)) {
            self.answer_status_requests();
        }
        if self.suspending.take_if(|query| query.is_over(now)).is_some() {
            self.head.clock.suspend();
            self.agents.broadcast(RunRequest::Resume);
        }
    }

    fn on_status_request(&mut self, request: StatusRequest) {
        if request.wants_stacks {
            self.agents.broadcast(RunRequest::QueryRanks(self.head.clock.now()));
            self.stack_requests.push(request);
            return self.dispatch(Event::WantStacks);
        }
        let (query, mut requests) = self.status_query.take().unwrap_or_else(|| {
            let query = self.begin_query(TIME_TO_ANSWER);
            self.agents.broadcast(RunRequest::QueryRanks(query.began));
            (query, Vec::new())
        });
        requests.push(request);
        self.status_query = Some((query, requests));
    }

    fn answer_status_requests(&mut self) {
        for request in self.status_query.take().into_iter().flat_map(|(_, requests)| requests) {
            self.answer(request);
        }
    }

    fn answer(&self, request: StatusRequest) {
        let phase =
            if self.supervisor.is_stopping() { JobPhase::Stopping } else { JobPhase::Running };
        request.answer(phase, self.head, Some(self.supervisor.job()));
    }

    fn route_input(&mut self) {
        for effect in self.head.input.effects(self.head.clock.now(), &self.head.console) {
            let host_of = |rank: u32| self.supervisor.job().ranks[rank as usize].host;
            match effect {
                Effect::Send(rank, request) => self.agents.to(host_of(rank)).send(request),
                Effect::HoldLimits(holds) => {
                    self.agents.broadcast(RunRequest::HoldLimits(holds));
                    self.dispatch(Event::Output);
                }
                Effect::Failed(rank, error) => {
                    let message = format!("cannot read standard input: {}", os::reason(&error));
                    self.dispatch(Event::Failed(host_of(rank), Error::usage(message)));
                }
            }
        }
    }

    fn on_agent_event(&mut self, host: usize, event: AgentEvent) {
        match event {
            AgentEvent::Message(ToHead::Io(report)) => self.on_io(host, report),
            AgentEvent::Message(ToHead::Run(report)) => self.on_report(host, report),
            AgentEvent::Message(ToHead::Cancelled) => {
                self.on_signal(SignalAction::Stop(Signal::SIGTERM))
            }
            AgentEvent::Message(ToHead::Failed(error)) => self.dispatch(Event::Failed(host, error)),
            // These answer requests that a running job does not make.
            AgentEvent::Message(ToHead::Conn(_) | ToHead::Setup(_) | ToHead::Check(_)) => {}
            AgentEvent::Silent(timeout) => self.dispatch(Event::Silent(host, timeout)),
            AgentEvent::Lost(error) => {
                let ranks = &self.supervisor.job().ranks;
                self.head.input.forget(|rank| ranks[rank as usize].host == host);
                self.dispatch(Event::Lost(host, error));
            }
        }
    }

    fn on_io(&mut self, host: usize, report: IoReport) {
        match report {
            IoReport::Output { rank, stream, bytes } => self.print(host, rank, stream, bytes),
            IoReport::WantInput => self.head.input.on_read(None),
            IoReport::InputRead(length) => self.head.input.on_read(Some(length)),
            IoReport::Prompt(id, report) => {
                self.head.input.on_prompt(id, report, self.head.clock.now())
            }
            IoReport::Suspended => _ = self.suspending.as_mut().map(|it| it.pending.remove(&host)),
            IoReport::Note(text) => self.head.console.say(text),
            IoReport::AskClock(asked) => {
                self.agents.to(host).send(RunRequest::Clock { asked, head: os::unix_nanoseconds() })
            }
            IoReport::Trace { rank, events, lost } => {
                if let Some(trace) = &mut self.head.trace {
                    trace.add(rank, &self.supervisor.job().hosts[host].name, events, lost);
                }
            }
        }
    }

    fn on_report(&mut self, host: usize, report: RunReport) {
        if let RunReport::RankStatuses(asked, _) = report
            && let Some((query, _)) = &mut self.status_query
            && query.began <= asked
        {
            query.pending.remove(&host);
        }
        self.dispatch(Event::Report(host, report));
    }

    fn print(&mut self, host: usize, rank: u32, stream: OutputStream, bytes: Vec<u8>) {
        let batch = credit(self.owed.len()) / 4;
        let owed = &mut self.owed[host][stream as usize];
        *owed += credit_cost(&bytes);
        match &mut self.head.own_errors {
            Some(errors) if stream == OutputStream::Stderr => errors.hold(rank, &bytes),
            _ => self.head.console.output(rank, stream, bytes, self.head.input.is_prompting(rank)),
        }
        if *owed >= batch {
            let (agent, credit) = (self.agents.to(host).clone(), std::mem::take(owed));
            self.head.console.then(stream, move || agent.send(RunRequest::Credit(stream, credit)));
        }
        self.dispatch(Event::Output);
    }

    fn on_signal(&mut self, request: SignalAction) {
        match request {
            SignalAction::Stop(signal) => {
                self.head.interrupt.set(Some(signal));
                self.dispatch(Event::Interrupt(signal));
            }
            SignalAction::Forward(signal) => {
                self.agents.broadcast(RunRequest::Signal(signal as i32))
            }
            SignalAction::Suspend => {
                self.agents.broadcast(RunRequest::Suspend);
                self.suspending = Some(self.begin_query(TIME_TO_SUSPEND));
            }
            SignalAction::Resume => {
                self.suspending = None;
                self.agents.broadcast(RunRequest::Resume);
            }
        }
    }

    fn on_console_error(&mut self, error: ConsoleError) {
        if let Some(cause) = self.head.on_console_error(error) {
            self.dispatch(Event::CannotPrint(cause));
        }
    }

    fn dispatch(&mut self, event: Event) {
        // Ranks that are blocked by a slow reader or a debugger must not trip --silence-timeout.
        if matches!(event, Event::Tick)
            && (!self.head.console.blocked_for().is_zero() || self.head.input.holds_limits())
        {
            self.dispatch(Event::Output);
        }
        for action in self.supervisor.handle(self.head.clock.now(), event) {
            match action {
                Action::Send(host, message) => self.agents.to(host).send(message),
                Action::Broadcast(message) => self.agents.broadcast(message),
                Action::Multicast(hosts, message) => {
                    let frames = Frames::new([message]);
                    hosts.into_iter().for_each(|host| self.agents.to(host).send_frames(&frames));
                }
                Action::Report(finding) => {
                    self.head.console.say(report::finding(&finding, self.supervisor.job()))
                }
            }
        }
    }
}
