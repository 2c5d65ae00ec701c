//! Decides which ranks are stragglers, from each rank's recent intervals of work and waiting.
//!
//! In a synchronous job a slow rank makes all others wait, directly or through a third, so it is the
//! one that waits least in all its communicators together. Only durations are compared, and only
//! between ranks that should do the same work. A rank must wait less in nearly every interval, which
//! tells it from one that saves a checkpoint now and then, and from work that varies at random.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::protocol::pace::{Interval, Membership};

/// A rank is judged by this many seconds, or by [`FEWEST_INTERVALS`] if those take longer.
const WINDOW: f32 = 20.0;
const SHORTEST_WINDOW: f32 = 10.0;
const FEWEST_INTERVALS: usize = 8;
/// A rank that is late once in each step shows only in intervals that hold a whole step. So
/// intervals are also joined until they have a few calls, and until they are long.
const SCALES: [Scale; 3] = [
    Scale { seconds: 0.0, calls: 0, most_loss_by_first: 1.0 },
    Scale { seconds: 0.0, calls: 4, most_loss_by_first: 0.2 },
    Scale { seconds: 2.0, calls: 0, most_loss_by_first: 0.0 },
];
/// The least share of their time that the peers must lose. A rank that computes 10% longer costs
/// them 9%, and less where calls take much of a step.
const LEAST_LAG: f32 = 0.045;
/// A straggler is on its side of the threshold in this share of its intervals, and its peers on theirs.
const CONSISTENT: f32 = 0.75;
/// The negative logarithm of the chance that one look at a healthy job finds a straggler.
const CERTAINTY: f32 = 14.0;
/// A rank that makes more calls in a second, or waits more of the time, only measures the network.
const MOST_CALLS: f32 = 20_000.0;
const MOST_WAITING: f32 = 0.9;
/// Ranks whose rates of calls are further apart than this factor have different work.
const SIMILAR_RATE: f32 = 1.25;

#[derive(Clone, Copy)]
struct Scale {
    seconds: f32,
    calls: u32,
    /// In joined intervals, frequent checkpoints look like slow steps. So a host's first rank is
    /// blamed alone only for a loss up to this.
    most_loss_by_first: f32,
}

/// What is known of a running rank.
#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub rank: u32,
    /// The oldest first.
    pub intervals: &'a VecDeque<Interval>,
    pub memberships: &'a [Membership],
    /// Such ranks save checkpoints, evaluate and log for the others.
    pub is_first_on_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lag {
    pub rank: u32,
    /// The shares of their time that the rank and a typical peer spend in calls.
    pub waits: f32,
    pub peers_wait: f32,
    /// For how many seconds this has lasted.
    pub age: f32,
}

impl Lag {
    /// The share of the job's time that is lost.
    pub fn loss(&self) -> f32 {
        (self.peers_wait - self.waits).clamp(0.0, 0.99)
    }

    /// By what fraction a step is longer than it would be.
    pub fn slowdown(&self) -> f32 {
        self.loss() / (1.0 - self.loss())
    }
}

/// One rank's latest intervals, the newest first.
struct Window<'a> {
    of: Observed<'a>,
    intervals: Vec<Interval>,
    /// The median share of waiting.
    waits: f32,
    calls_per_second: f32,
}

/// Returns the stragglers among `ranks`, which must ascend.
pub fn find(ranks: &[Observed<'_>]) -> Vec<Lag> {
    let mut found: BTreeMap<u32, Lag> = BTreeMap::new();
    for stage in stages(ranks) {
        for scale in SCALES {
            let mut windows: Vec<Window<'_>> =
                stage.iter().filter_map(|&it| Window::new(it, scale)).collect();
            windows.sort_by(|a, b| a.calls_per_second.total_cmp(&b.calls_per_second));
            let are_alike = |a: &Window<'_>, b: &Window<'_>| {
                b.calls_per_second <= a.calls_per_second * SIMILAR_RATE
            };
            for peers in windows.chunk_by_mut(are_alike) {
                for lag in compare(peers, scale, CERTAINTY + (ranks.len() as f32).ln()) {
                    found.entry(lag.rank).or_insert(lag);
                }
            }
        }
    }
    found.into_values().collect()
}

/// Groups the ranks that wait for each other, through any chain of communicators, and that have the
/// same depth in a pipeline.
fn stages<'a>(ranks: &[Observed<'a>]) -> impl Iterator<Item = Vec<Observed<'a>>> {
    let memberships = || {
        let all = ranks.iter().enumerate();
        all.flat_map(|(index, it)| it.memberships.iter().map(move |member| (index, member)))
    };
    let index_of: HashMap<(u64, u32), usize> =
        memberships().map(|(index, it)| ((it.communicator, it.rank), index)).collect();

    let mut parents: Vec<usize> = (0..ranks.len()).collect();
    let mut first_members: HashMap<u64, usize> = HashMap::new();
    let mut neighbours: Vec<(usize, usize)> = Vec::new();
    for (index, member) in memberships() {
        let first = *first_members.entry(member.communicator).or_insert(index);
        let (ours, theirs) = (root(&mut parents, index), root(&mut parents, first));
        parents[ours] = theirs;
        let neighbour = member.neighbour.and_then(|it| index_of.get(&(member.communicator, it)));
        neighbours.extend(neighbour.map(|&other| (index.max(other), index.min(other))));
    }
    let mut depths = vec![0; ranks.len()];
    neighbours.sort_unstable();
    for (later, earlier) in neighbours.into_iter().filter(|(later, earlier)| later != earlier) {
        depths[later] = depths[later].max(depths[earlier] + 1);
    }

    let mut stages: BTreeMap<(usize, u32), Vec<Observed<'a>>> = BTreeMap::new();
    for (index, &rank) in ranks.iter().enumerate() {
        stages.entry((root(&mut parents, index), depths[index])).or_default().push(rank);
    }
    stages.into_values()
}

