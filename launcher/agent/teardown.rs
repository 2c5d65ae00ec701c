//! Ends everything below the agent, once the ranks have been told to stop or have finished.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::descendants::{self, KILL_PATIENCE};
use super::link::Link;
use super::ranks::Ranks;
use crate::protocol::ToHead;

/// What ranks leave behind, such as a `tee`, may be about to finish.
const TIME_TO_FINISH: Duration = Duration::from_millis(200);
const LEFTOVER_GRACE: Duration = Duration::from_secs(1);
/// KILL is repeated, since a process may fork between being listed and being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Teardown {
    stage: Stage,
    kill_at: Instant,
}

#[derive(Clone, Copy)]
enum Stage {
    WaitingForRanks,
    /// The ranks have gone. What they left gets TERM at this time, unless it has had it.
    Leftovers(Option<Instant>),
    Killing {
        next: Instant,
    },
    Swept,
}

impl Teardown {
    pub fn new(grace: Duration) -> Self {
        Self { stage: Stage::WaitingForRanks, kill_at: Instant::now() + grace }
    }

    pub fn shorten(&mut self, grace: Duration) {
        self.kill_at = self.kill_at.min(Instant::now() + grace);
    }

    pub fn postpone(&mut self, by: Duration) {
        self.kill_at += by;
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::WaitingForRanks | Stage::Leftovers(None) => Some(self.kill_at),
            Stage::Leftovers(Some(at)) => Some(at.min(self.kill_at)),
            Stage::Killing { next } => Some(next),
            Stage::Swept => None,
        }
    }

    /// Returns whether there is nothing more to be done.
    pub fn advance(&mut self, ranks: &mut Ranks, has_children: bool, link: &mut Link) -> bool {
        let now = Instant::now();
        self.stage = match self.stage {
            Stage::Swept => Stage::Swept,
            _ if !has_children => {
                link.send(&ToHead::Swept(Vec::new()));
                Stage::Swept
            }
            Stage::Killing { next } if now < next => self.stage,
            Stage::Killing { .. } if now >= self.kill_at + KILL_PATIENCE => {
                let stuck = descendants::all().into_iter().map(|it| (it.pid.as_raw(), it.name));
                link.send(&ToHead::Swept(stuck.collect()));
                Stage::Swept
            }
            _ if now >= self.kill_at => {
                ranks.expect_kill();
                descendants::signal_all(Signal::SIGKILL);
                Stage::Killing { next: now + KILL_INTERVAL }
            }
            Stage::WaitingForRanks if ranks.have_ended() => {
                // Behind a wrapper that TERM has ended, the real program still has its grace to use.
                if !ranks.any_was_stopped() {
                    self.shorten(TIME_TO_FINISH + LEFTOVER_GRACE);
                }
                ranks.read_ahead();
                Stage::Leftovers(Some(now + TIME_TO_FINISH))
            }
            Stage::Leftovers(Some(at)) if now >= at => {
                for process in descendants::all() {
                    process.signal(Signal::SIGTERM);
                    process.signal(Signal::SIGCONT);
                }
                Stage::Leftovers(None)
            }
            unchanged => unchanged,
        };
        matches!(self.stage, Stage::Swept)
    }
}
