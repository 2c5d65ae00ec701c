//! A binomial tree inside each host, under one that joins the hosts' first ranks.
//!
//! A broadcast or a reduce takes about log2(n) hops, and an allreduce, which is one after the
//! other, twice that. Every message is the whole buffer, so it suits small calls.

use super::program::{Program, Team, input, output, scratch};
use super::{CostSummary, Recipe, Task, host_sizes, rounds_to_reach};
use crate::Collective::{AllReduce, Broadcast, Reduce};
use crate::Place;
use crate::cost::Traffic;

pub const RECIPE: Recipe = Recipe {
    name: "tree",
    serves: |collective, _| matches!(collective, AllReduce | Broadcast | Reduce),
    summary,
    write,
};

fn summary(task: &Task) -> CostSummary {
    let trips = if task.collective == AllReduce { 2 } else { 1 };
    let local = rounds_to_reach(task.nodes.largest_host());
    let remote = rounds_to_reach(task.nodes.host_count());
    CostSummary {
        scratch_chunks: u32::from(task.collective == Reduce),
        most_incoming: if task.collective == Broadcast { 1 } else { local + remote },
        local: Traffic::whole_blocks(trips * local),
        remote: Traffic::whole_blocks(trips * remote),
        ..CostSummary::PLAIN
    }
}

fn write(task: &Task, program: &mut Program) {
    let node = Node::across_hosts(task, program.rank);
    let is_root = node.parent.is_none();
    let value = match task.collective {
        Broadcast => input(0),
        Reduce if !is_root => node.reduce_up(program, scratch(0)),
        _ => node.reduce_up(program, output(0)),
    };
    if task.collective != Reduce {
        node.broadcast_down(program, value);
    } else if is_root {
        program.copy(value, output(0), 1);
    }
}

/// A rank's neighbours in a tree.
pub struct Node {
    pub parent: Option<u32>,
    /// Each with the terms of its subtree, the smallest first.
    children: Vec<(u32, u32)>,
}

impl Node {
    /// In a tree whose root is the team's first member.
    pub fn binomial(team: Team) -> Self {
        let lowest_bit = 1 << team.me.trailing_zeros().min(31);
        let children = (0..31)
            .map(|bit| 1 << bit)
            .take_while(|&distance| distance < lowest_bit && team.me + distance < team.size())
            .map(|distance| {
                let child = team.me + distance;
                (team.rank(child), team.terms_of(child..team.size().min(child + distance)))
            })
            .collect();
        Self { parent: (team.me > 0).then(|| team.rank(team.me - lowest_bit)), children }
    }

    fn across_hosts(task: &Task, rank: u32) -> Self {
        let hosts = task.nodes.hosts_from(task.root);
        let own = hosts.iter().find(|host| host.contains(&rank)).expect("every rank has a host");
        let mut node = Self::binomial(Team::new(own, rank));
        if node.parent.is_none() {
            let leaders: Vec<u32> = hosts.iter().map(|host| host[0]).collect();
            let upper = Self::binomial(Team::new(&leaders, rank).with_terms(&host_sizes(&hosts)));
            node.parent = upper.parent;
            node.children.extend(upper.children);
        }
        node
    }

    /// Reduces the subtree's inputs in `work` and sends that up. Returns where the value is.
    pub fn reduce_up(&self, program: &mut Program, work: Place) -> Place {
        let mut value = input(0);
        for &child in &self.children {
            program.combine(child, value, work, 1);
            value = work;
        }
        if let Some(parent) = self.parent {
            program.send(value, parent, 1);
        }
        value
    }

    /// Fills every output with what the root has in `value`.
    pub fn broadcast_down(&self, program: &mut Program, mut value: Place) {
        if let Some(parent) = self.parent {
            value = output(0);
            program.receive(parent, value, 1);
        }
        for &(child, _) in self.children.iter().rev() {
            program.send(value, child, 1);
        }
        program.copy(value, output(0), 1);
    }
}
