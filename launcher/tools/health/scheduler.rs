//! Decides what `rcx health` measures when. It turns results into further requests, and has no I/O
//! of its own.
//!
//! A host joins as soon as it answers, so the timeouts of dead hosts and broken links overlap with
//! the timing of healthy ones. Contact tests all run at once. Timings run between disjoint pairs,
//! so a host is in at most one at any moment.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::mem;
use std::time::{Duration, SystemTime};

use super::measurements::{Allreduce, Measurements, Skew};
use super::pairs;
use super::rails::RailTests;
use super::verdict::{self, Baseline};
use crate::protocol::IdBytes;
use crate::protocol::checks::{CheckRequest, CheckResult, LinkTest};
use crate::protocol::readings::{Fault, Reduced, Timing};

/// The timeouts of a link test, and of the retry that confirms a fault. Each outlasts a lost SYN.
const CONTACT_TIMEOUTS: [Duration; 2] = [Duration::from_millis(3500), Duration::from_millis(4000)];
const WINDOW: Duration = Duration::from_millis(25);
const DEEP_WINDOW: Duration = Duration::from_millis(250);
/// The time that one host's suspect links share in each round. Many slow links confirm each other,
/// whereas a single one needs a long timing to rule out noise.
const RETEST_BUDGET: Duration = Duration::from_millis(500);
const CLOCK_SAMPLES: u32 = 3;

pub struct Scheduler {
    pub measurements: Measurements,
    checks_gpus: bool,
    hosts: Vec<Progress>,
    /// The hosts that take part, in the order in which they are paired.
    ring: Vec<usize>,
    distances: BTreeSet<usize>,
    /// By connecting host and peer.
    contacts: HashMap<(usize, usize), ContactState>,
    /// Timings that are queued or running.
    timings: usize,
    has_new_timings: bool,
    /// Requests without an answer, on all hosts.
    unanswered: usize,
    /// Set once all other tests have ended.
    rails: Option<RailTests>,
    /// The hosts of the final allreduce, once it has begun.
    ranks: Option<Vec<usize>>,
    requests: Vec<(usize, CheckRequest)>,
}

#[derive(Default)]
struct Progress {
    unanswered: usize,
    listener: Option<IdBytes>,
    clock_samples: u32,
    clock_asked: Option<SystemTime>,
    /// Its stress test is over, so that cannot disturb the timing of its links.
    is_ready: bool,
    peers: BTreeSet<usize>,
    /// The timings in which it is to be the receiver.
    queue: VecDeque<Wanted>,
    partner: Option<usize>,
    /// The timing in which it is the receiver now.
    receiving: Option<Wanted>,
}

#[derive(Clone, Copy)]
struct Wanted {
    sender: usize,
    window: Duration,
    enough: f64,
}

#[derive(Default)]
struct ContactState {
    has_contact: bool,
    /// The number of consecutive failures.
    failures: usize,
}

impl Scheduler {
    pub fn new(mut measurements: Measurements, begin: &CheckRequest, checks_gpus: bool) -> Self {
        let ring: Vec<usize> = (0..measurements.hosts.len())
            .filter(|&host| !measurements.hosts[host].is_excluded)
            .collect();
        let limit = pairs::all_pairs_limit(measurements.is_deep);
        measurements.is_sampled = ring.len() > limit;
        measurements.is_complete = ring.is_empty();
        let mut scheduler = Self {
            hosts: measurements.hosts.iter().map(|_| Progress::default()).collect(),
            measurements,
            checks_gpus,
            distances: pairs::distances(ring.len(), limit),
            ring: ring.clone(),
            contacts: HashMap::new(),
            timings: 0,
            has_new_timings: false,
            unanswered: 0,
            rails: None,
            ranks: None,
            requests: Vec::new(),
        };
        ring.into_iter().for_each(|host| scheduler.request(host, begin.clone()));
        scheduler
    }

    pub fn take_requests(&mut self) -> Vec<(usize, CheckRequest)> {
        mem::take(&mut self.requests)
    }

