//! The last step of set-up: opens the rendezvous on rank 0's host, and finds the address at which
//! each other host reaches it.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::Head;
use super::setup::{Result, recv, unexpected_reply};
use crate::base::error::Error;
use crate::base::program::is_python;
use crate::protocol::{IdBytes, PreloadMode, SetupReply, SetupRequest};
use crate::remote::pool::AgentPool;

impl Head<'_> {
    /// Returns the unique ID, and for each of `hosts` its `MASTER_ADDR` with `MASTER_PORT`. The
    /// first host has rank 0.
    pub async fn open_rendezvous(
        &self,
        agents: &mut AgentPool,
        hosts: &[usize],
    ) -> Result<(IdBytes, Vec<SocketAddr>)> {
        let (network, master_port) = (self.settings.network.clone(), self.payload.master_port);
        agents.to(hosts[0]).send(SetupRequest::OpenRendezvous { network, master_port });
        let (_, SetupReply::Rendezvous { id, mut addresses, master_port }) = recv(agents).await?
        else {
            return Err(unexpected_reply());
        };
        let mut proven: HashMap<usize, IpAddr> = HashMap::new();
        if hosts.len() == 1 {
            addresses.clear();
        } else {
            self.note_ports();
            if addresses.len() != 1 {
                proven = self.probe(agents, hosts, id, addresses.is_empty()).await?;
            }
        }
        // Hosts that proved none, among them rank 0's, get the address that most others use.
        let users = |address: &IpAddr| proven.values().filter(|&it| it == address).count();
        let usual = addresses.into_iter().rev().max_by_key(users);
        let usual = usual.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let master = |host| SocketAddr::new(*proven.get(host).unwrap_or(&usual), master_port);
        Ok((id, hosts.iter().map(master).collect()))
    }

    /// Returns the address that worked for each host that is another machine than the first.
    async fn probe(
        &self,
        agents: &mut AgentPool,
        hosts: &[usize],
        id: IdBytes,
        has_only_loopback: bool,
    ) -> Result<HashMap<usize, IpAddr>> {
        let others = &hosts[1..];
        others.iter().for_each(|&host| agents.to(host).send(SetupRequest::ProbeRendezvous(id)));
        let (mut proven, mut failures) = (HashMap::new(), Vec::new());
        for _ in others {
            match recv(agents).await? {
                (host, SetupReply::RendezvousProbed(Ok(address))) => {
                    proven.extend(address.filter(|it| !it.is_loopback()).map(|it| (host, it)));
                }
                (host, SetupReply::RendezvousProbed(Err(attempts))) => {
                    failures.push((host, attempts))
                }
                _ => return Err(unexpected_reply()),
            }
        }
        let Some((host, attempts)) = failures.iter().min() else { return Ok(proven) };
        let (from, to) = (self.hosts(*host, failures.len() - 1), &self.job.hosts[hosts[0]]);
        if has_only_loopback {
            return Err(Error::launch(format!(
                "{from} cannot reach {to}, which has no address but loopback for this job\n\
                 Name an interface that joins the hosts with --iface, or use one host."
            ))
            .into());
        }
        // The program may not need the network at all, so this alone does not end the job.
        self.console.warn(format!(
            "{from} cannot reach {to} ({attempts})\nCheck the firewall, --iface and --ports."
        ));
        Ok(proven)
    }

    /// Says that `--ports` is not enough for a program that is likely to use NCCL or Gloo.
    fn note_ports(&self) {
        let settings = self.settings;
        let is_likely = settings.policy.runtime == PreloadMode::Watch
            || self
                .job
                .programs
                .iter()
                .map(|it| &it.command[0])
                .any(|name| is_python(name) || name.as_encoded_bytes().starts_with(b"python"));
        if settings.network.ports.is_some() && is_likely && self.attempt == 0 {
            self.console.say(
                "--ports cannot limit NCCL or Gloo, which have no such setting; they take any port \
                 in the hosts' net.ipv4.ip_local_port_range",
            );
        }
    }
}
