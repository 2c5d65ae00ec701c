//! Decides what becomes of a running job. Events go in and actions come out; there is no I/O and no
//! clock here, so tests can play any job at any size.
//!
//! Times count from the launch, less the time for which the job was suspended.

mod blame;
mod histories;
mod order;
pub mod relay;
mod roster;
mod stall;
mod terms;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::Signal;

pub use self::blame::Cause;
pub use self::histories::mismatch;
pub use self::roster::{HostState, Roster, Standing};
pub use self::stall::{Reason, Stall, Wait};
pub use self::terms::{Action, Event, Policy};
pub use self::watch::CHECKPOINT_FACTOR;
use self::watch::{Verdict, Watch};
use crate::base::error::Error;
use crate::head::report;
use crate::protocol::{Exit, STACK_LIMIT, ToAgent, ToHead};
use crate::spec::Timeout;

/// Ranks that fail together are given this long to show which failed first.
const SETTLE: Duration = Duration::from_millis(100);
/// A rank that its peers have lost may be on its way out, with an exit code that TERM would hide.
const TIME_TO_DIE: Duration = Duration::from_secs(2);
/// If rcx is in a hurry, a host that has not reported back this long after the grace is left to
/// clean up by itself. Otherwise it has the host timeout, since its output is still wanted.
const TIME_TO_SWEEP: Duration = Duration::from_secs(5);
/// A teardown that takes longer than this is announced.
const QUICK_STOP: Duration = Duration::from_secs(1);
const MOST_STACKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Timeout,
    Silence,
    /// Failures have settled, or stacks are overdue.
    Stop,
    StopSpared,
    Announce,
    WarnAgain,
    GiveUp,
}

#[derive(Debug, PartialEq)]
enum Phase {
    Running,
    /// The job will be stopped at [`Timer::Stop`], or sooner.
    Doomed,
    Stopping,
}

pub struct Supervisor {
    policy: Policy,
    roster: Roster,
    watch: Watch,
    phase: Phase,
    /// Unless a rank's failure is the cause, which is worked out from the exits at the end.
    cause: Option<Cause>,
    awaited_stacks: BTreeSet<u32>,
    timers: BTreeSet<(Duration, Timer)>,
    /// rcx was told to stop, or its time is up.
    is_in_a_hurry: bool,
    has_warned_of_silence: bool,
    last_output: Duration,
    now: Duration,
    actions: Vec<Action>,
}

impl Supervisor {
    pub fn new(policy: Policy, roster: Roster, now: Duration) -> Self {
        let timeout = policy.timeout.map(|limit| (limit, Timer::Timeout));
        let silence = policy.silence_timeout.map(|limit| (now + limit, Timer::Silence));
        Self {
            watch: Watch::new(&policy, now),
            timers: timeout.into_iter().chain(silence).collect(),
            policy,
            roster,
            phase: Phase::Running,
            cause: None,
            awaited_stacks: BTreeSet::new(),
            is_in_a_hurry: false,
            has_warned_of_silence: false,
            last_output: now,
            now,
            actions: Vec::new(),
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn is_stopping(&self) -> bool {
        self.phase != Phase::Running
    }

    /// Whether every host has sent all its output, or is lost.
    pub fn is_over(&self) -> bool {
        self.roster.count(HostState::Active) + self.roster.count(HostState::Swept) == 0
    }

    /// What ended the job, or `None` if it succeeded.
    pub fn finish(mut self) -> (Option<Cause>, Roster) {
        if let Some(Cause::Timeout(_, stall) | Cause::Silence(_, stall)) = &mut self.cause {
            *stall = Stall::find(&self.roster, QUICK_STOP / 2);
        }
        self.roster.last_stall = self.watch.last_stall;
        let cause = self.cause.or_else(|| blame::cause(&self.roster));
        // Another library may well finish mismatched calls, with wrong results.
        (cause.or_else(|| report::mismatch(&self.roster).map(Cause::Mismatch)), self.roster)
    }

    pub fn handle(&mut self, now: Duration, event: Event) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Message(host, _) | Event::Lost(host, _) if !self.roster.is_heard(host) => {}
            Event::Message(host, message) => self.hear(host, message),
            Event::Lost(host, error) => {
                self.roster.set_state(host, HostState::Lost);
                self.host_failed(host, error);
            }
            Event::Hopeless(error) if self.phase == Phase::Running => {
                self.cause = Some(Cause::Setup(error));
                self.stop(self.policy.grace_after_failure);
            }
            Event::Hopeless(_) => {}
            Event::Output => self.last_output = now,
            Event::Interrupt(signal) => self.interrupt(signal),
            Event::CannotPrint(error) => {
                self.cause.get_or_insert(Cause::CannotPrint(error));
                self.stop(self.policy.grace_after_failure);
            }
            Event::Tick => {}
        }
        while let Some(&(at, timer)) = self.timers.first().filter(|&&(at, _)| at <= now) {
            self.timers.remove(&(at, timer));
            self.expire(timer);
        }
        if self.roster.running() == 0 && self.phase != Phase::Stopping {
            self.actions.extend(self.watch.unseen_calls());
            self.stop(self.policy.grace_after_failure);
        }
        std::mem::take(&mut self.actions)
    }

