//! Decides what becomes of a running job. The head's event loop feeds it events and carries out the
//! actions that it returns. It has no I/O and no clock, so tests can simulate any job at any size.
//!
//! Times count from the launch, less the time for which the job was suspended.

mod blame;
mod call_history;
mod deadlock;
mod detector;
mod fence;
mod finding;
mod hang;
mod pace;
mod stack_query;
mod stacks;
mod stall;
mod state;
mod straggler;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::Signal;

pub use self::blame::{Cause, Mismatch};
pub use self::call_history::{CallMismatch, mismatch};
pub use self::detector::CHECKPOINT_FACTOR;
use self::detector::{Detection, StallDetector};
use self::fence::{FenceAction, FenceCoordinator};
pub use self::fence::{MpiFailure, MpiFailureKind};
pub use self::finding::Finding;
use self::pace::PaceTracker;
pub use self::pace::{RankPace, Straggler};
use self::stack_query::StackQuery;
pub use self::stacks::{DeadLink, StackGroup, Stacks};
pub use self::stall::{Reason, Stall, Wait};
pub use self::state::{HostFailure, HostState, JobState, RankState};
pub use self::types::{Action, Event, Policy};
use crate::base::error::Error;
use crate::protocol::{Exit, RunReport, RunRequest, WaitStatus};
use crate::spec::Timeout;

/// Ranks that fail together are given this long to show which failed first.
const SETTLE: Duration = Duration::from_millis(100);
/// A rank that its peers blame may be exiting already. It is spared TERM for this long, which would
/// hide its own exit code.
const TIME_TO_DIE: Duration = Duration::from_secs(2);
/// After a stop signal or `--timeout`, a host that has not confirmed its teardown this long after
/// the grace is left to clean up by itself. Otherwise the head waits for the host timeout, since
/// the output is still wanted.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
/// A teardown that takes longer than this is announced.
const QUICK_STOP: Duration = Duration::from_secs(1);
/// If ranks fail only because they lost a peer, that peer gets this long to fail by itself, and so
/// to show its own error and exit code.
const TIME_TO_FAIL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Timeout,
    Silence,
    /// Simultaneous failures have had time to arrive.
    Stop,
    StopSpared,
    Announce,
    WarnAgain,
    GiveUp,
    Hang,
    /// The wait for stacks may be over.
    Stacks,
}

#[derive(Debug, PartialEq)]
enum Phase {
    Running,
    /// The job will be stopped at [`Timer::Stop`], or once its stacks have been read.
    Failing,
    Stopping,
}

pub struct Supervisor {
    policy: Policy,
    job: JobState,
    detector: StallDetector,
    fences: FenceCoordinator,
    pace: PaceTracker,
    phase: Phase,
    /// Why the job ends, unless a rank failed: that cause is worked out from the exits at the end.
    cause: Option<Cause>,
    stacks: StackQuery,
    timers: BTreeSet<(Duration, Timer)>,
    /// rcx was told to stop, or its time is up.
    is_urgent: bool,
    has_warned_of_silence: bool,
    last_output: Duration,
    now: Duration,
    actions: Vec<Action>,
}

impl Supervisor {
    pub fn new(policy: Policy, job: JobState, now: Duration) -> Self {
        let timeout = policy.timeout.map(|limit| (limit, Timer::Timeout));
        let silence = policy.silence_timeout.map(|limit| (now + limit, Timer::Silence));
        let stacks = StackQuery::new(&policy, &job);
        Self {
            detector: StallDetector::new(&policy, now),
            fences: FenceCoordinator::new(job.ranks.iter().map(|rank| rank.host).collect()),
            pace: PaceTracker::new(&policy),
            timers: timeout.into_iter().chain(silence).chain(stacks.first_check(now)).collect(),
            policy,
            job,
            phase: Phase::Running,
            cause: None,
            stacks,
            is_urgent: false,
            has_warned_of_silence: false,
            last_output: now,
            now,
            actions: Vec::new(),
        }
    }

    pub fn job(&self) -> &JobState {
        &self.job
    }

