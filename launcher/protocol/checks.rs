//! What the head asks of a host's check runner. Each request gets one answer, in a bounded time.

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use rcx_runtime::SocketConfig;
use serde::{Deserialize, Serialize};

use super::readings::{Fault, GpuTest, HostInfo, Inventory, Reduced, Stress, Timing};
use super::{EnvChanges, IdBytes};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckRequest {
    /// Comes first.
    Begin(Box<CheckConfig>),
    Clock,
    Stress,
    ListGpus,
    /// `shown` makes that GPU the only visible one.
    GpuTest {
        gpu: usize,
        shown: EnvChanges,
    },
    /// Connects to a peer, and exchanges a small and a full-size packet.
    Contact(LinkTest),
    /// Has a peer send for `window`, or until the link has proven to carry `enough` bytes a second.
    Time {
        test: LinkTest,
        window: Duration,
        enough: f64,
    },
    /// Opens the allreduce's rendezvous.
    OpenRendezvous,
    Reduce {
        id: IdBytes,
        rank: u32,
        size: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckConfig {
    /// What a job's ranks would inherit.
    pub environment: Vec<(OsString, OsString)>,
    pub wdir: OsString,
    pub network: SocketConfig,
    pub is_deep: bool,
    pub gpu_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkTest {
    pub peer: usize,
    pub listener: IdBytes,
    /// For each step.
    pub limit: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckResult {
    /// With the listener at which peers can call, or why it did not open.
    Begun(Box<HostInfo>, Result<IdBytes, String>),
    Clock(SystemTime),
    Stressed(Stress),
    Gpus(Result<Inventory, String>),
    GpuTested(usize, GpuTest),
    Contacted(usize, Result<(), Fault>),
    Timed(usize, Result<Timing, Fault>),
    Rendezvous(Result<IdBytes, String>),
    Reduced(Result<Reduced, String>),
    /// The host cannot carry out a request at all: the cause, and on another line the remedy.
    Stuck(String),
}
