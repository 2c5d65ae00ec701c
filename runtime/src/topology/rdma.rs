//! The ports of this host's InfiniBand and RoCE adapters.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::sysfs::Root;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RdmaPort {
    pub adapter: String,
    pub number: String,
    /// `ACTIVE`, `INIT`, `ARMED` or `DOWN`.
    pub state: String,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: Option<String>,
    pub gigabits_per_second: u32,
}

/// In the order of their names.
pub fn rdma_ports() -> Vec<RdmaPort> {
    ports_under(&Root(Path::new("/sys/class/infiniband")))
}

fn ports_under(root: &Root<'_>) -> Vec<RdmaPort> {
    let mut ports = Vec::new();
    for adapter in root.names_in("") {
        ports.extend(root.names_in(&format!("{adapter}/ports")).into_iter().filter_map(|number| {
            // `state` reads like `4: ACTIVE`, and `rate` like `200 Gb/sec (4X HDR)`.
            let word = |file: &str, index: usize| {
                let text = root.read(&format!("{adapter}/ports/{number}/{file}"))?;
                text.split_whitespace().nth(index).map(String::from)
            };
            let rate: f64 = word("rate", 0).and_then(|it| it.parse().ok()).unwrap_or(0.0);
            let (state, link_layer) = (word("state", 1)?, word("link_layer", 0));
            let (adapter, gigabits_per_second) = (adapter.clone(), rate as u32);
            Some(RdmaPort { adapter, number, state, link_layer, gigabits_per_second })
        }));
    }
    ports.sort_by(|a, b| (&a.adapter, &a.number).cmp(&(&b.adapter, &b.number)));
    ports
}

/// The first adapter with an active port, as in "InfiniBand (mlx5_0)". NCCL and RCCL can use it, and
/// rcx's library cannot.
pub(crate) fn rdma_network() -> Option<String> {
    rdma_ports().into_iter().filter(|port| port.state.contains("ACTIVE")).find_map(|port| {
        let kind = match port.link_layer.as_deref()? {
            "InfiniBand" => "InfiniBand",
            "Ethernet" => "RoCE",
            _ => "RDMA",
        };
        Some(format!("{kind} ({})", port.adapter))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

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
