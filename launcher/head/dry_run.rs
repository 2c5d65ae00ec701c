//! `rcx run --dry-run`: fetches the hosts' topologies and prints the placement, without starting a
//! rank.

use std::io::{self, Write};

use rcx_runtime::topology::format_cpu_list;
use serde::Serialize;

use super::Target;
use super::payload::Payload;
use super::topology::{self, ask};
use crate::base::error::Result;
use crate::base::{format, log};
use crate::spec::{self, Job};

#[derive(Serialize)]
struct Outline {
    ranks: Vec<Row>,
    /// The user's path, the tuned one, or the name of a bundled directory.
    algorithm_dir: Option<String>,
}

#[derive(Serialize)]
struct Row {
    rank: u32,
    host: String,
    local_rank: u32,
    gpu: Option<usize>,
    cpus: Vec<u32>,
}

pub fn dry_run(job: &Job, as_json: bool) -> Result<()> {
    let Payload { environment, topology, algorithms, .. } = Payload::new(job)?;
    let topologies = ask(&job.hosts, &job.remote, environment, topology.as_ref())?;
    let placement = spec::place(job, &topologies)?;
    topology::warnings(&job.hosts, &topologies).iter().for_each(log::warn);
    placement.notes.iter().for_each(log::say);
    placement.warnings.iter().for_each(log::warn);
    let row = |place: &spec::RankPlace| Row {
        rank: place.rank,
        host: job.hosts[place.host].name.clone(),
        local_rank: place.local_rank,
        gpu: place.gpu,
        cpus: if place.cpus.is_empty() {
            topologies[place.host].cpus()
        } else {
            place.cpus.clone()
        },
    };
    let users = algorithms.first().map(|it| it.source.as_path());
    let algorithm_dir = Target::new(&placement, &topologies).directory(users).name;
    let outline = Outline { ranks: placement.ranks.iter().map(row).collect(), algorithm_dir };
    let text =
        if as_json { serde_json::json!(outline).to_string() + "\n" } else { table(&outline) };
    // A closed pipe is not an error.
    let _ = io::stdout().write_all(text.as_bytes());
    Ok(())
}

fn table(outline: &Outline) -> String {
    let header = ["rank", "host", "local", "gpu", "cpus"].map(String::from);
    let rows = outline.ranks.iter().map(|row| {
        let gpu = row.gpu.map_or("-".into(), |gpu| gpu.to_string());
        [
            row.rank.to_string(),
            row.host.clone(),
            row.local_rank.to_string(),
            gpu,
            format_cpu_list(&row.cpus),
        ]
    });
    let directory = outline.algorithm_dir.as_deref().unwrap_or("none; the cost model chooses");
    format::table(header, rows) + &format!("algorithm directory: {directory}\n")
}
