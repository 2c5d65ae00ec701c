//! The head: the process that the user started. It connects to the agents through `remote`, starts
//! the ranks, runs the supervisor, restarts a failed job and reports how it ended.

mod console;
mod control;
mod dry_run;
mod event_loop;
mod input;
mod log_dir;
mod lost_hosts;
mod payload;
mod rendezvous;
pub mod report;
mod settings;
mod setup;
mod staging;
mod target;
pub mod topology;
mod trace;
mod virtual_env;
mod waiting;

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::time::Instant;

pub use self::console::Console;
use self::control::Control;
pub use self::dry_run::dry_run;
use self::event_loop::EventLoop;
use self::input::{Input, Router};
use self::lost_hosts::{Unsettled, Verdict};
use self::payload::Payload;
use self::report::Record;
pub use self::settings::{OutputOptions, Preflight, RankSet, Settings, Stdin};
use self::setup::SetupError;
pub use self::target::Target;
pub use self::topology::{topologies, users_algorithms};
use self::trace::Trace;
use crate::base::error::{Error, Result};
use crate::base::signals::{Clock, Signals, unsuspended};
use crate::protocol::{AgentId, SetupRequest};
use crate::registry::Name;
use crate::registry::detach::{self, Background, Side};
use crate::remote::block_on;
use crate::remote::pool::AgentPool;
use crate::spec::{Host, Job, Timeout};
use crate::supervise::{Cause, HostFailure, JobState};

const REPORT: &str = "report.json";
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// How long after the grace a cut-off host's ranks are taken to be dead.
const TIME_TO_KILL: Duration = Duration::from_secs(1);

/// Runs the job to its end, says why if it failed, and returns the exit code. An error means that
/// no rank was started.
pub fn launch(mut job: Job, settings: &Settings) -> Result<u8> {
    let payload = Payload::new(&job)?;
    let name = settings.name.clone().unwrap_or_else(|| Name::generate(&job.command(0)[0]));
    let socket = name.claim()?;
    let _log_dir_lock = settings.log_dir.as_deref().map(log_dir::claim).transpose()?;
    let trace = settings.trace.as_deref().map(Trace::create).transpose()?;
    let mut background = match settings.detaches.then(|| detach::split(&name)).transpose()? {
        Some(Side::Foreground(code)) => return Ok(code),
        Some(Side::Background(background)) => Some(background),
        None => None,
    };
    // Preflight starts threads, so it must come after the fork of --detach.
    if let Some(Err(error)) =
        settings.preflight.as_ref().map(|check| unsuspended(|| check(&mut job)))
    {
        background.inspect(|it| it.ended(error.code()));
        return Err(error);
    }
    let code = block_on(async {
        let signals = Signals::listen()
            .map_err(|error| Error::launch(format!("cannot handle signals: {error}")))?;
        let input = Router::new(Input::new(settings), name.clone(), settings.policy.stall_timeout);
        let detached = background.as_ref().map(|it| it.directory.as_path());
        let console = Console::new(settings.output.clone(), detached);
        let control = Control::serve(name.clone(), &socket, signals.injector(), input.clients())
            .map_err(|error| Error::launch(format!("cannot serve the job's socket: {error}")))?;
        let trace = settings.trace.clone().zip(trace).map(|(path, file)| Trace::start(path, file));
        let trace = trace.transpose()?;
        let head = Head {
            job,
            settings,
            payload,
            name,
            attempt: 0,
            old_ranks_stop: None,
            earlier_agents: Vec::new(),
            cut_off: Vec::new(),
            background: background.as_mut(),
            console,
            input,
            trace,
            has_warned_of_logs: false,
            signals,
            control,
            clock: Clock::start(),
            interrupt: Cell::new(None),
        };
        Ok(head.run().await)
    })?;
    background.inspect(|it| it.ended(code));
    Ok(code)
}

/// All that lasts from the first attempt at a job to the last. What lasts for one attempt is in
/// [`EventLoop`].
struct Head<'a> {
    job: Job,
    settings: &'a Settings,
    payload: Payload,
    name: Name,
    /// Counts from 0.
    attempt: u32,
    /// When every host that the last attempt lost will have stopped its ranks, and the host that
    /// takes longest.
    old_ranks_stop: Option<(Instant, String)>,
    /// The agents of earlier attempts, each with the index of its host.
    earlier_agents: Vec<(usize, AgentId)>,
    /// Those of the last attempt that had ranks, were lost, and may have lived on.
    cut_off: Vec<(usize, AgentId)>,
    /// Under `--detach`.
    background: Option<&'a mut Background>,

    console: Console,
    input: Router,
    trace: Option<Trace>,
    has_warned_of_logs: bool,

    signals: Signals,
    control: Control,
    clock: Clock,
    /// The signal that told rcx to stop, once one has.
    interrupt: Cell<Option<Signal>>,
}

