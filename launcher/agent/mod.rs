//! `rcx agent`: the process on each host that spawns, pins, captures and reaps that host's ranks.
//! It talks to the head over stdin and stdout, and to its ranks over a Unix socket.
//!
//! It is one poll loop. The head makes all decisions but one: the agent stops its ranks by itself
//! when the head has gone or its lease has run out.

mod attempts;
mod blocked;
mod capture;
pub mod checks;
mod command;
mod conn;
mod cores;
mod descendants;
mod files;
mod freeze;
mod handover;
mod id;
mod input;
mod last_words;
mod leftovers;
mod link;
mod modules;
mod monitor;
mod pace;
mod pbs;
pub mod pmi;
mod profiler_plugin;
mod program;
mod progress;
mod prompts;
mod rank_env;
mod rank_network;
mod rank_socket;
mod ranks;
mod reaper;
mod relocation;
mod rendezvous;
mod results;
mod scripts;
mod slots;
mod spawn;
mod stack;
pub mod stage;
mod stage_records;
mod stdio;
mod symptoms;
mod teardown;
mod trace;
mod unanswered;
mod virtual_env;
mod workspace;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rcx_runtime::UniqueId;

use self::checks::CheckRunner;
use self::conn::HeadConn;
use self::descendants::Reaped;
use self::link::HeadState;
#[cfg(test)]
pub use self::pace::PaceMeter;
use self::ranks::Ranks;
use self::rendezvous::BootstrapRoot;
use self::stack::Stacks;
use self::teardown::Teardown;
use self::workspace::Workspace;
use crate::base::error::{Error, Result};
use crate::base::os;
use crate::protocol::{
    self, AgentId, ConnRequest, GREETING, Init, IoReport, LEASE_ENDED, RanksSummary, RunReport,
    RunRequest, SetupReply, SetupRequest, ToAgent, ToHead, frame,
};
use crate::remote;

/// How often the ranks' recorder pages are read while they change.
const TICK: Duration = Duration::from_millis(250);
const TRACE_TICK: Duration = Duration::from_millis(40);
const RENDEZVOUS_PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub fn main() -> Result<ExitCode> {
    let cannot_start = |error: io::Error| Error::launch(format!("the agent cannot start: {error}"));
    let agent_id = AgentId::generate();
    let workspace = Workspace::new(agent_id)?;
    writeln!(io::stdout(), "{GREETING}").map_err(cannot_start)?;
    // Unbuffered, since what follows the first frame may be for another process.
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned().map_err(cannot_start)?);
    let result = match frame::read(&mut input) {
        Ok(ToAgent::Conn(ConnRequest::Init(init))) => {
            drop(input);
            serve(workspace, agent_id, init)
        }
        Ok(ToAgent::Conn(ConnRequest::Resume(it))) => {
            handover::resume(it, workspace.cache(), input)
        }
        Ok(ToAgent::Conn(ConnRequest::Kill(other))) => handover::kill(other, workspace.cache()),
        Ok(ToAgent::Conn(ConnRequest::Command(request))) => command::serve(request, input),
        Ok(ToAgent::Conn(ConnRequest::Relay)) => remote::tree_relay(input),
        // The head has dropped this connection unused.
        _ => Ok(()),
    };
    result.map(|()| ExitCode::SUCCESS).map_err(cannot_start)
}

fn serve(mut workspace: Workspace, agent_id: AgentId, init: Init) -> io::Result<()> {
    workspace.set_name(init.name.clone());
    reaper::split(&workspace)?;
    agent_id.tag_processes();
    Agent::new(workspace, agent_id, &init)?.run();
    Ok(())
}

struct Agent {
    id: AgentId,
    workspace: Workspace,
    head: HeadConn,
    signals: SignalFd,
    ranks: Ranks,
    stage: stage::StageReceiver,
    files: files::FileServer,
    stacks: Stacks,
    checks: CheckRunner,
    bootstrap_root: Option<BootstrapRoot>,
    teardown: Option<Teardown>,
    /// The time from TERM to KILL if the agent has to stop the ranks without the head.
    grace: Duration,
    suspended: Option<Instant>,
    host_timeout: Option<Duration>,
    has_ranks: bool,
    may_restart: bool,
    /// The ranks have gone, and the head has been told so.
    is_done: bool,
    /// The job may be restarted, and the ranks' exits are not in the cache yet.
    must_store_exits: bool,
    last_tick: Instant,
    /// The last that the head was sent in this attempt.
    summary: Option<RanksSummary>,
}

