//! The generators of the built-in schedules, among which the selector chooses.
//!
//! A generator writes one rank's steps as a single sequence that is right both in place and out of
//! place. Every chunk of a result is reduced in one order, so all ranks end with the same bits.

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
use crate::{Collective, NodeMap, Plan, Protocol, Schedule, Sequence, SequenceTerms, Shape};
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
    pub fn serves(self, collective: Collective, nodes: &NodeMap) -> bool {
        (self.recipe().serves)(collective, nodes)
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

    pub(crate) fn summary(self, task: &Task) -> CostSummary {
        (self.recipe().summary)(task)
    }

    pub(crate) fn schedule(self, task: &Task, protocol: Protocol) -> Schedule {
        let plans = (0..task.nodes.ranks()).map(|rank| self.plan(task, protocol, rank)).collect();
        Schedule { collective: Some(task.collective), root: task.root, plans }
    }

    fn plan(self, task: &Task, protocol: Protocol, rank: u32) -> Plan {
        let summary = self.summary(task);
        let shape = Shape {
            chunks_per_block: summary.chunks_per_block,
            scratch_chunks: summary.scratch_chunks,
            widest_message: summary.widest_message,
            depth: summary.depth,
            most_sequences: 1,
            most_incoming: summary.most_incoming.max(1),
            most_channels: summary.most_channels,
            most_messages: summary.most_messages.max(1),
            in_place: true,
            out_of_place: true,
            protocol,
        };
        Plan { shape, sequences: vec![Sequence { steps: self.program(task, rank).steps }] }
    }

    fn program(self, task: &Task, rank: u32) -> Program {
        let mut program = Program::new(rank);
        (self.recipe().write)(task, &mut program);
        program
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
    pub protocol: Protocol,
}

impl Generated {
    /// Every rank's plan. A rank that runs it needs only its own.
    pub fn schedule(&self, nodes: &NodeMap) -> Schedule {
        self.generator.schedule(&Task::new(self.collective, nodes, self.root), self.protocol)
    }

    pub fn plan(&self, nodes: &NodeMap, rank: u32) -> Plan {
        self.generator.plan(&Task::new(self.collective, nodes, self.root), self.protocol, rank)
    }

    pub(crate) fn terms(&self, nodes: &NodeMap, rank: u32) -> SequenceTerms {
        self.generator.program(&Task::new(self.collective, nodes, self.root), rank).terms
    }
}

struct Recipe {
    name: &'static str,
    serves: fn(Collective, &NodeMap) -> bool,
    summary: fn(&Task) -> CostSummary,
    write: fn(&Task, &mut Program),
}

/// What a generator is asked for.
pub(crate) struct Task<'a> {
    pub collective: Collective,
    pub nodes: &'a NodeMap,
    pub root: u32,
    /// Cycles through all ranks, from the root, that share the data evenly.
    pub rings: Vec<Vec<u32>>,
}

impl<'a> Task<'a> {
    /// Has one ring, which enters each host once.
    pub fn new(collective: Collective, nodes: &'a NodeMap, root: u32) -> Self {
        Self { collective, nodes, root, rings: vec![nodes.hosts_from(root).concat()] }
    }
}

/// What is known of a schedule without writing it. The sizes bound those of every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CostSummary {
    pub chunks_per_block: u32,
    pub scratch_chunks: u32,
    pub widest_message: u32,
    pub depth: u32,
    pub most_incoming: u32,
    pub most_channels: u32,
    pub most_messages: u32,
    /// The ranks of a host that share its traffic with other hosts.
    pub rails: u32,
    /// Whether the traffic inside hosts and between them overlaps on a GPU even if channels carry
    /// many messages.
    pub overlaps: bool,
    /// Between the ranks of a host.
    pub local: Traffic,
    /// Between hosts.
    pub remote: Traffic,
}

impl CostSummary {
    /// Whole blocks, one to a message, and no scratch.
    const PLAIN: Self = Self {
        chunks_per_block: 1,
        scratch_chunks: 0,
        widest_message: 1,
        depth: 1,
        most_incoming: 1,
        most_channels: 1,
        most_messages: 1,
        rails: 1,
        overlaps: false,
        local: Traffic::NONE,
        remote: Traffic::NONE,
    };
}

/// The ranks of each host, which are the terms of a value that the host has reduced.
fn host_sizes(hosts: &[Vec<u32>]) -> Vec<u32> {
    hosts.iter().map(|host| host.len() as u32).collect()
}

/// The rounds in which doubling reaches `members`.
fn rounds_to_reach(members: u32) -> u32 {
    members.next_power_of_two().ilog2()
}
