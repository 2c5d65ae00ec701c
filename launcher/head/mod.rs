//! The process that the user started. It reaches the hosts, runs the job and says how it ended.

mod console;
mod control;
mod dry_run;
mod event_loop;
mod input;
mod payload;
pub mod report;
mod session;
mod settings;
mod setup;
mod staging;
mod target;
pub mod topology;
mod trace;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::control::Control;
pub use self::dry_run::dry_run;
use self::event_loop::EventLoop;
use self::payload::Payload;
use self::report::Record;
pub use self::report::format::time;
use self::session::Session;
pub use self::settings::{OutputOptions, Preflight, RankSet, Settings};
use self::setup::{Setup, SetupError};
pub use self::target::Target;
pub use self::topology::{topologies, users_algorithms};
use self::trace::Trace;
use crate::base::error::{Error, Result};
use crate::base::signals::Signals;
use crate::registry::Name;
use crate::registry::detach::{self, Background, Side};
use crate::remote::block_on;
use crate::remote::pool::AgentPool;
use crate::spec::{Host, Job, Timeout};
use crate::supervise::{Cause, HostFailure, JobState, Supervisor};

const REPORT: &str = "report.json";
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);

/// Runs the job to its end, says why if it failed, and returns the exit code. An error means that
/// no rank was started.
pub fn launch(mut job: Job, settings: &Settings) -> Result<u8> {
    let payload = Payload::new(&job)?;
    let name = settings.name.clone().unwrap_or_else(|| Name::generate(&job.command(0)[0]));
    let socket = name.claim()?;
    if let Some(directory) = &settings.log_dir {
        fs::create_dir_all(directory).map_err(|error| {
            Error::usage(format!("cannot create {} for --log-dir: {error}", directory.display()))
        })?;
        // If this process is killed, an earlier job's success must not pass for this one's.
        let _ = fs::remove_file(directory.join(REPORT));
    }
    let trace = settings.trace.as_deref().map(Trace::create).transpose()?;
    let mut background = match settings.detaches.then(|| detach::split(&name)).transpose()? {
        Some(Side::Foreground(code)) => return Ok(code),
        Some(Side::Background(background)) => Some(background),
        None => None,
    };
    // After the fork, which must find no other thread.
    if let Some(Err(error)) = settings.preflight.as_ref().map(|check| check(&mut job)) {
        background.inspect(|it| it.ended(error.code()));
        return Err(error);
    }
    let code = block_on(async {
        let signals = Signals::listen()
            .map_err(|error| Error::launch(format!("cannot handle signals: {error}")))?;
        let control = Control::serve(name.clone(), &socket, signals.injector())
            .map_err(|error| Error::launch(format!("cannot serve the job's socket: {error}")))?;
        let trace = settings.trace.clone().zip(trace).map(|(path, file)| Trace::start(path, file));
        let session = Session::start(settings, signals, control, trace);
        let (name, background) = (name.to_string(), background.as_mut());
        Ok(Launch { job, settings, payload, session, name, background, attempt: 0 }.run().await)
    })?;
    background.inspect(|it| it.ended(code));
    Ok(code)
}

struct Launch<'a> {
    job: Job,
    settings: &'a Settings,
    payload: Payload,
    session: Session,
    name: String,
    background: Option<&'a mut Background>,
    attempt: u32,
}

