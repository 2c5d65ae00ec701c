//! What the head asks of a host's examiner. Each order gets one answer, in a bounded time.

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use rcx_runtime::SocketConfig;
use serde::{Deserialize, Serialize};

use super::facts::{Exercise, Facts, Fault, Inventory, Reduced, Stress, Timing};
use super::{Changes, IdBytes};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Comes first.
    Begin(Box<Briefing>),
    Clock,
    Stress,
    ListGpus,
    /// `shown` makes that GPU the only visible one.
    Exercise {
        gpu: usize,
        shown: Changes,
    },
    /// Connects to a peer, and exchanges a small and a full-size packet.
    Contact(Call),
    /// Has a peer send for `window`, or until the link has proven to carry `enough` bytes a second.
    Time {
        call: Call,
        window: Duration,
        enough: f64,
    },
    /// Opens the allreduce's rendezvous.
    Meet,
    Reduce {
        id: IdBytes,
        rank: u32,
        size: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Briefing {
    /// What a job's ranks would inherit.
    pub environment: Vec<(OsString, OsString)>,
    pub wdir: OsString,
    pub network: SocketConfig,
    pub is_deep: bool,
    pub gpu_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub peer: usize,
    pub door: IdBytes,
    /// For each step.
    pub limit: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// With the door at which peers can call, or why it did not open.
    Begun(Box<Facts>, Result<IdBytes, String>),
    Clock(SystemTime),
    Stressed(Stress),
    Gpus(Result<Inventory, String>),
    Exercised(usize, Exercise),
    Contacted(usize, Result<(), Fault>),
    Timed(usize, Result<Timing, Fault>),
    Meeting(Result<IdBytes, String>),
    Reduced(Result<Reduced, String>),
    /// The host cannot carry out an order at all: the cause, and on another line the remedy.
    Stuck(String),
}
