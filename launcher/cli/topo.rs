//! The flags of `rcx topo`. The head fetches the topologies, and `tools::topo` draws them.

use std::io::{self, Write};
use std::process::ExitCode;

use rcx_runtime::topology::{Description, DirectoryChoice, HostTopology, Variables};
use serde_json::{Value, json};

use crate::base::error::{Error, Result};
use crate::base::format::counted;
use crate::base::{log, program};
use crate::head::{self, Target};
use crate::spec::{self, Cluster, Job};
use crate::tools::topo;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    cluster: Cluster,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut job: Job = Job::new(args.cluster, vec![program::ITSELF.into()])?;
    let needed: usize = job.hosts.len();
    job.hosts.append(&mut job.spares);
    let topologies: Vec<HostTopology> = match &job.topology {
        Some(file) => {
            let description: Description = Description::read(file).map_err(Error::usage)?;
            vec![description.host(&Variables::from_environment()); job.hosts.len()]
        }
        None => head::topologies(&job.hosts, &job.remote, None)?,
    };
    head::topology::warnings(&job.hosts, &topologies).iter().for_each(log::warn);
    let hosts = job.hosts.clone();
    job.hosts.truncate(needed);

    let placement = spec::place(&job, &topologies[..needed])?;
    let target: Target<'_> = Target::new(&placement, &topologies);
    let DirectoryChoice { name, reason } =
        target.directory(head::users_algorithms(&job)?.as_deref());
    let text: String = if args.json {
        let hosts =
            hosts.iter().zip(&topologies).map(|(host, has)| topo::describe(&host.name, has));
        let hosts: Value = hosts.collect();
        json!({ "hosts": hosts, "ranks": target.ranks(), "algorithm_dir": name, "reason": reason })
            .to_string()
    } else {
        format!(
            "{}\n\nAlgorithm directory for {}: {}\n  because {reason}",
            topo::draw(&hosts, &topologies),
            counted(target.ranks(), "rank"),
            name.as_deref().unwrap_or("none"),
        )
    };
    // A closed pipe is not an error.
    let _ = writeln!(io::stdout(), "{text}");
    Ok(ExitCode::SUCCESS)
}
