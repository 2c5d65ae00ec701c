//! Renders a mismatch that the supervisor found under `--runtime watch`. rcx's own library words
//! its mismatches itself.

use super::names::placed;
use crate::supervise::{CallMismatch, JobState};

pub fn describe(found: &CallMismatch, job: &JobState) -> String {
    let [(odd, odd_ranks), .., (usual, usual_ranks)] = &found.sides[..] else {
        unreachable!("a mismatch has two sides")
    };
    let (odd_ranks, usual_ranks) = (placed(job, odd_ranks), placed(job, usual_ranks));
    let what = match (found.is_first(), odd.is_message()) {
        (true, true) => format!("{odd_ranks} sent {odd}, but {usual_ranks} expected {usual}"),
        (true, false) => format!("{odd_ranks} called {odd}, but {usual_ranks} called {usual}"),
        (false, _) => format!("{odd_ranks} and {usual_ranks} differed in a call before {odd}"),
    };
    format!("{what}; make the same calls in the same order on every rank")
}
