//! Pairs each of a sender's ports with the receiver's port on the same rail, since different rails
//! may not be connected. The route search tries these pairs.

use serde::{Deserialize, Serialize};

use super::gid::Gid;

/// A host's ports in the order of their PCI addresses. Those that are down keep their places.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HostPorts {
    pub host: String,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Port {
    pub name: String,
    pub is_ethernet: bool,
    pub gid: Option<Gid>,
    /// As the user has numbered it.
    pub rail: Option<u32>,
}

pub(super) struct Pair {
    pub own: usize,
    pub theirs: usize,
    /// For example "RDMA from mlx5_0 on host1 to mlx5_0 on host2".
    pub description: String,
    /// For example "host1's mlx5_0 (GID 3, 10.1.0.1)", and the receiver's.
    pub ends: [String; 2],
}

impl HostPorts {
    /// Returns the port's pairs, the best first. If its like is not among the `wanted` ports of the
    /// other host, a pair with one of those comes before it.
    pub fn pairs(
        &self,
        own: usize,
        other: &Self,
        wanted: &[usize],
    ) -> impl Iterator<Item = Pair> + use<> {
        let like = self.pair(own, other);
        let is_same_kind =
            |it: &&usize| other.ports[**it].is_ethernet == self.ports[own].is_ethernet;
        let wanted = Vec::from_iter(wanted.iter().filter(is_same_kind));
        let crosses =
            like.as_ref().is_some_and(|it| !wanted.is_empty() && !wanted.contains(&&it.theirs));
        let across = crosses.then(|| self.between(own, other, *wanted[own % wanted.len()]));
        across.into_iter().chain(like)
    }

    /// Returns `None` if the other host has no port of this kind.
    pub fn pair(&self, own: usize, other: &Self) -> Option<Pair> {
        let port = &self.ports[own];
        let like = |it: &(usize, &Port)| it.1.is_ethernet == port.is_ethernet;
        let place = self.ports[..own].iter().enumerate().filter(like).count();
        let [ours, theirs] =
            [self, other].map(|it| Vec::from_iter(it.ports.iter().enumerate().filter(like)));
        let likeness = |&(position, &(_, it)): &(usize, &(usize, &Port))| {
            (
                port.rail.is_some() && port.rail == it.rail,
                port.gid.zip(it.gid).is_some_and(|(a, b)| a.shares_subnet_with(&b))
                    // A port that is down has no GID, and is no reason to cross rails.
                    || (it.gid.is_none() && ours.len() == theirs.len() && position == place),
                ours.len() != theirs.len() && port.name == it.name,
                position == place % theirs.len(),
            )
        };
        let (_, &(theirs, _)) = theirs.iter().enumerate().rev().max_by_key(likeness)?;
        Some(self.between(own, other, theirs))
    }

    fn between(&self, own: usize, other: &Self, theirs: usize) -> Pair {
        let (port, peer) = (&self.ports[own], &other.ports[theirs]);
        let end = |host: &str, port: &Port| match port.gid {
            Some(gid) => format!("{host}'s {} ({gid})", port.name),
            None => format!("{host}'s {}", port.name),
        };
        Pair {
            own,
            theirs,
            description: format!(
                "RDMA from {} on {} to {} on {}",
                port.name, self.host, peer.name, other.host
            ),
            ends: [end(&self.host, port), end(&other.host, peer)],
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Each port is `name=address`, with `ib` for InfiniBand and nothing for a port that is down.
    fn host(ports: &str) -> HostPorts {
        let port = |text: &str| {
            let (name, address) = text.split_once('=').unwrap();
            let value = address.parse().ok().map(|it: Ipv4Addr| it.to_ipv6_mapped());
            let gid = value.map(|value| Gid { index: 3, value });
            Port { name: name.into(), is_ethernet: address != "ib", gid, rail: None }
        };
        HostPorts { host: "host".into(), ports: ports.split(' ').map(port).collect() }
    }

    #[test]
    fn like_ports_pair_up() {
        for (ours, theirs, expected) in [
            ("a=ib b=ib", "b=ib a=ib", [Some(0), Some(1)]),
            ("a=ib b=ib", "m=10.0.0.2 a=ib b=ib", [Some(1), Some(2)]),
            ("b=ib c=ib", "a=ib b=ib c=ib", [Some(1), Some(2)]),
            ("a=10.0.0.1 b=10.0.1.1", "a=10.0.1.2 b=10.0.0.2", [Some(1), Some(0)]),
            ("a=10.1.0.1 b=10.1.1.1", "a=10.2.0.1 b=10.2.1.1", [Some(0), Some(1)]),
            ("a=10.0.0.1 b=10.0.0.2", "a= b=10.0.0.4", [Some(0), Some(1)]),
            ("a=ib b=10.0.0.1", "a=ib", [Some(0), None]),
        ] {
            let found = [0, 1].map(|own| host(ours).pair(own, &host(theirs)).map(|it| it.theirs));
            assert_eq!(found, expected, "{ours} to {theirs}");
        }
    }
}
