//! The supervisor's interface: its policy, the events that it takes and the actions that it
//! returns.

use std::time::Duration;

use nix::sys::signal::Signal;

use super::Finding;
use crate::base::error::Error;
use crate::protocol::{PreloadMode, RunReport, RunRequest};

#[derive(Clone, Debug)]
pub struct Policy {
    pub timeout: Option<Duration>,
    pub stall_timeout: Option<Duration>,
    /// The user gave `--stall-timeout`, and so is warned if it cannot work.
    pub stall_timeout_is_given: bool,
    pub silence_timeout: Option<Duration>,
    pub grace: Duration,
    pub grace_after_failure: Duration,
    pub keep_going: bool,
    /// Another attempt may follow, and waits for the end of this one.
    pub may_restart: bool,
    pub runtime: PreloadMode,
}

impl Policy {
    /// Preloaded programs have limits of their own, so by default their stalls only get a warning.
    pub fn ends_stalls(&self) -> bool {
        self.stall_timeout_is_given || !self.runtime.preloads()
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            timeout: None,
            stall_timeout: Some(Duration::from_secs(600)),
            stall_timeout_is_given: false,
            silence_timeout: None,
            grace: Duration::from_secs(30),
            grace_after_failure: Duration::from_secs(5),
            keep_going: false,
            may_restart: false,
            runtime: PreloadMode::Auto,
        }
    }
}

pub enum Event {
    Report(usize, RunReport),
    /// The host's agent cannot go on, but still cleans up and reports.
    Failed(usize, Error),
    /// The host has sent nothing for this long.
    Silent(usize, Duration),
    /// The agent is dead, or cannot be reached.
    Lost(usize, Error),

    /// A rank has printed something.
    Output,
    /// rcx was told to stop.
    Interrupt(Signal),
    /// A write to rcx's output failed. The error is `None` for a closed pipe.
    CannotPrint(Option<String>),
    /// `rcx status` wants the ranks' stacks.
    WantStacks,
    /// The supervisor's deadline has come.
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(usize, RunRequest),
    Multicast(Vec<usize>, RunRequest),
    Broadcast(RunRequest),
    Report(Finding),
}
