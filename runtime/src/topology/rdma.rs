//! Whether this host has a network that NCCL and RCCL can use, and rcx's library cannot.

use std::path::Path;

use super::sysfs::Root;

/// The first adapter with an active port, as in "InfiniBand (mlx5_0)".
pub(crate) fn rdma_network() -> Option<String> {
    let root = Root(Path::new("/sys/class/infiniband"));
    let mut adapters = root.names_in("");
    adapters.sort();
    adapters.iter().find_map(|adapter| {
        let ports = root.names_in(&format!("{adapter}/ports"));
        let read = |port: &str, name: &str| root.read(&format!("{adapter}/ports/{port}/{name}"));
        let is_active =
            |port: &&String| read(port, "state").is_some_and(|it| it.contains("ACTIVE"));
        let kind = match read(ports.iter().find(is_active)?, "link_layer")?.trim() {
            "InfiniBand" => "InfiniBand",
            "Ethernet" => "RoCE",
            _ => "RDMA",
        };
        Some(format!("{kind} ({adapter})"))
    })
}
