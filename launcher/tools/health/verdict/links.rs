//! Judges each link between two hosts against the cluster's usual speed and round trip.

use std::collections::BTreeSet;
use std::time::Duration;

use super::baseline::median;
use super::{Finding, Status};
use crate::base::format;
use crate::protocol::readings::Fault;
use crate::tools::health::measurements::{Direction, MEASUREMENTS, Measurements};

/// A direction gets a warning below the usual speed divided by `SLOW`, and fails below it divided
/// by `CRAWLING`.
const SLOW: f64 = 2.5;
const CRAWLING: f64 = 10.0;
/// Both limits are divided by this for a timing during which the CPUs were oversubscribed.
const CROWDED: f64 = 4.0;
/// One TCP stream does not fill a fast interface, but it gets more than this share.
const SHARE_OF_INTERFACE: f64 = 1.0 / 50.0;
const LATE_FACTOR: u32 = 10;
const LATE_MARGIN: Duration = Duration::from_millis(2);

/// The link between two hosts, both ways.
#[derive(Clone, Debug)]
pub struct Link {
    /// The earlier host of the list first.
    pub ends: [usize; 2],
    pub finding: Finding,
    /// The speed at which each end sends.
    pub bytes_per_second: [Option<f64>; 2],
    pub round_trip: Option<Duration>,
    /// The host whose fault this is, if it is not the link's own.
    pub culprit: Option<usize>,
}

/// The speed and round trip of a healthy link in this cluster.
#[derive(Clone, Copy, Debug)]
pub struct Usual {
    pub bytes_per_second: f64,
    pub round_trip: Duration,
}

impl Usual {
    /// The median of the first timings. With up to three hosts, one bad host has most of the links,
    /// so this takes a timing better than all that such a host could affect.
    pub fn of(measurements: &Measurements) -> Option<Self> {
        let is_sound = sound_ends(measurements);
        let directions = measurements.present_directions().filter(|&(ends, _)| is_sound(ends));
        let firsts = directions.filter_map(|(_, direction)| direction.timings.first());
        let (mut rates, mut trips): (Vec<f64>, Vec<Duration>) =
            firsts.map(|it| (it.bytes_per_second, it.round_trip)).unzip();
        let last = rates.len().checked_sub(1)?;
        let spoilt = (2 * (measurements.present().count() - 1)).min(last);
        let place = if measurements.present().count() <= 3 { spoilt } else { rates.len() / 2 };
        Some(Self {
            bytes_per_second: *rates.select_nth_unstable_by(place, f64::total_cmp).1,
            round_trip: *trips.select_nth_unstable(last - place).1,
        })
    }
}

/// Returns a filter that leaves out hosts which are very slow with every peer, since a few such
/// hosts have most of the links.
fn sound_ends(measurements: &Measurements) -> impl Fn((usize, usize)) -> bool {
    let (mut sent, mut received) =
        (vec![0.0; measurements.hosts.len()], vec![0.0; measurements.hosts.len()]);
    for ((from, to), direction) in measurements.present_directions() {
        let rate = direction.timings.first().map_or(0.0, |it| it.bytes_per_second);
        (sent[from], received[to]) = (rate.max(sent[from]), rate.max(received[to]));
    }
    let bests = sent.iter().zip(&received).map(|(sent, received)| sent.min(*received));
    let usual = median(bests.filter(|&it| it > 0.0)).filter(|_| measurements.present().count() > 3);
    let bar = usual.unwrap_or(0.0) / CRAWLING;
    move |(from, to)| sent[from] >= bar && received[to] >= bar
}

/// How one direction's timings compare with what is expected of it.
struct Pace {
    rate: f64,
    /// The speed below which the direction counts as slow.
    bar: f64,
    /// The speed of the slower interface, if that is what set the bar.
    nominal: Option<u32>,
    is_crawling: bool,
    is_late: bool,
}

impl Pace {
    fn of(
        measurements: &Measurements,
        (from, to): (usize, usize),
        direction: &Direction,
        usual: Usual,
    ) -> Option<Self> {
        let (rate, round_trip) = (direction.bytes_per_second()?, direction.round_trip()?);
        let leniency =
            if direction.timings.iter().any(|it| it.was_crowded) { CROWDED } else { 1.0 };
        let speed = |host: usize| measurements.hosts[host].interface()?.megabits_per_second;
        let floor = |megabits: u32| f64::from(megabits) * 125e3 * SHARE_OF_INTERFACE;
        let beside_others = usual.bytes_per_second / SLOW;
        let nominal = speed(from).min(speed(to)).filter(|&it| floor(it) > beside_others);
        Some(Self {
            rate,
            bar: nominal.map_or(beside_others, floor) / leniency,
            nominal,
            is_crawling: rate < usual.bytes_per_second / CRAWLING / leniency,
            is_late: round_trip > usual.round_trip * LATE_FACTOR + LATE_MARGIN.mul_f64(leniency),
        })
    }
}