impl Launch<'_> {
    async fn run(mut self) -> u8 {
        loop {
            let (cause, job_state) = self.attempt().await;
            let mut code = self.report(cause.as_ref(), &job_state);
            let may_restart =
                self.attempt < self.settings.restarts && self.session.interrupt.is_none();
            if let Some(cause) = cause.filter(|cause| may_restart && cause.is_retryable()) {
                let Err(cause) = self.prepare_restart(&cause, &job_state).await else { continue };
                code = self.report(Some(&cause), &self.job_state([]));
            }
            if let Some(warning) = self.session.trace.take().and_then(Trace::finish) {
                self.session.console.warn(warning);
            }
            self.session.flush().await;
            return code;
        }
    }

    async fn attempt(&mut self) -> (Option<Cause>, JobState) {
        let mut agents = AgentPool::open(&self.job.hosts, &self.job.remote);
        let (job, settings, payload) = (&self.job, self.settings, &self.payload);
        let (name, attempt) = (self.name.as_str(), self.attempt);
        let setup = async |console: &_| {
            Setup { job, settings, payload, console, name, attempt }.run(&mut agents).await
        };
        let (cause, job_state) = match self.session.unless_stopped(setup).await {
            Ok(Ok(placement)) => {
                self.background.as_deref_mut().map(Background::started);
                let job_state = self.job_state(placement.ranks.iter().map(|place| place.host));
                self.session.console.begin(job_state.size(), self.log_dir().as_deref());
                let mut supervisor =
                    Supervisor::new(settings.policy.clone(), job_state, self.session.clock.now());
                EventLoop::new(&mut self.session, &mut agents, &mut supervisor).run().await;
                self.session.console.end();
                supervisor.finish()
            }
            Ok(Err(SetupError { host: Some(host), error })) => {
                (Some(Cause::Host(host, HostFailure::Error(error))), self.job_state([]))
            }
            Ok(Err(SetupError { host: None, error })) => {
                (Some(Cause::Setup(error)), self.job_state([]))
            }
            Err(cause) => {
                if let Some(host) = agents.first_unreached().map(|host| &job.hosts[host]) {
                    self.session
                        .console
                        .say(format!("no rank has started, since {host} has not answered yet"));
                }
                (Some(cause), self.job_state([]))
            }
        };
        agents.finish().await;
        // The report must come last, also where stdout and stderr meet again further on.
        let unprinted = self.session.flush().await;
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

    /// Returns the exit code.
    fn report(&self, cause: Option<&Cause>, job_state: &JobState) -> u8 {
        let text = report::text(cause, job_state);
        if !text.is_empty() {
            self.session.console.say(text);
        }
        if let Some(directory) = &self.settings.log_dir {
            let record = Record::new(cause, job_state, self.attempt, self.session.clock.now());
            self.record(&record, directory);
        }
        cause.map_or(0, |cause| cause.code(job_state))
    }

    /// `report.json` is always the latest attempt's. One of several is also kept under its number.
    fn record(&self, record: &Record, directory: &Path) {
        let numbered =
            (self.settings.restarts > 0).then(|| format!("report-{}.json", self.attempt));
        for name in numbered.into_iter().chain([REPORT.into()]) {
            let file = directory.join(name);
            if let Err(error) = record.write(&file) {
                let file = file.display();
                return self.session.console.warn(format!("cannot write {file}: {error}"));
            }
        }
    }

    async fn prepare_restart(
        &mut self,
        cause: &Cause,
        job_state: &JobState,
    ) -> std::result::Result<(), Cause> {
        // A spare may have other slots, but the program was promised this many ranks.
        self.job.ranks = self.job.ranks.or(Some(job_state.size()).filter(|&size| size > 0));
        let lost = (0..job_state.hosts.len()).filter(|&host| {
            job_state.hosts[host].error.is_some()
                || matches!(cause, Cause::Host(blamed, _) if *blamed == host)
        });
        lost.for_each(|host| self.replace(host));
        let pause = (FIRST_BACK_OFF * (1 << self.attempt.min(16))).min(LONGEST_BACK_OFF);
        self.attempt += 1;
        let (attempt, restarts) = (self.attempt, self.settings.restarts);
        self.session
            .console
            .say(format!("restart {attempt} of {restarts} in {}", Timeout(Some(pause))));
        self.session.unless_stopped(async |_| tokio::time::sleep(pause).await).await
    }

    /// Without a spare, the host is tried again.
    fn replace(&mut self, host: usize) {
        let mut spares = self.job.spares.iter().enumerate();
        let found = spares.find_map(|(index, it)| Some((index, self.job.stand_in(it, host)?)));
        if let Some((index, spare)) = found {
            self.job.spares.remove(index);
            let lost = &mut self.job.hosts[host];
            self.session.console.say(format!("{spare} takes the place of {lost}"));
            *lost = spare;
        }
    }
}
