//! Reads from the environment which launcher started this process, and how it reaches the others.
//!
//! Launchers nest, and the inner one's ranks inherit the outer one's variables. The family of
//! variables that was set nearest to this process counts.

use std::fmt;
use std::os::fd::RawFd;

use super::id_server::IdServerAddr;
use super::{AGENT_VARIABLE, ancestry};
use crate::base::settings;
use crate::types::signature::MOST_RANKS;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RankAndSize {
    pub(super) rank: u32,
    pub(super) size: u32,
}

pub(super) struct Job {
    family: &'static Family,
    /// This is `None` where the variables do not give the size.
    pub(super) place: Option<RankAndSize>,
    pub(super) method: BootstrapMethod,
}

/// How the ID gets from rank 0 to the others.
pub(super) enum BootstrapMethod {
    Agent,
    Pmi(RawFd),
    /// `otherwise` is used where libpmix is not installed.
    Pmix {
        otherwise: Option<Box<BootstrapMethod>>,
    },
    TorchStore {
        host: String,
        port: u16,
        run: String,
    },
    IdServer(IdServerAddr),
    /// No method is available. The text gives the cause and the remedy.
    Missing(&'static str),
}

/// The variables of one kind of launcher.
struct Family {
    rank: &'static str,
    size: Option<&'static str>,
    /// A variable that tells apart two launchers of this kind which give a process the same rank
    /// and size.
    instance: &'static str,
    /// Returns `None` if the variables turn out not to describe a rank of this launcher.
    method: fn() -> Result<Option<BootstrapMethod>>,
}

/// Where one process set two families, the earlier in this list wins. A launcher that crosses hosts
/// sets its own variables along with the stale ones that it forwards, so those come before
/// torchrun's.
#[rustfmt::skip]
static FAMILIES: [Family; 9] = [
    Family { rank: "RCX_RANK", size: Some("RCX_SIZE"), instance: AGENT_VARIABLE, method: rcx },
    Family { rank: "OMPI_COMM_WORLD_RANK", size: Some("OMPI_COMM_WORLD_SIZE"), instance: "PMIX_NAMESPACE", method: open_mpi },
    Family { rank: "PMI_RANK", size: Some("PMI_SIZE"), instance: "PMI_FD", method: pmi },
    Family { rank: "PMI_ID", size: None, instance: "PMI_PORT", method: pmi_port },
    Family { rank: "SLURM_PROCID", size: Some("SLURM_STEP_NUM_TASKS"), instance: "SLURM_STEP_ID", method: srun },
    Family { rank: "PMIX_RANK", size: None, instance: "PMIX_NAMESPACE", method: pmix },
    Family { rank: "RANK", size: Some("WORLD_SIZE"), instance: "TORCHELASTIC_RUN_ID", method: torch },
    Family { rank: "MV2_COMM_WORLD_RANK", size: Some("MV2_COMM_WORLD_SIZE"), instance: "MPIRUN_ID", method: unknown },
    Family { rank: "PALS_RANKID", size: None, instance: "PALS_APID", method: unknown },
];

/// Slurm's step IDs for a batch script, the shell of `salloc` and the like start here.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const THIS_HOST: &str = "localhost";

/// Returns `None` for a job of one rank, which needs no launcher.
pub(super) fn job() -> Result<Option<Job>> {
    let mut present: Vec<&Family> = FAMILIES.iter().filter(|it| it.is_set()).collect();
    present.sort_by_cached_key(|it| ancestry::generations(&[it.rank, it.size(), it.instance]));
    let mut jobs = present.into_iter().filter_map(|family| family.job().transpose());
    let Some(mut job) = jobs.next().transpose()? else {
        return match has(AGENT_VARIABLE) {
            true => Err(Error::usage("RCX_RANK or RCX_SIZE is not set; pass on rcx's variables")),
            false => Ok(None),
        };
    };
    // A wrapper script may have copied its launcher's numbers to other names.
    if matches!(job.method, BootstrapMethod::Missing(_)) && job.place.is_some() {
        let place = job.place;
        let serves =
            |it: &Job| it.place == place && !matches!(it.method, BootstrapMethod::Missing(_));
        job = jobs.flatten().find(serves).unwrap_or(job);
    }
    let is_alone = job.place.is_some_and(|place| place.size == 1);
    Ok((!is_alone || matches!(job.method, BootstrapMethod::Agent)).then_some(job))
}

impl Family {
    fn size(&self) -> &'static str {
        self.size.unwrap_or(self.instance)
    }

