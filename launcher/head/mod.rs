//! The head: the process that the user started. It connects to the agents through `remote`, starts
//! the ranks, runs the supervisor, restarts a failed job and reports how it ended.

mod console;
mod control;
mod dry_run;
mod event_loop;
mod fetch;
pub mod handover;
mod input;
mod log_dir;
mod metrics;
mod mixed_code;
mod on_failure;
mod own_errors;
mod payload;
mod rendezvous;
pub mod report;
mod restart;
mod scripts;
mod settings;
mod setup;
mod staging;
mod sync;
mod target;
pub mod topology;
mod trace;
mod virtual_env;
mod waiting;

use std::cell::{Cell, LazyCell};
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

pub use self::console::Console;
use self::control::Control;
pub use self::dry_run::dry_run;
use self::event_loop::EventLoop;
use self::input::{Input, Router};
use self::metrics::{Metrics, State};
use self::own_errors::OwnErrors;
use self::payload::Payload;
use self::report::Record;
pub use self::restart::Health;
use self::restart::Restarts;
pub use self::settings::{HostCheck, OutputOptions, Preflight, RankSet, Settings, Stdin};
use self::setup::SetupError;
pub use self::target::Target;
pub use self::topology::{topologies, users_algorithms};
use self::trace::Trace;
use crate::base::error::{Error, Result};
use crate::base::format;
use crate::base::signals::{Clock, Signals, unsuspended};
use crate::registry::Name;
use crate::registry::detach::{self, Background, Side};
use crate::remote::block_on;
use crate::spec::{Host, Job};
use crate::supervise::{Cause, HostFailure, JobState};

const REPORT: &str = "report.json";

/// Runs the job to its end, says why if it failed, and returns the exit code. An error means that
/// no rank was started.
pub fn launch(job: Job, settings: &Settings) -> Result<u8> {
    let payload = Payload::new(&job)?;
    supervise(job, payload, settings)
}

fn supervise(mut job: Job, payload: Payload, settings: &Settings) -> Result<u8> {
    let name = settings.name.clone().unwrap_or_else(|| Name::generate(&job.command(0)[0]));
    let socket = name.claim()?;
    let _log_dir_lock = settings.log_dir.as_deref().map(log_dir::claim).transpose()?;
    let metrics = settings.metrics.as_deref().map(Metrics::check).transpose()?;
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
            own_errors: OwnErrors::new(&job),
            job,
            settings,
            payload,
            name,
            attempt: 0,
            restarts: Restarts::default(),
            background: background.as_mut(),
            console,
            input,
            trace,
            metrics: metrics.map(Metrics::start).transpose()?,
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
    restarts: Restarts,
    /// Under `--detach`.
    background: Option<&'a mut Background>,

    console: Console,
    own_errors: Option<OwnErrors>,
    input: Router,
    trace: Option<Trace>,
    metrics: Option<Metrics>,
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
        self.close_idle_agents().await;
        let code = self.fetch(code).await;
        if let Some(warning) = self.trace.take().and_then(Trace::finish) {
            self.console.warn(warning);
        }
        if let Some(metrics) = self.metrics.take() {
            metrics.finish().await.inspect(|warning| self.console.warn(warning));
        }
        self.console.close();
        self.flush().await;
        self.control.announce_exit(code);
        code
    }

    async fn attempt(&mut self) -> (Option<Cause>, JobState) {
        self.update_metrics(State::Starting, &self.job_state([]));
        let mut agents = self.open_agents().await;
        let (cause, job_state) = match self.unless_stopped(self.start_ranks(&mut agents)).await {
            Ok(Ok(placement)) => {
                self.background.as_deref_mut().map(Background::started);
                self.trace.iter().for_each(Trace::begin);
                let job_state = self.job_state(placement.ranks.iter().map(|place| place.host));
                self.console.begin(job_state.size(), self.log_dir().as_deref());
                let (cause, mut job_state) =
                    EventLoop::new(self, &mut agents, job_state).run().await;
                self.console.end();
                if let Some(errors) = &mut self.own_errors {
                    self.console.print_message(errors.release(cause.as_ref(), &mut job_state));
                }
                (cause, job_state)
            }
            Ok(Err(SetupError { host: Some(host), error })) => {
                (Some(Cause::Host(host, HostFailure::Error(error))), self.job_state([]))
            }
            Ok(Err(SetupError { host: None, error })) => {
                (Some(Cause::Setup(error)), self.job_state([]))
            }
            Err(cause) => {
                let missing = agents.unreached();
                if missing.len() > 0 {
                    let verb = if missing.len() == 1 { "has" } else { "have" };
                    let hosts = format::some_of(missing.map(|it| self.job.hosts[it].to_string()));
                    self.console
                        .say(format!("no rank has started, since {hosts} {verb} not answered yet"));
                }
                (Some(cause), self.job_state([]))
            }
        };
        self.put_away_agents(agents, &job_state).await;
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
    fn report(&mut self, cause: Option<&Cause>, job_state: &JobState) -> u8 {
        let text = report::text(cause, job_state);
        if !text.is_empty() {
            self.console.say(text);
        }
        let record =
            LazyCell::new(|| Record::new(cause, job_state, self.attempt, self.clock.now()));
        if let Some(directory) = &self.settings.log_dir {
            self.record(&record, directory);
        }
        if let Some(background) = &self.background {
            // On a full disk, `rcx status` gives only the exit code.
            let _ = record.write(&background.directory.join(crate::registry::detach::REPORT));
        }
        let code = cause.map_or(0, |cause| cause.code(job_state));
        self.update_metrics(State::Ended(code), job_state);
        code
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
}
