//! All that one check has measured so far. The scheduler fills it in, and the verdict reads it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rcx_runtime::topology::RdmaPort;

use crate::protocol::readings::{Fault, GpuTest, HostInfo, Inventory, Reduced, Stress, Timing};
use crate::spec::Host;

/// Nothing is called slow before it has been measured this often.
pub const MEASUREMENTS: usize = 3;

#[derive(Clone, Debug, Default)]
pub struct Measurements {
    pub hosts: Vec<HostRecord>,
    /// By sender and receiver.
    pub directions: BTreeMap<(usize, usize), Direction>,
    pub is_sampled: bool,
    pub is_deep: bool,
    pub rail_tests: Vec<RailTest>,
    pub allreduce: Option<Allreduce>,
    pub is_complete: bool,
    pub elapsed: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct HostRecord {
    pub host: Host,
    /// The user has excluded it on the live screen, so its measurements are ignored.
    pub is_excluded: bool,
    /// Why it was not reached, or was lost: the cause, and on another line the remedy.
    pub loss: Option<String>,
    pub info: Option<HostInfo>,
    pub reached_after: Duration,
    /// Why its listener for link tests did not open.
    pub listener_fault: Option<String>,
    pub clock: Option<Skew>,
    pub stresses: Vec<Stress>,
    pub inventory: Option<Result<Inventory, String>>,
    /// By GPU.
    pub gpu_tests: BTreeMap<usize, Vec<GpuTest>>,
    /// Its end of the last connection that was timed.
    pub address: Option<IpAddr>,
}

/// Seconds by which a host's clock is ahead of the head's.
#[derive(Clone, Copy, Debug)]
pub struct Skew {
    pub seconds: f64,
    pub uncertainty: f64,
}

/// One direction of a link.
#[derive(Clone, Debug, Default)]
pub struct Direction {
    /// The confirmed fault of connections that the sender opened.
    pub fault: Option<Fault>,
    pub timings: Vec<Timing>,
}

/// An allreduce between two hosts, on one RDMA port of each.
#[derive(Clone, Debug)]
pub struct RailTest {
    pub hosts: [usize; 2],
    pub ports: [RdmaPort; 2],
    /// In the order in which the hosts answered.
    pub outcomes: Vec<Result<Reduced, String>>,
}

#[derive(Clone, Debug)]
pub struct Allreduce {
    /// In rising order.
    pub hosts: Vec<usize>,
    pub outcome: Result<Reduced, String>,
}

impl Measurements {
    pub fn new(hosts: impl IntoIterator<Item = (Host, bool)>) -> Self {
        let record =
            |(host, is_excluded)| HostRecord { host, is_excluded, ..HostRecord::default() };
        Self { hosts: hosts.into_iter().map(record).collect(), ..Self::default() }
    }

    /// The hosts that have answered and are neither lost nor excluded.
    pub fn present(&self) -> impl Iterator<Item = (usize, &HostRecord)> + Clone {
        self.hosts.iter().enumerate().filter(|(_, record)| record.is_present())
    }

    /// The directions between present hosts.
    pub fn present_directions(&self) -> impl Iterator<Item = ((usize, usize), &Direction)> + Clone {
        let directions = self.directions.iter().map(|(&ends, direction)| (ends, direction));
        directions
            .filter(|&((from, to), _)| self.hosts[from].is_present() && self.hosts[to].is_present())
    }
}

impl HostRecord {
    pub fn is_present(&self) -> bool {
        self.info.is_some() && self.loss.is_none() && !self.is_excluded
    }

    pub fn gpus(&self) -> Option<&Inventory> {
        self.inventory.as_ref()?.as_ref().ok()
    }

    /// The interface that its link tests used, or else its preferred one.
    pub fn interface(&self) -> Option<&crate::protocol::readings::Interface> {
        let all = &self.info.as_ref()?.interfaces;
        all.iter()
            .find(|it| self.address.is_some_and(|at| it.addresses.contains(&at)))
            .or(all.first())
    }
}

impl Direction {
    /// The best of its timings, since noise only ever slows one down.
    pub fn bytes_per_second(&self) -> Option<f64> {
        self.timings.iter().map(|it| it.bytes_per_second).reduce(f64::max)
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.timings.iter().map(|it| it.round_trip).min()
    }
}
