//! What the head takes to every host. It is all read and checked before any host is touched.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rcx_algorithms::Directory;
use rcx_runtime::topology::Description;

use super::links::Frames;
use crate::error::{Error, Result};
use crate::job::Job;
use crate::protocol::{Program, TOPOLOGY_FILE, ToAgent};
use crate::topo::Target;
use crate::{agent, environment, message, system};

/// They stand in for `--algo-dir`, the first that names a directory.
const ALGORITHM_VARIABLES: [&str; 2] = ["RCX_ALGO_DIR", "MSCCL_ALGO_DIR"];

pub struct Shipment {
    pub environment: Vec<(OsString, OsString)>,
    /// The one that the user asked for.
    pub master_port: Option<u16>,
    pub programs: Vec<Program>,
    pub topology: Option<Frames>,
    pub algorithms: Option<Algorithms>,
}

pub struct Algorithms {
    /// On this machine.
    pub source: PathBuf,
    /// Under an agent's private directory. It keeps its name, which ranks print.
    pub copy: PathBuf,
    pub files: Frames,
}

impl Shipment {
    pub fn new(job: &Job) -> Result<Self> {
        let mut environment = environment::portable();
        environment.extend(job.env.iter().cloned());
        let is_remote = job.hosts.iter().chain(&job.spares).any(|host| !host.is_local());
        let programs = job.programs.iter().map(|program| {
            let name = &program.command[0];
            let is_staged = is_remote && agent::is_path(name) && Path::new(name).is_relative();
            let digest = is_staged.then(|| digest(&job.wdir.join(name))).flatten();
            Program { command: program.command.clone(), digest }
        });
        let programs = programs.collect();
        let topology = job.topology.as_deref().map(topology).transpose()?;
        let mut shipment =
            Self { environment, master_port: None, programs, topology, algorithms: None };
        shipment.master_port = shipment.variable("MASTER_PORT").map(port).transpose()?;
        let named = ALGORITHM_VARIABLES.iter().filter_map(|name| shipment.variable(name));
        let named =
            named.filter(|it| !it.is_empty()).map(|it| job.wdir.join(it)).find(|it| it.is_dir());
        shipment.algorithms = job.algo_dir.clone().or(named).map(Algorithms::prove).transpose()?;
        Ok(shipment)
    }

    /// What `rcx tune` saved for the job, which comes after the user's directory.
    pub fn tuned(&self, target: &Target<'_>) -> Result<Option<Algorithms>> {
        // The ranks' own list would be replaced, though it names what only their hosts have.
        let is_set = |name| self.variable(name).is_some_and(|it| !it.is_empty());
        if self.algorithms.is_none() && ALGORITHM_VARIABLES.into_iter().any(is_set) {
            return Ok(None);
        }
        let is_users =
            |path: &PathBuf| self.algorithms.as_ref().is_some_and(|it| it.source == *path);
        target.tuned().filter(|it| !is_users(it)).map(Algorithms::prove).transpose()
    }

    /// The value that ranks will inherit.
    pub fn variable(&self, name: &str) -> Option<&OsString> {
        self.environment.iter().rfind(|(key, _)| key == name).map(|(_, value)| value)
    }
}

impl Algorithms {
    fn prove(source: PathBuf) -> Result<Self> {
        let export = Directory::load(&source).and_then(|directory| directory.export()).map_err(|error| {
            Error::usage(format!(
                "{error}\nCorrect it or take it out of the algorithm directory; `rcx algo check` tests files."
            ))
        })?;
        export.warnings.iter().for_each(message::warn);
        // Ranks get the copies as a list, which colons separate.
        let name =
            source.file_name().map_or("user".into(), |it| it.to_string_lossy().replace(':', "_"));
        let copy = Path::new("algorithms").join(name);
        let file = |(name, bytes)| ToAgent::File { path: copy.join::<String>(name).into(), bytes };
        let files: Vec<ToAgent> = export.files.into_iter().map(file).collect();
        Ok(Self { source, files: Frames::new(&files), copy })
    }
}

fn port(text: &OsString) -> Result<u16> {
    let port = text.to_str().and_then(|text| text.parse().ok()).filter(|&port| port > 0);
    port.ok_or_else(|| {
        Error::usage(format!("MASTER_PORT is {text:?}; give a number from 1 to 65535"))
    })
}

pub fn topology(file: &Path) -> Result<Frames> {
    let bytes = Description::read(file).map_err(Error::usage)?.text().into();
    Ok(Frames::new([&ToAgent::File { path: TOPOLOGY_FILE.into(), bytes }]))
}

/// `None` if there is nothing here that could run, in which case each host speaks for itself.
fn digest(program: &Path) -> Option<[u8; 32]> {
    let can_run =
        agent::is_executable(program) || (program.is_file() && agent::is_python(program.as_ref()));
    can_run.then(|| system::file_digest(program).ok()).flatten()
}
