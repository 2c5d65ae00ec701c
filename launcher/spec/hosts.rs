//! Resolves the host flags and the scheduler's allocation into hosts, and the options with which
//! `remote` connects to them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use super::allocation::{self, Allocation};
use super::{Host, HostOptions, hostlist};
use crate::base::error::{Error, Result};
use crate::base::{environment, log, program};

const HOST_TIMEOUT: Duration = Duration::from_secs(30);
const PARALLELISM: usize = 64;

/// How agents are started on hosts other than this machine.
#[derive(Clone)]
pub enum LaunchMethod {
    Ssh,
    /// The words of `--rsh`.
    Command(Vec<String>),
    Slurm,
}

/// How to connect to the hosts.
#[derive(Clone)]
pub struct RemoteOptions {
    pub method: LaunchMethod,
    /// `--host-timeout`.
    pub timeout: Option<Duration>,
    /// How many connections may be in set-up at once.
    pub parallelism: usize,
    /// Variables to start the agents with.
    pub agent_env: Vec<(OsString, OsString)>,
}

impl HostOptions {
    /// Every host that may be used, in order, and how to reach them. Touches no network.
    pub fn resolve(&self) -> Result<(Vec<Host>, RemoteOptions)> {
        let allocation = allocation::find();
        let mut hosts = match &self.hosts {
            Some(argument) => hostlist::from_argument("--hosts", argument)?,
            None => allocation.clone()?.map_or_else(|| vec![Host::this_machine()], |it| it.hosts),
        };
        self.remove_excluded(&mut hosts)?;
        hosts.retain(|host| host.slots != Some(0));
        if hosts.is_empty() {
            return Err(Error::usage("no host is left: each is excluded or has no slots"));
        }
        let method = match &self.rsh {
            Some(command) => LaunchMethod::Command(rsh_words(command)?),
            None => {
                mark_local(&mut hosts);
                if allocation.ok().flatten().is_some_and(|it| suits_srun(&it, &hosts)) {
                    // Slurm must start every agent, to account for it and to give it its GPUs.
                    hosts.iter_mut().for_each(|host| host.local = false);
                    LaunchMethod::Slurm
                } else {
                    LaunchMethod::Ssh
                }
            }
        };
        let timeout = self.host_timeout.map_or(Some(HOST_TIMEOUT), |it| it.0);
        let agent_env = environment::for_agent(&environment::portable());
        Ok((hosts, RemoteOptions { method, timeout, parallelism: PARALLELISM, agent_env }))
    }

    fn remove_excluded(&self, hosts: &mut Vec<Host>) -> Result<()> {
        for argument in &self.exclude {
            let excluded: HashSet<(String, Option<u16>)> =
                hostlist::from_argument("--exclude", argument)?
                    .into_iter()
                    .map(|host| (host.name.to_ascii_lowercase(), host.port))
                    .collect();
            let before = hosts.len();
            hosts.retain(|host| {
                let name = host.name.to_ascii_lowercase();
                !excluded.contains(&(name.clone(), None)) && !excluded.contains(&(name, host.port))
            });
            if hosts.len() == before {
                let argument = argument.display();
                log::warn(format_args!("--exclude {argument} names none of the hosts"));
            }
        }
        Ok(())
    }
}

/// Whether to start the agents with srun: all hosts are in the allocation, and they are not just
/// the node on which this process runs.
fn suits_srun(allocation: &Allocation, hosts: &[Host]) -> bool {
    let granted: HashSet<&str> = allocation.hosts.iter().map(|host| &*host.name).collect();
    let is_granted =
        |host: &Host| host.user.is_none() && host.port.is_none() && granted.contains(&*host.name);
    let is_here = hosts.iter().all(Host::is_local) && std::env::var_os("SLURMD_NODENAME").is_some();
    allocation.is_slurm
        && hosts.iter().all(is_granted)
        && !is_here
        && program::on_path("srun").is_some()
}

fn rsh_words(command: &str) -> Result<Vec<String>> {
    shlex::split(command)
        .filter(|words| !words.is_empty())
        .ok_or_else(|| Error::usage(format!("--rsh {command:?} is empty or has an unclosed quote")))
}

/// Marks the hosts that are this machine. One with a user or a port still goes through SSH.
fn mark_local(hosts: &mut [Host]) {
    let own = Host::this_machine().name;
    let short = own.split('.').next().unwrap_or(&own);
    let addresses = rcx_runtime::own_addresses();
    for host in hosts.iter_mut().filter(|host| host.user.is_none() && host.port.is_none()) {
        host.local |=
            ["localhost", &own, short].iter().any(|it| host.name.eq_ignore_ascii_case(it))
                || host
                    .name
                    .parse()
                    .is_ok_and(|address: IpAddr| addresses.iter().any(|(_, own)| *own == address));
    }
}
