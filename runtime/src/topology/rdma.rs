//! Reads the ports of this host's InfiniBand and RoCE adapters from sysfs.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::BusId;
use super::sysfs::Root;

const ADAPTERS: &str = "/sys/class/infiniband";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RdmaPort {
    pub adapter: String,
    pub number: u8,
    pub bus_id: Option<BusId>,
    /// `ACTIVE`, `INIT`, `ARMED` or `DOWN`.
    pub state: String,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: Option<String>,
    pub gigabits_per_second: u32,
}

impl RdmaPort {
    /// Returns the adapter's name, with the port's number unless that is 1.
    pub fn name(&self) -> String {
        match self.number {
            1 => self.adapter.clone(),
            number => format!("{}:{number}", self.adapter),
        }
    }

    pub fn is_active(&self) -> bool {
        self.state.contains("ACTIVE")
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_layer.as_deref() == Some("Ethernet")
    }

    /// Returns false for EFA, which needs a network plug-in.
    pub fn has_verbs(&self) -> bool {
        self.is_ethernet() || self.link_layer.as_deref() == Some("InfiniBand")
    }

    pub(crate) fn directory(&self) -> PathBuf {
        Path::new(ADAPTERS).join(format!("{}/ports/{}", self.adapter, self.number))
    }
}

/// Returns the ports in the order of their PCI addresses, which is the same on hosts of one kind.
pub fn rdma_ports() -> Vec<RdmaPort> {
    ports_under(&Root(Path::new(ADAPTERS)))
}

pub(super) fn ports_under(root: &Root<'_>) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for adapter in root.names_in("") {
        let device = fs::canonicalize(root.0.join(&adapter).join("device")).ok();
        let bus_id = device.and_then(|it| BusId::parse(it.file_name()?.to_str()?));
        ports.extend(root.names_in(&format!("{adapter}/ports")).into_iter().filter_map(|number| {
            // `state` reads like `4: ACTIVE`, and `rate` like `200 Gb/sec (4X HDR)`.
            let word = |file: &str, index: usize| {
                let text = root.read(&format!("{adapter}/ports/{number}/{file}"))?;
                text.split_whitespace().nth(index).map(String::from)
            };
            let rate: f64 = word("rate", 0).and_then(|it| it.parse().ok()).unwrap_or(0.0);
            let (state, link_layer) = (word("state", 1)?, word("link_layer", 0));
            let (adapter, gigabits_per_second) = (adapter.clone(), rate as u32);
            Some(RdmaPort {
                adapter,
                number: number.parse().ok()?,
                bus_id,
                state,
                link_layer,
                gigabits_per_second,
            })
        }));
    }
    ports.sort_by(|a, b| (a.bus_id, &a.adapter, a.number).cmp(&(b.bus_id, &b.adapter, b.number)));
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_as_the_kernel_writes_them() {
        let adapters = tempfile::tempdir().unwrap();
        for (name, state, rate) in [
            ("mlx5_1", "1: DOWN\n", "2.5 Gb/sec (1X SDR)\n"),
            ("mlx5_0", "4: ACTIVE\n", "400 Gb/sec (4X NDR)\n"),
        ] {
            let port = adapters.path().join(name).join("ports/1");
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), state).unwrap();
            fs::write(port.join("rate"), rate).unwrap();
        }
        let found = ports_under(&Root(adapters.path()));
        let found = found.iter().map(|it| (&*it.adapter, &*it.state, it.gigabits_per_second));
        assert_eq!(Vec::from_iter(found), [("mlx5_0", "ACTIVE", 400), ("mlx5_1", "DOWN", 2)]);
    }
}
