//! What lasts through all attempts at a job: the console, the input, the signals and the clock.

use std::io::ErrorKind;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::Settings;
use super::console::{Console, ConsoleError};
use super::control::Control;
use super::input::Input;
use super::trace::Trace;
use crate::base::os;
use crate::base::signals::{Clock, SignalAction, Signals};
use crate::registry::JobPhase;
use crate::supervise::Cause;

/// Once rcx has been told to stop, a reader that takes nothing for this long is not waited for.
const READER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Session {
    pub console: Console,
    pub input: Input,
    pub signals: Signals,
    pub clock: Clock,
    pub control: Control,
    pub trace: Option<Trace>,
    /// Set once rcx has been told to stop.
    pub interrupt: Option<Signal>,
    timeout: Option<Duration>,
    has_warned_of_logs: bool,
}

impl Session {
    pub fn start(
        settings: &Settings,
        signals: Signals,
        control: Control,
        trace: Option<Trace>,
    ) -> Self {
        Self {
            signals,
            console: Console::new(settings.output.clone()),
            input: Input::new(settings.forwards_input),
            clock: Clock::start(),
            control,
            trace,
            interrupt: None,
            timeout: settings.policy.timeout,
            has_warned_of_logs: false,
        }
    }

    /// Does `work`, for which no rank is running, unless a signal or the time limit comes first.
    pub async fn unless_stopped<T>(
        &mut self,
        work: impl AsyncFnOnce(&Console) -> T,
    ) -> Result<T, Cause> {
        let mut work = std::pin::pin!(work(&self.console));
        loop {
            tokio::select! {
                result = &mut work => return Ok(result),
                Some(request) = self.control.next() => {
                    request.answer(JobPhase::Starting, self.clock.now(), None);
                }
                () = self.clock.until(self.timeout) => {
                    return Err(Cause::Timeout(self.timeout.unwrap_or_default(), None));
                }
                request = self.signals.next() => match request {
                    SignalAction::Stop(signal) => {
                        self.interrupt = Some(signal);
                        return Err(Cause::Interrupt(signal));
                    }
                    SignalAction::Suspend => self.clock.suspend(),
                    SignalAction::Forward(_) | SignalAction::Resume => {}
                }
            }
        }
    }

    /// Returns the content of a [`Cause::CannotPrint`], if the job cannot go on.
    pub fn on_console_error(&mut self, error: ConsoleError) -> Option<Option<String>> {
        match error {
            ConsoleError::Output(error) => {
                Some((error.kind() != ErrorKind::BrokenPipe).then(|| os::reason(&error)))
            }
            ConsoleError::Logs(warning) => {
                if !std::mem::replace(&mut self.has_warned_of_logs, true) {
                    self.console.warn(warning);
                }
                None
            }
        }
    }

    pub fn abandons_output(&self) -> bool {
        self.interrupt.is_some() && self.console.blocked_for() >= READER_TIMEOUT
    }

    /// When [`Self::abandons_output`] is next worth asking.
    pub fn next_check(&self) -> Option<Duration> {
        self.interrupt.map(|_| self.clock.now() + READER_TIMEOUT / 10)
    }

    /// Waits until all that has been printed is out. Returns why, if some never will be.
    pub async fn flush(&mut self) -> Option<Cause> {
        let mut flushed = std::pin::pin!(self.console.flushed());
        while !self.abandons_output() {
            let next_check = self.next_check();
            tokio::select! {
                () = &mut flushed => return self.drain_console_errors(),
                () = self.clock.until(next_check) => {}
                Some(request) = self.control.next() => {
                    request.answer(JobPhase::Stopping, self.clock.now(), None);
                }
                request = self.signals.next() => match request {
                    SignalAction::Stop(signal) => self.interrupt = Some(signal),
                    SignalAction::Suspend => self.clock.suspend(),
                    SignalAction::Forward(_) | SignalAction::Resume => {}
                }
            }
        }
        self.interrupt.map(Cause::Interrupt)
    }

    fn drain_console_errors(&mut self) -> Option<Cause> {
        let mut cause = None;
        while let Ok(error) = self.console.errors.try_recv() {
            cause = self.on_console_error(error).map(Cause::CannotPrint).or(cause);
        }
        cause
    }
}
