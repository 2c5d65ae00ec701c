//! The two-level broadcast.
//!
//! The root sends one chunk to each rail. A rail passes its chunk from host to host, and on each
//! host its rank gives the chunk to the neighbours. So the buffer enters and leaves a host once at
//! most.

use super::rails;
use crate::NodeMap;
use crate::cost::Traffic;
use crate::generate::program::{Program, Team, input, output};
use crate::generate::{CostSummary, Task};

pub fn summary(nodes: &NodeMap) -> CostSummary {
    let (rails, peers) = (rails(nodes), nodes.largest_host() - 1);
    let sent = peers + rails - 1;
    CostSummary {
        chunks_per_block: rails,
        most_incoming: rails + 1,
        most_messages: 2,
        rails,
        local: Traffic::new(sent.min(2), sent, f64::from(sent) / f64::from(rails)),
        remote: Traffic::new(nodes.host_count() - 1, 1, 1.0),
        ..CostSummary::PLAIN
    }
}

pub fn write(task: &Task, program: &mut Program) {
    let (hosts, rails, root) = (task.nodes.hosts_from(task.root), rails(task.nodes), task.root);
    let place = hosts.iter().position(|it| it.contains(&program.rank));
    let place = place.expect("every rank has a host");
    let team = Team::new(&hosts[place], program.rank);
    let is_root = program.rank == root;

    if is_root {
        (1..rails).for_each(|rail| program.send(input(rail), team.rank(rail), 1));
    }
    if team.me < rails {
        let on_rail = |host: &Vec<u32>| host[team.me as usize];
        let chunk = if is_root { input(0) } else { output(team.me) };
        if !is_root {
            program.receive(hosts[..place].last().map_or(root, on_rail), chunk, 1);
        }
        let neighbours = team.others_ahead().map(|it| team.rank(it)).filter(|&it| it != root);
        for peer in hosts.get(place + 1).map(on_rail).into_iter().chain(neighbours) {
            program.send(chunk, peer, 1);
        }
    }
    if is_root {
        return program.copy(input(0), output(0), rails);
    }
    for rail in team.others_behind().filter(|&it| it < rails) {
        program.receive(team.rank(rail), output(rail), 1);
    }
}
