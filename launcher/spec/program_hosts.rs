//! Builds a job of several programs, and places the ranks of those that have hosts of their own.
//!
//! Each rank's host is then settled before any host is contacted, and the job's list counts exactly
//! the ranks of each. So spares, GPUs and cores are handled as in any other job.

use std::collections::HashMap;
use std::ffi::OsString;
use std::{iter, mem};

use rcx_runtime::topology::HostTopology;

use super::programs::Part;
use super::{Bind, Cluster, Host, Job, MapBy, Placement, Program, hostlist, placement, variable};
use crate::base::error::{Error, Result};

impl Job {
    /// `own` holds this process's variables.
    pub(super) fn of_programs(
        mut cluster: Cluster,
        parts: &[Part],
        own: &HashMap<OsString, OsString>,
    ) -> Result<Self> {
        let list = |part: &Part| {
            part.hosts.as_ref().map(|it| hostlist::from_argument("--hosts", it)).transpose()
        };
        let lists: Vec<Option<Vec<Host>>> = parts.iter().map(list).collect::<Result<_>>()?;
        let (mut programs, mut counts, mut size) = (Vec::new(), Vec::new(), 0);
        for (part, list) in iter::zip(parts, &lists) {
            let slots = |host: &Host| u64::from(cluster.per_host.or(host.slots).unwrap_or(1));
            let count = part.ranks.map_or_else(
                || list.as_ref().map_or(1, |it| it.iter().map(slots).sum()),
                u64::from,
            );
            let env = part
                .env
                .iter()
                .filter_map(|it| variable(it, own).transpose())
                .collect::<Result<_>>()?;
            if part.command[0].is_empty() || count == 0 {
                return Err(Error::usage("a program has an empty name, or hosts without slots"));
            }
            programs.push(Program { first_rank: size, command: part.command.clone(), env });
            size = placement::check_size(u64::from(size) + count)?;
            counts.push(count as u32);
        }
        if let Some(given) = cluster.ranks.filter(|&it| it != size) {
            return Err(Error::usage(format!(
                "the job is given {given} ranks, and its programs have {size}\nGive each program its number, and the job none."
            )));
        }
        let command = parts[0].command.clone();
        if lists.iter().all(Option::is_none) {
            cluster.ranks = Some(size);
            return Ok(Self { programs, ..Self::new(cluster, command)? });
        }
        if cluster.nnodes.is_some() {
            return Err(Error::usage(
                "--nnodes cannot choose among a program's own hosts; leave it out",
            ));
        }
        // `--exclude` applies once, to all the lists together.
        let options = cluster.hosts.clone();
        (cluster.ranks, cluster.hosts.exclude) = (None, Vec::new());
        let mut job = Self { programs, ..Self::new(cluster, command)? };
        let has_common = options.hosts.is_some() || lists.contains(&None);
        let common = if has_common { mem::take(&mut job.hosts) } else { Vec::new() };
        let all = common.iter().chain(lists.iter().flatten().flatten()).cloned().collect();
        let (usable, remote) = options.reach(all, super::allocation::find().ok().flatten())?;
        job.remote = remote;
        let usable: HashMap<_, bool> = usable.iter().map(|it| (login(it), it.local)).collect();
        let keep = |list: &[Host]| -> Vec<Host> {
            let kept =
                |host: &Host| Some(Host { local: *usable.get(&login(host))?, ..host.clone() });
            list.iter().filter(|it| it.slots != Some(0)).filter_map(kept).collect()
        };

        let common = keep(&common);
        let sharing = iter::zip(&lists, &counts)
            .filter(|(list, _)| list.is_none())
            .map(|(_, count)| count)
            .sum();
        let mut shared = job.deal(&common, sharing)?.into_iter();
        let mut of_rank: Vec<Host> = Vec::new();
        for (list, count) in iter::zip(&lists, counts) {
            match list {
                Some(list) => of_rank.extend(job.deal(&keep(list), count)?),
                None => of_rank.extend(shared.by_ref().take(count as usize)),
            }
        }
        let mut indices = HashMap::new();
        job.hosts.clear();
        for host in of_rank {
            let index = *indices.entry(login(&host)).or_insert_with(|| {
                job.hosts.push(Host { slots: None, max_slots: None, ..host });
                job.hosts.len() - 1
            });
            *job.hosts[index].slots.get_or_insert(0) += 1;
            job.host_of_rank.push(index);
        }
        job.spares = common.into_iter().filter(|it| !indices.contains_key(&login(it))).collect();
        Ok(Self { ranks: Some(size), per_host: None, map_by: MapBy::Slot, ..job })
    }

    /// The host of each of `ranks` ranks, in a job that has only `hosts`.
    fn deal(&self, hosts: &[Host], ranks: u32) -> Result<Vec<Host>> {
        if ranks == 0 {
            return Ok(Vec::new());
        }
        if hosts.is_empty() {
            return Err(Error::usage(
                "no host is left for a program: each is excluded or has no slots",
            ));
        }
        let mut job =
            Self { hosts: hosts.into(), ranks: Some(ranks), bind: Bind::None, ..self.clone() };
        job.hosts.truncate(placement::hosts_needed(&job)?);
        let placed = placement::place(&job, &vec![HostTopology::default(); job.hosts.len()])?;
        Ok(placed.ranks.iter().map(|it| hosts[it.host].clone()).collect())
    }
}

fn login(host: &Host) -> (String, Option<String>, Option<u16>) {
    (host.name.to_ascii_lowercase(), host.user.clone(), host.port)
}

/// `topologies` has one entry for each of the job's hosts.
pub fn place(job: &Job, topologies: &[HostTopology]) -> Result<Placement> {
    let mut placement = placement::place(job, topologies)?;
    // The places come host by host.
    let mut ranks: Vec<u32> = (0..job.host_of_rank.len() as u32).collect();
    ranks.sort_by_key(|&rank| job.host_of_rank[rank as usize]);
    iter::zip(&mut placement.ranks, ranks).for_each(|(place, rank)| place.rank = rank);
    placement.ranks.sort_by_key(|place| place.rank);
    Ok(placement)
}
