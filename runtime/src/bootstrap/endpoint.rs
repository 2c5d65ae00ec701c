//! Describes where a listener can be reached, and chooses which of this host's addresses it
//! advertises.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, SocketConfig};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// See [`netns_id`].
    pub(crate) netns_id: u64,
    /// The number in the name of the Unix socket, for callers in the same network namespace.
    pub(crate) socket: u64,
    pub(crate) port: u16,
    /// The addresses for other hosts to try, the likeliest first. Loopback is never among them.
    pub(crate) addresses: Vec<IpAddr>,
}

impl Endpoint {
    /// A listener in this network namespace that has no port.
    pub(crate) fn local(socket: u64) -> Self {
        Self { netns_id: netns_id(), socket, port: 0, addresses: Vec::new() }
    }
}

/// Returns an ID that is equal for processes that share a kernel and a network namespace, and so
/// can use Unix sockets.
pub(crate) fn netns_id() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |it| it.ino());
    // The host name is included because machines restored from one snapshot have one boot ID.
    super::fingerprint(&[&boot, &namespace.to_le_bytes(), crate::base::os::host_name().as_bytes()])
}

/// The prefixes of bridges and tunnels that many hosts have, and that seldom lead to another host.
const HOST_ONLY: [&str; 7] = ["docker", "br-", "virbr", "veth", "cni", "flannel", "podman"];
const MOST_ADDRESSES: usize = 16;

/// Returns the addresses of the interfaces that are up, each with its interface's name.
pub fn own_addresses() -> Vec<(String, IpAddr)> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let up = interfaces.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    up.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip()));
        let v6 = address.as_sockaddr_in6().map(|it| IpAddr::V6(it.ip()));
        Some((interface.interface_name, v4.or(v6)?))
    })
    .collect()
}

impl SocketConfig {
    /// Returns the addresses that other hosts should try, the likeliest first.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let speed = |name: &str| {
            let text = std::fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?;
            text.trim().parse().ok()
        };
        self.choose(own_addresses(), speed)
    }

    /// Returns whether an interface is one of the bridges that seldom lead to another host.
    pub fn is_host_only(interface: &str) -> bool {
        HOST_ONLY.iter().any(|prefix| interface.starts_with(prefix))
    }

    /// Like [`Self::addresses`], for any host's addresses and link speeds.
    pub fn choose(
        &self,
        mut own: Vec<(String, IpAddr)>,
        megabits: impl Fn(&str) -> Option<u32>,
    ) -> Result<Vec<IpAddr>> {
        if let Some(pattern) = &self.interface {
            let mut names: Vec<String> = own.iter().map(|(name, _)| name.clone()).collect();
            own.retain(|(name, _)| is_selected(name, pattern, &names));
            if own.is_empty() {
                names.sort();
                names.dedup();
                return Err(Error::argument(format!(
                    "no interface of {} that has an address matches {pattern:?}; choose from {}",
                    crate::base::os::host_name(),
                    names.join(", ")
                )));
            }
        }
        // A link-local IPv6 address means nothing without the caller's own interface.
        own.retain(|(_, address)| {
            !address.is_loopback()
                && !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local())
        });
        own.sort_by_cached_key(|(name, address)| {
            (Self::is_host_only(name), address.is_ipv6(), std::cmp::Reverse(megabits(name)))
        });
        Ok(own.into_iter().map(|(_, address)| address).take(MOST_ADDRESSES).collect())
    }
}

fn is_selected(name: &str, pattern: &str, all_names: &[String]) -> bool {
    let (exclude, pattern) = pattern.strip_prefix('^').map_or((false, pattern), |it| (true, it));
    let (whole, pattern) = pattern.strip_prefix('=').map_or((false, pattern), |it| (true, it));
    let listed = pattern.split(',').map(str::trim).filter(|it| !it.is_empty()).any(|entry| {
        // An entry that names an interface exactly is no prefix, so eth1 does not select eth10.
        let whole = whole || (!exclude && all_names.iter().any(|it| it == entry));
        if whole { name == entry } else { name.starts_with(entry) }
    });
    listed != exclude
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(interface: Option<&str>) -> Result<Vec<String>> {
        let own = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("eth1", "fe80::1"),
            ("eth1", "fd00::1"),
            ("eth1", "10.0.0.1"),
            ("eth10", "10.1.0.1"),
        ];
        let own = own.map(|(name, address)| (name.to_owned(), address.parse().unwrap()));
        let network = SocketConfig { interface: interface.map(Into::into), ports: None };
        let speed = |name: &str| Some(if name == "eth10" { 100_000 } else { 1000 });
        Ok(network.choose(own.into(), speed)?.iter().map(IpAddr::to_string).collect())
    }

    #[test]
    fn fast_real_interfaces_come_first_and_loopback_never() {
        assert_eq!(chosen(None).unwrap(), ["10.1.0.1", "10.0.0.1", "fd00::1", "172.17.0.1"]);
    }

    #[test]
    fn a_pattern_selects_by_name_prefix_or_exclusion() {
        assert_eq!(chosen(Some("eth1")).unwrap(), ["10.0.0.1", "fd00::1"]);
        assert_eq!(chosen(Some("eth")).unwrap().len(), 3);
        assert_eq!(chosen(Some("^eth,lo")).unwrap(), ["172.17.0.1"]);
        let refusal = chosen(Some("=eth")).unwrap_err().to_string();
        assert!(refusal.ends_with("choose from docker0, eth1, eth10, lo"), "{refusal}");
    }
}
