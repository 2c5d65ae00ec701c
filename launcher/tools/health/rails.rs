//! Chooses the tests of RDMA rails, and runs them between disjoint pairs of hosts.
//!
//! Each port does an allreduce with its like on both neighbours in the list, so a port that fails
//! can be told from its partners.

use std::collections::BTreeSet;

use rcx_runtime::topology::RdmaPort;

use super::measurements::{Measurements, RailTest};
use crate::protocol::IdBytes;
use crate::protocol::checks::CheckRequest;
use crate::protocol::readings::Reduced;

pub struct RailTests {
    waiting: Vec<RailTest>,
    running: Vec<RailTest>,
}

impl RailTests {
    pub fn among(hosts: &[usize], measurements: &Measurements) -> Self {
        let rails =
            |host: usize| measurements.hosts[host].info.as_ref().map_or(&[][..], |it| &it.rails);
        let hosts = Vec::from_iter(
            hosts.iter().copied().filter(|&it| rails(it).iter().any(RdmaPort::is_active)),
        );
        let neighbours = hosts.iter().zip(hosts.iter().cycle().skip(1)).filter(|(a, b)| a != b);
        let pairs: BTreeSet<[usize; 2]> = neighbours.map(|(&a, &b)| [a.min(b), a.max(b)]).collect();
        let tests = pairs.into_iter().flat_map(|hosts| {
            let [ours, theirs] = hosts.map(rails);
            ours.iter().enumerate().filter_map(move |(place, own)| {
                let like = match ours.len() == theirs.len() {
                    true => &theirs[place],
                    false => theirs.iter().find(|it| it.name() == own.name())?,
                };
                let ports = [own.clone(), like.clone()];
                ports.iter().all(RdmaPort::is_active).then(|| RailTest {
                    hosts,
                    ports,
                    outcomes: Vec::new(),
                })
            })
        });
        Self { waiting: tests.collect(), running: Vec::new() }
    }

    /// Starts the tests whose hosts are free. Returns the hosts that are to open a rendezvous.
    pub fn start(&mut self, measurements: &Measurements) -> Vec<usize> {
        self.waiting
            .retain(|it| it.hosts.iter().all(|&host| measurements.hosts[host].is_present()));
        let mut busy: BTreeSet<usize> = self.running.iter().flat_map(|it| it.hosts).collect();
        let mut take = |test: &mut RailTest| {
            let is_free = test.hosts.iter().all(|it| !busy.contains(it));
            busy.extend(test.hosts.iter().filter(|_| is_free));
            is_free
        };
        let known = self.running.len();
        self.running.extend(self.waiting.extract_if(.., &mut take));
        self.running[known..].iter().map(|it| it.hosts[0]).collect()
    }

    /// Returns the requests for both hosts of the test for which this one has opened a rendezvous.
    pub fn join(&self, host: usize, id: IdBytes) -> Vec<(usize, CheckRequest)> {
        let test = self.running.iter().filter(|it| it.hosts[0] == host);
        let ranks = test.flat_map(|it| (0..).zip(it.hosts.iter().zip(&it.ports)));
        let request = |(rank, (&host, port)): (u32, (&usize, &RdmaPort))| {
            let rail = Some(format!("{}:{}", port.adapter, port.number));
            (host, CheckRequest::Reduce { id, rank, size: 2, rail })
        };
        ranks.map(request).collect()
    }

    /// Returns the host's test once both its hosts have answered.
    pub fn note(&mut self, host: usize, outcome: Result<Reduced, String>) -> Option<RailTest> {
        let place = self.running.iter().position(|it| it.hosts.contains(&host))?;
        self.running[place].outcomes.push(outcome);
        (self.running[place].outcomes.len() == 2).then(|| self.running.remove(place))
    }

    /// Forgets the host's test. Its partner takes no further part, since it may yet answer.
    pub fn abandon(&mut self, host: usize) {
        for test in self.running.extract_if(.., |it| it.hosts.contains(&host)) {
            self.waiting.retain(|it| !it.hosts.iter().any(|host| test.hosts.contains(host)));
        }
    }
}