impl Agent {
    fn new(workspace: Workspace, agent_id: AgentId, init: &Init) -> io::Result<Self> {
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        Ok(Self {
            id: agent_id,
            stage: stage::StageReceiver::new(workspace.cache()),
            files: files::FileServer::new(workspace.cache()),
            workspace,
            head: HeadConn::new(agent_id, init)?,
            signals: SignalFd::with_flags(&SigSet::all(), flags)?,
            ranks: Ranks::new(agent_id)?,
            stacks: Stacks::default(),
            checks: CheckRunner::default(),
            bootstrap_root: None,
            teardown: None,
            grace: Duration::ZERO,
            suspended: None,
            host_timeout: init.host_timeout,
            has_ranks: false,
            may_restart: false,
            is_done: false,
            must_store_exits: false,
            last_tick: Instant::now(),
            summary: None,
        })
    }

    fn run(mut self) {
        while !self.is_done || self.awaits_head() {
            self.wait();
            self.head.read();
            self.check_for_freeze();
            while let Some(message) = self.head.message() {
                self.handle(message).unwrap_or_else(|error| self.fail(error));
            }
            self.take_signals();
            if self.next_tick().0 <= Instant::now() {
                self.tick();
            }
            match self.head.state() {
                HeadState::Present => {}
                HeadState::Overdue => self.on_lease_end(),
                HeadState::Gone => self.on_head_lost(),
            }
            if self.suspended.is_none() {
                // Spawn only a few ranks per iteration, so that the head and the first ranks are
                // served meanwhile.
                let spawned = self.ranks.spawn_next(&self.workspace, &mut self.head);
                spawned.unwrap_or_else(|error| self.fail(error));
            }
            self.ranks.pump(&mut self.head);
            self.stacks.pump(&mut self.head);
            self.checks.results().into_iter().for_each(|result| self.head.send(result));
            if !self.is_done && self.advance_teardown() {
                self.end_attempt();
            }
            if self.must_store_exits && self.has_finished() {
                self.must_store_exits = false;
                results::store(self.id, self.workspace.cache(), self.ranks.exits());
            }
            self.head.flush();
        }
        if self.head.state() == HeadState::Overdue && self.has_finished() {
            let _ = self.head.link().remains().store(self.id, self.workspace.cache());
        } else {
            results::clear(self.id, self.workspace.cache());
        }
    }

    /// Whether the head may still fetch the last messages.
    fn awaits_head(&self) -> bool {
        match self.head.state() {
            HeadState::Present => true,
            HeadState::Overdue => self.has_finished() && self.head.link().is_connected(),
            HeadState::Gone => false,
        }
    }

    /// Whether this host's ranks have all exited by themselves.
    fn has_finished(&self) -> bool {
        let ranks = &self.ranks;
        self.has_ranks && !ranks.is_starting() && ranks.have_ended() && !ranks.any_was_terminated()
    }

