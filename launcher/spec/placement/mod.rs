//! Assigns each rank its host, GPU and cores, once the head has the hosts' topologies.

#[cfg(test)]
mod tests;

use rcx_runtime::topology::{HostTopology, Vendor};

use super::{Gpus, Host, Job, MAX_RANKS, MapBy, binding};
use crate::base::error::{Error, Result};
use crate::base::format::counted;

#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// In rank order.
    pub ranks: Vec<RankPlace>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankPlace {
    pub rank: u32,
    /// An index into the job's hosts.
    pub host: usize,
    pub local_rank: u32,

    /// An index into the host's GPUs.
    pub gpu: Option<usize>,
    /// Empty if the rank is not bound.
    pub cpus: Vec<u32>,
    /// The GPUs that the rank may see, which include its own.
    pub visible_gpus: Vec<usize>,
}

/// How many hosts from the front of the list may get a rank, judged without their topologies.
pub(super) fn hosts_needed(job: &Job) -> Result<usize> {
    let hosts = &job.hosts;
    if let Some(each) = job.per_host
        && let Some(host) = hosts.iter().find(|host| host.max_slots.is_some_and(|it| it < each))
    {
        return Err(Error::usage(format!("--per-host {each} is more than max_slots of {host}")));
    }
    let least = |host: &Host| u64::from(job.per_host.or(host.slots).unwrap_or(1));
    let Some(ranks) = job.ranks.map(u64::from) else {
        check_size(hosts.iter().map(least).sum())?;
        return Ok(hosts.len());
    };
    let room: u64 = hosts.iter().map(|host| u64::from(most(job, host))).sum();
    if ranks > room {
        let limit = if job.per_host.is_some() { "--per-host" } else { "max_slots" };
        return Err(Error::usage(format!(
            "{ranks} ranks do not fit: {limit} leaves room for {room} on {}. \
             Lower -n, raise {limit} or add hosts.",
            counted(hosts.len(), "host")
        )));
    }
    let mut placed = 0;
    let needed = hosts.iter().take_while(|host| {
        let before = placed;
        placed += if job.map_by == MapBy::Node { 1 } else { least(host) };
        before < ranks
    });
    Ok(needed.count())
}

/// `topologies` has one entry for each of the job's hosts.
pub fn place(job: &Job, topologies: &[HostTopology]) -> Result<Placement> {
    let slots: Vec<u32> =
        job.hosts.iter().zip(topologies).map(|(host, has)| slots(job, host, has)).collect();
    let all_slots: u64 = slots.iter().copied().map(u64::from).sum();
    let size = check_size(job.ranks.map_or(all_slots, u64::from))?;
    let mut placement = Placement::default();

    let mut counts = vec![0; slots.len()];
    let counted_list = job.per_host.is_some() || job.hosts.iter().any(|it| it.slots.is_some());
    let surplus = if counted_list && job.map_by == MapBy::Slot {
        fill_in_order(&mut counts, &slots, size)
    } else {
        spread(&mut counts, &slots, size)
    };
    if surplus > 0 {
        let limits: Vec<u32> = job.hosts.iter().map(|host| most(job, host)).collect();
        spread(&mut counts, &limits, surplus);
        let how = if slots.len() > 1 { "; the surplus is spread evenly" } else { "" };
        placement.notes.push(format!("{size} ranks share {}{how}", counted(all_slots, "slot")));
    }

    for (host, (&count, topology)) in counts.iter().zip(topologies).enumerate() {
        placement.ranks.extend(place_on_host(job, host, count, topology));
    }
    if job.map_by == MapBy::Node {
        placement.ranks.sort_by_key(|place| place.local_rank);
    }
    for (rank, place) in (0..).zip(&mut placement.ranks) {
        place.rank = rank;
    }
    placement.warnings.extend(shared_gpu_warning(job, &counts, topologies));
    Ok(placement)
}

fn slots(job: &Job, host: &Host, topology: &HostTopology) -> u32 {
    let cores = (topology.cores.len() as u32).min(topology.cpu_quota.unwrap_or(u32::MAX));
    let gpus = gpu_count(job, topology);
    job.per_host.or(host.slots).unwrap_or(if gpus > 0 { gpus } else { cores.max(1) })
}

fn most(job: &Job, host: &Host) -> u32 {
    job.per_host.or(host.max_slots).unwrap_or(MAX_RANKS)
}

fn gpu_count(job: &Job, topology: &HostTopology) -> u32 {
    if job.gpus == Gpus::None { 0 } else { topology.gpus.len() as u32 }
}

pub(super) fn check_size(ranks: u64) -> Result<u32> {
    u32::try_from(ranks).ok().filter(|&ranks| ranks <= MAX_RANKS).ok_or_else(|| {
        Error::usage(format!(
            "{ranks} ranks are more than the limit of {MAX_RANKS}; lower them with -n"
        ))
    })
}

/// Fills each host before the next, and returns the number of ranks that found no slot.
fn fill_in_order(counts: &mut [u32], limits: &[u32], mut ranks: u32) -> u32 {
    for (count, &limit) in counts.iter_mut().zip(limits) {
        *count = limit.min(ranks);
        ranks -= *count;
    }
    ranks
}

/// Assigns ranks round-robin to the hosts that have room, and returns the number that found none.
fn spread(counts: &mut [u32], limits: &[u32], mut ranks: u32) -> u32 {
    let mut open: Vec<usize> = (0..counts.len()).collect();
    while ranks > 0 && !open.is_empty() {
        open.retain(|&host| counts[host] < limits[host]);
        for &host in open.iter().take(ranks as usize) {
            counts[host] += 1;
            ranks -= 1;
        }
    }
    ranks
}

fn place_on_host(job: &Job, host: usize, count: u32, topology: &HostTopology) -> Vec<RankPlace> {
    let available = gpu_count(job, topology) as usize;
    let gpus: Vec<Option<usize>> =
        (0..count as usize).map(|local_rank| local_rank.checked_rem(available)).collect();
    let all: Vec<usize> = (0..available).collect();
    // A process can use only the first MIG instance that it sees.
    let isolate = job.gpus == Gpus::Isolate
        || topology.gpus.iter().any(|gpu| gpu.vendor == Vendor::Nvidia && gpu.partition.is_some());
    let cpus = binding::bind(job.bind, topology, &gpus);
    let places = (0..).zip(gpus).zip(cpus).map(|((local_rank, gpu), cpus)| {
        let visible_gpus = if isolate { Vec::from_iter(gpu) } else { all.clone() };
        RankPlace { rank: 0, host, local_rank, gpu, cpus, visible_gpus }
    });
    places.collect()
}

fn shared_gpu_warning(job: &Job, counts: &[u32], topologies: &[HostTopology]) -> Option<String> {
    let gpus = |host: usize| gpu_count(job, &topologies[host]);
    let mut crowded = (0..counts.len()).filter(|&host| gpus(host) > 0 && counts[host] > gpus(host));
    let first = crowded.next()?;
    let others = match crowded.count() {
        0 => String::new(),
        more => format!(", and likewise on {}", counted(more, "more host")),
    };
    Some(format!(
        "{} ranks share {} on {}{others}",
        counts[first],
        counted(gpus(first), "GPU"),
        job.hosts[first]
    ))
}
