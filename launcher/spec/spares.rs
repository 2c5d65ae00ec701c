//! How a job's hosts may change, for restarts and `--preflight`: whether a spare can replace a host,
//! and the bounds of `--nnodes`.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Host, Job, MAX_RANKS, MapBy};
use crate::base::error::{Error, Result};

/// More spares are checked than are needed, since some may be bad too and a round of checks may take a
/// whole host timeout.
const EXTRA_SPARES: usize = 2;

/// `--nnodes N` or `--nnodes MIN:MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostCount {
    pub least: usize,
    pub most: usize,
}

impl FromStr for HostCount {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (least, most) = text.split_once(':').unwrap_or((text, text));
        match (least.parse(), most.parse()) {
            (Ok(least @ 1..), Ok(most)) if least <= most && most <= MAX_RANKS as usize => {
                Ok(Self { least, most })
            }
            _ => Err("write a number of hosts like 4, or the least and the most like 2:4"),
        }
    }
}

impl HostCount {
    /// How many of the `listed` hosts the first attempt takes.
    pub(super) fn of(self, listed: usize, ranks: Option<u32>) -> Result<usize> {
        let Self { least, most } = self;
        if least > listed {
            return Err(Error::usage(format!(
                "--nnodes {least} is more hosts than the {listed} at hand.\n\
                 Run rcx once, on one machine, and name all hosts with --hosts."
            )));
        }
        if least < most && ranks.is_some() {
            return Err(Error::usage(format!(
                "--nnodes {least}:{most} lets the number of ranks change, and -n fixes it\n\
                 Give --per-host in place of -n, or one number of hosts."
            )));
        }
        Ok(most.min(listed))
    }
}

impl Job {
    /// Whether `--nnodes MIN:MAX` allows one host less.
    pub fn may_shrink(&self) -> bool {
        self.elastic.is_some_and(|it| self.hosts.len() > it.least)
    }

    /// How many more hosts `--nnodes MIN:MAX` allows.
    pub fn room(&self) -> usize {
        self.elastic.map_or(0, |it| it.most - self.hosts.len())
    }

    /// Whether `host` could fill one of `places`, or room that the job has.
    pub fn can_use(&self, host: &Host, places: &[usize]) -> bool {
        self.room() > 0 || places.iter().any(|&at| self.in_place_of(host, at).is_some())
    }

    /// Those of `spares` that are worth checking, to fill `places` and any room.
    pub fn spares_to_check<'a>(
        &self,
        spares: impl IntoIterator<Item = &'a Host>,
        places: &[usize],
    ) -> Vec<Host> {
        let useful = spares.into_iter().filter(|it| self.can_use(it, places));
        useful.take(places.len() + self.room() + EXTRA_SPARES).cloned().collect()
    }

    /// Like [`Self::replacement_for`], but a job whose size may change takes a smaller spare too.
    pub fn in_place_of(&self, spare: &Host, index: usize) -> Option<Host> {
        self.elastic.map_or_else(|| self.replacement_for(spare, index), |_| Some(spare.clone()))
    }

    /// Returns the spare with the slots of the host at `index`, if it has room for that host's
    /// ranks.
    pub fn replacement_for(&self, spare: &Host, index: usize) -> Option<Host> {
        let needed = self.slots_in_use(index);
        let slots = self.per_host.or(spare.slots);
        let has_room = [slots, spare.max_slots].iter().all(|it| it.is_none() || *it >= needed);
        has_room.then(|| {
            let mut spare = spare.clone();
            spare.slots = self.hosts[index].slots.and(needed);
            spare
        })
    }

    /// The number of ranks on a host, or `None` if that depends on its topology.
    fn slots_in_use(&self, index: usize) -> Option<u32> {
        let slots = |host: &Host| self.per_host.or(host.slots);
        let before = self.hosts[..index].iter().map(|it| slots(it).unwrap_or(1));
        let before = before.fold(0, u32::saturating_add);
        let left = self.ranks.filter(|_| self.map_by == MapBy::Slot);
        let left = left.map_or(u32::MAX, |ranks| ranks.saturating_sub(before).max(1));
        slots(&self.hosts[index]).map(|slots| slots.min(left))
    }
}
