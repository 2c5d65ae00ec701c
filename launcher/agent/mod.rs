//! `rcx agent`: one per host. It starts, pins, captures and reaps that host's ranks.
//!
//! It is one loop that never blocks. It takes orders from the head, and decides only one thing by
//! itself: to stop its ranks when the head has gone.

mod capture;
mod channel;
pub mod checks;
mod descendants;
mod desk;
mod guardian;
mod host;
mod input;
mod inspect;
mod link;
mod mark;
pub mod pmi;
mod preload;
mod program;
mod ranks;
mod rendezvous;
mod spawn;
mod stack;
pub mod stage;
mod stillness;
mod teardown;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rcx_runtime::UniqueId;

use self::checks::Examiner;
use self::descendants::Reaped;
use self::host::Host;
use self::link::Link;
use self::ranks::Ranks;
use self::rendezvous::Meeting;
use self::stack::Stacks;
use self::teardown::Teardown;
use crate::base::error::{Error, Result};
use crate::protocol::{self, GREETING, Mark, ToAgent, ToHead};
use crate::remote;

use crate::base::system;

/// How often the ranks' pages are read.
const TICK: Duration = Duration::from_millis(250);
const TRACE_TICK: Duration = Duration::from_millis(40);
/// Until the head has said what the limit is.
const FIRST_SILENCE_LIMIT: Duration = Duration::from_secs(60);
const PROBE_LIMIT: Duration = Duration::from_secs(3);

pub fn main() -> Result<ExitCode> {
    let cannot_start = |error: io::Error| Error::launch(format!("the agent cannot start: {error}"));
    let mark = Mark::invent();
    let host = Host::new(mark)?;
    writeln!(io::stdout(), "{GREETING}").map_err(cannot_start)?;
    guardian::split(host.scratch()).map_err(cannot_start)?;
    mark.wear();
    let mut agent = Agent::new(host, mark).map_err(cannot_start)?;
    agent.link.send(&ToHead::Mark(mark));
    agent.run();
    Ok(ExitCode::SUCCESS)
}

struct Agent {
    host: Host,
    link: Link,
    signals: SignalFd,
    ranks: Ranks,
    stage: stage::Receiver,
    stacks: Stacks,
    examiner: Examiner,
    meeting: Option<Meeting>,
    teardown: Option<Teardown>,
    /// For stopping the ranks without being told how.
    grace: Duration,
    suspended: Option<Instant>,
    host_timeout: Option<Duration>,
    silence_limit: Option<Duration>,
    /// Counted in ticks, so that time for which this process was itself stopped is left out.
    silence: Duration,
    next_tick: Instant,
    next_beat: Instant,
}

impl Agent {
    fn new(host: Host, mark: Mark) -> io::Result<Self> {
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        Ok(Self {
            stage: stage::Receiver::new(host.cache()),
            host,
            link: Link::new()?,
            signals: SignalFd::with_flags(&SigSet::all(), flags)?,
            ranks: Ranks::new(mark)?,
            stacks: Stacks::default(),
            examiner: Examiner::default(),
            meeting: None,
            teardown: None,
            grace: Duration::ZERO,
            suspended: None,
            host_timeout: None,
            silence_limit: Some(FIRST_SILENCE_LIMIT),
            silence: Duration::ZERO,
            next_tick: Instant::now(),
            next_beat: Instant::now() + TICK,
        })
    }

