//! Looks at the hosts without starting a rank: their topologies, and `--dry-run`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rcx_runtime::topology::{HostTopology, format_cpu_list};
use serde::Serialize;

use super::links::{Frames, Links};
use super::setup::greet;
use super::shipment::{self, Shipment};
use crate::error::Result;
use crate::job::{self, Host, Job};
use crate::protocol::Hello;
use crate::topo::{self, Target};
use crate::{environment, message, reach};

#[derive(Serialize)]
struct Plan {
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

/// Each host's topology, or what the file `described` makes of it there.
pub fn topologies(
    hosts: &[Host],
    settings: &reach::Settings,
    described: Option<&Path>,
) -> Result<Vec<HostTopology>> {
    let described = described.map(shipment::topology).transpose()?;
    ask(hosts, settings, environment::portable(), described.as_ref())
}

fn ask(
    hosts: &[Host],
    settings: &reach::Settings,
    environment: Vec<(OsString, OsString)>,
    described: Option<&Frames>,
) -> Result<Vec<HostTopology>> {
    super::block_on(async {
        let mut links = Links::open(hosts, settings);
        let answers = greet(
            &mut links,
            hosts,
            settings,
            Hello { environment, ..Hello::default() },
            described,
        )
        .await;
        links.finish().await;
        Ok(answers.map_err(|it| it.error)?.into_iter().map(|ready| ready.topology).collect())
    })
}

/// The first algorithm directory that the user named, once all are proven.
pub fn users_algorithms(job: &Job) -> Result<Option<PathBuf>> {
    Ok(Shipment::new(job)?.algorithms.into_iter().next().map(|it| it.source))
}

pub fn dry_run(job: &Job, as_json: bool) -> Result<()> {
    let Shipment { environment, topology, algorithms, .. } = Shipment::new(job)?;
    let topologies = ask(&job.hosts, &job.reach, environment, topology.as_ref())?;
    let placement = job::place(job, &topologies)?;
    topo::warnings(&job.hosts, &topologies).iter().for_each(message::warn);
    placement.notes.iter().for_each(message::say);
    placement.warnings.iter().for_each(message::warn);
    let row = |place: &job::RankPlace| Row {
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
    let plan = Plan { ranks: placement.ranks.iter().map(row).collect(), algorithm_dir };
    let text = if as_json { serde_json::json!(plan).to_string() + "\n" } else { table(&plan) };
    // A reader that has seen enough is no error.
    let _ = io::stdout().write_all(text.as_bytes());
    Ok(())
}

fn table(plan: &Plan) -> String {
    let header = ["rank", "host", "local", "gpu", "cpus"].map(String::from);
    let rows = plan.ranks.iter().map(|row| {
        let gpu = row.gpu.map_or("-".into(), |gpu| gpu.to_string());
        [
            row.rank.to_string(),
            row.host.clone(),
            row.local_rank.to_string(),
            gpu,
            format_cpu_list(&row.cpus),
        ]
    });
    let directory = plan.algorithm_dir.as_deref().unwrap_or("none; the cost model chooses");
    super::report::words::table(header, rows) + &format!("algorithm directory: {directory}\n")
}