    pub fn handle(&mut self, host: usize, result: CheckResult, now: SystemTime) {
        if self.measurements.hosts[host].loss.is_some() || self.measurements.is_complete {
            return;
        }
        self.hosts[host].unanswered -= 1;
        self.unanswered -= 1;
        let record = &mut self.measurements.hosts[host];
        match result {
            CheckResult::Stuck(why) => return self.lose(host, why),
            CheckResult::Begun(info, listener) => {
                (record.info, record.reached_after) = (Some(*info), self.measurements.elapsed);
                record.listener_fault = listener.clone().err();
                self.hosts[host].listener = listener.ok();
                self.ask_clock(host, now);
            }
            CheckResult::Clock(theirs) => self.read_clock(host, theirs, now),
            CheckResult::Stressed(stress) => {
                record.stresses.push(stress);
                self.start_contacts(host);
            }
            CheckResult::Gpus(inventory) => {
                let count = inventory.as_ref().map_or(0, |it| it.topology.gpus.len());
                record.inventory = Some(inventory);
                (0..count).for_each(|gpu| self.test_gpu(host, gpu));
            }
            CheckResult::GpuTested(gpu, it) => record.gpu_tests.entry(gpu).or_default().push(it),
            CheckResult::Contacted(peer, outcome) => self.contacted(host, peer, outcome),
            CheckResult::Timed(peer, outcome) => self.timed(host, peer, outcome),
            CheckResult::Rendezvous(_) | CheckResult::Reduced(_) if self.ranks.is_none() => {
                self.take_rail_result(host, result)
            }
            CheckResult::Rendezvous(Ok(id)) => {
                let ranks = self.ranks.clone().unwrap_or_default();
                let size = ranks.len() as u32;
                (0..).zip(ranks).for_each(|(rank, it)| {
                    self.request(it, CheckRequest::Reduce { id, rank, size, rail: None })
                });
            }
            CheckResult::Rendezvous(Err(why)) | CheckResult::Reduced(Err(why)) => {
                let why = format!("on {}: {why}", record.host);
                return self.finish(Err(why));
            }
            CheckResult::Reduced(Ok(reduced)) if self.unanswered == 0 => {
                return self.finish(Ok(reduced));
            }
            CheckResult::Reduced(Ok(_)) => {}
        }
        self.advance();
    }

    pub fn lose(&mut self, host: usize, why: String) {
        if self.measurements.hosts[host].loss.is_some() || self.measurements.is_complete {
            return;
        }
        self.measurements.hosts[host].loss = Some(why);
        if self.ranks.as_ref().is_some_and(|ranks| ranks.contains(&host)) {
            return self.finish(Err(format!("{} was lost", self.measurements.hosts[host].host)));
        }
        self.rails.iter_mut().for_each(|it| it.abandon(host));
        let lost = &mut self.hosts[host];
        lost.is_ready = false;
        self.unanswered -= mem::take(&mut lost.unanswered);
        self.timings -= mem::take(&mut lost.queue).len();
        for peer in mem::take(&mut lost.peers) {
            let queue = &mut self.hosts[peer].queue;
            let before = queue.len();
            queue.retain(|it| it.sender != host);
            self.timings -= before - queue.len();
        }
        self.release(host);
        self.advance();
    }

    fn request(&mut self, host: usize, request: CheckRequest) {
        self.hosts[host].unanswered += 1;
        self.unanswered += 1;
        self.requests.push((host, request));
    }

    fn ask_clock(&mut self, host: usize, now: SystemTime) {
        self.hosts[host].clock_asked = Some(now);
        self.request(host, CheckRequest::Clock);
    }

    /// Estimates the host's clock skew. It read its clock at some moment between the request and
    /// the result.
    fn read_clock(&mut self, host: usize, theirs: SystemTime, now: SystemTime) {
        let ahead_of = |ours| match theirs.duration_since(ours) {
            Ok(ahead) => ahead.as_secs_f64(),
            Err(behind) => -behind.duration().as_secs_f64(),
        };
        let (most, least) = (ahead_of(self.hosts[host].clock_asked.unwrap_or(now)), ahead_of(now));
        let skew = Skew { seconds: most.midpoint(least), uncertainty: (most - least).abs() / 2.0 };
        let clock = &mut self.measurements.hosts[host].clock;
        *clock = clock.filter(|best| best.uncertainty < skew.uncertainty).or(Some(skew));
        self.hosts[host].clock_samples += 1;
        match self.hosts[host].clock_samples.cmp(&CLOCK_SAMPLES) {
            Ordering::Less => return self.ask_clock(host, now),
            Ordering::Equal => self.request(host, CheckRequest::Stress),
            Ordering::Greater => return,
        }
        if self.checks_gpus {
            self.request(host, CheckRequest::ListGpus);
        }
    }