/// The "find" of a union-find.
fn root(parents: &mut [usize], mut index: usize) -> usize {
    while parents[index] != index {
        parents[index] = parents[parents[index]];
        index = parents[index];
    }
    index
}

fn compare(ranks: &mut [Window<'_>], scale: Scale, certainty: f32) -> Vec<Lag> {
    // Up to half of the ranks may be slow, as when one of two hosts is.
    ranks.sort_by(|a, b| a.waits.total_cmp(&b.waits));
    let (suspects, healthy) = ranks.split_at(ranks.len() / 2);
    let typical = &healthy[0];
    let spread = healthy[healthy.len() / 2].waits - typical.waits;
    let stands_out = |it: &&Window<'_>| {
        typical.waits - it.waits
            >= LEAST_LAG.max(if healthy.len() > 2 { 4.0 * spread } else { 0.0 })
    };
    let suspects: Vec<&Window<'_>> = (suspects.iter().take_while(stands_out))
        .filter(|it| it.waits < MOST_WAITING && it.calls_per_second < MOST_CALLS)
        .collect();
    if suspects.is_empty() {
        return Vec::new();
    }
    let mut shares: Vec<f32> =
        healthy.iter().flat_map(|it| &it.intervals).map(|it| it.share()).collect();
    shares.sort_by(f32::total_cmp);

    let judge = |suspect: &Window<'_>| {
        let threshold = (suspect.waits + typical.waits) / 2.0;
        let count = suspect.intervals.len() as f32;
        let below = suspect.intervals.iter().filter(|it| it.share() < threshold).count() as f32;
        // How often a healthy rank is below the threshold. Few samples cannot show it to be rare.
        let by_chance = shares.partition_point(|&it| it < threshold) as f32 + 1.0;
        let by_chance = (by_chance / (shares.len() as f32 + 2.0)).max(0.05);
        let is_certain = below / count >= CONSISTENT
            && by_chance <= 1.0 - CONSISTENT
            && count * divergence(below / count, by_chance) >= certainty;
        let (waits, peers_wait) = (suspect.waits_now(), typical.waits_now());
        let age = time_above(typical.of.intervals, (waits + peers_wait) / 2.0);
        let lag = Lag { rank: suspect.of.rank, waits, peers_wait, age };
        let may_be_saving = suspect.of.is_first_on_host && lag.loss() > scale.most_loss_by_first;
        (is_certain && lag.loss() >= LEAST_LAG).then_some((lag, may_be_saving))
    };
    let found: Vec<(Lag, bool)> = suspects.into_iter().filter_map(judge).collect();
    let is_explained = found.iter().all(|&(_, may_be_saving)| may_be_saving);
    found.into_iter().filter(|_| !is_explained).map(|(lag, _)| lag).collect()
}

/// The Kullback-Leibler divergence of two coins. By Chernoff's bound, n tosses of the second show
/// the first's share of heads with a chance below exp(-n * divergence).
fn divergence(seen: f32, expected: f32) -> f32 {
    let term = |p: f32, q: f32| if p > 0.0 { p * (p / q).ln() } else { 0.0 };
    term(seen, expected) + term(1.0 - seen, 1.0 - expected)
}

/// The length of the final stretch in which the waiting most exceeds `threshold`.
fn time_above(intervals: &VecDeque<Interval>, threshold: f32) -> f32 {
    let sums = intervals.iter().rev().scan((0.0, 0.0), |(seconds, excess), it| {
        // One long wait, as for a checkpoint, must not outweigh what came after it.
        *excess += (it.share().min(8.0 * threshold) - threshold) * it.seconds.min(2.0);
        *seconds += it.seconds;
        Some((*seconds, *excess))
    });
    sums.max_by(|a: &(f32, f32), b| a.1.total_cmp(&b.1)).map_or(0.0, |(seconds, _)| seconds)
}

impl<'a> Window<'a> {
    /// Returns `None` if there are too few intervals.
    fn new(of: Observed<'a>, scale: Scale) -> Option<Self> {
        let (mut intervals, mut open, mut all) =
            (Vec::new(), Interval::default(), Interval::default());
        for &interval in of.intervals.iter().rev() {
            open = open.plus(interval);
            if open.seconds >= scale.seconds && open.calls >= scale.calls {
                // A pause counts as a short interval, so that it cannot fill the window.
                all = all.plus(Interval { seconds: open.seconds.min(WINDOW / 4.0), ..open });
                intervals.push(std::mem::take(&mut open));
                if all.seconds >= WINDOW && intervals.len() >= FEWEST_INTERVALS {
                    break;
                }
            }
        }
        if all.seconds < SHORTEST_WINDOW || intervals.len() < FEWEST_INTERVALS {
            return None;
        }
        let mut shares: Vec<f32> = intervals.iter().map(|it| it.share()).collect();
        let waits = *shares.select_nth_unstable_by(intervals.len() / 2, f32::total_cmp).1;
        Some(Self { of, intervals, waits, calls_per_second: all.calls as f32 / all.seconds })
    }

    /// The share of waiting in the newer half of the window, less its extremes.
    fn waits_now(&self) -> f32 {
        let mut newer = self.intervals[..self.intervals.len() / 2].to_vec();
        newer.sort_by(|a, b| a.share().total_cmp(&b.share()));
        let extremes = newer.len() / 8;
        let kept = &newer[extremes..newer.len() - extremes];
        kept.iter().copied().fold(Interval::default(), Interval::plus).share()
    }
}
