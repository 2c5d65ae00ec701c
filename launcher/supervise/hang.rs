//! Guesses from stacks that a silent job hangs, for libraries whose calls rcx cannot see. A guess
//! only warns.
//!
//! The pattern is that most ranks wait in a communication library for a few that do not move. A job
//! with uneven work looks the same in every sample, so it also takes proof that one side has not
//! left its call, or else a much longer time. If all ranks wait in one call, it takes both.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{JobState, Policy, Stall};
use crate::protocol::{Activity, Motion, PreloadMode, RankStatus};

/// The silence before a warning is a tenth of the stall timeout, but no less than this.
const LEAST_SILENCE: Duration = Duration::from_secs(1);
const CHECKS_PER_SILENCE: u32 = 12;
/// A job that is evidently at work is checked this many times less often.
const BUSY_FACTOR: u32 = 3;
/// Without proof, the stacks must stay the same for this many times the silence.
const UNPROVEN_FACTOR: u32 = 5;
const LEAST_READINGS: u32 = 4;
/// If the suspects are inside the library too, they must stay there for this long, whatever the
/// limits are. PyTorch's store sleeps for a second between its attempts to connect.
const LEAST_IN_LIBRARY: Duration = Duration::from_secs(3);

pub struct HangDetector {
    silence: Duration,
    /// The time of the job's last output, when the current silence began.
    last_output: Duration,
    /// The ranks have been queried in this silence, so their statuses say what they do in it.
    has_statuses: bool,
    pattern: Option<Pattern>,
    /// The suspects that each warning named.
    warned: BTreeSet<Vec<u32>>,
}

/// A run of readings that all showed the same few ranks holding up the others.
struct Pattern {
    suspects: Vec<u32>,
    since: Duration,
    proven_since: Duration,
    readings: u32,
    is_everyone: bool,
    is_hang: bool,
}

/// What to do now, and how soon to ask again.
pub struct Check {
    pub queries_ranks: bool,
    pub reads_stacks: bool,
    pub pause: Duration,
}

impl HangDetector {
    pub fn new(policy: &Policy, job: &JobState) -> Option<Self> {
        let limit = policy
            .stall_timeout
            .filter(|_| job.size() > 1 && policy.runtime != PreloadMode::None)?;
        Some(Self {
            silence: LEAST_SILENCE.max(limit / 10),
            last_output: Duration::ZERO,
            has_statuses: false,
            pattern: None,
            warned: BTreeSet::new(),
        })
    }

    pub fn interval(&self) -> Duration {
        self.silence / CHECKS_PER_SILENCE
    }

    /// While the job seems to hang: the ranks, if any, that hold up the others.
    pub fn culprits(&self) -> Option<Vec<u32>> {
        let pattern = self.pattern.as_ref().filter(|it| it.is_hang)?;
        Some(if pattern.is_everyone { Vec::new() } else { pattern.suspects.clone() })
    }

    fn note_output(&mut self, at: Duration) {
        if std::mem::replace(&mut self.last_output, at) != at {
            (self.has_statuses, self.pattern) = (false, None);
        }
    }

    pub fn check(&mut self, now: Duration, last_output: Duration, job: &JobState) -> Check {
        self.note_output(last_output);
        let slow_pause = self.interval() * BUSY_FACTOR;
        if now < last_output + slow_pause {
            return Check { queries_ranks: false, reads_stacks: false, pause: self.interval() };
        }
        let is_first = !std::mem::replace(&mut self.has_statuses, true);
        let reads_stacks = !is_first && !self.is_explained(job);
        if !reads_stacks {
            self.pattern = None;
        }
        let is_of_interest = is_first || self.pattern.as_ref().is_some_and(|it| !it.is_hang);
        let pause = if is_of_interest { self.interval() } else { slow_pause };
        Check { queries_ranks: true, reads_stacks, pause }
    }

    /// Whether the job is evidently at work, or its calls show a stall without any guessing.
    fn is_explained(&self, job: &JobState) -> bool {
        let statuses = || (0..job.size()).filter_map(|rank| job.status(rank));
        let makes_calls = |it: &RankStatus| {
            !it.snapshot.communicators.is_empty() && it.unchanged < self.interval() * BUSY_FACTOR
        };
        2 * statuses().filter(|it| self.moves_data(it)).count() > job.running()
            || statuses().any(makes_calls)
            || Stall::find(job, Duration::ZERO).is_some()
    }

    fn moves_data(&self, status: &RankStatus) -> bool {
        status.activity != Activity::InIo
            && status.since_progress.is_some_and(|it| it < self.interval())
    }

    /// Takes the stacks that have just been read. Returns whether to warn.
    pub fn judge(&mut self, now: Duration, last_output: Duration, job: &JobState) -> bool {
        self.note_output(last_output);
        let earlier = self.pattern.take();
        let Some(suspects) = suspects(job) else { return false };
        let is_everyone = suspects.len() == job.stacks.ranks.len();
        let doing = || suspects.iter().filter_map(|&rank| job.status(rank));
        let motions = job.stacks.motions();
        let has_moved = motions.len() < job.stacks.ranks.len()
            || motions.values().any(|&it| it == Motion::Moved)
            || doing().any(|it| self.moves_data(it));
        let Some(mut pattern) = earlier.filter(|it| it.suspects == suspects && !has_moved) else {
            self.pattern = Some(Pattern {
                suspects,
                since: now,
                proven_since: now,
                readings: 1,
                is_everyone,
                is_hang: false,
            });
            return false;
        };
        let are_still = |are_suspects: bool| {
            let side =
                motions.iter().filter(|it| suspects.binary_search(it.0).is_ok() == are_suspects);
            side.into_iter().all(|(_, &motion)| motion == Motion::Still)
        };
        // Flushing a large checkpoint shows as nothing but a long wait for I/O.
        if !(are_still(true) || !is_everyone && are_still(false))
            || doing().any(|it| it.activity == Activity::InIo)
        {
            pattern.proven_since = now;
        }
        pattern.readings += 1;
        let long = self.silence * UNPROVEN_FACTOR;
        let least_proven = match job.stack_groups().iter().all(|it| it.is_waiting()) {
            true if is_everyone => long,
            true => LEAST_IN_LIBRARY.max(self.silence / 2),
            false => self.silence / 2,
        };
        let is_hang = pattern.readings >= LEAST_READINGS
            && now >= last_output + self.silence
            && (now >= pattern.proven_since + least_proven
                || !is_everyone && now >= pattern.since + long);
        self.pattern = Some(Pattern { is_hang, ..pattern });
        is_hang && self.warned.insert(suspects)
    }
}

/// The few ranks that the others seem to wait for, in order. The list is empty if all ranks wait for
/// the network, has every rank if all wait in one call, and there is none if the stacks do not look
/// like a hang.
fn suspects(job: &JobState) -> Option<Vec<u32>> {
    let groups = job.stack_groups();
    let waiting: usize = groups.iter().filter(|it| it.is_waiting()).map(|it| it.ranks.len()).sum();
    if waiting == 0 || 2 * waiting < job.stacks.ranks.len() {
        return None;
    }
    let odd = match groups.iter().position(|it| it.is_waiting())? {
        0 if !job.dead_links().is_empty() => 0,
        0 if groups.len() == 1 => groups[0].waits_for_ranks().then_some(1)?,
        // All ranks wait, in different calls.
        0 => groups.len() - 1,
        count => count,
    };
    let mut ranks: Vec<u32> = groups[..odd].iter().flat_map(|it| &it.ranks).copied().collect();
    ranks.sort_unstable();
    Some(ranks)
}