    pub fn deadline(&self) -> Option<Duration> {
        let detector = self.detector.deadline().filter(|_| self.phase == Phase::Running);
        self.timers.first().map(|&(at, _)| at).into_iter().chain(detector).min()
    }

    pub fn is_stopping(&self) -> bool {
        self.phase != Phase::Running
    }

    /// Whether every host has sent all its output, or is lost.
    pub fn is_over(&self) -> bool {
        self.job.count(HostState::Active) + self.job.count(HostState::CleanupDone) == 0
    }

    /// What ended the job, or `None` if it succeeded.
    pub fn finish(mut self) -> (Option<Cause>, JobState) {
        if let Some(Cause::Timeout(_, stall) | Cause::Silence(_, stall)) = &mut self.cause {
            *stall = Stall::find(&self.job, QUICK_STOP / 2);
        }
        self.job.last_stall = self.detector.last_stall;
        // The head may learn of the exits late, as after it was frozen.
        let has_succeeded = self.job.failures.is_empty()
            && (0..self.job.size()).all(|rank| self.job.has_finished(rank));
        self.cause.take_if(|cause| {
            has_succeeded
                && matches!(cause, Cause::Timeout(..) | Cause::Silence(..) | Cause::Host(..))
        });
        // MPI aborts the ranks that lose a peer, and that may be reported before the peer's death.
        self.cause.take_if(
            |it| matches!(it, Cause::Mpi(it) if blame::explains_abort(&self.job, it.rank)),
        );
        let cause = self.cause.or_else(|| blame::cause(&self.job));
        if cause.is_none() || !self.stacks.is_last {
            self.job.stacks = Stacks::default();
        }
        // The vendor's library may finish mismatched calls, with wrong results.
        let mismatch = || mismatch(&self.job).map(Mismatch::Found).map(Cause::Mismatch);
        (cause.or_else(mismatch), self.job)
    }

    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Report(host, _) if !self.job.is_connected(host) => {}
            Event::Failed(host, _) | Event::Silent(host, _) | Event::Lost(host, _)
                if !self.job.is_connected(host) =>
            {
                self.job.hosts[host].is_idle = false
            }
            Event::Report(host, report) => self.on_report(host, report),
            Event::Failed(host, error) => self.host_failed(host, error),
            // If the head's own network is down, every host falls silent at once. One warning will
            // do.
            Event::Silent(..) if self.has_warned_of_silence => {}
            Event::Silent(host, timeout) => {
                self.has_warned_of_silence = true;
                self.report(Finding::HostSilent { host, timeout });
                self.set(Timer::WarnAgain, QUICK_STOP);
            }
            Event::Lost(host, error) => {
                self.job.set_state(host, HostState::Lost);
                self.host_failed(host, error);
            }