impl Head<'_> {
    async fn run(mut self) -> u8 {
        let code = self.run_attempts().await;
        if let Some(warning) = self.trace.take().and_then(Trace::finish) {
            self.console.warn(warning);
        }
        self.console.close();
        self.flush().await;
        self.control.announce_exit(code);
        code
    }

    async fn run_attempts(&mut self) -> u8 {
        let (mut cause, mut job_state) = self.attempt().await;
        let mut unsettled: Option<Unsettled> = None;
        loop {
            let code = self.report(cause.as_ref(), &job_state);
            let may_restart =
                self.attempt < self.settings.restarts && self.interrupt.get().is_none();
            let failure =
                cause.filter(|it| may_restart && it.is_retryable() && self.rewind_input());
            let Some(failure) = failure else { return code };
            if let Some(host) = job_state.hosts.iter().find(|it| it.has_survivor) {
                self.console.say(format!(
                    "the job is not restarted, since a process of it still runs on {} as another user\n\
                     End that process before you start the job again.",
                    host.name
                ));
                return code;
            }
            unsettled = unsettled.or_else(|| self.unsettled(&failure, &job_state));
            let verdict = match (self.prepare_restart(&failure, &job_state).await, &mut unsettled) {
                (Ok(()), Some(unsettled)) => self.unless_stopped(self.settle(unsettled)).await,
                (waited, _) => waited.map(|()| Verdict::Restart),
            };
            (cause, job_state) = match verdict {
                Ok(Verdict::Restart) => {
                    unsettled = None;
                    self.attempt().await
                }
                Ok(Verdict::Succeeded(attempt, job_state)) => {
                    self.console.say("the job is not restarted, since all its ranks had succeeded");
                    self.attempt = attempt;
                    (None, job_state)
                }
                Ok(Verdict::MayOverlap(host)) => {
                    self.console.say(format!(
                        "the job is not restarted, since its ranks may still run on {host}\n\
                         With --host-timeout off they do not end by themselves. See that they have \
                         gone before you start it again."
                    ));
                    return code;
                }
                Ok(Verdict::Unreachable(cause)) | Err(cause) => (Some(cause), self.job_state([])),
            };
        }
    }

    async fn attempt(&mut self) -> (Option<Cause>, JobState) {
        let mut agents = AgentPool::open(&self.job.hosts, &self.job.remote);
        for &(host, agent) in self.earlier_agents.iter().rev() {
            agents.to(host).send(SetupRequest::Inherit(agent));
        }
        let (cause, job_state) = match self.unless_stopped(self.start_ranks(&mut agents)).await {
            Ok(Ok(placement)) => {
                self.background.as_deref_mut().map(Background::started);
                self.trace.iter().for_each(Trace::begin);
                let job_state = self.job_state(placement.ranks.iter().map(|place| place.host));
                self.console.begin(job_state.size(), self.log_dir().as_deref());
                let outcome = EventLoop::new(self, &mut agents, job_state).run().await;
                self.console.end();
                outcome
            }
            Ok(Err(SetupError { host: Some(host), error })) => {
                (Some(Cause::Host(host, HostFailure::Error(error))), self.job_state([]))
            }
            Ok(Err(SetupError { host: None, error })) => {
                (Some(Cause::Setup(error)), self.job_state([]))
            }
            Err(cause) => {
                if let Some(host) = agents.first_unreached().map(|host| &self.job.hosts[host]) {
                    self.console
                        .say(format!("no rank has started, since {host} has not answered yet"));
                }
                (Some(cause), self.job_state([]))
            }
        };
        let hosts = job_state.ranks.iter().map(|rank| rank.host);
        let leases = hosts.filter_map(|host| Some((agents.lease_end(host)?, host)));
        let last = leases.max().filter(|_| self.has_leases());
        self.old_ranks_stop = last.map(|(end, host)| (end, self.job.hosts[host].to_string()));
        let is_cut_off = |&(host, _): &(usize, AgentId)| {
            agents.lease_end(host).is_some() && job_state.ranks_on(host).next().is_some()
        };
        self.cut_off = agents.ids.iter().copied().filter(is_cut_off).collect();
        self.earlier_agents.append(&mut agents.ids);
        agents.finish().await;
        // Flush both streams first, so that the report comes last even if they are merged further
        // on.
        let unprinted = self.flush().await;
        (cause.or(unprinted), job_state)
    }

    fn job_state(&self, host_of_rank: impl IntoIterator<Item = usize>) -> JobState {
        JobState::new(self.job.hosts.iter().map(Host::to_string).collect(), host_of_rank)
    }

    fn log_dir(&self) -> Option<PathBuf> {
        let directory = self.settings.log_dir.as_ref()?;
        Some(match self.attempt {
            0 => directory.clone(),
            attempt => directory.join(format!("attempt-{attempt}")),
        })
    }

    /// Prints and records how an attempt ended, and returns the exit code.
    fn report(&self, cause: Option<&Cause>, job_state: &JobState) -> u8 {
        let text = report::text(cause, job_state);
        if !text.is_empty() {
            self.console.say(text);
        }
        let record = || Record::new(cause, job_state, self.attempt, self.clock.now());
        if let Some(directory) = &self.settings.log_dir {
            self.record(&record(), directory);
        }
        if let Some(background) = &self.background {
            // On a full disk, `rcx status` gives only the exit code.
            let _ = record().write(&background.directory.join(crate::registry::detach::REPORT));
        }
        cause.map_or(0, |cause| cause.code(job_state))
    }

    /// Writes `report.json`. With `--restarts`, each attempt's report is also kept under its
    /// number.
    fn record(&self, record: &Record, directory: &Path) {
        let numbered =
            (self.settings.restarts > 0).then(|| format!("report-{}.json", self.attempt));
        for name in numbered.into_iter().chain([REPORT.into()]) {
            let file = log_dir::report_path(directory, name.clone());
            if !file.ends_with(&name) {
                let file = file.display();
                self.console.say(format!("the report is in {file}, since {name} is not rcx's"));
            }
            if let Err(error) = record.write(&file) {
                let file = file.display();
                return self.console.warn(format!("cannot write {file}: {error}"));
            }
        }
    }

    /// Returns whether another attempt would get all of its input.
    fn rewind_input(&mut self) -> bool {
        let say = |why: &String| {
            self.console.say(format!(
                "the job is not restarted, since a rank could not get its input again: {why}\n\
                 Give it a file in place of the pipe."
            ));
        };
        let arguments = self.job.programs.iter().flat_map(|it| &it.command);
        let named = input::inherited_pipe(arguments).map(|it| format!("{it} is a pipe"));
        named.map_or_else(|| self.input.stdin.rewind(), Err).inspect_err(say).is_ok()
    }

    async fn prepare_restart(
        &mut self,
        cause: &Cause,
        job_state: &JobState,
    ) -> std::result::Result<(), Cause> {
        // A spare may have other slots, but a restart must have the same number of ranks.
        self.job.ranks = self.job.ranks.or(Some(job_state.size()).filter(|&size| size > 0));
        let lost = (0..job_state.hosts.len()).filter(|&host| {
            job_state.hosts[host].error.is_some()
                || matches!(cause, Cause::Host(blamed, _) if *blamed == host)
        });
        lost.for_each(|host| self.replace(host));
        let pause = (FIRST_BACK_OFF * (1 << self.attempt.min(16))).min(LONGEST_BACK_OFF);
        // Two attempts must never run at once, since they write to the same files.
        let grace = self.settings.policy.grace_after_failure + TIME_TO_KILL;
        let old_ranks = self.old_ranks_stop.take().map(|(end, host)| {
            let left = (end + grace).saturating_duration_since(Instant::now());
            let reason = format!(", when the ranks on {host} will have been ended");
            (Duration::from_secs(left.as_secs_f64().ceil() as u64), reason)
        });
        let (pause, reason) =
            old_ranks.filter(|&(left, _)| left > pause).unwrap_or((pause, String::new()));
        self.attempt += 1;
        let (attempt, restarts, shown) =
            (self.attempt, self.settings.restarts, Timeout(Some(pause)));
        self.console.say(format!("restart {attempt} of {restarts} in {shown}{reason}"));
        self.unless_stopped(tokio::time::sleep(pause)).await
    }

    /// Replaces a host with a spare. If there is none, the host is tried again.
    fn replace(&mut self, host: usize) {
        let mut spares = self.job.spares.iter().enumerate();
        let found =
            spares.find_map(|(index, it)| Some((index, self.job.replacement_for(it, host)?)));
        if let Some((index, spare)) = found {
            self.job.spares.remove(index);
            let lost = &mut self.job.hosts[host];
            self.console.say(format!("{spare} takes the place of {lost}"));
            *lost = spare;
        }
    }
}