    fn hear(&mut self, host: usize, message: ToHead) {
        match message {
            ToHead::Started { rank, pid } => self.roster.started(rank, pid),
            ToHead::Exited(rank, exit) => self.exited(rank, *exit),
            ToHead::Failed(error) => self.host_failed(host, error),
            // If the break is at the head, every host is silent.
            ToHead::Silent(limit) if !std::mem::replace(&mut self.has_warned_of_silence, true) => {
                let (name, limit) = (&self.roster.hosts[host].name, Timeout(Some(limit)));
                let warning =
                    format!("{name} has been silent for {limit}; trying a new connection");
                self.actions.push(Action::Warn(warning));
                self.set(Timer::WarnAgain, QUICK_STOP);
            }
            ToHead::Beat(pulse) if self.phase == Phase::Running => {
                let verdict =
                    self.watch.pulse(self.now, host, pulse, &self.roster, &mut self.actions);
                self.act_on(verdict);
            }
            ToHead::Survey(asked, views) => {
                self.roster.surveyed(views);
                if self.phase == Phase::Running {
                    let verdict =
                        self.watch.answered(self.now, host, asked, &self.roster, &mut self.actions);
                    self.act_on(verdict);
                }
            }
            ToHead::Stack(rank, frames) => {
                self.roster.ranks[rank as usize].stack = frames;
                if self.awaited_stacks.remove(&rank) && self.awaited_stacks.is_empty() {
                    self.stop(self.policy.grace_after_failure);
                }
            }
            ToHead::Swept(stuck) => {
                self.roster.set_state(host, HostState::Swept);
                self.roster.hosts[host].stuck = stuck;
            }
            ToHead::Done => self.roster.set_state(host, HostState::Done),
            _ => {}
        }
    }

    fn exited(&mut self, rank: u32, exit: Exit) {
        self.watch.exited(&exit);
        let is_mismatch = exit.snapshot.mismatch().is_some();
        if !self.roster.exited(rank, exit, self.now) || self.phase != Phase::Running {
            return;
        }
        if self.policy.keep_going {
            let failure = report::ending(&self.roster, rank);
            self.actions.push(Action::Warn(format!("{failure}; the other ranks go on")));
        } else {
            self.phase = Phase::Doomed;
            self.set(Timer::Stop, if is_mismatch { watch::TIME_TO_REACT } else { SETTLE });
        }
    }