    fn is_set(&self) -> bool {
        has(self.rank) && has(self.size())
    }

    fn job(&'static self) -> Result<Option<Job>> {
        let Some(method) = (self.method)()? else { return Ok(None) };
        let place = self.size.map(|size| self.place(size)).transpose()?.flatten();
        Ok(Some(Job { family: self, place, method }))
    }

    fn place(&self, size_variable: &str) -> Result<Option<RankAndSize>> {
        let form = format!("the number of ranks, from 1 to {MOST_RANKS}");
        let parse = |text: &str| text.parse().ok().filter(|it| (1..=MOST_RANKS).contains(it));
        let Some(size) = settings::parsed(size_variable, &form, parse)? else { return Ok(None) };
        let form = format!("a number below {size_variable}, which is {size}");
        let rank = settings::parsed(self.rank, &form, |it| it.parse().ok().filter(|it| *it < size));
        Ok(rank?.map(|rank| RankAndSize { rank, size }))
    }
}

impl fmt::Display for Job {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Family { rank, size, .. } = self.family;
        write!(formatter, "the process with {rank}={}", value(rank))?;
        size.map_or(Ok(()), |size| write!(formatter, " and {size}={}", value(size)))
    }
}

fn rcx() -> Result<Option<BootstrapMethod>> {
    Ok(Some(match has(AGENT_VARIABLE) {
        true => BootstrapMethod::Agent,
        false => BootstrapMethod::Missing("RCX_AGENT is not set; pass on all of rcx's variables"),
    }))
}

fn open_mpi() -> Result<Option<BootstrapMethod>> {
    if !has("PMIX_NAMESPACE") {
        let advice = "PMIX_NAMESPACE is not set; pass on mpirun's PMIX_* variables, or unset \
                      OMPI_COMM_WORLD_SIZE to run alone";
        return Ok(Some(BootstrapMethod::Missing(advice)));
    }
    let on_one_host = value("OMPI_COMM_WORLD_LOCAL_SIZE") == value("OMPI_COMM_WORLD_SIZE");
    let names = ["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_orte_precondition_transports"];
    // A rank gets only one PMIx connection, so it is left to the program where possible. The
    // program's MPI may not be loaded yet.
    Ok(Some(if on_one_host {
        id_server(None, &names, true)
    } else {
        BootstrapMethod::Pmix { otherwise: None }
    }))
}

fn pmi() -> Result<Option<BootstrapMethod>> {
    // Slurm's server accepts one PMI init from each task, and the program's MPI will need that.
    let slurm_step = format!("{}.{}", value("SLURM_JOB_ID"), value("SLURM_STEP_ID"));
    if value("PMI_JOBID") == slurm_step && !has("MPI_LOCALRANKID") {
        return Ok(None);
    }
    let descriptor = settings::parsed("PMI_FD", "a descriptor's number", |it| it.parse().ok())?;
    let advice = "PMI_FD is not set; start it with MPICH's mpiexec, or unset PMI_SIZE to run alone";
    Ok(Some(descriptor.map_or(BootstrapMethod::Missing(advice), BootstrapMethod::Pmi)))
}

fn pmi_port() -> Result<Option<BootstrapMethod>> {
    Ok(Some(BootstrapMethod::Missing(
        "rcx does not speak PMI over TCP; run mpiexec without -pmi-port",
    )))
}

