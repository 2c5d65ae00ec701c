//! The agent's side of `rcx health`: carries out the head's `CheckRequest`s and returns
//! `CheckResult`s. Each request runs on a thread, so the agent's loop never blocks.

mod allreduce;
pub mod deadline;
mod gpu_test;
mod host;
mod inventory;
mod link_test;
mod pattern;
mod stress;
mod worker;

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use nix::poll::{PollFd, PollFlags};
use rcx_runtime::{ProbeListener, Rendezvous, UniqueId};

pub use self::worker::main as worker_main;
use crate::base::error::{Error, Result};
use crate::base::os;
use crate::protocol::IdBytes;
use crate::protocol::checks::{CheckConfig, CheckRequest, CheckResult};

/// The limit for work that takes a moment on a healthy host, however busy.
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

/// Opens nothing until the first request, since most agents never get one.
#[derive(Default)]
pub struct CheckRunner(Option<(Arc<RunnerState>, PipeReader)>);

/// What the requests' threads share.
struct RunnerState {
    config: OnceLock<CheckConfig>,
    listener: Mutex<Option<ProbeListener>>,
    rendezvous: Mutex<Option<Rendezvous>>,
    results: Mutex<Vec<CheckResult>>,
    /// Holds one byte while there are results, which wakes the agent's loop.
    wakeup: PipeWriter,
}

impl CheckRunner {
    pub fn handle(&mut self, request: CheckRequest) -> Result<()> {
        self.start(request).map_err(|error| {
            let reason = os::reason(&error);
            Error::launch(format!(
                "cannot start a check: {reason}\nRaise the limits on processes and open files there."
            ))
        })
    }

    fn start(&mut self, request: CheckRequest) -> io::Result<()> {
        let (state, _) = match &self.0 {
            Some(open) => open,
            None => self.0.insert(RunnerState::open()?),
        };
        let state = Arc::clone(state);
        thread::Builder::new().spawn(move || state.post(state.execute(request))).map(drop)
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        self.0.as_ref().map(|(_, wakeup)| PollFd::new(wakeup.as_fd(), PollFlags::POLLIN))
    }

    pub fn results(&mut self) -> Vec<CheckResult> {
        let Some((state, wakeup)) = &mut self.0 else { return Vec::new() };
        let mut results = lock(&state.results);
        if !results.is_empty() {
            let _ = wakeup.read(&mut [0]);
        }
        mem::take(&mut results)
    }
}

impl RunnerState {
    fn open() -> io::Result<(Arc<Self>, PipeReader)> {
        let (heard, wakeup) = io::pipe()?;
        let (config, listener, rendezvous, results) = Default::default();
        Ok((Arc::new(Self { config, listener, rendezvous, results, wakeup }), heard))
    }

    fn post(&self, result: CheckResult) {
        let mut results = lock(&self.results);
        if results.is_empty() {
            let _ = (&self.wakeup).write(&[0]);
        }
        results.push(result);
    }

    fn execute(self: &Arc<Self>, request: CheckRequest) -> CheckResult {
        let config = match &request {
            CheckRequest::Begin(config) => self.config.get_or_init(|| *config.clone()),
            _ => self.config.wait(),
        };
        match request {
            CheckRequest::Begin(config) => {
                let state = Arc::clone(self);
                in_time("reading its state", move || state.begin(&config))
            }
            CheckRequest::Clock => CheckResult::Clock(SystemTime::now()),
            CheckRequest::Stress => {
                let is_deep = config.is_deep;
                in_time("the compute test", move || CheckResult::Stressed(stress::run(is_deep)))
            }
            CheckRequest::ListGpus => CheckResult::Gpus(inventory::take(config)),
            CheckRequest::GpuTest { gpu, shown } => {
                CheckResult::GpuTested(gpu, gpu_test::run(config, shown))
            }
            CheckRequest::Contact(test) => {
                CheckResult::Contacted(test.peer, link_test::contact(&test))
            }
            CheckRequest::Time { test, window, enough } => {
                CheckResult::Timed(test.peer, link_test::time(&test, window, enough))
            }
            CheckRequest::OpenRendezvous => {
                // Close the listener first, since a narrow --ports may have no second port.
                lock(&self.listener).take();
                let opened = Rendezvous::open(&config.network).map_err(|it| it.to_string());
                CheckResult::Rendezvous(
                    opened.map(|it| id_bytes(lock(&self.rendezvous).insert(it).id())),
                )
            }
            CheckRequest::Reduce { id, rank, size, rail } => {
                lock(&self.listener).take();
                CheckResult::Reduced(allreduce::run(config, id, rank, size, rail))
            }
        }
    }

    fn begin(&self, config: &CheckConfig) -> CheckResult {
        let info = host::info(config);
        let opened =
            ProbeListener::open(&config.network, link_test::on_accept).map_err(|it| it.to_string());
        CheckResult::Begun(
            Box::new(info),
            opened.map(|it| id_bytes(lock(&self.listener).insert(it).id())),
        )
    }
}

fn in_time(what: &str, work: impl FnOnce() -> CheckResult + Send + 'static) -> CheckResult {
    deadline::start(work).wait(deadline::after(Some(CHECK_TIMEOUT))).unwrap_or_else(|| {
        CheckResult::Stuck(format!(
            "{what} did not finish\nLook in its kernel log (dmesg), or restart it."
        ))
    })
}

fn id_bytes(id: UniqueId) -> IdBytes {
    IdBytes::new(*id.as_bytes())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
