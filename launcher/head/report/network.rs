//! Renders the evidence that the network is at fault, and names both ends.

use super::library_error;
use super::names::placed;
use crate::base::format::bytes;
use crate::supervise::{DeadLink, JobState};

const MOST_LINKS: usize = 3;
/// More than this does not fit a packet of Ethernet's usual size.
const SMALL_PACKET: u64 = 1400;

/// The connections whose packets got no answer when the stacks were read, and what to do. Empty if
/// there were none.
pub fn dead_links(job: &JobState) -> Vec<String> {
    let links = job.dead_links();
    let Some(first) = links.first() else { return Vec::new() };
    let hosts = |link: &DeadLink<'_>| {
        (&job.host_of(link.connection.rank).name, &job.hosts[link.peer_host].name)
    };
    let line = |link: &DeadLink<'_>| {
        let ((from, to), rank, peer) = (hosts(link), link.connection.rank, link.connection.peer);
        let what = match link.connection.bytes {
            Some(count) => format!("has sent {} to {peer} again and again", bytes(count)),
            None => format!("keeps trying to connect to {peer}"),
        };
        format!(
            "the network between {from} and {to} loses packets: rank {rank} {what}, without an answer"
        )
    };
    let mut lines: Vec<String> = links.iter().take(MOST_LINKS).map(line).collect();
    if links.len() > MOST_LINKS {
        lines
            .push(format!("so does that between {} more pairs of hosts", links.len() - MOST_LINKS));
    }
    let suspect = match first.connection.bytes {
        None => "Open that port in the firewall, or name what is open with --iface and --ports",
        Some(..=SMALL_PACKET) => "Check the firewalls and routes between them",
        Some(_) => "Check the firewalls, the routes and the MTU of every hop between them",
    };
    let (from, to) = hosts(first);
    lines.push(format!("{suspect}; {}.", health(from, to)));
    lines
}

/// Two ranks that each lost the other, so neither had gone.
pub fn broken_connection(job: &JobState, [one, other]: [u32; 2]) -> Vec<String> {
    let (first, second) = (placed(job, &[one]), placed(job, &[other]));
    let mut lines =
        vec![format!("the connection between {first} and {second} failed while both were running")];
    lines.extend(library_error(job, one).map(|it| format!("  rank {one} got: {it}")));
    let (from, to) = (&job.host_of(one).name, &job.host_of(other).name);
    if from != to {
        lines.push(format!("Check the network between them; {}.", health(from, to)));
    }
    lines
}

pub fn health(from: &str, to: &str) -> String {
    format!("`rcx health --hosts {from},{to}` tests that link")
}
