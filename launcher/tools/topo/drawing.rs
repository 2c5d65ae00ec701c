//! A host as a tree of NUMA nodes and a table of the links between its GPUs.
//!
//! It has no addresses or UUIDs, so that hosts of one kind come out the same.

use std::collections::BTreeSet;

use rcx_runtime::topology::{Gpu, HostTopology, Interface, Nic, format_cpu_list};

use crate::base::format::{self, counted};
use crate::spec::Host;

pub fn draw(hosts: &[Host], topologies: &[HostTopology]) -> String {
    crate::head::topology::gather(hosts.iter().zip(topologies.iter().map(draw_host))).join("\n\n")
}

fn draw_host(host: &HostTopology) -> String {
    let mut lines: Vec<String> = vec![summary(host)];
    let nodes: BTreeSet<Option<u32>> = (host.cores.iter().map(|core| Some(core.numa_node)))
        .chain(host.gpus.iter().map(|gpu| gpu.numa_node))
        .chain(host.interfaces.iter().map(|interface| interface.numa_node))
        .collect();
    let mut branches: Vec<Vec<String>> =
        nodes.iter().flatten().map(|&node| numa_node(host, node)).collect();
    branches.extend(devices(host, None));
    lines.extend(tree(branches));
    lines.extend(link_table(&host.gpus));
    lines.extend(nic_table(host));
    lines.join("\n")
}

fn summary(host: &HostTopology) -> String {
    let mut parts: Vec<String> = vec![counted(host.gpus.len(), "GPU")];
    if !host.cores.is_empty() {
        parts.push(counted(host.cores.len(), "core"));
    }
    parts.extend(host.cpu_model.clone());
    parts.extend(host.cpu_quota.map(|it| format!("limited to the time of {}", counted(it, "CPU"))));
    parts.join(", ")
}

fn numa_node(host: &HostTopology, node: u32) -> Vec<String> {
    let cores = host.cores.iter().filter(|core| core.numa_node == node);
    let mut cpus: Vec<u32> = cores.flat_map(|core| &core.cpus).copied().collect();
    cpus.sort_unstable();
    let mut lines: Vec<String> = vec![match cpus.len() {
        0 => format!("NUMA node {node}"),
        _ => format!("NUMA node {node}: CPUs {}", format_cpu_list(&cpus)),
    }];
    lines.extend(tree(devices(host, Some(node))));
    lines
}

fn devices(host: &HostTopology, node: Option<u32>) -> Vec<Vec<String>> {
    let gpus = host.gpus.iter().enumerate().filter(|(_, gpu)| gpu.numa_node == node);
    let interfaces = host.interfaces.iter().filter(|interface| interface.numa_node == node);
    let lines = gpus.map(|(index, it)| gpu(index, it)).chain(interfaces.map(interface));
    lines.map(|line| vec![line]).collect()
}

fn gpu(index: usize, gpu: &Gpu) -> String {
    let mut parts: Vec<String> = vec![gpu.model.clone().unwrap_or_else(|| gpu.vendor.to_string())];
    parts.extend(gpu.architecture.clone());
    parts.push(gpu.bus_id.to_string());
    parts.extend(gpu.partition.map(|partition| format!("partition {partition}")));
    format!("GPU {index}: {}", parts.join(", "))
}

fn interface(interface: &Interface) -> String {
    match interface.megabits_per_second {
        Some(speed) => format!("{}: {} Gb/s", interface.name, f64::from(speed) / 1000.0),
        None => interface.name.clone(),
    }
}

/// Each branch is its own line followed by its descendants' lines.
fn tree(branches: Vec<Vec<String>>) -> Vec<String> {
    let count: usize = branches.len();
    let indented = branches.into_iter().enumerate().flat_map(|(index, lines)| {
        let [first, rest] =
            if index + 1 < count { ["├─ ", "│  "] } else { ["└─ ", "   "] };
        let prefixes = std::iter::once(first).chain(std::iter::repeat(rest));
        prefixes.zip(lines).map(|(prefix, line)| format!("{prefix}{line}"))
    });
    indented.collect()
}

fn link_table(gpus: &[Gpu]) -> Vec<String> {
    if gpus.len() < 2 {
        return Vec::new();
    }
    let cell = |from: usize, to: usize| match gpus[from].links_to(&gpus[to]) {
        _ if from == to => "-".to_owned(),
        0 if gpus[from].switch_links > 0 && gpus[to].switch_links > 0 => "S".to_owned(),
        0 => ".".to_owned(),
        count => count.to_string(),
    };
    let row = |label: &str, cell: &dyn Fn(usize) -> String| {
        let cells: String = (0..gpus.len()).map(|to| format!("{:>3}", cell(to))).collect();
        format!("{label:>5}{cells}")
    };
    let mut lines: Vec<String> = vec![
        String::new(),
        "Links between GPUs (their number; S: through a switch; a dot: none known)".to_owned(),
        row("", &|to| to.to_string()),
    ];
    lines.extend((0..gpus.len()).map(|from| row(&from.to_string(), &|to| cell(from, to))));
    lines
}

fn nic_table(host: &HostTopology) -> Vec<String> {
    let label = |nic: &Nic| match nic.megabits_per_second {
        _ if !nic.is_up => format!("{}: down", nic.name),
        Some(speed) => format!("{}: {}", nic.name, format::megabits(speed)),
        None => nic.name.clone(),
    };
    let Some(width) = host.nics.iter().map(|nic| label(nic).len()).max() else { return Vec::new() };
    let choices = Vec::from_iter((0..host.gpus.len()).map(|gpu| host.nic_choice(gpu)));
    let row = |label: &str, cell: &dyn Fn(usize) -> String| {
        let cells: String = (0..choices.len()).map(|gpu| format!(" {:4}", cell(gpu))).collect();
        format!("  {label:width$} {cells}").trim_end().to_owned()
    };
    let mut lines: Vec<String> = vec![String::new(), "RDMA adapters".to_owned()];
    if !choices.is_empty() {
        lines[1] += ", and their distances from each GPU (*: the GPU uses it)";
        lines.push(row("", &|gpu| gpu.to_string()));
    }
    lines.extend(host.nics.iter().enumerate().map(|(index, nic)| {
        row(&label(nic), &|gpu| {
            let distance = nic.distances[gpu].map_or("?".to_owned(), |it| it.to_string());
            distance + if nic.is_up && choices[gpu].nearest().contains(&index) { "*" } else { "" }
        })
    }));
    lines
}
