//! `--on-failure`: runs the user's command after a failed attempt, with that attempt's report. The
//! head waits for it before it restarts or exits, and answers signals and `rcx status` meanwhile.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::report::Record;
use super::{Head, REPORT};
use crate::base::os;
use crate::protocol::WaitStatus;
use crate::registry::JobPhase;
use crate::spec::Timeout;
use crate::supervise::{Cause, JobState};

/// A command that hangs must not keep an unattended job from restarting.
const LIMIT: Duration = Duration::from_secs(300);

impl Head<'_> {
    pub async fn on_failure(&mut self, cause: Option<&Cause>, job: &JobState) {
        // Whoever stopped the job, or closed its output, knows already.
        let cause =
            cause.filter(|it| !matches!(it, Cause::Interrupt(_) | Cause::CannotPrint(None)));
        let Some(command) = self.settings.on_failure.as_ref().filter(|_| cause.is_some()) else {
            return;
        };
        let record = Record::new(cause, job, self.attempt, self.clock.now());
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(command).env("RCX_JOB", self.name.to_string());
        shell.env("RCX_ATTEMPT", self.attempt.to_string());
        // The report comes first, since the command writes to the same stream.
        self.flush().await;
        let trouble = match self.run_with_report(shell, record).await {
            Ok(Some(status)) if status.success() => return,
            Ok(Some(status)) => WaitStatus::from(status).to_string(),
            Ok(None) => format!("did not end within {}, and was killed", Timeout(Some(LIMIT))),
            Err(error) => format!("could not be run: {}", os::reason(&error)),
        };
        self.console.warn(format!("the --on-failure command {trouble}"));
    }

    /// Returns `None` if the command ran out of time.
    async fn run_with_report(
        &self,
        mut shell: Command,
        record: Record,
    ) -> io::Result<Option<ExitStatus>> {
        // A copy of its own, since the log directory's may be missing or soon replaced.
        let directory = tempfile::Builder::new().prefix("rcx-failure-").tempdir()?;
        let report = directory.path().join(REPORT);
        record.write(&report)?;
        // rcx's standard output holds only what the ranks print.
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        shell.env("RCX_REPORT", report).stdin(Stdio::null()).stdout(stderr).process_group(0);
        let mut child = tokio::process::Command::from(shell).spawn()?;
        let group = Pid::from_raw(child.id().expect("it has not been awaited") as i32);
        let deadline = self.clock.now() + LIMIT;
        loop {
            tokio::select! {
                status = child.wait() => return status.map(Some),
                () = self.clock.until(Some(deadline)) => {
                    let _ = killpg(group, Signal::SIGKILL);
                    return Ok(None);
                }
                signal = self.next_stop(JobPhase::Stopping) => {
                    let is_repeated = self.interrupt.replace(Some(signal)).is_some();
                    let is_final = is_repeated || signal == Signal::SIGQUIT;
                    let _ = killpg(group, if is_final { Signal::SIGKILL } else { Signal::SIGTERM });
                }
            }
        }
    }
}
