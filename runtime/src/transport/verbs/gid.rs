//! Chooses the entry of a port's GID table. Indexes differ between hosts, and change after a flap.

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};

use super::config::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Gid {
    pub index: u8,
    pub value: Ipv6Addr,
}

impl Gid {
    /// `port` is the port's directory in sysfs. In a container its table has holes, and entries
    /// that cannot be read.
    pub fn choose(port: &Path, is_ethernet: bool, config: &Config) -> Result<Self, String> {
        let read = |file: String| fs::read_to_string(port.join(file)).ok();
        let entry = |index: u8| {
            let value: Ipv6Addr = read(format!("gids/{index}"))?.trim().parse().ok()?;
            (value.to_bits() as u64 != 0).then_some(Self { index, value })
        };
        if let Some(index) = config.gid_index.filter(|_| is_ethernet) {
            return entry(index).ok_or_else(|| {
                format!("its GID {index} is empty; unset NCCL_IB_GID_INDEX, and rcx chooses one")
            });
        }
        if !is_ethernet {
            let chosen = config.gid_index.and_then(entry).or_else(|| entry(0));
            return chosen.ok_or_else(|| "it has no GID; check the subnet manager".into());
        }
        let in_range = |gid: &Self| config.address_range.is_none_or(|it| gid.is_in(it));
        let drawbacks = |gid: &Self| {
            let kind = read(format!("gid_attrs/types/{}", gid.index)).unwrap_or_default();
            let address = gid.value.to_canonical();
            let is_link_local = match address {
                IpAddr::V4(it) => it.is_link_local(),
                IpAddr::V6(it) => it.is_unicast_link_local(),
            };
            let is_other_version = kind.contains("v2") == config.wants_roce_v1;
            (is_other_version, is_link_local, address.is_ipv6() != config.wants_ipv6)
        };
        (0..=u8::MAX).filter_map(entry).filter(in_range).min_by_key(drawbacks).ok_or_else(|| {
            match config.address_range {
                Some(_) => "it has no address in NCCL_IB_ADDR_RANGE; correct or unset that".into(),
                None => "it has no GID; give its network interface an IP address".into(),
            }
        })
    }

    fn is_in(&self, (start, bits): (IpAddr, u32)) -> bool {
        let (start, bits) = match start {
            IpAddr::V4(start) => (start.to_ipv6_mapped(), bits + 96),
            IpAddr::V6(start) => (start, bits),
        };
        (start.to_bits() ^ self.value.to_bits()).leading_zeros() >= bits
    }

    /// A GID has no mask, so an IPv4 subnet is taken to have 256 addresses.
    pub fn shares_subnet_with(&self, other: &Self) -> bool {
        let address = other.value.to_canonical();
        self.value.to_canonical().is_ipv4() == address.is_ipv4()
            && self.is_in((address, if address.is_ipv4() { 24 } else { 64 }))
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "GID {}, {}", self.index, self.value.to_canonical())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_routable_roce_v2_entry_is_found_among_holes() {
        let port = tempfile::tempdir().unwrap();
        for (index, value, kind) in [
            (0, "fe80:0000:0000:0000:0000:0000:0000:0001", "IB/RoCE v1"),
            (1, "fe80:0000:0000:0000:0000:0000:0000:0001", "RoCE v2"),
            (2, "0000:0000:0000:0000:0000:0000:0000:0000", ""),
            (5, "fd00:0000:0000:0000:0000:0000:0000:0001", "RoCE v2"),
            (6, "0000:0000:0000:0000:0000:ffff:0a01:0001", "IB/RoCE v1"),
            (7, "0000:0000:0000:0000:0000:ffff:0a01:0001", "RoCE v2"),
            (9, "0000:0000:0000:0000:0000:ffff:0a02:0001", "RoCE v2"),
        ] {
            for (folder, text) in [("gids", value), ("gid_attrs/types", kind)] {
                fs::create_dir_all(port.path().join(folder)).unwrap();
                fs::write(port.path().join(format!("{folder}/{index}")), format!("{text}\n"))
                    .unwrap();
            }
        }
        let index = |is_ethernet, change: fn(&mut Config)| {
            let mut config = Config::default();
            change(&mut config);
            Gid::choose(port.path(), is_ethernet, &config).map(|it| it.index)
        };
        assert_eq!(index(true, |_| {}), Ok(7));
        assert_eq!(index(false, |_| {}), Ok(0));
        assert_eq!(index(true, |it| it.wants_ipv6 = true), Ok(5));
        assert_eq!(index(true, |it| it.wants_roce_v1 = true), Ok(6));
        assert_eq!(index(true, |it| it.address_range = Some(([10, 2, 0, 0].into(), 16))), Ok(9));
        assert_eq!(index(true, |it| it.gid_index = Some(1)), Ok(1));
        assert!(index(true, |it| it.gid_index = Some(2)).unwrap_err().contains("GID 2 is empty"));
    }
}
