//! Reads the hosts that Slurm, PBS, LSF or Grid Engine has allocated, which are the default host
//! list.

use std::env;
use std::path::Path;

use super::{Host, MAX_HOSTS, hostlist, text};
use crate::base::error::{Error, Result};
use crate::base::program;

#[derive(Clone)]
pub struct Allocation {
    pub hosts: Vec<Host>,
    pub scheduler: Scheduler,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheduler {
    Slurm,
    Pbs,
    Lsf,
    GridEngine,
}

impl Scheduler {
    /// The command with which it starts a process inside the job, in the manner of ssh.
    pub fn remote_shell(self) -> Result<Option<Vec<String>>> {
        let mut words: Vec<String> = match self {
            Self::Lsf => vec!["blaunch".into()],
            Self::GridEngine => vec!["qrsh".into(), "-inherit".into()],
            // One srun starts all agents. Under PBS, an agent joins the job by itself.
            Self::Slurm | Self::Pbs => return Ok(None),
        };
        if program::on_path(&words[0]).is_some() {
            return Ok(Some(words));
        }
        if self == Self::GridEngine {
            // Grid Engine sets both in its jobs. Without them `qrsh` has no job to join, and
            // Open MPI uses SSH too.
            let (Ok(root), Ok(platform)) = (env::var("SGE_ROOT"), env::var("ARC")) else {
                return Ok(None);
            };
            let installed = format!("{root}/bin/{platform}/qrsh");
            if Path::new(&installed).is_file() {
                words[0] = installed;
                return Ok(Some(words));
            }
        }
        Err(missing(&words[0]))
    }
}

/// Plain SSH would put ranks outside the job, on GPUs that may be another's.
pub fn missing(command: &str) -> Error {
    Error::usage(format!(
        "cannot start ranks inside the scheduler's job, since {command} is not on the PATH\n\
         Add it, or give --rsh ssh if the job has its hosts to itself."
    ))
}

pub fn find() -> Result<Option<Allocation>> {
    let set = |name: &str| env::var(name).ok().filter(|value| !value.trim().is_empty());
    let listed = |name: &str| set(name).map(|list| hostlist::from_text(name, &list));
    let filed = |name: &str| set(name).map(|path| hostlist::from_file(Path::new(&path)));

    if set("SLURM_JOB_ID").is_some()
        && let Some(hosts) = listed("SLURM_JOB_NODELIST").or_else(|| listed("SLURM_NODELIST"))
    {
        let mut hosts = hosts?;
        // Without a task count, Slurm gives one task per CPU even in a job that asked for GPUs.
        let has_gpus =
            ["SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_JOB_GPUS"]
                .into_iter()
                .any(|name| set(name).is_some());
        let has_tasks = set("SLURM_NTASKS").or_else(|| set("SLURM_NTASKS_PER_NODE")).is_some();
        let counts = set("SLURM_TASKS_PER_NODE").filter(|_| has_tasks || !has_gpus);
        // Inside a step, the counts may be only that step's.
        if let Some(counts) = counts.as_deref().map(task_counts).transpose()?
            && counts.len() == hosts.len()
        {
            hosts.iter_mut().zip(counts).for_each(|(host, count)| host.slots = Some(count));
        }
        return Ok(Some(Allocation { hosts, scheduler: Scheduler::Slurm }));
    }
    let scheduler = if set("PBS_NODEFILE").is_some() { Scheduler::Pbs } else { Scheduler::Lsf };
    let hosts = filed("PBS_NODEFILE")
        .or_else(|| listed("LSB_MCPU_HOSTS"))
        .or_else(|| filed("LSB_DJOB_HOSTFILE"))
        .or_else(|| listed("LSB_HOSTS"));
    let Some(mut hosts) = hosts.transpose()? else {
        return set("PE_HOSTFILE").map(|path| grid_engine(Path::new(&path))).transpose();
    };
    // These schedulers name a host once for each slot.
    hosts.iter_mut().for_each(|host| host.slots = host.slots.or(Some(1)));
    Ok(Some(Allocation { hosts, scheduler }))
}

/// Each line is a host, its slots in one queue, that queue and a binding.
fn grid_engine(file: &Path) -> Result<Allocation> {
    let text = text::read(file, hostlist::LARGEST_FILE_MIB).map_err(|error| {
        Error::usage(format!("cannot read {}, which PE_HOSTFILE names: {error}", file.display()))
    })?;
    let entry = |line: &str| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ") + "\n";
    let list: String = text::lines(&text).map(entry).collect();
    let hosts = hostlist::from_text("PE_HOSTFILE", &list)?;
    Ok(Allocation { hosts, scheduler: Scheduler::GridEngine })
}

/// `2(x3),1` is 2, 2, 2, 1.
pub(super) fn task_counts(text: &str) -> Result<Vec<u32>> {
    let mut counts: Vec<u32> = Vec::new();
    for part in text.split(',') {
        let repeated = part.strip_suffix(')').and_then(|it| it.split_once("(x"));
        let (count, times) = repeated.unwrap_or((part, "1"));
        match (count.parse::<u32>(), times.parse::<usize>()) {
            (Ok(count), Ok(times)) if times <= MAX_HOSTS - counts.len() => {
                counts.resize(counts.len() + times, count);
            }
            _ => {
                return Err(Error::usage(format!(
                    "SLURM_TASKS_PER_NODE is {text:?}, not counts like 2(x3),1; unset it"
                )));
            }
        }
    }
    Ok(counts)
}