    fn host_failed(&mut self, host: usize, error: Error) {
        let is_news = self.roster.hosts[host].error.is_none();
        self.roster.hosts[host].error.get_or_insert(error.clone());
        self.watch.forget(host);
        if self.phase == Phase::Stopping || !is_news {
            return;
        }
        if self.policy.keep_going && self.roster.hosts[host].state == HostState::Lost {
            let is_there = |&rank: &u32| self.roster.ranks[rank as usize].host == host;
            let lost = (0..self.roster.size()).filter(is_there).collect();
            self.actions.push(Action::Broadcast(ToAgent::Lost(lost)));
            return self.actions.push(Action::Warn(format!("{error}\nThe other ranks go on.")));
        }
        self.cause.get_or_insert(Cause::Host(host, error));
        self.stop(self.policy.grace_after_failure);
    }

    fn interrupt(&mut self, signal: Signal) {
        let is_impatient = self.phase == Phase::Stopping && signal == Signal::SIGINT;
        if self.phase == Phase::Stopping {
            self.set(Timer::GiveUp, self.roster.grace.0.unwrap_or_default() + TIME_TO_SWEEP);
        }
        self.is_in_a_hurry = true;
        if self.phase == Phase::Running || blame::cause(&self.roster).is_none() {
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

    fn act_on(&mut self, verdict: Option<Verdict>) {
        match verdict {
            None => {}
            Some(Verdict::Mismatch(message)) => {
                self.cause = Some(Cause::Mismatch(message));
                self.stop(self.policy.grace_after_failure);
            }
            Some(Verdict::Stall(stall)) => {
                let is_running =
                    |&rank: &u32| matches!(self.roster.standing(rank), Standing::Running(_));
                self.awaited_stacks =
                    stall.culprits.iter().copied().filter(is_running).take(MOST_STACKS).collect();
                for &rank in &self.awaited_stacks {
                    self.actions.push(Action::Send(
                        self.roster.ranks[rank as usize].host,
                        ToAgent::Stack(rank),
                    ));
                }
                self.cause = Some(Cause::Stall(stall));
                self.phase = Phase::Doomed;
                self.set(
                    Timer::Stop,
                    if self.awaited_stacks.is_empty() { Duration::ZERO } else { STACK_LIMIT },
                );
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
            Timer::Stop => self.stop(self.policy.grace_after_failure),
            Timer::StopSpared => self.order_stop(self.policy.grace_after_failure, Vec::new()),
            Timer::Announce if self.roster.running() > 0 => {
                let cause = self.cause.clone().or_else(|| blame::cause(&self.roster));
                self.actions
                    .extend(cause.map(|it| Action::Say(report::stopping(&it, &self.roster))));
            }
            Timer::Announce => {}
            Timer::WarnAgain => self.has_warned_of_silence = false,
            Timer::GiveUp if self.is_in_a_hurry => self.roster.give_up(),
            Timer::GiveUp => {}
        }
    }

    fn time_out(&mut self, cause: Cause) {
        self.is_in_a_hurry = matches!(cause, Cause::Timeout(..));
        self.cause = Some(cause);
        self.actions.extend(self.watch.unseen_calls());
        // A last look at the ranks, so that the report can say what they were waiting for.
        self.actions.push(Action::Broadcast(ToAgent::Survey(self.now)));
        self.stop(self.policy.grace_after_failure);
    }

    fn stop(&mut self, grace: Duration) {
        if std::mem::replace(&mut self.phase, Phase::Stopping) == Phase::Stopping {
            return;
        }
        let spared = if self.cause.is_none() { blame::suspects(&self.roster) } else { Vec::new() };
        if !spared.is_empty() {
            self.set(Timer::StopSpared, TIME_TO_DIE.min(grace / 2));
        }
        self.set(Timer::Announce, QUICK_STOP);
        self.roster.grace = Timeout(Some(grace));
        self.order_stop(grace, spared);
    }

    fn order_stop(&mut self, grace: Duration, spared: Vec<u32>) {
        self.actions.push(Action::Broadcast(ToAgent::Stop { grace, spared }));
        self.set(Timer::GiveUp, grace + TIME_TO_SWEEP);
    }

    fn set(&mut self, timer: Timer, after: Duration) {
        self.timers.insert((self.now + after, timer));
    }
}
