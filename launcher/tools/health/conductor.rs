//! Decides what is measured when. It turns answers into orders, and has no I/O of its own.
//!
//! A host joins in as soon as it answers, so the wait for a dead host, the wait for a broken link
//! and the timing of sound links all overlap. Contacts run all at once. Timings run between
//! disjoint pairs: a host is in at most one at any moment.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::mem;
use std::time::{Duration, SystemTime};

use super::pairs;
use super::survey::{Allreduce, Skew, Survey};
use super::verdict::{self, Norms};
use crate::protocol::IdBytes;
use crate::protocol::facts::{Fault, Reduced, Timing};
use crate::protocol::orders::{Answer, Call, Order};

/// For a call, and for the second one that confirms a fault. Each outlasts a lost SYN.
const CALL_LIMITS: [Duration; 2] = [Duration::from_millis(3500), Duration::from_millis(4000)];
const WINDOW: Duration = Duration::from_millis(25);
const DEEP_WINDOW: Duration = Duration::from_millis(250);
/// A host's suspect links share this in each round: many confirm each other, and a lone one needs
/// long enough to rule out noise.
const SECOND_LOOK: Duration = Duration::from_millis(500);
const CLOCK_SAMPLES: u32 = 3;

pub struct Conductor {
    pub survey: Survey,
    checks_gpus: bool,
    hosts: Vec<Progress>,
    /// The hosts that take part, in the order in which they are paired.
    ring: Vec<usize>,
    distances: BTreeSet<usize>,
    /// By caller and peer.
    calls: HashMap<(usize, usize), CallState>,
    /// Timings that are queued or running.
    timings: usize,
    has_new_timings: bool,
    /// Orders without an answer, on all hosts.
    unanswered: usize,
    /// The allreduce's hosts, once it has begun.
    ranks: Option<Vec<usize>>,
    orders: Vec<(usize, Order)>,
}

#[derive(Default)]
struct Progress {
    unanswered: usize,
    door: Option<IdBytes>,
    clock_samples: u32,
    clock_asked: Option<SystemTime>,
    /// Its own checks no longer disturb its links.
    is_ready: bool,
    peers: BTreeSet<usize>,
    /// What it is to receive.
    queue: VecDeque<Wanted>,
    partner: Option<usize>,
    /// What it is receiving.
    receiving: Option<Wanted>,
}

#[derive(Clone, Copy)]
struct Wanted {
    sender: usize,
    window: Duration,
    enough: f64,
}

#[derive(Default)]
struct CallState {
    has_contact: bool,
    /// In a row.
    failures: usize,
}

impl Conductor {
    pub fn new(mut survey: Survey, begin: &Order, checks_gpus: bool) -> Self {
        let ring: Vec<usize> =
            (0..survey.hosts.len()).filter(|&host| !survey.hosts[host].is_excluded).collect();
        let limit = pairs::all_pairs_limit(survey.is_deep);
        survey.is_sampled = ring.len() > limit;
        survey.is_complete = ring.is_empty();
        let mut conductor = Self {
            hosts: survey.hosts.iter().map(|_| Progress::default()).collect(),
            survey,
            checks_gpus,
            distances: pairs::distances(ring.len(), limit),
            ring: ring.clone(),
            calls: HashMap::new(),
            timings: 0,
            has_new_timings: false,
            unanswered: 0,
            ranks: None,
            orders: Vec::new(),
        };
        ring.into_iter().for_each(|host| conductor.order(host, begin.clone()));
        conductor
    }

    pub fn take_orders(&mut self) -> Vec<(usize, Order)> {
        mem::take(&mut self.orders)
    }

