//! The two-level alltoall.
//!
//! For each rank of another host, one rank of this host collects its neighbours' blocks and sends
//! them as one message. So a rank talks to one rank of each other host, where a pairwise exchange
//! would talk to all. Hosts pair up in rounds, and a rank sends its blocks for a host before it
//! receives that host's, which makes the schedule right in place.

use super::neighbours;
use crate::NodeMap;
use crate::cost::Traffic;
use crate::generate::CostSummary;
use crate::generate::program::{Program, Team, input, output, scratch};

pub fn summary(nodes: &NodeMap) -> CostSummary {
    let (ranks, hosts) = (nodes.ranks(), nodes.host_count());
    let (smallest, largest) = (nodes.smallest_host(), nodes.largest_host());
    // The rounds of the host with the fewest ranks among those that have several.
    let rounds = nodes.hosts().iter().map(|it| (it.len() as u32).div_ceil(smallest.max(2))).sum();
    let local = hosts * (largest - 1);
    CostSummary {
        scratch_chunks: 2 * largest,
        widest_message: largest,
        most_incoming: largest + hosts - 2,
        most_messages: if largest == 1 { 1 } else { rounds },
        rails: smallest,
        local: Traffic::new(hosts.min(local), local, f64::from(local)),
        remote: Traffic::new(hosts - 1, hosts - 1, f64::from(largest * (ranks - smallest))),
        ..CostSummary::PLAIN
    }
}

pub fn write(nodes: &NodeMap, program: &mut Program) {
    let (hosts, team) = (nodes.hosts(), neighbours(nodes, program.rank));
    let own = nodes.host_of(program.rank);
    for partner in (0..hosts.len()).map(|round| (round + hosts.len() - own) % hosts.len()) {
        let theirs = &hosts[partner];
        if partner == own {
            within_host(program, team);
            continue;
        }
        for receivers in theirs.chunks(team.size() as usize) {
            send_to(program, team, receivers);
        }
        let (sender, width) = (theirs[team.me as usize % theirs.len()], theirs.len() as u32);
        if theirs[theirs.len() - 1] - theirs[0] + 1 == width {
            program.receive(sender, output(theirs[0]), width);
        } else {
            let landing = scratch(nodes.largest_host());
            program.receive(sender, landing, width);
            for (index, &origin) in (0..).zip(theirs) {
                program.copy(landing.plus(index), output(origin), 1);
            }
        }
    }
}

fn within_host(program: &mut Program, team: Team) {
    for peer in team.others_ahead().map(|it| team.rank(it)) {
        program.send(input(peer), peer, 1);
    }
    program.copy(input(program.rank), output(program.rank), 1);
    for peer in team.others_behind().map(|it| team.rank(it)) {
        program.receive(peer, output(peer), 1);
    }
}

/// Member `i` of the team collects and sends all blocks for `receivers[i]`.
fn send_to(program: &mut Program, team: Team, receivers: &[u32]) {
    for index in team.others_ahead().filter(|&it| (it as usize) < receivers.len()) {
        program.send(input(receivers[index as usize]), team.rank(index), 1);
    }
    let Some(&receiver) = receivers.get(team.me as usize) else { return };
    program.copy(input(receiver), scratch(team.me), 1);
    for index in team.others_behind() {
        program.receive(team.rank(index), scratch(index), 1);
    }
    program.send(scratch(0), receiver, team.size());
}
