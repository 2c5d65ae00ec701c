//! Ends every process below the agent once the ranks have been told to stop or have finished, and
//! tells the head when none is left.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::conn::HeadConn;
use super::descendants::{self, KILL_TIMEOUT};
use super::ranks::Ranks;
use crate::protocol::RunReport;

/// How long processes that ranks left behind, such as a `tee`, get to finish before TERM.
const TIME_TO_FINISH: Duration = Duration::from_millis(200);
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// KILL is repeated, since a process may fork between being listed and being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Teardown {
    phase: TeardownPhase,
    kill_at: Instant,
}

#[derive(Clone, Copy)]
enum TeardownPhase {
    WaitingForRanks,
    /// The ranks have exited. Their leftover processes get TERM at this time, or have had it if
    /// `None`.
    Leftovers(Option<Instant>),
    Killing {
        next: Instant,
    },
    CleanupDone,
}

impl Teardown {
    pub fn new(grace: Duration) -> Self {
        Self { phase: TeardownPhase::WaitingForRanks, kill_at: Instant::now() + grace }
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
    pub fn advance(&mut self, ranks: &mut Ranks, has_children: bool, head: &mut HeadConn) -> bool {
        let now = Instant::now();
        self.phase = match self.phase {
            TeardownPhase::CleanupDone => TeardownPhase::CleanupDone,
            _ if !has_children => {
                head.send(RunReport::CleanupDone(Vec::new()));
                TeardownPhase::CleanupDone
            }
            TeardownPhase::Killing { next } if now < next => self.phase,
            TeardownPhase::Killing { .. } if now >= self.kill_at + KILL_TIMEOUT => {
                let stuck = descendants::all().into_iter().map(|it| (it.pid.as_raw(), it.name));
                head.send(RunReport::CleanupDone(stuck.collect()));
                TeardownPhase::CleanupDone
            }
            _ if now >= self.kill_at => {
                ranks.expect_kill();
                descendants::signal_all(Signal::SIGKILL);
                TeardownPhase::Killing { next: now + KILL_INTERVAL }
            }
            TeardownPhase::WaitingForRanks if ranks.have_ended() => {
                // If ranks were told to stop, a leftover may be the real program behind a wrapper
                // that TERM ended, so it keeps the whole grace.
                if !ranks.any_was_stopped() {
                    self.shorten(TIME_TO_FINISH + LEFTOVER_GRACE);
                }
                ranks.read_ahead();
                TeardownPhase::Leftovers(Some(now + TIME_TO_FINISH))
            }
            TeardownPhase::Leftovers(Some(at)) if now >= at => {
                for process in descendants::all() {
                    process.signal(Signal::SIGTERM);
                    process.signal(Signal::SIGCONT);
                }
                TeardownPhase::Leftovers(None)
            }
            unchanged => unchanged,
        };
        matches!(self.phase, TeardownPhase::CleanupDone)
    }
}