    fn test_gpu(&mut self, host: usize, gpu: usize) {
        let Some(inventory) = self.measurements.hosts[host].gpus() else { return };
        let shown = inventory.topology.show_only(&[gpu]).into_iter();
        let shown = shown.map(|(name, value)| (name.into(), value.map(Into::into))).collect();
        self.request(host, CheckRequest::GpuTest { gpu, shown });
    }

    /// Starts contact tests in both directions between the host and each of its peers that is
    /// ready.
    fn start_contacts(&mut self, host: usize) {
        if self.hosts[host].is_ready || self.hosts[host].listener.is_none() {
            return;
        }
        self.hosts[host].is_ready = true;
        let place = self.ring.partition_point(|&it| it < host);
        for peer in pairs::peers(place, self.ring.len(), &self.distances) {
            let peer = self.ring[peer];
            if self.hosts[peer].is_ready {
                for (caller, called) in [(host, peer), (peer, host)] {
                    self.hosts[caller].peers.insert(called);
                    let test = self.test(caller, called);
                    self.request(caller, CheckRequest::Contact(test));
                }
            }
        }
    }

    fn test(&mut self, caller: usize, peer: usize) -> LinkTest {
        let failures = self.contacts.entry((caller, peer)).or_default().failures;
        let listener = self.hosts[peer].listener.expect("only hosts with a listener are tested");
        LinkTest {
            peer,
            listener,
            limit: CONTACT_TIMEOUTS[failures.min(CONTACT_TIMEOUTS.len() - 1)],
        }
    }

    /// Records a failed test, and returns whether to repeat it. Corrupted data needs no
    /// confirmation.
    fn note_fault(&mut self, caller: usize, peer: usize, fault: Fault) -> bool {
        let failures = &mut self.contacts.entry((caller, peer)).or_default().failures;
        *failures += 1;
        let is_certain = fault == Fault::Corrupted || *failures >= CONTACT_TIMEOUTS.len();
        if is_certain {
            self.measurements.directions.entry((caller, peer)).or_default().fault = Some(fault);
            // Ping the peer. If it has died, the verdict must wait until it is reported lost.
            self.request(peer, CheckRequest::Clock);
        }
        !is_certain
    }

    fn contacted(&mut self, caller: usize, peer: usize, outcome: Result<(), Fault>) {
        if !self.hosts[peer].is_ready {
            return;
        }
        if let Err(fault) = outcome {
            if self.note_fault(caller, peer, fault) {
                let test = self.test(caller, peer);
                self.request(caller, CheckRequest::Contact(test));
            }
            return;
        }
        self.contacts.insert((caller, peer), ContactState { has_contact: true, failures: 0 });
        if self.contacts.get(&(peer, caller)).is_some_and(|it| it.has_contact) {
            let window = self.window();
            for (sender, receiver) in [(caller, peer), (peer, caller)] {
                self.want(receiver, Wanted { sender, window, enough: f64::INFINITY });
            }
            self.pair_up(caller);
        }
    }

    fn window(&self) -> Duration {
        if self.measurements.is_deep { DEEP_WINDOW } else { WINDOW }
    }

    fn want(&mut self, receiver: usize, wanted: Wanted) {
        self.timings += 1;
        self.hosts[receiver].queue.push_back(wanted);
    }

    /// Starts a timing that the host is part of, if both ends of one are free.
    fn pair_up(&mut self, host: usize) {
        let is_free = |host: usize| self.hosts[host].partner.is_none();
        let queued = |receiver: usize, suits: &dyn Fn(usize) -> bool| {
            Some((receiver, self.hosts[receiver].queue.iter().position(|it| suits(it.sender))?))
        };
        let free_peers = self.hosts[host].peers.iter().filter(|&&peer| is_free(peer));
        let sending = || free_peers.clone().find_map(|&peer| queued(peer, &|it| it == host));
        let found = is_free(host).then(|| queued(host, &is_free).or_else(sending)).flatten();
        let Some((receiver, place)) = found else { return };
        let wanted = self.hosts[receiver].queue.remove(place).expect("it was just found");
        let Wanted { sender, window, enough } = wanted;
        self.hosts[receiver].receiving = Some(wanted);
        (self.hosts[receiver].partner, self.hosts[sender].partner) = (Some(sender), Some(receiver));
        let test = self.test(receiver, sender);
        self.request(receiver, CheckRequest::Time { test, window, enough });
    }

