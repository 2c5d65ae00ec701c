//! Ends every process below the agent once the ranks have been told to stop or have finished, and
//! tells the head when none is left.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};

use super::conn::HeadConn;
use super::descendants::{self, KILL_TIMEOUT};
use super::leftovers::{self, Activity, IDLE_AFTER};
use super::ranks::Ranks;
use crate::base::format;
use crate::protocol::{IoReport, RunReport};

/// How long processes that ranks left behind, such as a `tee`, get to finish before TERM.
const TIME_TO_FINISH: Duration = Duration::from_millis(200);
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// KILL is repeated, since a process may fork between being listed and being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Teardown {
    phase: TeardownPhase,
    kill_at: Instant,
    /// Set while the leftovers of ranks that ended by themselves may finish their work.
    activity: Option<Activity>,
    /// When to tell the user why the job has not ended yet.
    announce_at: Option<Instant>,
}

#[derive(Clone, Copy)]
enum TeardownPhase {
    WaitingForRanks,
    /// The ranks have exited. Their leftover processes get TERM at this time unless they are still
    /// working, or have had it if `None`.
    Leftovers(Option<Instant>),
    Killing {
        next: Instant,
    },
    CleanupDone,
}

impl Teardown {
    pub fn new(grace: Duration) -> Self {
        let (phase, kill_at) = (TeardownPhase::WaitingForRanks, Instant::now() + grace);
        Self { phase, kill_at, activity: None, announce_at: None }
    }

    pub fn shorten(&mut self, grace: Duration) {
        self.kill_at = self.kill_at.min(Instant::now() + grace);
    }

    pub fn postpone(&mut self, by: Duration) {
        self.kill_at += by;
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            TeardownPhase::WaitingForRanks | TeardownPhase::Leftovers(None) => Some(self.kill_at),
            TeardownPhase::Leftovers(Some(at)) => Some(at.min(self.kill_at)),
            TeardownPhase::Killing { next } => Some(next),
            TeardownPhase::CleanupDone => None,
        }
    }

    /// Takes the next step if it is due. Returns whether the teardown is complete.
    pub fn advance(
        &mut self,
        ranks: &mut Ranks,
        has_children: bool,
        host: &str,
        head: &mut HeadConn,
    ) -> bool {
        let now = Instant::now();
        let phase = self.phase;
        self.phase = match phase {
            TeardownPhase::CleanupDone => TeardownPhase::CleanupDone,
            _ if !has_children => {
                head.send(RunReport::CleanupDone(Vec::new()));
                TeardownPhase::CleanupDone
            }
            TeardownPhase::Killing { next } if now < next => self.phase,
            TeardownPhase::Killing { .. } if now >= self.kill_at + KILL_TIMEOUT => {
                let left = descendants::all();
                if left.iter().any(|it| it.state != 'Z' && kill(it.pid, None) == Err(Errno::EPERM))
                {
                    head.send(RunReport::Survivor);
                }
                let stuck = left.into_iter().map(|it| (it.pid.as_raw(), it.name));
                head.send(RunReport::CleanupDone(stuck.collect()));
                TeardownPhase::CleanupDone
            }
            _ if now >= self.kill_at => {
                self.stop_waiting("killed", host, head);
                ranks.expect_kill();
                descendants::signal_all(Signal::SIGKILL);
                TeardownPhase::Killing { next: now + KILL_INTERVAL }
            }
            TeardownPhase::WaitingForRanks if ranks.have_ended() => {
                // If ranks were told to stop, a leftover may be the real program behind a wrapper
                // that TERM ended, so it keeps the whole grace.
                if !ranks.any_was_terminated() {
                    self.activity = Some(Activity::new());
                    self.announce_at = Some(now + IDLE_AFTER + LEFTOVER_GRACE);
                }
                ranks.read_ahead();
                TeardownPhase::Leftovers(Some(now + TIME_TO_FINISH))
            }
            TeardownPhase::Leftovers(Some(at)) if now >= at && self.keeps_waiting(host, head) => {
                TeardownPhase::Leftovers(Some(now + TIME_TO_FINISH))
            }
            TeardownPhase::Leftovers(Some(at)) if now >= at => {
                self.stop_waiting("ended", host, head);
                for process in descendants::all_read_twice() {
                    process.signal(Signal::SIGTERM);
                    process.signal(Signal::SIGCONT);
                }
                TeardownPhase::Leftovers(None)
            }
            unchanged => unchanged,
        };
        matches!(self.phase, TeardownPhase::CleanupDone)
    }

    /// Whether the leftovers may have work to do, and the grace leaves them time for it.
    fn keeps_waiting(&mut self, host: &str, head: &mut HeadConn) -> bool {
        let now = Instant::now();
        let left = self.kill_at.saturating_duration_since(now + LEFTOVER_GRACE);
        if left.is_zero() || self.activity.as_mut().is_none_or(|it| it.is_idle(left)) {
            return false;
        }
        if self.announce_at.take_if(|at| *at <= now).is_some()
            && let Some(names) = leftovers::names()
        {
            let left = format::elapsed(left);
            head.send(IoReport::Note(format!(
                "waiting up to {left} for what the ranks left running on {host}: {names}"
            )));
        }
        true
    }

    /// Names the leftovers that are about to be signalled, since their work may be cut short.
    fn stop_waiting(&mut self, verb: &str, host: &str, head: &mut HeadConn) {
        if self.activity.take().is_none() {
            return;
        }
        self.shorten(LEFTOVER_GRACE);
        if let Some(names) = leftovers::names() {
            head.send(IoReport::Note(format!(
                "warning: {verb} what the ranks left running on {host}: {names}\n\
                 If it had to finish, make the program wait for it."
            )));
        }
    }
}
