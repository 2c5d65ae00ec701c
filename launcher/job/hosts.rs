//! From the host flags to the hosts themselves.

use std::collections::HashSet;
use std::net::IpAddr;

use super::{Host, HostOptions, hostlist};
use crate::error::{Error, Result};
use crate::message;
use crate::reach::{Route, Settings};

impl HostOptions {
    /// Every host that may be used, in order, and how to reach them. Touches no network.
    pub fn resolve(&self) -> Result<(Vec<Host>, Settings)> {
        let mut hosts = match &self.hosts {
            Some(argument) => hostlist::from_argument("--hosts", argument)?,
            None => vec![Host::this_machine()],
        };
        self.remove_excluded(&mut hosts)?;
        hosts.retain(|host| host.slots != Some(0));
        if hosts.is_empty() {
            return Err(Error::usage("no host is left: each is excluded or has no slots"));
        }
        let route = match &self.rsh {
            Some(command) => Route::Command(rsh_words(command)?),
            None => {
                mark_local(&mut hosts);
                Route::Ssh
            }
        };
        Ok((hosts, Settings::new(route, self.host_timeout.0)))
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
                message::warn(format_args!("--exclude {argument} names none of the hosts"));
            }
        }
        Ok(())
    }
}

fn rsh_words(command: &str) -> Result<Vec<String>> {
    shlex::split(command)
        .filter(|words| !words.is_empty())
        .ok_or_else(|| Error::usage(format!("--rsh {command:?} is empty or has an unclosed quote")))
}

/// A user or a port asks for SSH, even to this machine.
fn mark_local(hosts: &mut [Host]) {
    let own = Host::this_machine().name;
    let short = own.split('.').next().unwrap_or(&own);
    let addresses: Vec<IpAddr> = (nix::ifaddrs::getifaddrs().into_iter().flatten())
        .filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
            v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
        })
        .collect();
    for host in hosts.iter_mut().filter(|host| host.user.is_none() && host.port.is_none()) {
        host.local |=
            ["localhost", &own, short].iter().any(|it| host.name.eq_ignore_ascii_case(it))
                || host.name.parse().is_ok_and(|address| addresses.contains(&address));
    }
}