fn srun() -> Result<Option<BootstrapMethod>> {
    if !value("SLURM_STEP_ID").parse().is_ok_and(|step: u32| step < FIRST_SPECIAL_STEP) {
        return Ok(None);
    }
    let nodes = value("SLURM_STEP_NODELIST");
    let host = (value("SLURM_STEP_NUM_NODES") != "1").then(|| first_host(&nodes));
    let names = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_SRUN_COMM_PORT"];
    let id_server = id_server(host, &names, true);
    let namespace = format!("slurm.pmix.{}.{}", value("SLURM_JOB_ID"), value("SLURM_STEP_ID"));
    Ok(Some(match value("PMIX_NAMESPACE") == namespace {
        true => BootstrapMethod::Pmix { otherwise: Some(Box::new(id_server)) },
        false => id_server,
    }))
}

fn pmix() -> Result<Option<BootstrapMethod>> {
    Ok(Some(BootstrapMethod::Pmix { otherwise: None }))
}

fn torch() -> Result<Option<BootstrapMethod>> {
    let port = settings::parsed("MASTER_PORT", "a port's number", |it| it.parse().ok())?;
    let (Some(host), Some(port)) = (settings::text(&["MASTER_ADDR"]), port) else {
        let advice = "MASTER_ADDR and MASTER_PORT are not both set; set them to rank 0's host and \
                      a port of this job's own, or unset WORLD_SIZE to run alone";
        return Ok(Some(BootstrapMethod::Missing(advice)));
    };
    let host = host.trim_matches(['[', ']']).to_owned();
    Ok(Some(match value("TORCHELASTIC_USE_AGENT_STORE") == "True" {
        true => BootstrapMethod::TorchStore { host, port, run: value("TORCHELASTIC_RUN_ID") },
        // MASTER_ADDR is left out, because each host may spell it differently. Such hosts seldom
        // share a home, and so a key.
        false => id_server(Some(host), &["MASTER_PORT", "TORCHELASTIC_RUN_ID"], false),
    }))
}

fn unknown() -> Result<Option<BootstrapMethod>> {
    Ok(Some(BootstrapMethod::Missing(
        "rcx does not know this launcher; set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or \
         hand out the ID from ncclGetUniqueId yourself",
    )))
}

/// Selects the ID server. `host` is rank 0's, or `None` if all ranks share one host. The variables
/// in `names` identify the job, and have the same values on all ranks.
fn id_server(host: Option<String>, names: &[&str], uses_key: bool) -> BootstrapMethod {
    let job = names.iter().map(|name| format!("{name}={}\0", value(name))).collect();
    BootstrapMethod::IdServer(IdServerAddr {
        is_local: host.is_none(),
        host: host.unwrap_or(THIS_HOST.into()),
        job,
        uses_key,
    })
}

/// Returns the first name of a Slurm host list such as `r[0-1]n[08-11,15],login`.
fn first_host(mut list: &str) -> String {
    let mut name = String::new();
    while let Some((before, after)) = list.split_once('[').filter(|it| !it.0.contains(',')) {
        let (ranges, rest) = after.split_once(']').unwrap_or((after, ""));
        name.extend([before].into_iter().chain(ranges.split([',', '-']).next()));
        list = rest;
    }
    name + list.split(',').next().unwrap_or_default()
}

fn has(name: &str) -> bool {
    settings::text(&[name]).is_some()
}

fn value(name: &str) -> String {
    settings::text(&[name]).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn rank_0_is_on_the_first_host_of_slurms_list() {
        for (list, first) in [
            ("node-7", "node-7"),
            ("a,b[1-2]", "a"),
            ("gpu-[008-011,15],login", "gpu-008"),
            ("r[0-1]_b[3,5]x,c[1-2]", "r0_b3x"),
        ] {
            assert_eq!(super::first_host(list), first);
        }
    }
}