/// The directions that look slow but have not been measured enough, each with the speed that would
/// clear it.
pub fn suspect_directions(measurements: &Measurements) -> Vec<((usize, usize), f64)> {
    let Some(usual) = Usual::of(measurements) else { return Vec::new() };
    let is_broken = |ends| {
        measurements.directions.get(&ends).is_some_and(|direction| direction.fault.is_some())
    };
    let suspects = measurements.present_directions().filter_map(|((from, to), direction)| {
        let pace = Pace::of(measurements, (from, to), direction, usual)?;
        let is_open = direction.timings.len() < MEASUREMENTS
            && direction.fault.is_none()
            && !is_broken((to, from));
        (is_open && (pace.rate < pace.bar || pace.is_late)).then_some(((from, to), pace.bar))
    });
    suspects.collect()
}

pub fn judge(measurements: &Measurements, usual: Option<Usual>) -> Vec<Link> {
    let pairs: BTreeSet<[usize; 2]> = measurements
        .present_directions()
        .map(|((from, to), _)| [from.min(to), from.max(to)])
        .collect();
    pairs.into_iter().map(|ends| link(measurements, ends, usual)).collect()
}

fn link(measurements: &Measurements, [first, second]: [usize; 2], usual: Option<Usual>) -> Link {
    let both = [(first, second), (second, first)];
    let directions = both.map(|ends| measurements.directions.get(&ends));
    let bytes_per_second = directions.map(|direction| direction?.bytes_per_second());
    let round_trip = directions.iter().filter_map(|&direction| direction?.round_trip()).min();
    let value = match (bytes_per_second, round_trip) {
        ([Some(there), Some(back)], Some(trip)) => {
            let (there, back, trip) = (format::rate(there), format::rate(back), format::time(trip));
            format!("{there} there, {back} back, round trip {trip}")
        }
        _ => "broken".into(),
    };
    let mut finding = Finding::new("link", value);
    for ((from, to), direction) in both.into_iter().zip(directions) {
        let Some(direction) = direction else { continue };
        let names = [from, to].map(|host| measurements.hosts[host].host.to_string());
        if let Some(fault) = &direction.fault {
            let (reason, remedy) = explain(fault, &names);
            // Wrong data matters more than whatever else is wrong.
            if *fault == Fault::Corrupted {
                finding.status = Status::Ok;
            }
            finding.raise(Status::Fail, reason, remedy);
        }
        let Some(usual) = usual.filter(|_| direction.timings.len() >= MEASUREMENTS) else {
            continue;
        };
        let Some(pace) = Pace::of(measurements, (from, to), direction, usual) else { continue };
        let expected = match pace.nominal {
            Some(megabits) => format!("their interfaces do {}", format::megabits(megabits)),
            None => format!("{} is usual", format::rate(usual.bytes_per_second)),
        };
        let (rate, [from, to]) = (format::rate(pace.rate), names);
        let slow = format!("{from} sends to {to} at {rate}, and {expected}");
        let late = format!("a round trip of {} is usual", format::time(usual.round_trip));
        let remedy =
            "Check the cables, switch ports and routes, and what other traffic they carry.";
        finding = finding
            .warn_if(pace.rate < pace.bar, &slow, remedy)
            .warn_if(pace.is_late, late, remedy)
            .fail_if(pace.is_crawling, &slow, remedy);
    }
    if finding.status == Status::Ok && bytes_per_second.contains(&None) {
        finding.value = "being measured".into();
    }
    Link { ends: [first, second], finding, bytes_per_second, round_trip, culprit: None }
}

fn explain(fault: &Fault, [caller, peer]: &[String; 2]) -> (String, &'static str) {
    match fault {
        Fault::NoConnection(attempts) => (
            format!("{caller} cannot connect to {peer} ({attempts})"),
            "Check firewalls and routes; --iface and --ports say what rcx may use.",
        ),
        Fault::LargePacketsVanish(bytes) => (
            format!(
                "small packets pass between {caller} and {peer}, but full ones ({bytes} bytes of data) vanish"
            ),
            "An MTU on the way is lower than the hosts'; raise it on the switch, or lower theirs.",
        ),
        Fault::Corrupted => (
            format!("data from {peer} arrived changed at {caller}"),
            "Turn off checksum offload to confirm it, and replace the adapter or the cable.",
        ),
        Fault::BrokeOff(cause) => (
            format!("a connection from {caller} to {peer} broke off: {cause}"),
            "Check the cables and switch ports for lost packets.",
        ),
    }
}

/// The medians of what a host sends, and of its round trips.
pub fn typical<'a>(host: usize, own: impl Iterator<Item = &'a Link>) -> Option<(f64, Duration)> {
    let (mut rates, mut trips): (Vec<f64>, Vec<Duration>) =
        own.filter_map(|link| link.sent_by(host).zip(link.round_trip)).unzip();
    rates.sort_by(f64::total_cmp);
    trips.sort();
    Some((*rates.get(rates.len() / 2)?, trips[trips.len() / 2]))
}

impl Link {
    pub fn peer_of(&self, host: usize) -> usize {
        self.ends[usize::from(self.ends[0] == host)]
    }

    pub fn sent_by(&self, host: usize) -> Option<f64> {
        self.bytes_per_second[usize::from(self.ends[1] == host)]
    }
}