            Event::Output => self.last_output = now,
            Event::Interrupt(signal) => self.interrupt(signal),
            Event::CannotPrint(error) => {
                self.cause.get_or_insert(Cause::CannotPrint(error));
                self.stop(self.policy.grace_after_failure);
            }
            Event::WantStacks => self.read_stacks(),
            Event::Tick => {}
        }
        if self.phase == Phase::Running {
            let detection = self.detector.tick(now, &self.job, &mut self.actions);
            self.act_on(detection);
        }
        while let Some(&(at, timer)) = self.timers.first().filter(|&&(at, _)| at <= now) {
            self.timers.remove(&(at, timer));
            self.expire(timer);
        }
        self.advance_stack_query();
        if self.job.running() == 0 && self.phase != Phase::Stopping {
            self.actions.extend(self.detector.unseen_calls());
            // Successful ranks may have left a save running in the background.
            let Policy { grace, grace_after_failure, .. } = self.policy;
            self.stop(if self.phase == Phase::Running { grace } else { grace_after_failure });
        }
        std::mem::take(&mut self.actions)
    }

    fn on_report(&mut self, host: usize, report: RunReport) {
        match report {
            RunReport::Started { rank, pid } => {
                self.detector.rank_started(self.now);
                self.job.started(rank, pid)
            }
            RunReport::Exited(rank, exit) => {
                let action =
                    self.fences.exited(rank, exit.status.is_success() && !exit.was_terminated);
                self.exited(rank, *exit);
                self.on_fence_action(action);
            }
            RunReport::Mpi(message) => {
                let action = self.fences.handle(host, message);
                self.on_fence_action(action);
            }

            RunReport::Summary(summary) if self.phase == Phase::Running => {
                let detection = self.detector.take_summary(
                    self.now,
                    host,
                    summary,
                    &self.job,
                    &mut self.actions,
                );
                self.act_on(detection);
            }
            RunReport::Summary(_) => {}
            RunReport::RankStatuses(asked, statuses) => {
                self.job.update_statuses(statuses);
                if self.phase == Phase::Running {
                    let detection =
                        self.detector.answered(self.now, host, asked, &self.job, &mut self.actions);
                    self.act_on(detection);
                }
            }
            RunReport::Stacks(report) => self.on_stacks(host, *report),
            RunReport::Pace(report) if self.phase == Phase::Running => {
                self.actions.extend(self.pace.handle(self.now, report, &mut self.job))
            }
            RunReport::Pace(_) => {}
            RunReport::Survivor => self.job.hosts[host].has_survivor = true,
            RunReport::CleanupDone(stuck) => {
                self.job.set_state(host, HostState::CleanupDone);
                self.job.hosts[host].stuck = stuck;
            }
            RunReport::Done | RunReport::Idle => {
                self.job.set_state(host, HostState::Done);
                self.job.hosts[host].is_idle = matches!(report, RunReport::Idle);
            }
        }
    }

    fn on_fence_action(&mut self, action: Option<FenceAction>) {
        match action {
            Some(FenceAction::Release(hosts, fence)) => {
                self.actions.push(Action::Multicast(hosts, RunRequest::Fenced(fence)))
            }
            Some(FenceAction::Fail(failure)) if self.phase == Phase::Running => {
                self.cause = Some(Cause::Mpi(failure));
                self.stop(self.policy.grace_after_failure);
            }
            Some(FenceAction::WarnUnused) => self.report(Finding::MpiUnused),
            Some(FenceAction::Fail(_)) | None => {}
        }
    }

    fn exited(&mut self, rank: u32, exit: Exit) {
        self.detector.exited(&exit);
        let is_mismatch = exit.snapshot.mismatch().is_some();
        // No later exit can be a likelier cause than this one, so a restart need not wait for any.
        let is_hurried =
            self.policy.may_restart && exit.status == WaitStatus::Signal(libc::SIGKILL);
        let awaited_culprit = self.phase == Phase::Failing && blame::only_followers(&self.job);
        let is_failure = self.job.exited(rank, exit, self.now);
        if !is_failure || !(self.phase == Phase::Running || awaited_culprit) {
            return;
        }
        if self.policy.keep_going {
            self.report(Finding::RankFailed(rank));
        } else if is_hurried {
            self.stop(self.policy.grace_after_failure);
        } else {
            self.phase = Phase::Failing;
            let delay = match (is_mismatch, blame::only_followers(&self.job)) {
                (true, _) => detector::TIME_TO_REACT,
                (_, true) => TIME_TO_FAIL,
                _ => SETTLE,
            };
            self.set(Timer::Stop, delay);
        }
    }

    fn host_failed(&mut self, host: usize, error: Error) {
        let is_new = self.job.hosts[host].error.is_none();
        self.job.hosts[host].error.get_or_insert(HostFailure::Error(error.clone()));
        self.detector.forget(host);
        if self.phase == Phase::Stopping || !is_new || self.job.host_has_finished(host) {
            return;
        }
        if self.policy.keep_going && self.job.hosts[host].state == HostState::Lost {
            let lost = self.job.ranks_on(host).collect();
            self.actions.push(Action::Broadcast(RunRequest::Lost(lost)));
            return self.report(Finding::HostLost(error));
        }
        self.cause.get_or_insert(Cause::Host(host, HostFailure::Error(error)));
        self.stop(self.policy.grace_after_failure);
    }

    fn interrupt(&mut self, signal: Signal) {
        let is_impatient = self.phase == Phase::Stopping && signal == Signal::SIGINT;
        if self.phase == Phase::Stopping {
            self.set(Timer::GiveUp, self.job.grace.0.unwrap_or_default() + CLEANUP_TIMEOUT);
        }
        self.is_urgent = true;
        if self.phase == Phase::Running || blame::cause(&self.job).is_none() {
            self.cause.get_or_insert(Cause::Interrupt(signal));
        }
        if is_impatient || signal == Signal::SIGQUIT {
            self.phase = Phase::Stopping;
            self.order_stop(Duration::ZERO, Vec::new());
        } else if self.phase != Phase::Stopping {
            let grace = if self.phase == Phase::Running {
                self.policy.grace
            } else {
                self.policy.grace_after_failure
            };
            self.stop(grace);
        }
    }

    fn act_on(&mut self, detection: Option<Detection>) {
        match detection {
            None => {}
            Some(Detection::Mismatch(mismatch)) => {
                self.cause = Some(Cause::Mismatch(mismatch));
                self.stop(self.policy.grace_after_failure);
            }
            Some(Detection::Stall(stall)) => {
                self.cause = Some(Cause::Stall(stall));
                self.stop_after_stacks();
            }
        }
    }

    fn expire(&mut self, timer: Timer) {
        let limit = self.policy.silence_timeout.unwrap_or_default();
        match timer {
            Timer::Timeout | Timer::Silence if self.phase != Phase::Running => {}
            Timer::Silence if self.now < self.last_output + limit => {
                self.timers.insert((self.last_output + limit, Timer::Silence));
            }
            Timer::Silence => self.time_out(Cause::Silence(limit, None)),
            Timer::Timeout => {
                self.time_out(Cause::Timeout(self.policy.timeout.unwrap_or_default(), None))
            }
            // The ranks that are left may be hanging, so that the others gave up waiting.
            Timer::Stop if self.phase == Phase::Failing && blame::only_followers(&self.job) => {
                self.stop_after_stacks()
            }
            Timer::Stop => self.stop(self.policy.grace_after_failure),
            Timer::Hang => self.check_for_hang(),
            Timer::Stacks => {}
            Timer::StopSpared => self.order_stop(self.policy.grace_after_failure, Vec::new()),
            Timer::Announce if self.job.running() > 0 => {
                let cause = self.cause.clone().or_else(|| blame::cause(&self.job));
                self.actions.extend(cause.map(Finding::Stopping).map(Action::Report));
            }
            Timer::Announce => {}
            Timer::WarnAgain => self.has_warned_of_silence = false,
            Timer::GiveUp if self.is_urgent => self.job.give_up(),
            Timer::GiveUp => {}
        }
    }

    fn time_out(&mut self, cause: Cause) {
        self.is_urgent = matches!(cause, Cause::Timeout(..));
        self.cause = Some(cause);
        self.actions.extend(self.detector.unseen_calls());
        // Query the ranks once more, so that the report can say what they were waiting for.
        self.actions.push(Action::Broadcast(RunRequest::QueryRanks(self.now)));
        self.stop_after_stacks();
    }

    fn stop(&mut self, grace: Duration) {
        if std::mem::replace(&mut self.phase, Phase::Stopping) == Phase::Stopping {
            return;
        }
        let spared = if self.cause.is_none() { blame::suspects(&self.job) } else { Vec::new() };
        if !spared.is_empty() {
            self.set(Timer::StopSpared, TIME_TO_DIE.min(grace / 2));
        }
        self.set(Timer::Announce, QUICK_STOP);
        self.job.grace = Timeout(Some(grace));
        self.order_stop(grace, spared);
    }

    fn order_stop(&mut self, grace: Duration, spared: Vec<u32>) {
        self.actions.push(Action::Broadcast(RunRequest::Stop { grace, spared }));
        self.set(Timer::GiveUp, grace + CLEANUP_TIMEOUT);
    }

    fn report(&mut self, finding: Finding) {
        self.actions.push(Action::Report(finding));
    }

    fn set(&mut self, timer: Timer, after: Duration) {
        self.timers.insert((self.now + after, timer));
    }
}
