//! A made-up fleet that answers the conductor's orders.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, SystemTime};

use rcx_runtime::topology::{BusId, Gpu, HostTopology, Vendor};

use crate::protocol::IdBytes;
use crate::protocol::facts::*;
use crate::protocol::orders::{Answer, Briefing, Order};
use crate::spec::Host;
use crate::tools::health::conductor::Conductor;
use crate::tools::health::survey::Survey;
use crate::tools::health::verdict::{Verdict, judge};

pub const SPEED: f64 = 1e9;

#[derive(Clone)]
pub struct Machine {
    pub facts: Facts,
    pub stress: Stress,
    pub gpus: usize,
    pub driver: &'static str,
    pub copy_speed: f64,
    pub clock_ahead: Duration,
    /// It is lost in place of this answer.
    pub answers: usize,
}

#[derive(Default)]
pub struct World {
    pub machines: Vec<Machine>,
    /// By caller and peer.
    pub faults: BTreeMap<(usize, usize), Fault>,
    /// By sender and receiver.
    pub speeds: BTreeMap<(usize, usize), f64>,
    /// The first measurement of everything may be a hundred times too slow, and the first call fail.
    pub is_noisy: bool,
    pub breaks_allreduce: bool,
    /// The hosts that took part in the allreduce.
    pub ranks: BTreeSet<usize>,
    pub seen: BTreeSet<(u8, usize, usize)>,
}

impl World {
    pub fn of(hosts: usize) -> Self {
        let room = Room { free: 1 << 38, total: 1 << 39 };
        let facts = Facts {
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
            ports: vec![Port {
                name: "p".into(),
                state: "ACTIVE".into(),
                gigabits_per_second: 400,
            }],
            ..Facts::default()
        };
        let machine = Machine {
            facts,
            stress: Stress {
                operations_per_second: SPEED,
                bytes_per_second: SPEED,
                ..Stress::default()
            },
            gpus: 2,
            driver: "580",
            copy_speed: SPEED,
            clock_ahead: Duration::from_secs(60),
            answers: usize::MAX,
        };
        Self { machines: vec![machine; hosts], ..Self::default() }
    }

    pub fn break_pair(&mut self, first: usize, second: usize) {
        self.faults.insert((first, second), Fault::NoConnection("no answer".into()));
    }

    /// Fails if the conductor stalls, or times two links of one host at once.
    pub fn check(&mut self, seed: u64) -> (Survey, Verdict) {
        let mut random = fastrand::Rng::with_seed(seed);
        let host = |index| {
            let mut host = Host::default();
            host.name = format!("h{index}");
            (host, false)
        };
        let (environment, wdir, network, is_deep, gpu_timeout) = Default::default();
        let begin =
            Order::Begin(Box::new(Briefing { environment, wdir, network, is_deep, gpu_timeout }));
        let mut conductor =
            Conductor::new(Survey::new((0..self.machines.len()).map(host)), &begin, true);
        let (mut pending, mut timing) = (Vec::new(), BTreeSet::new());
        while !conductor.survey.is_complete {
            for (host, order) in conductor.take_orders() {
                if let Order::Time { call, .. } = &order {
                    assert!(timing.insert(host) && timing.insert(call.peer), "seed {seed}");
                }
                pending.push((host, order));
            }
            assert!(!pending.is_empty(), "seed {seed}: the conductor waits for nothing");
            let (host, order) = pending.swap_remove(random.usize(..pending.len()));
            let mut ended = vec![(host, order.clone())];
            if self.machines[host].answers == 0 {
                ended.extend(pending.extract_if(.., |(it, _)| *it == host));
                conductor.lose(host, "gone".into());
            } else {
                self.machines[host].answers -= 1;
                conductor.hear(host, self.answer(host, order, &mut random), SystemTime::UNIX_EPOCH);
            }
            for (host, order) in ended {
                if let Order::Time { call, .. } = order {
                    timing.retain(|&it| it != host && it != call.peer);
                }
            }
        }
        let verdict = judge(&conductor.survey);
        (conductor.survey, verdict)
    }

    fn answer(&mut self, host: usize, order: Order, random: &mut fastrand::Rng) -> Answer {
        let Self { machines, faults, seen, is_noisy, .. } = self;
        let (own, id) = (&machines[host], IdBytes::new([0; 128]));
        let mut luck = |kind: u8, other: usize| match seen.insert((kind, host, other)) {
            true if *is_noisy && random.u8(..8) == 0 => 0.01,
            _ => 0.8 + random.f64() * 0.4,
        };
        let reach = |peer: usize| match faults.get(&(host, peer)) {
            _ if machines[peer].answers == 0 => Err(Fault::NoConnection("gone".into())),
            fault => fault.cloned().map_or(Ok(()), Err),
        };
        match order {
            Order::Begin(_) => Answer::Begun(Box::new(own.facts.clone()), Ok(id)),
            Order::Clock => Answer::Clock(SystemTime::UNIX_EPOCH + own.clock_ahead),
            Order::Stress => {
                let operations_per_second = own.stress.operations_per_second * luck(0, 0);
                Answer::Stressed(Stress { operations_per_second, ..own.stress.clone() })
            }
            Order::ListGpus => {
                let gpus = vec![Gpu::at(Vendor::Nvidia, BusId::new(0, 0)); own.gpus];
                Answer::Gpus(Ok(Inventory {
                    topology: HostTopology { gpus, ..HostTopology::default() },
                    driver: Some(own.driver.into()),
                    conditions: vec![Condition::default(); own.gpus],
                }))
            }
            Order::Exercise { gpu, .. } => {
                let copies =
                    Copies { bytes_per_second: [own.copy_speed * luck(1, gpu); 3], wrong_bytes: 0 };
                let kernel = Some(Ok(KernelRun { elements: 1, wrong: 0 }));
                Answer::Exercised(gpu, Exercise::Ran { copies: Ok(copies), kernel })
            }
            Order::Contact(call) if luck(2, call.peer) < 0.5 => {
                Answer::Contacted(call.peer, Err(Fault::BrokeOff("noise".into())))
            }
            Order::Contact(call) => Answer::Contacted(call.peer, reach(call.peer)),
            Order::Time { call, .. } => {
                let speed = self.speeds.get(&(call.peer, host)).unwrap_or(&SPEED);
                let timing = Timing {
                    round_trip: Duration::from_micros(50),
                    bytes_per_second: speed * luck(3, call.peer),
                    addresses: [Ipv4Addr::LOCALHOST.into(); 2],
                    was_crowded: false,
                };
                Answer::Timed(call.peer, reach(call.peer).map(|()| timing))
            }
            Order::Meet => Answer::Meeting(Ok(id)),
            Order::Reduce { .. } => {
                self.ranks.insert(host);
                let wrong = self.breaks_allreduce.into();
                Answer::Reduced(Ok(Reduced { bytes: 1, time: Duration::ZERO, wrong }))
            }
        }
    }
}
