//! Turns the counts on a rank's recorder page into intervals of work and waiting. It has no clock
//! of its own, so the supervisor's simulations use it too.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use rcx_runtime::recorder::Pace;

use crate::protocol::pace::{Interval, Membership, PaceSample};

/// A little under the agent's tick.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(220);
/// A communicator, or a pipeline, is no longer in use after this long.
const LATELY: Duration = Duration::from_secs(60);
/// After this many one-way groups, two ranks stay stages of a pipeline however long its steps are.
const ONE_WAY_GROUPS_OF_A_PIPELINE: u64 = 16;
/// Older ones are dropped if the head does not take them.
const MOST_UNSENT: usize = 256;

#[derive(Default)]
pub struct PaceMeter {
    /// By communicator and rank in it.
    seen: BTreeMap<(u64, u32), Seen>,
    /// When the open interval began. `None` until the first call has ended, since start-up is no
    /// measure of a rank's pace.
    began: Option<Duration>,
    open: Interval,
    has_progressed: bool,
    unsent: Vec<Interval>,
    sent_memberships: Vec<Membership>,
}

#[derive(Default)]
struct Seen {
    pace: Pace,
    progressed: Option<Duration>,
    sent_one_way: Option<Duration>,
}

impl PaceMeter {
    pub fn add(&mut self, now: Duration, paces: &[Pace]) {
        // A process may drive several GPUs of one communicator, whose waits overlap.
        let mut local_ranks: HashMap<u64, f32> = HashMap::new();
        paces.iter().for_each(|it| *local_ranks.entry(it.communicator).or_default() += 1.0);
        let mut earlier = std::mem::take(&mut self.seen);
        for &pace in paces {
            let key = (pace.communicator, pace.rank);
            let mut seen = earlier.remove(&key).unwrap_or_default();
            let before = std::mem::replace(&mut seen.pace, pace);
            let waited = pace.waited.saturating_sub(before.waited).as_secs_f32();
            self.open = self.open.plus(Interval {
                seconds: 0.0,
                waited: waited / local_ranks[&pace.communicator],
                calls: pace.calls.saturating_sub(before.calls) as u32,
            });
            if pace.progress != before.progress {
                (seen.progressed, self.has_progressed) = (Some(now), true);
            }
            if pace.one_way_groups != before.one_way_groups {
                seen.sent_one_way = Some(now);
            }
            self.seen.insert(key, seen);
        }
        if self.has_progressed && self.began.is_none_or(|it| now >= it + SHORTEST_INTERVAL) {
            let open = std::mem::take(&mut self.open);
            let length = self.began.replace(now).map(|began| now - began);
            self.has_progressed = false;
            self.unsent.extend(length.map(|it| Interval { seconds: it.as_secs_f32(), ..open }));
            self.unsent.drain(..self.unsent.len().saturating_sub(MOST_UNSENT));
        }
    }

    /// Drops the open interval, which a suspension has distorted.
    pub fn restart(&mut self) {
        self.began = None;
    }

    /// Returns what is new since the last call, or `None` if the rank has nothing to tell yet.
    pub fn take(&mut self, now: Duration, waiting: Duration) -> Option<PaceSample> {
        let idle = now - self.began?;
        // Counted back from the last call, so that a long pause changes nothing.
        let is_recent = |at: Option<Duration>| at.is_some_and(|at| now < at + idle + LATELY);
        let membership = |Seen { pace, sent_one_way, .. }: &Seen| Membership {
            communicator: pace.communicator,
            rank: pace.rank,
            neighbour: (is_recent(*sent_one_way)
                || pace.one_way_groups >= ONE_WAY_GROUPS_OF_A_PIPELINE)
                .then_some(pace.one_way_peer),
        };
        let in_use = self.seen.values().filter(|it| is_recent(it.progressed));
        let memberships: Vec<Membership> = in_use.map(membership).collect();
        let before = std::mem::replace(&mut self.sent_memberships, memberships.clone());
        Some(PaceSample {
            intervals: std::mem::take(&mut self.unsent),
            idle,
            waiting,
            memberships: (memberships != before).then_some(memberships),
            waits_on_gpu: self.seen.values().any(|it| it.pace.is_on_gpu),
        })
    }
}
