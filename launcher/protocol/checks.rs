//! What `rcx health` asks of an agent's check runner. Each request gets one result, in bounded
//! time.

use std::ffi::OsString;
use std::time::{Duration, SystemTime};

use rcx_runtime::SocketConfig;
use serde::{Deserialize, Serialize};

use super::readings::{Fault, GpuTest, HostInfo, Inventory, Reduced, Stress, Timing};
use super::{EnvChanges, IdBytes};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckRequest {
    /// The first request. The agent reads the host's state and opens a listener for link tests.
    Begin(Box<CheckConfig>),
    Clock,
    Stress,
    ListGpus,
    /// `shown` holds the variables that make this GPU the only visible one.
    GpuTest {
        gpu: usize,
        shown: EnvChanges,
    },
    /// Connects to a peer, and exchanges a small and a full-size packet.
    Contact(LinkTest),
    /// Receives from a peer for `window`, or until the link has reached `enough` bytes per second.
    Time {
        test: LinkTest,
        window: Duration,
        enough: f64,
    },
    /// Opens the rendezvous of an allreduce, and closes that of the one before.
    OpenRendezvous,
    Reduce {
        id: IdBytes,
        rank: u32,
        size: u32,
        /// The only RDMA port to use, as `adapter:number`.
        rail: Option<String>,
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
    /// The timeout for each step of the test.
    pub limit: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CheckResult {
    /// The host's state, and the ID of its listener or why that did not open.
    Begun(Box<HostInfo>, Result<IdBytes, String>),
    Clock(SystemTime),
    Stressed(Stress),
    Gpus(Result<Inventory, String>),
    GpuTested(usize, GpuTest),
    Contacted(usize, Result<(), Fault>),
    Timed(usize, Result<Timing, Fault>),
    Rendezvous(Result<IdBytes, String>),
    Reduced(Result<Reduced, String>),
    /// The host cannot carry out a request. The text is the cause, and on a second line the remedy.
    Stuck(String),
}
