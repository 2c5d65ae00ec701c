//! The built-in schedules.
//!
//! A generator writes one rank's steps as a single lane that is right in both placements. Every
//! chunk of a result is reduced in one order, so all ranks end with the same bits.

mod doubling;
mod halving_doubling;
mod hierarchical;
mod pairwise;
mod pivot;
mod program;
mod ring;
mod tree;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cost::Traffic;
use crate::{Collective, Lane, Layout, Plan, Schedule, Shape, Wire};
use program::Program;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Generator {
    Ring,
    Tree,
    Doubling,
    HalvingDoubling,
    Pairwise,
    Hierarchical,
    HierarchicalRing,
    Pivot,
}

impl Generator {
    pub const ALL: [Self; 8] = [
        Self::Ring,
        Self::Tree,
        Self::Doubling,
        Self::HalvingDoubling,
        Self::Pairwise,
        Self::Hierarchical,
        Self::HierarchicalRing,
        Self::Pivot,
    ];

    pub fn name(self) -> &'static str {
        self.recipe().name
    }

    /// Whether the generator has a schedule for this collective on these hosts.
    pub fn serves(self, collective: Collective, layout: &Layout) -> bool {
        (self.recipe().serves)(collective, layout)
    }

    fn recipe(self) -> &'static Recipe {
        match self {
            Self::Ring => &ring::RECIPE,
            Self::Tree => &tree::RECIPE,
            Self::Doubling => &doubling::RECIPE,
            Self::HalvingDoubling => &halving_doubling::RECIPE,
            Self::Pairwise => &pairwise::RECIPE,
            Self::Hierarchical => &hierarchical::HALVING,
            Self::HierarchicalRing => &hierarchical::RING,
            Self::Pivot => &pivot::RECIPE,
        }
    }

    pub(crate) fn outline(self, task: &Task) -> Outline {
        (self.recipe().outline)(task)
    }

    pub(crate) fn schedule(self, task: &Task, wire: Wire) -> Schedule {
        let plans = (0..task.layout.ranks()).map(|rank| self.plan(task, wire, rank)).collect();
        Schedule { collective: Some(task.collective), root: task.root, plans }
    }

    fn plan(self, task: &Task, wire: Wire, rank: u32) -> Plan {
        let outline = self.outline(task);
        let mut program = Program::new(rank);
        (self.recipe().write)(task, &mut program);
        let shape = Shape {
            chunks_per_block: outline.chunks_per_block,
            scratch_chunks: outline.scratch_chunks,
            widest_message: outline.widest_message,
            depth: outline.depth,
            most_lanes: 1,
            most_incoming: outline.most_incoming.max(1),
            in_place: true,
            out_of_place: true,
            wire,
        };
        Plan { shape, lanes: vec![Lane { steps: program.finish() }] }
    }
}

impl fmt::Display for Generator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// A generator's schedule for one collective, which it must [serve](Generator::serves).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Generated {
    pub generator: Generator,
    pub collective: Collective,
    /// 0 where the collective has none.
    pub root: u32,
    pub wire: Wire,
}

impl Generated {
    /// Every rank's plan. A rank that runs it needs only its own.
    pub fn schedule(&self, layout: &Layout) -> Schedule {
        self.generator.schedule(&Task::new(self.collective, layout, self.root), self.wire)
    }

    pub fn plan(&self, layout: &Layout, rank: u32) -> Plan {
        self.generator.plan(&Task::new(self.collective, layout, self.root), self.wire, rank)
    }
}

struct Recipe {
    name: &'static str,
    serves: fn(Collective, &Layout) -> bool,
    outline: fn(&Task) -> Outline,
    write: fn(&Task, &mut Program),
}

/// What a generator is asked for.
pub(crate) struct Task<'a> {
    pub collective: Collective,
    pub layout: &'a Layout,
    pub root: u32,
    /// Cycles through all ranks, from the root, that share the data evenly.
    pub rings: Vec<Vec<u32>>,
}

impl<'a> Task<'a> {
    /// Has one ring, which enters each host once.
    pub fn new(collective: Collective, layout: &'a Layout, root: u32) -> Self {
        Self { collective, layout, root, rings: vec![layout.hosts_from(root).concat()] }
    }
}

/// What is known of a schedule without writing it. The sizes bound those of every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline {
    pub chunks_per_block: u32,
    pub scratch_chunks: u32,
    pub widest_message: u32,
    pub depth: u32,
    pub most_incoming: u32,
    /// Between the ranks of a host.
    pub local: Traffic,
    /// Between hosts.
    pub remote: Traffic,
}

impl Outline {
    /// Whole blocks, one to a message, and no scratch.
    const PLAIN: Self = Self {
        chunks_per_block: 1,
        scratch_chunks: 0,
        widest_message: 1,
        depth: 1,
        most_incoming: 1,
        local: Traffic::NONE,
        remote: Traffic::NONE,
    };
}

/// The rounds in which doubling reaches `members`.
fn rounds_to_reach(members: u32) -> u32 {
    members.next_power_of_two().ilog2()
}
