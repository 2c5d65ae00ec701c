//! Holds the stderr of a job whose ranks are rcx itself, as under `rcx bench`. One fault makes them
//! all say much the same, so the head prints only what the first to fail said, and each line once.

use std::collections::{BTreeMap, HashSet};
use std::env;

use crate::base::program::ITSELF;
use crate::spec::Job;
use crate::supervise::{Cause, JobState};

/// Of each rank.
const MOST_HELD: usize = 64 << 10;

#[derive(Default)]
pub struct OwnErrors(BTreeMap<u32, Vec<u8>>);

impl OwnErrors {
    /// `None` for any other program, and if the user has asked for the library's log.
    pub fn new(job: &Job) -> Option<Self> {
        let is_verbose = env::vars_os().chain(job.env.iter().cloned()).any(|(name, level)| {
            (name == "RCX_DEBUG" || name == "NCCL_DEBUG")
                && ["info", "trace"].iter().any(|it| level.eq_ignore_ascii_case(it))
        });
        (job.command(0)[0] == ITSELF && !is_verbose).then(Self::default)
    }

    pub fn hold(&mut self, rank: u32, bytes: &[u8]) {
        let held = self.0.entry(rank).or_default();
        held.extend(bytes);
        held.drain(..held.len().saturating_sub(MOST_HELD));
    }

    /// Returns the lines to print, and takes them out of `job_state`, whose report would repeat them.
    pub fn release(&mut self, cause: Option<&Cause>, job_state: &mut JobState) -> String {
        let mut held = std::mem::take(&mut self.0);
        if let Some(&Cause::Rank(culprit)) = cause {
            held.retain(|&rank, _| rank == culprit);
            job_state.ranks[culprit as usize].exit.iter_mut().for_each(|it| it.last_lines.clear());
        }
        let texts: Vec<_> = held.values().map(|it| String::from_utf8_lossy(it)).collect();
        let mut lines: Vec<&str> = texts.iter().flat_map(|it| it.lines()).collect();
        // The library logs an error after its rank's name, and the rank then prints it bare.
        lines.dedup_by(|next, line| line.ends_with(next.trim_start_matches("rcx:")));
        let mut seen = HashSet::new();
        lines.into_iter().filter(|it| seen.insert(*it)).flat_map(|it| [it, "\n"]).collect()
    }
}