    pub fn hear(&mut self, host: usize, answer: Answer, now: SystemTime) {
        if self.survey.hosts[host].loss.is_some() || self.survey.is_complete {
            return;
        }
        self.hosts[host].unanswered -= 1;
        self.unanswered -= 1;
        let record = &mut self.survey.hosts[host];
        match answer {
            Answer::Stuck(why) => return self.lose(host, why),
            Answer::Begun(facts, door) => {
                (record.facts, record.reached_after) = (Some(*facts), self.survey.elapsed);
                record.door_fault = door.clone().err();
                self.hosts[host].door = door.ok();
                self.ask_clock(host, now);
            }
            Answer::Clock(theirs) => self.read_clock(host, theirs, now),
            Answer::Stressed(stress) => {
                record.stresses.push(stress);
                self.introduce(host);
            }
            Answer::Gpus(inventory) => {
                let count = inventory.as_ref().map_or(0, |it| it.topology.gpus.len());
                record.inventory = Some(inventory);
                (0..count).for_each(|gpu| self.exercise(host, gpu));
            }
            Answer::Exercised(gpu, it) => record.exercises.entry(gpu).or_default().push(it),
            Answer::Contacted(peer, outcome) => self.contacted(host, peer, outcome),
            Answer::Timed(peer, outcome) => self.timed(host, peer, outcome),
            Answer::Meeting(Ok(id)) => {
                let ranks = self.ranks.clone().unwrap_or_default();
                let size = ranks.len() as u32;
                (0..)
                    .zip(ranks)
                    .for_each(|(rank, it)| self.order(it, Order::Reduce { id, rank, size }));
            }
            Answer::Meeting(Err(why)) | Answer::Reduced(Err(why)) => {
                let why = format!("on {}: {why}", record.host);
                return self.finish(Err(why));
            }
            Answer::Reduced(Ok(reduced)) if self.unanswered == 0 => {
                return self.finish(Ok(reduced));
            }
            Answer::Reduced(Ok(_)) => {}
        }
        self.advance();
    }