    /// Ends the timing that the host is receiving, if any, and finds both ends new partners.
    fn release(&mut self, receiver: usize) {
        let Some(Wanted { sender, .. }) = self.hosts[receiver].receiving.take() else { return };
        self.timings -= 1;
        (self.hosts[receiver].partner, self.hosts[sender].partner) = (None, None);
        self.pair_up(sender);
        self.pair_up(receiver);
    }

    fn timed(&mut self, receiver: usize, sender: usize, outcome: Result<Timing, Fault>) {
        match outcome {
            _ if !self.hosts[sender].is_ready => {}
            Ok(timing) => {
                self.contacts.entry((receiver, sender)).or_default().failures = 0;
                self.measurements.hosts[receiver].address = Some(timing.addresses[0]);
                self.measurements
                    .directions
                    .entry((sender, receiver))
                    .or_default()
                    .timings
                    .push(timing);
                self.has_new_timings = true;
            }
            Err(fault) => {
                let wanted = self.hosts[receiver].receiving;
                if let (true, Some(wanted)) = (self.note_fault(receiver, sender, fault), wanted) {
                    self.want(receiver, wanted);
                }
            }
        }
        self.release(receiver);
    }

    fn take_rail_result(&mut self, host: usize, result: CheckResult) {
        let Some(rails) = &mut self.rails else { return };
        match result {
            CheckResult::Rendezvous(Ok(id)) => {
                rails.join(host, id).into_iter().for_each(|(host, it)| self.request(host, it))
            }
            CheckResult::Reduced(outcome) => {
                self.measurements.rail_tests.extend(rails.note(host, outcome))
            }
            // The final allreduce reports a rendezvous that does not open.
            _ => rails.abandon(host),
        }
    }

    fn advance(&mut self) {
        if self.ranks.is_some() {
            return;
        }
        if self.rails.is_none()
            && self.timings == 0
            && (mem::take(&mut self.has_new_timings) || self.unanswered == 0)
        {
            self.time_suspect_links();
        }
        if self.rails.is_none() && self.unanswered == 0 {
            self.test_suspect_hosts();
        }
        if self.rails.is_none() && self.unanswered == 0 {
            let usable = verdict::judge(&self.measurements).usable();
            self.rails = Some(RailTests::among(&usable, &self.measurements));
        }
        let firsts = self.rails.as_mut().map(|it| it.start(&self.measurements));
        firsts.into_iter().flatten().for_each(|it| self.request(it, CheckRequest::OpenRendezvous));
        if self.unanswered == 0 {
            let usable = verdict::judge(&self.measurements).usable();
            match usable.first() {
                Some(&first) => self.request(first, CheckRequest::OpenRendezvous),
                None => self.measurements.is_complete = true,
            }
            self.ranks = Some(usable);
        }
    }

    fn time_suspect_links(&mut self) {
        let suspects = verdict::suspect_directions(&self.measurements);
        let mut counts: HashMap<usize, u32> = HashMap::new();
        let ends = suspects.iter().flat_map(|&((sender, receiver), _)| [sender, receiver]);
        ends.for_each(|host| *counts.entry(host).or_default() += 1);
        for &((sender, receiver), enough) in &suspects {
            let window = self.window().max(RETEST_BUDGET / counts[&sender].max(counts[&receiver]));
            self.want(receiver, Wanted { sender, window, enough });
        }
        suspects.into_iter().for_each(|((_, receiver), _)| self.pair_up(receiver));
    }

    /// Repeats the tests that looked slow, on one GPU of a host at a time since GPUs may share a
    /// PCIe switch.
    fn test_suspect_hosts(&mut self) {
        let baseline = Baseline::of(&self.measurements);
        let suspects = self.measurements.present().map(|(host, record)| {
            (
                host,
                verdict::is_stress_suspect(record, &baseline),
                verdict::suspect_gpu(record, &baseline),
            )
        });
        for (host, is_suspect, gpu) in suspects.collect::<Vec<_>>() {
            match gpu {
                Some(gpu) => self.test_gpu(host, gpu),
                None if is_suspect => self.request(host, CheckRequest::Stress),
                None => {}
            }
        }
    }

    fn finish(&mut self, outcome: Result<Reduced, String>) {
        let hosts = self.ranks.clone().unwrap_or_default();
        self.measurements.allreduce = Some(Allreduce { hosts, outcome });
        self.measurements.is_complete = true;
    }
}
