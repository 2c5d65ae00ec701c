//! A host as JSON. Scripts rely on these keys, so they do not follow the runtime's types.

use rcx_runtime::topology::{Gpu, HostTopology};
use serde_json::{Value, json};

pub fn describe(name: &str, host: &HostTopology) -> Value {
    let cores =
        host.cores.iter().map(|core| json!({ "cpus": core.cpus, "numa_node": core.numa_node }));
    let interfaces = host.interfaces.iter().map(|interface| {
        json!({
            "name": interface.name,
            "addresses": interface.addresses,
            "megabits_per_second": interface.megabits_per_second,
            "numa_node": interface.numa_node,
        })
    });
    let nics = host.nics.iter().map(|nic| {
        json!({
            "name": nic.name,
            "bus_id": nic.bus_id,
            "up": nic.is_up,
            "megabits_per_second": nic.megabits_per_second,
            "distances": nic.distances.iter().map(|it| it.map(|it| it.to_string())).collect::<Value>(),
        })
    });
    json!({
        "name": name,
        "cpu_model": host.cpu_model,
        "cpu_quota": host.cpu_quota,
        "cores": cores.collect::<Value>(),
        "interfaces": interfaces.collect::<Value>(),
        "gpus": host.gpus.iter().enumerate().map(|(index, it)| gpu(host, index, it)).collect::<Value>(),
        "nics": nics.collect::<Value>(),
        "notes": host.notes,
    })
}

fn gpu(host: &HostTopology, index: usize, gpu: &Gpu) -> Value {
    let links = gpu.links.iter().map(|link| {
        let peer: Option<usize> = host.gpus.iter().position(|peer| peer.bus_id == link.peer);
        json!({ "gpu": peer, "bus_id": link.peer, "count": link.count })
    });
    json!({
        "index": index,
        "vendor": gpu.vendor,
        "model": gpu.model,
        "architecture": gpu.architecture,
        "uuid": gpu.uuid,
        "bus_id": gpu.bus_id,
        "partition": gpu.partition,
        "numa_node": gpu.numa_node,
        "links": links.collect::<Value>(),
        "nics": host.nic_choice(index).nearest(),
        "switch_links": gpu.switch_links,
    })
}