    pub fn lose(&mut self, host: usize, why: String) {
        if self.survey.hosts[host].loss.is_some() || self.survey.is_complete {
            return;
        }
        self.survey.hosts[host].loss = Some(why);
        if self.ranks.as_ref().is_some_and(|ranks| ranks.contains(&host)) {
            return self.finish(Err(format!("{} was lost", self.survey.hosts[host].host)));
        }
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

    fn order(&mut self, host: usize, order: Order) {
        self.hosts[host].unanswered += 1;
        self.unanswered += 1;
        self.orders.push((host, order));
    }

    fn ask_clock(&mut self, host: usize, now: SystemTime) {
        self.hosts[host].clock_asked = Some(now);
        self.order(host, Order::Clock);
    }

    /// The host read its clock at some moment between the question and the answer.
    fn read_clock(&mut self, host: usize, theirs: SystemTime, now: SystemTime) {
        let ahead_of = |ours| match theirs.duration_since(ours) {
            Ok(ahead) => ahead.as_secs_f64(),
            Err(behind) => -behind.duration().as_secs_f64(),
        };
        let (most, least) = (ahead_of(self.hosts[host].clock_asked.unwrap_or(now)), ahead_of(now));
        let skew = Skew { seconds: most.midpoint(least), uncertainty: (most - least).abs() / 2.0 };
        let clock = &mut self.survey.hosts[host].clock;
        *clock = clock.filter(|best| best.uncertainty < skew.uncertainty).or(Some(skew));
        self.hosts[host].clock_samples += 1;
        match self.hosts[host].clock_samples.cmp(&CLOCK_SAMPLES) {
            Ordering::Less => return self.ask_clock(host, now),
            Ordering::Equal => self.order(host, Order::Stress),
            Ordering::Greater => return,
        }
        if self.checks_gpus {
            self.order(host, Order::ListGpus);
        }
    }

    fn exercise(&mut self, host: usize, gpu: usize) {
        let Some(inventory) = self.survey.hosts[host].gpus() else { return };
        let shown = inventory.topology.show_only(&[gpu]).into_iter();
        let shown = shown.map(|(name, value)| (name.into(), value.map(Into::into))).collect();
        self.order(host, Order::Exercise { gpu, shown });
    }

    /// Has the host call each of its peers that is ready, and be called by it.
    fn introduce(&mut self, host: usize) {
        if self.hosts[host].is_ready || self.hosts[host].door.is_none() {
            return;
        }
        self.hosts[host].is_ready = true;
        let place = self.ring.partition_point(|&it| it < host);
        for peer in pairs::peers(place, self.ring.len(), &self.distances) {
            let peer = self.ring[peer];
            if self.hosts[peer].is_ready {
                for (caller, called) in [(host, peer), (peer, host)] {
                    self.hosts[caller].peers.insert(called);
                    let call = self.call(caller, called);
                    self.order(caller, Order::Contact(call));
                }
            }
        }
    }

    fn call(&mut self, caller: usize, peer: usize) -> Call {
        let failures = self.calls.entry((caller, peer)).or_default().failures;
        let door = self.hosts[peer].door.expect("only hosts with a door are introduced");
        Call { peer, door, limit: CALL_LIMITS[failures.min(CALL_LIMITS.len() - 1)] }
    }

    /// Returns whether the call is to be made again. Wrong data needs no confirmation.
    fn note_fault(&mut self, caller: usize, peer: usize, fault: Fault) -> bool {
        let failures = &mut self.calls.entry((caller, peer)).or_default().failures;
        *failures += 1;
        let is_certain = fault == Fault::Corrupted || *failures >= CALL_LIMITS.len();
        if is_certain {
            self.survey.ways.entry((caller, peer)).or_default().fault = Some(fault);
            // If the peer has died, the verdict must wait for that to show.
            self.order(peer, Order::Clock);
        }
        !is_certain
    }

    fn contacted(&mut self, caller: usize, peer: usize, outcome: Result<(), Fault>) {
        if !self.hosts[peer].is_ready {
            return;
        }
        if let Err(fault) = outcome {
            if self.note_fault(caller, peer, fault) {
                let call = self.call(caller, peer);
                self.order(caller, Order::Contact(call));
            }
            return;
        }
        self.calls.insert((caller, peer), CallState { has_contact: true, failures: 0 });
        if self.calls.get(&(peer, caller)).is_some_and(|it| it.has_contact) {
            let window = self.window();
            for (sender, receiver) in [(caller, peer), (peer, caller)] {
                self.want(receiver, Wanted { sender, window, enough: f64::INFINITY });
            }
            self.pair_up(caller);
        }
    }

    fn window(&self) -> Duration {
        if self.survey.is_deep { DEEP_WINDOW } else { WINDOW }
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
        let call = self.call(receiver, sender);
        self.order(receiver, Order::Time { call, window, enough });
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
                self.calls.entry((receiver, sender)).or_default().failures = 0;
                self.survey.hosts[receiver].address = Some(timing.addresses[0]);
                self.survey.ways.entry((sender, receiver)).or_default().timings.push(timing);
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

    fn advance(&mut self) {
        if self.ranks.is_some() {
            return;
        }
        if self.timings == 0 && (mem::take(&mut self.has_new_timings) || self.unanswered == 0) {
            self.time_suspect_links();
        }
        if self.unanswered == 0 {
            self.test_suspect_hosts();
        }
        if self.unanswered == 0 {
            let usable = verdict::judge(&self.survey).usable();
            match usable.first() {
                Some(&first) => self.order(first, Order::Meet),
                None => self.survey.is_complete = true,
            }
            self.ranks = Some(usable);
        }
    }

    fn time_suspect_links(&mut self) {
        let suspects = verdict::suspect_ways(&self.survey);
        let mut counts: HashMap<usize, u32> = HashMap::new();
        let ends = suspects.iter().flat_map(|&((sender, receiver), _)| [sender, receiver]);
        ends.for_each(|host| *counts.entry(host).or_default() += 1);
        for &((sender, receiver), enough) in &suspects {
            let window = self.window().max(SECOND_LOOK / counts[&sender].max(counts[&receiver]));
            self.want(receiver, Wanted { sender, window, enough });
        }
        suspects.into_iter().for_each(|((_, receiver), _)| self.pair_up(receiver));
    }

    /// One GPU of a host at a time, since neighbours may share their way to it.
    fn test_suspect_hosts(&mut self) {
        let norms = Norms::of(&self.survey);
        let suspects = self.survey.present().map(|(host, record)| {
            (host, verdict::is_stress_suspect(record, &norms), verdict::suspect_gpu(record, &norms))
        });
        for (host, is_suspect, gpu) in suspects.collect::<Vec<_>>() {
            match gpu {
                Some(gpu) => self.exercise(host, gpu),
                None if is_suspect => self.order(host, Order::Stress),
                None => {}
            }
        }
    }

    fn finish(&mut self, outcome: Result<Reduced, String>) {
        let hosts = self.ranks.clone().unwrap_or_default();
        self.survey.allreduce = Some(Allreduce { hosts, outcome });
        self.survey.is_complete = true;
    }
}
