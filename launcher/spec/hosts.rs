//! Resolves the host flags and the scheduler's allocation into hosts, and the options with which
//! `remote` connects to them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use rcx_runtime::SocketConfig;

use super::allocation::{self, Allocation, Scheduler};
use super::{Host, HostOptions, Listener, hostlist};
use crate::base::error::{Error, Result};
use crate::base::{environment, log, program};

const HOST_TIMEOUT: Duration = Duration::from_secs(30);
const PARALLELISM: usize = 64;
const TREE_ABOVE: &str = "RCX_TREE_ABOVE";

/// How agents are started on hosts other than this machine.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub enum LaunchMethod {
    Ssh,
    /// The words of `--rsh`, or of a scheduler's like command.
    Command(Vec<String>),
    Slurm,
}

/// How to connect to the hosts.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct RemoteOptions {
    pub method: LaunchMethod,
    /// `--host-timeout`.
    pub timeout: Option<Duration>,
    /// How many connections may be in set-up at once.
    pub parallelism: usize,
    /// With more SSH hosts than this, relays log in to most of them.
    pub tree_above: usize,
    /// Variables to start the agents with.
    pub agent_env: Vec<(OsString, OsString)>,
    /// `--iface` and `--ports`, for the ports that are opened to start agents.
    pub network: SocketConfig,
    /// Under `--head`: for the hosts that it cannot log in to.
    pub listeners: Vec<Listener>,
    /// This is the host that `--head` names.
    pub is_handed_over: bool,
}

impl RemoteOptions {
    pub fn new(method: LaunchMethod, timeout: Option<Duration>) -> Self {
        let agent_env = environment::for_agent(&environment::portable());
        let (parallelism, listeners) = (PARALLELISM, Vec::new());
        Self {
            method,
            timeout,
            parallelism,
            // Up to here all logins run at once, so a relay would only delay them.
            tree_above: PARALLELISM,
            agent_env,
            network: SocketConfig::default(),
            listeners,
            is_handed_over: false,
        }
    }
}

impl HostOptions {
    /// Every host that may be used, in order, and how to reach them. Contacts no host.
    pub fn resolve(&self) -> Result<(Vec<Host>, RemoteOptions)> {
        let allocation = allocation::find();
        let hosts = match self.hosts.as_ref().or(self.default_hosts.as_ref()) {
            Some(argument) => hostlist::from_argument("--hosts", argument)?,
            None => allocation.clone()?.map_or_else(|| vec![Host::this_machine()], |it| it.hosts),
        };
        self.reach(hosts, allocation.ok().flatten())
    }

    /// Those of `hosts` that may be used, and how to reach them.
    pub(super) fn reach(
        &self,
        mut hosts: Vec<Host>,
        allocation: Option<Allocation>,
    ) -> Result<(Vec<Host>, RemoteOptions)> {
        self.remove_excluded(&mut hosts)?;
        hosts.retain(|host| host.slots != Some(0));
        if hosts.is_empty() {
            return Err(Error::usage("no host is left: each is excluded or has no slots"));
        }
        let method = match &self.rsh {
            Some(command) => LaunchMethod::Command(rsh_words(command)?),
            None => {
                mark_local(&mut hosts);
                match (self.mpi_rsh()?, allocation) {
                    (Some(words), _) => LaunchMethod::Command(words),
                    (None, Some(allocation)) => method_in(&allocation, &mut hosts)?,
                    (None, None) => LaunchMethod::Ssh,
                }
            }
        };
        let timeout = self.host_timeout.map_or(Some(HOST_TIMEOUT), |it| it.0);
        let mut options = RemoteOptions::new(method, timeout);
        if let Some(text) = std::env::var_os(TREE_ABOVE).filter(|it| !it.is_empty()) {
            options.tree_above = text.to_str().and_then(|it| it.parse().ok()).ok_or_else(|| {
                Error::usage(format!("{TREE_ABOVE} is {text:?}; give a number of hosts"))
            })?;
        }
        Ok((hosts, options))
    }

    /// The command that an mpirun line has asked for. Unlike `--rsh`, it is for other hosts only.
    fn mpi_rsh(&self) -> Result<Option<Vec<String>>> {
        if self.mpi_rsh_agent.is_none() && self.mpi_rsh_args.is_empty() {
            return Ok(None);
        }
        let agent = self.mpi_rsh_agent.as_deref().unwrap_or("ssh");
        rsh_words(&format!("{agent} {}", self.mpi_rsh_args.join(" "))).map(Some)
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

/// Lets the scheduler start the agents if all hosts are in the allocation, so that it accounts for
/// them and gives them their GPUs.
fn method_in(allocation: &Allocation, hosts: &mut [Host]) -> Result<LaunchMethod> {
    let granted: HashSet<&str> = allocation.hosts.iter().map(|host| &*host.name).collect();
    let is_granted =
        |host: &Host| host.user.is_none() && host.port.is_none() && granted.contains(&*host.name);
    if !hosts.iter().all(is_granted) {
        return Ok(LaunchMethod::Ssh);
    }
    let is_here = hosts.iter().all(Host::is_local);
    if allocation.scheduler == Scheduler::Slurm {
        let is_inside = is_here && std::env::var_os("SLURMD_NODENAME").is_some();
        if !is_inside && program::on_path("srun").is_some() {
            hosts.iter_mut().for_each(|host| host.local = false);
            return Ok(LaunchMethod::Slurm);
        }
        if !is_here {
            return Err(allocation::missing("srun"));
        }
    }
    let shell = if is_here { None } else { allocation.scheduler.remote_shell()? };
    Ok(shell.map_or(LaunchMethod::Ssh, LaunchMethod::Command))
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
    let is_own = |address: IpAddr| addresses.iter().any(|(_, own)| *own == address);
    // A scheduler may add a domain that the host leaves out. Another domain may have the name too.
    let is_own_with_domain = |name: &str| {
        name.split_once('.').is_some_and(|(first, _)| first.eq_ignore_ascii_case(short))
            && (name, 0).to_socket_addrs().is_ok_and(|mut found| {
                found.any(|address| address.ip().is_loopback() || is_own(address.ip()))
            })
    };
    for host in hosts.iter_mut().filter(|host| host.user.is_none() && host.port.is_none()) {
        host.local |=
            ["localhost", &own, short].iter().any(|it| host.name.eq_ignore_ascii_case(it))
                || host.name.parse().map_or_else(|_| is_own_with_domain(&host.name), is_own);
    }
}
