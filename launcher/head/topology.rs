//! Asks the agents for their hosts' topologies without starting a rank, for `--dry-run`, `rcx topo`
//! and `rcx tune`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rcx_runtime::topology::HostTopology;

use super::payload::{self, Payload};
use super::setup::prepare_agents;
use crate::base::environment;
use crate::base::error::Result;
use crate::protocol::Prepare;
use crate::remote::pool::{AgentPool, Frames};
use crate::spec::{Host, Job, RemoteOptions};

/// Each host's detected topology, or the one in the file `described` as that host's variables
/// filter it.
pub fn topologies(
    hosts: &[Host],
    remote: &RemoteOptions,
    described: Option<&Path>,
) -> Result<Vec<HostTopology>> {
    let described = described.map(payload::topology).transpose()?;
    ask(hosts, remote, environment::portable(), described.as_ref())
}

pub(super) fn ask(
    hosts: &[Host],
    remote: &RemoteOptions,
    environment: Vec<(OsString, OsString)>,
    described: Option<&Frames>,
) -> Result<Vec<HostTopology>> {
    crate::remote::block_on(async {
        let mut agents = AgentPool::open(hosts, remote);
        let answers = prepare_agents(
            &mut agents,
            hosts.len(),
            Prepare { environment, ..Prepare::default() },
            described,
        )
        .await;
        agents.finish().await;
        Ok(answers.map_err(|it| it.error)?.into_iter().map(|ready| ready.topology).collect())
    })
}

/// Verifies the user's algorithm directories, and returns the first.
pub fn users_algorithms(job: &Job) -> Result<Option<PathBuf>> {
    Ok(Payload::new(job)?.algorithms.into_iter().next().map(|it| it.source))
}

/// The warnings of topology detection, each once for all hosts that gave it.
pub fn warnings(hosts: &[Host], topologies: &[HostTopology]) -> Vec<String> {
    let notes = hosts
        .iter()
        .zip(topologies)
        .flat_map(|(host, topology)| topology.notes.iter().map(move |note| (host, note.clone())));
    gather(notes)
}

/// `hosts: text` for each different text, in the order in which they first appear.
pub fn gather<'a>(texts: impl Iterator<Item = (&'a Host, String)>) -> Vec<String> {
    const MOST_NAMES: usize = 8;
    let mut groups: Vec<(Vec<String>, String)> = Vec::new();
    for (host, text) in texts {
        match groups.iter_mut().find(|(_, known)| *known == text) {
            Some((names, _)) => names.push(host.to_string()),
            None => groups.push((vec![host.to_string()], text)),
        }
    }
    let line = |(names, text): (Vec<String>, String)| match names.split_at_checked(MOST_NAMES) {
        Some((named, more @ [_, ..])) => {
            format!("{} and {} more: {text}", named.join(", "), more.len())
        }
        _ => format!("{}: {text}", names.join(", ")),
    };
    groups.into_iter().map(line).collect()
}
