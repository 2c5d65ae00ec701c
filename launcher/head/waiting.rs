//! How the head waits while no rank runs: for set-up, for a restart, and for the last output. It
//! still answers signals and `rcx status` meanwhile.

use std::io::ErrorKind;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::Head;
use super::console::ConsoleError;
use crate::base::os;
use crate::base::signals::SignalAction;
use crate::registry::JobPhase;
use crate::supervise::Cause;

/// Once rcx has been told to stop, it abandons output that has been blocked for this long.
const READER_TIMEOUT: Duration = Duration::from_secs(3);

impl Head<'_> {
    /// Awaits `work` while no rank runs. A signal or `--timeout` ends the wait with its cause.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T, Cause> {
        let timeout = self.settings.policy.timeout;
        tokio::select! {
            result = work => Ok(result),
            () = self.clock.until(timeout) => Err(Cause::Timeout(timeout.unwrap_or_default(), None)),
            signal = self.next_stop(JobPhase::Starting) => {
                self.interrupt.set(Some(signal));
                Err(Cause::Interrupt(signal))
            }
        }
    }

    /// Returns the next signal that tells rcx to stop. Until then, `rcx status` gets `phase`.
    pub async fn next_stop(&self, phase: JobPhase) -> Signal {
        loop {
            tokio::select! {
                Some(request) = self.control.next() => {
                    request.answer(phase, self, None);
                }
                request = self.signals.next() => match request {
                    SignalAction::Stop(signal) => return signal,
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
        self.interrupt.get().is_some() && self.console.blocked_for() >= READER_TIMEOUT
    }

    /// When to check [`Self::abandons_output`] again.
    pub fn next_check(&self) -> Option<Duration> {
        self.interrupt.get().map(|_| self.clock.now() + READER_TIMEOUT / 10)
    }

    /// Waits until all queued output has been written. Returns the cause if some never will be.
    pub async fn flush(&mut self) -> Option<Cause> {
        let mut flushed = std::pin::pin!(self.console.flushed());
        while !self.abandons_output() {
            let next_check = self.next_check();
            tokio::select! {
                () = &mut flushed => return self.drain_console_errors(),
                () = self.clock.until(next_check) => {}
                signal = self.next_stop(JobPhase::Stopping) => self.interrupt.set(Some(signal)),
            }
        }
        self.interrupt.get().map(Cause::Interrupt)
    }

    fn drain_console_errors(&mut self) -> Option<Cause> {
        let mut cause = None;
        while let Ok(error) = self.console.errors.try_recv() {
            cause = self.on_console_error(error).map(Cause::CannotPrint).or(cause);
        }
        cause
    }
}
