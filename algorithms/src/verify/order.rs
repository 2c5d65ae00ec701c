//! Simulates one pass, to find an order in which all steps can run and the FIFO depth that this
//! takes.

use super::graph::Graph;
use crate::error::{Defect, Fault};
use crate::limits;

/// The number of steps of a deadlock's cycle that the error lists.
const LISTED: usize = 4;

/// Returns the order and the depth. It starts with a depth of 1, and raises that only when no step
/// can run.
pub fn simulate(graph: &Graph) -> Result<(Vec<usize>, u32), Fault> {
    let nodes = &graph.nodes;
    let mut depth = 1;
    let mut order = Vec::with_capacity(nodes.len());
    let mut done = vec![false; nodes.len()];
    let mut waiters = vec![Vec::new(); nodes.len()];
    let mut queued = vec![0; graph.fifos];
    let mut waiting_for_room: Vec<Option<usize>> = vec![None; graph.fifos];
    let mut ready: Vec<usize> = (0..nodes.len()).rev().filter(|&id| nodes[id].index == 0).collect();
    loop {
        while let Some(id) = ready.pop() {
            if let Some(awaited) = awaited(graph, &done, id) {
                waiters[awaited].push(id);
                continue;
            }
            if let Some((_, fifo)) = nodes[id].receiver {
                if queued[fifo] == depth {
                    waiting_for_room[fifo] = Some(id);
                    continue;
                }
                queued[fifo] += 1;
            }
            if let Some((_, fifo)) = nodes[id].sender.and_then(|sender| nodes[sender].receiver) {
                queued[fifo] -= 1;
                ready.extend(waiting_for_room[fifo].take());
            }
            done[id] = true;
            order.push(id);
            ready.append(&mut waiters[id]);
            ready.extend(graph.next(id));
        }
        ready.extend(waiting_for_room.iter_mut().filter_map(Option::take));
        let Some(&blocked) = ready.first() else { break };
        depth += 1;
        limits::check(depth.into(), limits::DEPTH, "messages or more must wait on one connection")
            .map_err(|fault| fault.at(nodes[blocked]))?;
    }
    match done.iter().position(|&done| !done) {
        Some(stuck) => Err(deadlock(graph, &done, stuck)),
        None => Ok((order, depth)),
    }
}

fn awaited(graph: &Graph, done: &[bool], id: usize) -> Option<usize> {
    let node = &graph.nodes[id];
    [node.after, node.sender].into_iter().flatten().find(|&earlier| !done[earlier])
}

/// Follows the waits from sequence to sequence until they form a cycle, and describes it.
fn deadlock(graph: &Graph, done: &[bool], mut stuck: usize) -> Fault {
    let mut path: Vec<(usize, usize)> = Vec::new();
    let mut visited = vec![false; done.len()];
    while !std::mem::replace(&mut visited[stuck], true) {
        let awaited = awaited(graph, done, stuck).expect("a stuck step waits for another");
        path.push((stuck, awaited));
        stuck = awaited;
        while let Some(previous) = graph.previous(stuck).filter(|&it| !done[it]) {
            stuck = previous;
        }
    }
    let cycle = &path[path.iter().position(|wait| wait.0 == stuck).unwrap_or(0)..];
    let describe = |&(id, awaited): &(usize, usize)| {
        let what = if graph.nodes[id].sender == Some(awaited) { "a message from " } else { "" };
        format!("{} waits for {what}{}", graph.nodes[id], graph.nodes[awaited])
    };
    let mut waits: Vec<String> = cycle.iter().take(LISTED).map(describe).collect();
    if cycle.len() > LISTED {
        waits.push(format!("and so on, round {} thread blocks", cycle.len()));
    }
    Defect::Deadlock.because(waits.join("; "))
}