    fn run(mut self) {
        let mut is_done = false;
        while !is_done || self.link.is_busy() {
            self.wait();
            self.link.read();
            while let Some(message) = self.link.message() {
                self.handle(message).unwrap_or_else(|error| self.fail(error));
            }
            self.take_signals();
            if self.next_tick <= Instant::now() {
                self.tick();
            }
            if self.link.is_closed() {
                self.carry_on_alone();
            }
            if self.suspended.is_none() {
                // One at a time, so that a long start still hears the head and serves the first.
                let spawned = self.ranks.spawn_next(&self.host, &mut self.link);
                spawned.unwrap_or_else(|error| self.fail(error));
            }
            self.ranks.pump(&mut self.link);
            self.examiner
                .answers()
                .into_iter()
                .for_each(|it| self.link.send(&ToHead::Health(it.into())));
            if !is_done && self.advance_teardown() {
                self.link.send(&ToHead::Done);
                is_done = true;
            }
            self.link.flush();
        }
    }

    fn wait(&self) {
        let mut wake = self.next_tick;
        if self.suspended.is_none() {
            wake =
                self.teardown.as_ref().and_then(Teardown::deadline).map_or(wake, |it| it.min(wake));
            if self.ranks.is_starting() {
                return;
            }
        }
        let mut interests = vec![PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)];
        interests.extend(self.link.interests().chain(self.ranks.interests()));
        interests.extend(self.examiner.interest());
        // An error is only an early wake-up.
        let _ = ppoll(
            &mut interests,
            Some(wake.saturating_duration_since(Instant::now()).into()),
            None,
        );
    }

    fn handle(&mut self, message: ToAgent) -> Result<()> {
        match message {
            ToAgent::Hello(hello) => {
                self.host_timeout = hello.host_timeout;
                self.silence_limit = hello.host_timeout.filter(|_| !hello.is_local);
                self.next_tick = Instant::now();
                self.ranks.grant_both(hello.credit);
                self.link.send(&ToHead::Ready(Box::new(self.host.prepare(hello)?)));
            }
            ToAgent::File { path, bytes } => match self.stage.receive(&path, &bytes) {
                Some(answer) => self.link.send(&ToHead::Stage(answer)),
                None => self.host.append(&path, &bytes)?,
            },
            ToAgent::Stage(message, host_timeout) => {
                self.host_timeout = host_timeout;
                self.link.send(&ToHead::Stage(self.stage.hear(message)));
            }
            ToAgent::Health(order, host_timeout) => {
                self.host_timeout = host_timeout;
                self.examiner.hear(*order)?;
            }
            ToAgent::Mpi(message) => self.ranks.mpi.hear(message),
            ToAgent::OpenRendezvous { network, master_port } => {
                let (meeting, answer) = Meeting::open(&network, master_port, self.host.name())?;
                self.meeting = Some(meeting);
                self.link.send(&answer);
            }
            ToAgent::Probe(id) => {
                let limit = self.host_timeout.map_or(PROBE_LIMIT, |it| PROBE_LIMIT.min(it / 2));
                let address = UniqueId::from_bytes(id.into_array()).probe(limit);
                self.link.send(&ToHead::Probed(address.map_err(|error| error.to_string())));
            }
            ToAgent::Start(start) if self.teardown.is_none() => {
                self.grace = start.grace;
                self.ranks.start(*start, &self.host)?;
            }
            ToAgent::Start(_) | ToAgent::Beat => {}
            ToAgent::Credit(stream, credit) => self.ranks.grant(stream, credit),
            ToAgent::Input(bytes) => self.ranks.input.push(bytes),
            ToAgent::Signal(number) => self.ranks.signal(number),
            ToAgent::Lost(ranks) => self.ranks.declare_lost(&ranks),
            ToAgent::Suspend => self.suspend(),
            ToAgent::Resume => self.resume(),
            ToAgent::Stop { grace, spared } => self.stop(grace, &spared),
            ToAgent::Survey(asked) => self.link.send(&ToHead::Survey(asked, self.ranks.survey())),
            ToAgent::Visit(mark) => self.link.send(&ToHead::Visited(mark.visit(self.host.cache()))),
            ToAgent::Recall(rank) => self.ranks.recall(rank),
            ToAgent::Stack(rank) => self.stacks.take(rank, self.ranks.caller(rank), &mut self.link),
        }
        Ok(())
    }

    fn fail(&mut self, error: Error) {
        self.link.send(&ToHead::Failed(error));
        if self.teardown.is_none() {
            self.stop(self.grace, &[]);
        }
    }

    fn take_signals(&mut self) {
        while let Ok(Some(received)) = self.signals.read_signal() {
            let name = self.host.name();
            let cause = match Signal::try_from(received.ssi_signo as i32) {
                Ok(Signal::SIGCHLD) => {
                    self.reap();
                    continue;
                }
                Ok(guardian::DEATH_SIGNAL) => {
                    format!("lost {name}: its agent's guardian was killed")
                }
                // Slurm has cancelled the job, or its time is up, and tells every process itself.
                Ok(Signal::SIGTERM) if remote::is_slurms(received.ssi_pid) => {
                    self.ranks.note_terminated();
                    self.link.send(&ToHead::Cancelled);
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

    /// Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match descendants::reap(libc::WNOHANG) {
                Reaped::Child(pid, status) => {
                    self.ranks.ended(pid, status, &mut self.link);
                    self.stacks.ended(pid, &mut self.link);
                }
                Reaped::StillRunning => return true,
                Reaped::NoChildren => return false,
            }
        }
    }

    fn tick(&mut self) {
        let (now, beat) = (Instant::now(), protocol::beat_interval(self.host_timeout));
        let tick = beat.min(if self.ranks.is_traced() { TRACE_TICK } else { TICK });
        self.next_tick = now + tick;
        if self.suspended.is_some() {
            return;
        }
        self.count_silence(tick, beat);
        self.stacks.enforce_limit();
        if let Some(limit) = system::exhausted_file_limit().filter(|_| self.teardown.is_none()) {
            // Ranks would wait for an answer that cannot come.
            self.fail(Error::launch(format!(
                "the agent on {} has too many open files: its limit is {limit}\n\
                 Raise the limit there (ulimit -Hn), or run fewer ranks.",
                self.host.name()
            )));
        }
        if !self.link.is_busy() {
            self.ranks.send_traces(&mut self.link);
        }
        self.host.keep_files();
        let pulse = self.ranks.sample();
        let is_news = pulse.mismatch.is_some() || !pulse.longest_wait.is_zero();
        if is_news || self.next_beat <= now {
            self.next_beat = now + beat - tick / 2;
            self.link.send(&ToHead::Beat(pulse));
        }
    }

    /// Leaves the head the time for a visit, since TCP may be slow to notice that a break is over.
    fn count_silence(&mut self, tick: Duration, beat: Duration) {
        let is_heard = self.link.take_heard() | self.ranks.desk.take_knock();
        self.silence = if is_heard { Duration::ZERO } else { self.silence + tick };
        let Some(limit) = self.silence_limit else { return };
        match self.silence.checked_sub(limit) {
            Some(over) if over < tick => self.link.send(&ToHead::Unheard),
            Some(over) if over > protocol::visit_limit(limit) + 3 * beat => self.link.close(),
            _ => {}
        }
    }

    fn suspend(&mut self) {
        self.suspended.get_or_insert_with(Instant::now);
        // The second pass catches what was forked during the first.
        (0..2).for_each(|_| descendants::signal_all(Signal::SIGSTOP));
        self.link.send(&ToHead::Suspended);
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
        self.ranks.terminate(spared);
        self.resume();
        self.teardown.get_or_insert_with(|| Teardown::new(grace)).shorten(grace);
    }

    /// The head has gone. Output is thrown away, so that no rank blocks on it.
    fn carry_on_alone(&mut self) {
        self.ranks.grant_both(u64::MAX);
        self.ranks.input.disconnect();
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
        let (ranks, link) = (&mut self.ranks, &mut self.link);
        self.teardown.as_mut().is_some_and(|it| it.advance(ranks, has_children, link))
            && ranks.drain(link)
    }
}
