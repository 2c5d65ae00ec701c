//! Chooses the bundled algorithm directory that fits a communicator, from its ranks' localities.

use std::collections::BTreeSet;

use rcx_algorithms::{Memory, bundled};

use super::RankLocality;
use super::locality::GpuLocality;

const MI250: &str = "gpu-mi250-16";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirectoryChoice {
    pub name: Option<String>,
    /// The property of the ranks that decided the choice.
    pub reason: String,
}

/// Returns the directory for a communicator whose rank `r` is on `hosts[r]`, at `localities[r]`.
pub fn directory_name(
    hosts: &[u32],
    localities: &[RankLocality],
    memory: Memory,
) -> Option<String> {
    choose_directory(hosts, localities, memory).name
}

pub fn choose_directory(
    hosts: &[u32],
    localities: &[RankLocality],
    memory: Memory,
) -> DirectoryChoice {
    let (name, reason): (Option<String>, String) = match classify(hosts, localities, memory) {
        Ok((name, reason)) if bundled::names().contains(&name.as_str()) => (Some(name), reason),
        Ok((name, reason)) => (None, format!("{reason}, and no directory {name} is bundled")),
        Err(reason) => (None, reason.to_owned()),
    };
    DirectoryChoice { name, reason }
}

fn classify(
    hosts: &[u32],
    localities: &[RankLocality],
    memory: Memory,
) -> Result<(String, String), &'static str> {
    if hosts.len() < 2 {
        return Err("a single rank exchanges nothing");
    }
    let per_host: usize =
        ranks_per_host(hosts).ok_or("the hosts do not hold equal blocks of consecutive ranks")?;
    let host_count: usize = hosts.len() / per_host;
    if memory == Memory::Host {
        if host_count == 1 {
            return Err("the ranks share one host's memory, where the direct paths serve");
        }
        let reason: String = format!("{host_count} hosts have {per_host} CPU ranks each");
        return Ok((format!("cpu-{host_count}x{per_host}"), reason));
    }
    let gpus: Vec<&GpuLocality> =
        localities.iter().filter_map(|locality| locality.gpu.as_ref()).collect();
    if gpus.len() != hosts.len() {
        return Err("not every rank has a GPU");
    }
    let fully_linked: bool = gpus
        .chunks(per_host)
        .all(|host| host.iter().all(|gpu| host.iter().all(|other| gpu.is_linked_to(other))));
    match (host_count, fully_linked) {
        (1, true) => Ok((
            format!("gpu-full-{per_host}"),
            format!("each pair of the {per_host} ranks shares a GPU, a link or a switch"),
        )),
        (1, false) if has_mi250_links(&gpus) => {
            Ok((MI250.to_owned(), "the 16 dies are linked as those of eight MI250 are".to_owned()))
        }
        (1, false) => Ok((
            format!("gpu-pcie-{per_host}"),
            format!("some pairs of the {per_host} ranks have no known link but PCIe"),
        )),
        (_, true) => Ok((
            format!("gpu-{host_count}x{per_host}"),
            format!("each of the {host_count} hosts has {per_host} fully linked GPUs"),
        )),
        (_, false) => Err("the ranks span hosts whose GPUs are not fully linked"),
    }
}

/// Returns whether the ranks' GPUs are linked as on an MI250 host. The model's name is not enough:
/// with the dies in another rank order, the algorithms would send over links that do not exist.
fn has_mi250_links(gpus: &[&GpuLocality]) -> bool {
    let linked = |&(a, b): &(u32, u32)| gpus[a as usize].is_linked_to(gpus[b as usize]);
    gpus.len() == 16 && bundled::required_links(MI250).iter().all(linked)
}

/// Returns the ranks on each host, if all hosts have equally many and those are consecutive.
fn ranks_per_host(hosts: &[u32]) -> Option<usize> {
    let per_host: usize = hosts.chunk_by(|a, b| a == b).next()?.len();
    let mut seen: BTreeSet<u32> = BTreeSet::new();
    let mut blocks = hosts.chunk_by(|a, b| a == b);
    blocks.all(|block| block.len() == per_host && seen.insert(block[0])).then_some(per_host)
}
