//! Tells a fault that follows a host from one that follows the program, by where the failures of
//! successive attempts began. It has no I/O and no clock.

use std::time::Duration;

use crate::supervise::{Cause, JobState};

/// How many of the latest failures are weighed.
const WINDOW: usize = 4;
/// A host is suspected once it has had this many more of them than all others together.
const LEAD: usize = 2;
/// An attempt without the suspect shows that leaving it out helped, if it lasts this many times as
/// long as those with it, and at least [`LEAST_PROOF`].
const PROOF_FACTOR: u32 = 4;
const LEAST_PROOF: Duration = Duration::from_secs(60);
/// This many short attempts in a row show that the job cannot go on with a host.
const PERSISTENT: usize = 5;

/// An attempt whose failure began in the ranks of one host.
#[derive(Clone, Debug)]
pub struct Failure {
    pub host: String,
    /// The host's index in the attempt, which decides the ranks that it runs.
    pub index: usize,
    /// How many hosts the attempt had.
    pub hosts: usize,
    pub lasted: Duration,
    /// The next attempt left the host out, though it had passed its checks.
    pub was_left_out: bool,
}

/// What to do about the host of the latest failure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Advice {
    Keep,
    /// Replace it only if it fails its checks.
    Check,
    /// Check it, and replace it even if it passes, since checks do not find every fault.
    Replace,
    /// The fault has followed the program, so undo the last replacement.
    Undo,
}

/// `failures` are in the order of their attempts.
pub fn advise(failures: &[Failure]) -> Advice {
    let Some(last) = failures.last() else { return Advice::Keep };
    if has_followed_the_program(failures) {
        return Advice::Undo;
    }
    let since_last_change = failures.iter().rev().take_while(|it| !it.was_left_out);
    let (own, others): (Vec<&Failure>, Vec<&Failure>) =
        since_last_change.take(WINDOW).partition(|it| it.host == last.host);
    let was_tried = |end: usize| {
        has_followed_the_program(&failures[..end]) && failures[end - 2].index == last.index
    };
    if own.len() < others.len() + LEAD {
        Advice::Keep
    } else if (0..failures.len()).any(was_tried) {
        Advice::Check
    } else {
        Advice::Replace
    }
}

/// Whether the latest failures have all come from one host, and so many that it must go even if the
/// job loses its checkpoints.
pub fn is_persistent(failures: &[Failure]) -> bool {
    let latest = failures.last_chunk::<PERSISTENT>();
    latest.is_some_and(|all| all.iter().all(|it| it.host == all[0].host && it.lasted < LEAST_PROOF))
}

/// Whether the last failure shows that leaving a host out, just before it, did not help.
fn has_followed_the_program(failures: &[Failure]) -> bool {
    let [.., before, after] = failures else { return false };
    let with_suspect = failures.iter().rev().skip(1).take(WINDOW);
    let longest = with_suspect.filter(|it| it.host == before.host).map(|it| it.lasted).max();
    let proof = (longest.unwrap_or_default() * PROOF_FACTOR).max(LEAST_PROOF);
    // If the job has shrunk, those ranks may no longer exist, and then any others count.
    let has_same_ranks = after.index == before.index || before.index >= after.hosts;
    before.was_left_out && has_same_ranks && after.lasted < proof
}

/// The host on which the failure began, unless it began on several or is plainly the program's.
pub fn origin(cause: &Cause, job: &JobState) -> Option<usize> {
    let host_of = |rank: u32| job.ranks[rank as usize].host;
    match cause {
        Cause::Rank(rank) if job.is_follower(*rank) || job.broken_connection(*rank).is_some() => {
            None
        }
        Cause::Rank(rank) => {
            let ending = |rank: u32| job.exit(rank).map(|it| (it.status, it.last_lines.last()));
            let is_alike = |&(other, _): &(u32, Duration)| {
                host_of(other) != host_of(*rank)
                    && job.blamed_by(other).is_none()
                    && ending(other) == ending(*rank)
            };
            (!job.failures.iter().any(is_alike)).then(|| host_of(*rank))
        }
        Cause::Stall(stall) => {
            let first = host_of(*stall.culprits.first()?);
            stall.culprits.iter().all(|&rank| host_of(rank) == first).then_some(first)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::Advice::*;
    use super::*;

    /// The advice after each of a job's failures. `a0` is host a at index 0, of three unless `/2`
    /// follows. An attempt lasts ten seconds, or a day with `~`. Each `Replace` is carried out.
    fn advice(story: &str) -> Vec<Advice> {
        let mut failures: Vec<Failure> = Vec::new();
        let step = |word: &str| {
            failures.push(Failure {
                host: word[..1].into(),
                index: word[1..2].parse().unwrap(),
                hosts: if word.contains("/2") { 2 } else { 3 },
                lasted: Duration::from_secs(if word.ends_with('~') { 86_400 } else { 10 }),
                was_left_out: false,
            });
            let advice = advise(&failures);
            failures.last_mut().unwrap().was_left_out = advice == Replace;
            advice
        };
        story.split(' ').map(step).collect()
    }

    #[test]
    fn a_host_is_replaced_once_it_fails_more_often_than_the_others_together() {
        assert_eq!(advice("a0 a0"), [Keep, Replace]);
        assert_eq!(advice("a0~ b1~ a0~ a0~"), [Keep, Keep, Keep, Replace]);
        assert_eq!(advice("a0 a0 b1 b1"), [Keep, Replace, Keep, Replace]);
        assert_eq!(advice("a0 b1 c2 a0 b1 c2 a0"), [Keep; 7]);
    }

    #[test]
    fn a_fault_that_follows_the_ranks_tries_one_spare_and_gives_it_back() {
        let advice = advice("b1 b1 s1 b1 b1 b1 b1 b1");
        assert_eq!(advice, [Keep, Replace, Undo, Keep, Keep, Check, Check, Check]);
    }

    #[test]
    fn a_fault_of_the_last_rank_does_not_shrink_the_job_for_good() {
        assert_eq!(advice("c2 c2 b1/2 c2 c2 c2"), [Keep, Replace, Undo, Keep, Keep, Check]);
    }

    #[test]
    fn a_replacement_that_made_the_job_last_stays() {
        assert_eq!(advice("a0 a0 s0~"), [Keep, Replace, Keep]);
        assert_eq!(advice("a0~ a0~ s0~"), [Keep, Replace, Undo]);
    }
}
