//! What agents report about how long their ranks wait in calls, from which the supervisor finds
//! stragglers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PaceReport {
    /// Sent every second, for the ranks that have a communicator.
    Samples(Vec<(u32, PaceSample)>),
    /// Answers `Inspect`: what the host shows that could slow this rank, each in a few words.
    Symptoms(u32, Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PaceSample {
    /// Those that have ended since the last sample.
    pub intervals: Vec<Interval>,
    /// The time since the last interval ended.
    pub idle: Duration,
    /// How long the rank has been in one call without progress.
    pub waiting: Duration,
    /// The communicators that the rank has used lately, if they have changed.
    pub memberships: Option<Vec<Membership>>,
    pub waits_on_gpu: bool,
}

/// About a quarter of a second of a rank's time, or longer until one of its calls has ended. So a
/// pause, as for a checkpoint, is one interval however long it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub seconds: f32,
    /// The seconds spent in the calls that ended in it.
    pub waited: f32,
    pub calls: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub communicator: u64,
    /// The rank's number in that communicator.
    pub rank: u32,
    /// Likewise its lower neighbour's, if the two are stages of a pipeline.
    pub neighbour: Option<u32>,
}

impl Interval {
    pub fn plus(self, other: Self) -> Self {
        Self {
            seconds: self.seconds + other.seconds,
            waited: self.waited + other.waited,
            calls: self.calls.saturating_add(other.calls),
        }
    }

    /// The share of the time that was spent waiting.
    pub fn share(self) -> f32 {
        self.waited / self.seconds.max(f32::MIN_POSITIVE)
    }
}
