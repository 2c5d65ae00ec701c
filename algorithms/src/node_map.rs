//! Describes which host each rank is on and which memory a call uses, for generators and selection.

use std::collections::HashMap;
use std::fmt;

/// Which ranks share a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeMap {
    host_of_rank: Vec<usize>,
    hosts: Vec<Vec<u32>>,
}

impl NodeMap {
    /// Builds the map from any label for each rank's host. There must be at least one rank.
    pub fn new(host_of_rank: Vec<u32>) -> Self {
        assert!(!host_of_rank.is_empty(), "a communicator has at least one rank");
        let mut nodes = Self { host_of_rank: Vec::new(), hosts: Vec::new() };
        let mut numbers = HashMap::new();
        for (rank, label) in (0..).zip(host_of_rank) {
            let host = *numbers.entry(label).or_insert(nodes.hosts.len());
            if host == nodes.hosts.len() {
                nodes.hosts.push(Vec::new());
            }
            nodes.hosts[host].push(rank);
            nodes.host_of_rank.push(host);
        }
        nodes
    }

    /// Returns a map of hosts with `per_host` consecutive ranks each.
    pub fn uniform(hosts: u32, per_host: u32) -> Self {
        Self::new((0..hosts * per_host).map(|rank| rank / per_host).collect())
    }

    pub fn ranks(&self) -> u32 {
        self.host_of_rank.len() as u32
    }

    /// Returns each host's ranks, ascending. Hosts are in the order of their first ranks.
    pub fn hosts(&self) -> &[Vec<u32>] {
        &self.hosts
    }

    /// Returns the index of the rank's host in [`Self::hosts`].
    pub fn host_of(&self, rank: u32) -> usize {
        self.host_of_rank[rank as usize]
    }

    pub(crate) fn host_count(&self) -> u32 {
        self.hosts.len() as u32
    }

    pub(crate) fn largest_host(&self) -> u32 {
        self.hosts.iter().map(|host| host.len() as u32).max().unwrap_or(1)
    }

    pub(crate) fn smallest_host(&self) -> u32 {
        self.hosts.iter().map(|host| host.len() as u32).min().unwrap_or(1)
    }

    /// Returns the hosts, rotated so that `first` is first in its host and that host is first.
    pub(crate) fn hosts_from(&self, first: u32) -> Vec<Vec<u32>> {
        let mut hosts = self.hosts.clone();
        hosts.rotate_left(self.host_of(first));
        let before = hosts[0].partition_point(|&rank| rank < first);
        hosts[0].rotate_left(before);
        hosts
    }
}

/// Where a call's buffers live, and so which executor runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Host,
    Device,
}

impl fmt::Display for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Host => "host",
            Self::Device => "device",
        })
    }
}
