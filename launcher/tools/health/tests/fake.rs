//! A made-up cluster that answers the scheduler's requests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use rcx_runtime::topology::{BusId, Gpu, HostTopology, RdmaPort, Vendor};

use crate::protocol::IdBytes;
use crate::protocol::checks::{CheckConfig, CheckRequest, CheckResult};
use crate::protocol::readings::*;
use crate::spec::Host;
use crate::tools::health::measurements::Measurements;
use crate::tools::health::scheduler::Scheduler;
use crate::tools::health::verdict::{Verdict, judge};

pub const SPEED: f64 = 1e9;

#[derive(Clone)]
pub struct FakeHost {
    pub info: HostInfo,
    pub stress: Stress,
    pub gpus: usize,
    pub driver: &'static str,
    pub copy_speed: f64,
    /// Of an allreduce on its rail. At 0 that fails.
    pub rail_speed: f64,
    pub clock_ahead: Duration,
    /// The host is lost after this many results.
    pub results: usize,
}

#[derive(Default)]
pub struct FakeCluster {
    pub machines: Vec<FakeHost>,
    /// By caller and peer.
    pub faults: BTreeMap<(usize, usize), Fault>,
    /// By sender and receiver.
    pub speeds: BTreeMap<(usize, usize), f64>,
    /// The first measurement of everything may be a hundred times too slow, and the first call
    /// fail.
    pub is_noisy: bool,
    pub breaks_allreduce: bool,
    /// The hosts that took part in the allreduce.
    pub ranks: BTreeSet<usize>,
    pub seen: BTreeSet<(u8, usize, usize)>,
}

impl FakeCluster {
    pub fn of(hosts: usize) -> Self {
        let room = Capacity { free: 1 << 38, total: 1 << 39 };
        let mut info = HostInfo {
            kernel: "6.8".into(),
            cpus: 64,
            memory: room,
            disks: vec![Disk { path: "/".into(), room: Some(room), is_out_of_inodes: false }],
            open_files: 65_536,
            interfaces: vec![Interface {
                megabits_per_second: Some(10_000),
                mtu: Some(1500),
                ..Interface::default()
            }],
            ports: vec![RdmaPort {
                adapter: "mlx5_0".into(),
                number: 1,
                bus_id: None,
                link_layer: None,
                state: "ACTIVE".into(),
                gigabits_per_second: 400,
            }],
            ..HostInfo::default()
        };
        info.rails.clone_from(&info.ports);
        let machine = FakeHost {
            info,
            stress: Stress {
                operations_per_second: SPEED,
                bytes_per_second: SPEED,
                ..Stress::default()
            },
            gpus: 2,
            driver: "580",
            copy_speed: SPEED,
            rail_speed: SPEED,
            clock_ahead: Duration::from_secs(60),
            results: usize::MAX,
        };
        Self { machines: vec![machine; hosts], ..Self::default() }
    }

    pub fn break_pair(&mut self, first: usize, second: usize) {
        self.faults.insert((first, second), Fault::NoConnection("no answer".into()));
    }

    /// Fails if the scheduler stalls, or times two links of one host at once.
    pub fn check(&mut self, seed: u64) -> (Measurements, Verdict) {
        let mut random = fastrand::Rng::with_seed(seed);
        let host = |index| {
            let mut host = Host::default();
            host.name = format!("h{index}");
            (host, false)
        };
        let (environment, wdir, network, is_deep, gpu_timeout) = Default::default();
        let begin = CheckRequest::Begin(Box::new(CheckConfig {
            environment,
            wdir,
            network,
            is_deep,
            gpu_timeout,
        }));
        let mut scheduler =
            Scheduler::new(Measurements::new((0..self.machines.len()).map(host)), &begin, true);
        let (mut pending, mut timing) = (Vec::new(), BTreeSet::new());
        while !scheduler.measurements.is_complete {
            for (host, request) in scheduler.take_requests() {
                if let CheckRequest::Time { test, .. } = &request {
                    assert!(timing.insert(host) && timing.insert(test.peer), "seed {seed}");
                }
                pending.push((host, request));
            }
            assert!(!pending.is_empty(), "seed {seed}: the conductor waits for nothing");
            let (host, request) = pending.swap_remove(random.usize(..pending.len()));
            let mut ended = vec![(host, request.clone())];
            if self.machines[host].results == 0 {
                ended.extend(pending.extract_if(.., |(it, _)| *it == host));
                scheduler.lose(host, "gone".into());
            } else {
                self.machines[host].results -= 1;
                scheduler.handle(
                    host,
                    self.answer(host, request, &mut random),
                    SystemTime::UNIX_EPOCH,
                );
            }
            for (host, request) in ended {
                if let CheckRequest::Time { test, .. } = request {
                    timing.retain(|&it| it != host && it != test.peer);
                }
            }
        }
        let verdict = judge(&scheduler.measurements);
        (scheduler.measurements, verdict)
    }

