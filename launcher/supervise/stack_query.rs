//! When the supervisor has the ranks' stacks read, and what it holds back until they have come: a
//! stall's warning, and the order to stop at a limit.

use std::collections::BTreeSet;
use std::time::Duration;

use super::hang::HangDetector;
use super::{Action, Finding, HostState, JobState, Phase, Policy, Stacks, Supervisor, Timer};
use crate::protocol::{Occasion, RunRequest, STACK_TIMEOUT, StackReport, StackRequest};

pub struct StackQuery {
    /// When the current request was made, and the hosts that have not answered it.
    pending: Option<(Duration, BTreeSet<usize>)>,
    is_periodic: bool,
    warnings: Vec<Finding>,
    /// The stacks are those of the job's end, and belong in its report.
    pub is_last: bool,
    hang: Option<HangDetector>,
}

impl StackQuery {
    pub fn new(policy: &Policy, job: &JobState) -> Self {
        let hang = HangDetector::new(policy, job);
        Self { pending: None, is_periodic: false, warnings: Vec::new(), is_last: false, hang }
    }

    /// When to look for a hang for the first time.
    pub fn first_check(&self, now: Duration) -> Option<(Duration, Timer)> {
        Some((now + self.hang.as_ref()?.interval(), Timer::Hang))
    }
}

impl Supervisor {
    pub fn is_reading_stacks(&self) -> bool {
        self.stacks.pending.is_some()
    }

    pub(super) fn read_stacks(&mut self) {
        self.request_stacks(Occasion::Once);
    }

    /// Does nothing if stacks are on their way, or the job's last ones have been read. But a periodic
    /// reading may leave ranks out, so it is replaced.
    fn request_stacks(&mut self, occasion: Occasion) {
        if self.is_reading_stacks() && !self.stacks.is_periodic || self.stacks.is_last {
            return;
        }
        self.stacks.is_periodic = occasion == Occasion::Periodic;
        let ranks = (0..self.job.size()).filter(|&rank| self.job.exit(rank).is_none()).collect();
        self.job.stacks = Stacks { ranks, hang: self.job.stacks.hang.take(), ..Stacks::default() };
        self.stacks.pending = Some((self.now, self.job.active_hosts().collect()));
        let request = StackRequest { asked: self.now, occasion };
        self.actions.push(Action::Broadcast(RunRequest::Stacks(request)));
        self.set(Timer::Stacks, STACK_TIMEOUT);
    }

    pub(super) fn stop_after_stacks(&mut self) {
        self.request_stacks(Occasion::JobEnd);
        (self.phase, self.stacks.is_last) = (Phase::Failing, true);
    }

    pub(super) fn on_stacks(&mut self, host: usize, report: StackReport) {
        if let Some((asked, hosts)) = &mut self.stacks.pending
            && *asked <= report.asked
        {
            hosts.remove(&host);
            self.job.stacks.by_host.insert(host, report);
        }
    }

    pub(super) fn check_for_hang(&mut self) {
        let Some(hang) = self.stacks.hang.as_mut().filter(|_| self.phase == Phase::Running) else {
            return;
        };
        if self.stacks.pending.is_some() || self.detector.is_starting(self.now, &self.job) {
            let pause = hang.interval();
            return self.set(Timer::Hang, pause);
        }
        let check = hang.check(self.now, self.last_output, &self.job);
        self.job.stacks.hang = hang.culprits();
        if check.queries_ranks {
            self.actions.push(Action::Broadcast(RunRequest::QueryRanks(self.now)));
        }
        if check.reads_stacks {
            self.request_stacks(Occasion::Periodic);
        }
        self.set(Timer::Hang, check.pause);
    }

    /// Called after each event. It holds back new warnings of stalls, and acts once all hosts have
    /// answered, or their time is up.
    pub(super) fn advance_stack_query(&mut self) {
        let is_stall = |it: &mut Action| matches!(it, Action::Report(Finding::Stall { .. }));
        for action in self.actions.extract_if(.., is_stall).collect::<Vec<Action>>() {
            if let Action::Report(warning) = action {
                self.stacks.warnings.push(warning);
                self.read_stacks();
            }
        }
        let is_over = |(asked, hosts): &mut (Duration, BTreeSet<usize>)| {
            self.now >= *asked + STACK_TIMEOUT
                || hosts.iter().all(|&host| self.job.hosts[host].state != HostState::Active)
        };
        if self.stacks.pending.take_if(is_over).is_none() {
            return;
        }
        self.actions.extend(self.stacks.warnings.drain(..).map(Action::Report));
        if self.stacks.is_last {
            self.stop(self.policy.grace_after_failure);
        } else if let Some(hang) = &mut self.stacks.hang
            && self.phase == Phase::Running
        {
            let must_warn = hang.judge(self.now, self.last_output, &self.job);
            self.job.stacks.hang = hang.culprits();
            if must_warn {
                self.report(Finding::Hang { silence: self.now - self.last_output });
            }
        }
    }
}
