//! The `NCCL_IB_*` settings, with NCCL's meanings and defaults.

use std::net::IpAddr;
use std::time::Duration;

use crate::Result;
use crate::base::{log, settings};

#[derive(Default)]
pub(super) struct Config {
    pub devices: DeviceFilter,
    pub gid_index: Option<u8>,
    pub wants_ipv6: bool,
    /// An address and the length of its prefix.
    pub address_range: Option<(IpAddr, u32)>,
    pub wants_roce_v1: bool,
    pub pkey_index: u16,
    pub timeout: u8,
    pub retries: u8,
    pub service_level: u8,
    /// For data, and for credits.
    pub traffic_classes: [u8; 2],
    pub has_relaxed_ordering: bool,
    /// `None` means on InfiniBand only.
    pub has_adaptive_routing: Option<bool>,
    pub adaptive_routing_bytes: usize,
    pub queue_pairs: usize,
    pub is_verbose: bool,
}

/// As in NCCL, a negative value means unset.
fn number(name: &str, most: u32) -> Result<Option<u32>> {
    let parse = |text: &str| {
        let (digits, radix) = text.strip_prefix("0x").map_or((text, 10), |digits| (digits, 16));
        i64::from_str_radix(digits, radix).ok().filter(|&it| it <= most.into())
    };
    let given = settings::parsed(name, &format!("a number up to {most}"), parse)?;
    Ok(given.and_then(|it| it.try_into().ok()))
}

impl Config {
    pub fn read() -> Result<Self> {
        let class = number("NCCL_IB_TC", 255)?.unwrap_or(0);
        let family = |text: &str| ["AF_INET", "AF_INET6"].iter().position(|&it| it == text);
        let range = |text: &str| {
            let (address, bits) = text.split_once('/')?;
            let address: IpAddr = address.parse().ok()?;
            let most = if address.is_ipv4() { 32 } else { 128 };
            Some((address, bits.parse().ok().filter(|&it| it <= most)?))
        };
        Ok(Self {
            devices: DeviceFilter::read(),
            gid_index: number("NCCL_IB_GID_INDEX", 255)?.map(|it| it as u8),
            wants_ipv6: settings::parsed("NCCL_IB_ADDR_FAMILY", "AF_INET or AF_INET6", family)?
                == Some(1),
            address_range: settings::parsed(
                "NCCL_IB_ADDR_RANGE",
                "a range such as 10.1.0.0/16",
                range,
            )?,
            wants_roce_v1: number("NCCL_IB_ROCE_VERSION_NUM", 2)? == Some(1),
            pkey_index: number("NCCL_IB_PKEY", 0xffff)?.unwrap_or(0) as u16,
            // Job scripts often give more than these fields hold.
            timeout: number("NCCL_IB_TIMEOUT", u32::MAX)?.unwrap_or(20).min(31) as u8,
            retries: number("NCCL_IB_RETRY_CNT", u32::MAX)?.unwrap_or(7).min(7) as u8,
            service_level: number("NCCL_IB_SL", 15)?.unwrap_or(0) as u8,
            traffic_classes: [class, number("NCCL_IB_FIFO_TC", 255)?.unwrap_or(class)]
                .map(|it| it as u8),
            has_relaxed_ordering: number("NCCL_IB_PCI_RELAXED_ORDERING", 2)? != Some(0),
            has_adaptive_routing: number("NCCL_IB_ADAPTIVE_ROUTING", 1)?.map(|it| it == 1),
            adaptive_routing_bytes: number("NCCL_IB_AR_THRESHOLD", u32::MAX)?.unwrap_or(8192)
                as usize,
            queue_pairs: number("NCCL_IB_QPS_PER_CONNECTION", 128)?.unwrap_or(1).max(1) as usize,
            is_verbose: log::is_verbose(),
        })
    }

    /// How long an adapter repeats a packet that gets no answer.
    pub fn retry_time(&self) -> Duration {
        match self.timeout {
            0 => Duration::MAX,
            exponent => Duration::from_nanos(4096 << exponent) * (u32::from(self.retries) + 1),
        }
    }
}

/// `NCCL_IB_HCA`: a list of `name[:port[:rail]]`. A leading `^` excludes the listed ports. Names
/// are prefixes, unless a leading `=` makes them exact.
#[derive(Default)]
pub(super) struct DeviceFilter(pub String);

impl DeviceFilter {
    pub fn read() -> Self {
        Self(settings::text(&["NCCL_IB_HCA"]).unwrap_or_default())
    }

    pub fn allows(&self, adapter: &str, port: u8) -> bool {
        self.0.is_empty() || self.entry(adapter, port).is_some() != self.0.starts_with('^')
    }

    /// The number by which the user pairs this port with other hosts'.
    pub fn rail(&self, adapter: &str, port: u8) -> Option<u32> {
        self.entry(adapter, port)?.split(':').nth(2)?.parse().ok()
    }

    fn entry(&self, adapter: &str, port: u8) -> Option<&str> {
        let list = self.0.strip_prefix('^').unwrap_or(&self.0);
        let (list, is_exact) = list.strip_prefix('=').map_or((list, false), |rest| (rest, true));
        list.split(',').map(str::trim).filter(|it| !it.is_empty()).find(|entry| {
            let mut fields = entry.split(':');
            let name = fields.next().unwrap_or_default();
            (if is_exact { adapter == name } else { adapter.starts_with(name) })
                && fields.next().and_then(|it| it.parse::<u8>().ok()).is_none_or(|it| it == port)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_of_adapters_means_what_it_does_to_nccl() {
        let ports = [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1)];
        for (list, expected) in [
            ("", [true, true, true, true]),
            ("mlx5_1", [false, true, true, true]),
            ("=mlx5_1", [false, true, true, false]),
            ("=mlx5_0:1,mlx5_1:2:7,", [true, false, true, false]),
            ("^mlx5_1", [true, false, false, false]),
            ("^=mlx5_1:1", [true, false, true, true]),
        ] {
            let filter = DeviceFilter(list.into());
            assert_eq!(ports.map(|(name, port)| filter.allows(name, port)), expected, "{list}");
        }
        assert_eq!(DeviceFilter("a:1:3,b::7".into()).rail("b", 1), Some(7));
    }
}