    fn answer(
        &mut self,
        host: usize,
        request: CheckRequest,
        random: &mut fastrand::Rng,
    ) -> CheckResult {
        let Self { machines, faults, seen, is_noisy, .. } = self;
        let (own, id) = (&machines[host], IdBytes::new([host as u8; 128]));
        let mut luck = |kind: u8, other: usize| match seen.insert((kind, host, other)) {
            true if *is_noisy && random.u8(..8) == 0 => 0.01,
            _ => 0.8 + random.f64() * 0.4,
        };
        let reach = |peer: usize| match faults.get(&(host, peer)) {
            _ if machines[peer].results == 0 => Err(Fault::NoConnection("gone".into())),
            fault => fault.cloned().map_or(Ok(()), Err),
        };
        match request {
            CheckRequest::Begin(_) => CheckResult::Begun(Box::new(own.info.clone()), Ok(id)),
            CheckRequest::Clock => CheckResult::Clock(SystemTime::UNIX_EPOCH + own.clock_ahead),
            CheckRequest::Stress => {
                let operations_per_second = own.stress.operations_per_second * luck(0, 0);
                CheckResult::Stressed(Stress { operations_per_second, ..own.stress.clone() })
            }
            CheckRequest::ListGpus => {
                let gpus = vec![Gpu::at(Vendor::Nvidia, BusId::new(0, 0)); own.gpus];
                CheckResult::Gpus(Ok(Inventory {
                    topology: HostTopology { gpus, ..HostTopology::default() },
                    driver: Some(own.driver.into()),
                    conditions: vec![Condition::default(); own.gpus],
                }))
            }
            CheckRequest::GpuTest { gpu, .. } => {
                let copies =
                    Copies { bytes_per_second: [own.copy_speed * luck(1, gpu); 3], wrong_bytes: 0 };
                let kernel = Some(Ok(KernelRun { elements: 1, wrong: 0 }));
                CheckResult::GpuTested(gpu, GpuTest::Ran { copies: Ok(copies), kernel })
            }
            CheckRequest::Contact(test) if luck(2, test.peer) < 0.5 => {
                CheckResult::Contacted(test.peer, Err(Fault::BrokeOff("noise".into())))
            }
            CheckRequest::Contact(test) => CheckResult::Contacted(test.peer, reach(test.peer)),
            CheckRequest::Time { test, .. } => {
                let speed = self.speeds.get(&(test.peer, host)).unwrap_or(&SPEED);
                let timing = Timing {
                    round_trip: Duration::from_micros(50),
                    bytes_per_second: speed * luck(3, test.peer),
                    addresses: [Ipv4Addr::LOCALHOST.into(); 2],
                    was_crowded: false,
                };
                CheckResult::Timed(test.peer, reach(test.peer).map(|()| timing))
            }
            CheckRequest::OpenRendezvous => CheckResult::Rendezvous(Ok(id)),
            CheckRequest::Reduce { id, rail: Some(_), .. } => {
                // The ID names the host that opened the rendezvous.
                let speed =
                    own.rail_speed.min(machines[usize::from(id.into_array()[0])].rail_speed);
                let reduced =
                    Reduced { bytes: speed as u64, time: Duration::from_secs(1), wrong: 0 };
                CheckResult::Reduced(if speed > 0.0 { Ok(reduced) } else { Err("silence".into()) })
            }
            CheckRequest::Reduce { .. } => {
                self.ranks.insert(host);
                let wrong = self.breaks_allreduce.into();
                CheckResult::Reduced(Ok(Reduced { bytes: 1, time: Duration::ZERO, wrong }))
            }
        }
    }
}