    fn wait(&self) {
        let (_, next_tick) = self.next_tick();
        let mut wake = self.stacks.deadline().map_or(next_tick, |it| it.min(next_tick));
        if self.suspended.is_none() {
            wake =
                self.teardown.as_ref().and_then(Teardown::deadline).map_or(wake, |it| it.min(wake));
            if self.ranks.is_starting() {
                return;
            }
        }
        let link = self.head.link();
        if link.has_messages() {
            return;
        }
        let mut interests = vec![PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)];
        interests.extend(link.interests().chain(self.ranks.interests()));
        interests.extend(self.checks.interest());
        // An error such as EINTR only ends the wait early.
        let _ = ppoll(
            &mut interests,
            Some(wake.saturating_duration_since(Instant::now()).into()),
            None,
        );
    }

    fn handle(&mut self, message: ToAgent) -> Result<()> {
        match message {
            // The link handles these itself.
            ToAgent::Conn(_) => {}
            ToAgent::Setup(request) => self.on_setup(request)?,
            ToAgent::Run(request) => self.on_run(request),
            ToAgent::Check(request) => self.checks.handle(*request)?,
        }
        Ok(())
    }

    fn on_setup(&mut self, request: SetupRequest) -> Result<()> {
        match request {
            SetupRequest::Reset => self.reset()?,
            SetupRequest::Inherit(earlier) => self.workspace.inherit(earlier),
            SetupRequest::Settle(lost) => {
                let (cache, name) = (self.workspace.cache(), self.workspace.name());
                let exits = results::settle(lost, cache);
                let note =
                    exits.as_ref().and_then(|_| workspace::clear(&lost.directory(cache), name));
                self.head.send(SetupReply::Settled { exits, note });
            }
            SetupRequest::Stage(message) => {
                self.head.send(SetupReply::Stage(self.stage.handle(message)))
            }
            SetupRequest::Files(request) => {
                self.head.send(SetupReply::Files(self.files.handle(request)))
            }
            SetupRequest::File { path, bytes } => match self.stage.receive(&path, &bytes) {
                Some(reply) => self.head.send(SetupReply::Stage(reply)),
                None => self.workspace.append(&path, &bytes)?,
            },
            SetupRequest::Prepare(mut prepare) => {
                self.files.relocations.apply(&mut prepare, &self.workspace)?;
                self.ranks.grant_both(prepare.credit);
                self.head.send(SetupReply::Ready(Box::new(self.workspace.prepare(prepare)?)));
            }
            SetupRequest::OpenRendezvous { network, master_port } => {
                let (root, reply) =
                    BootstrapRoot::open(&network, master_port, self.workspace.name())?;
                self.bootstrap_root = Some(root);
                self.head.send(reply);
            }
            SetupRequest::ProbeRendezvous(id) => {
                let limit = RENDEZVOUS_PROBE_TIMEOUT;
                let limit = self.host_timeout.map_or(limit, |it| limit.min(it / 2));
                let address = UniqueId::from_bytes(id.into_array()).probe(limit);
                self.head.send(SetupReply::RendezvousProbed(address.map_err(|it| it.to_string())));
            }
            SetupRequest::MpiLayout(layout) => self.ranks.mpi.set_layout(layout),
            SetupRequest::Start(_) if self.teardown.is_some() => {}
            SetupRequest::Start(mut start) => {
                self.workspace.begin(&mut start);
                (self.grace, self.has_ranks) = (start.job.grace, true);
                self.may_restart = start.job.attempt < start.job.max_restarts;
                self.must_store_exits = self.may_restart;
                self.ranks.queue(*start, &self.workspace)?;
            }
        }
        Ok(())
    }

    fn on_run(&mut self, request: RunRequest) {
        match request {
            RunRequest::Credit(stream, credit) => self.ranks.grant(stream, credit),
            RunRequest::Input(bytes) => self.ranks.input.push(bytes),
            RunRequest::Prompt(id, request) => self.ranks.prompts.answer(id, request),
            RunRequest::HoldLimits(holds) => self.ranks.hold_limits(holds),
            RunRequest::Signal(number) => self.ranks.signal(number),
            RunRequest::Lost(ranks) => self.ranks.declare_lost(&ranks),
            RunRequest::Suspend => self.suspend(),
            RunRequest::Resume => self.resume(),
            RunRequest::Stop { grace, spared } => self.stop(grace, &spared),
            RunRequest::QueryRanks(asked) => {
                self.head.send(RunReport::RankStatuses(asked, self.ranks.statuses()))
            }
            RunRequest::QueryHistory(rank) => self.ranks.request_history(rank),
            RunRequest::Stacks(asked) => self.stacks.request(asked, self.ranks.targets()),
            RunRequest::Inspect(rank) => self.ranks.inspect(rank),
            RunRequest::Clock { asked, head } => self.ranks.set_clock(asked, head, &mut self.head),
            RunRequest::Fenced(fence) => self.ranks.mpi.fenced(fence),
        }
    }

    fn fail(&mut self, error: Error) {
        self.head.send(ToHead::Failed(error));
        if self.teardown.is_none() {
            self.stop(self.grace, &[]);
        }
    }

    fn take_signals(&mut self) {
        while let Ok(Some(received)) = self.signals.read_signal() {
            let name = self.workspace.name();
            let cause = match Signal::try_from(received.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) => {
                    self.reap();
                    continue;
                }
                Ok(reaper::DEATH_SIGNAL) => {
                    format!("lost {name}: its agent's guardian was killed")
                }
                // Slurm has cancelled the job or its time is up. It signals the ranks itself.
                Ok(Signal::SIGTERM) if remote::is_slurmstepd(received.ssi_pid) => {
                    self.ranks.note_terminated();
                    self.head.send(ToHead::Cancelled);
                    continue;
                }
                Ok(signal @ (Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP)) => {
                    format!("lost {name}: its agent received {signal}")
                }
                _ => continue,
            };
            self.fail(Error::launch(cause));
        }
    }

    /// Reaps every child that has exited. Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match descendants::reap(libc::WNOHANG) {
                Reaped::Child(pid, status) => self.ranks.ended(pid, status, &mut self.head),
                Reaped::StillRunning => return true,
                Reaped::NoChildren => return false,
            }
        }
    }

    /// The earliest and the latest time for the next tick. Its heartbeat counts as late only after two
    /// intervals.
    fn next_tick(&self) -> (Instant, Instant) {
        let interval = protocol::heartbeat_interval(self.host_timeout);
        let is_at_rest = self.summary.as_ref().is_some_and(|it| it.uses_library && !it.is_active);
        let (least, most) = match (self.ranks.is_traced(), self.ranks.have_pages() && !is_at_rest) {
            (true, _) => (interval.min(TRACE_TICK), interval.min(TRACE_TICK)),
            (false, true) => (interval.min(TICK), interval.min(TICK)),
            // The leeway lets the head's heartbeat bring the tick, so an idle agent wakes once for both.
            (false, false) => (interval * 3 / 4, interval * 9 / 8),
        };
        (self.last_tick + least, self.last_tick + most)
    }

    fn tick(&mut self) {
        self.last_tick = Instant::now();
        if self.suspended.is_some() || self.is_done {
            return;
        }
        if let Some(limit) = os::exhausted_file_limit().filter(|_| self.teardown.is_none()) {
            // The agent could not accept the ranks' connections, and they would wait for ever.
            self.fail(Error::launch(format!(
                "the agent on {} has too many open files: its limit is {limit}\n\
                 Raise the limit there (ulimit -Hn), or run fewer ranks.",
                self.workspace.name()
            )));
        }
        if !self.head.is_busy() {
            self.ranks.send_traces(&mut self.head);
            self.ranks.send_paces(&mut self.head);
        }
        self.workspace.keep_files();
        let summary = self.ranks.sample();
        // A mismatch is repeated, since it ends the job only if it lasts.
        let is_news = summary.mismatch.is_some() || self.summary.as_ref() != Some(&summary);
        if is_news && self.has_ranks && !self.head.is_busy() {
            self.summary = Some(summary.clone());
            self.head.send(RunReport::Summary(summary));
        }
    }

    fn suspend(&mut self) {
        self.suspended.get_or_insert_with(Instant::now);
        descendants::suspend_all();
        self.head.send(IoReport::Suspended);
    }

    fn resume(&mut self) {
        let Some(since) = self.suspended.take() else { return };
        descendants::signal_all(Signal::SIGCONT);
        self.ranks.discount(since.elapsed());
        if let Some(teardown) = &mut self.teardown {
            teardown.postpone(since.elapsed());
        }
    }

    fn stop(&mut self, grace: Duration, spared: &[u32]) {
        // A rank that has just exited must not count as stopped.
        self.reap();
        self.ranks.terminate(spared);
        self.resume();
        self.teardown.get_or_insert_with(|| Teardown::new(grace)).shorten(grace);
    }

    fn on_lease_end(&mut self) {
        // The head may yet get the message that this agent is idle, and must not count on it.
        let was_idle = self.is_done && std::mem::take(&mut self.may_restart);
        if was_idle || self.teardown.is_none() && !self.has_finished() {
            self.fail(Error::launch(format!(
                "lost {}: {LEASE_ENDED}, and ended its ranks\n\
                 Check the network and that this machine stays awake, or raise --host-timeout.",
                self.workspace.name()
            )));
        }
        self.on_head_lost();
    }

    /// Stops the ranks. Their output needs no credit from now on, so that none blocks on a full pipe.
    fn on_head_lost(&mut self) {
        self.ranks.grant_both(u64::MAX);
        self.resume();
        if self.teardown.is_none() {
            self.stop(self.grace, &[]);
        }
    }

    /// Returns whether every process has gone and all output has been sent.
    fn advance_teardown(&mut self) -> bool {
        if self.teardown.is_none() || self.suspended.is_some() {
            return false;
        }
        let has_children = self.reap();
        let (ranks, host, head) = (&mut self.ranks, self.workspace.name(), &mut self.head);
        self.teardown.as_mut().is_some_and(|it| it.advance(ranks, has_children, host, head))
            && ranks.drain(head)
    }
}
