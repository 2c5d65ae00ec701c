//! Messages from the first contact until the ranks start: files, topology, rendezvous and
//! placement.

use std::ffi::OsString;
use std::fs::Metadata;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rcx_runtime::SocketConfig;
use rcx_runtime::topology::HostTopology;
use serde::{Deserialize, Serialize};

use super::files::{FileReply, FileRequest};
use super::mpi::MpiLayout;
use super::{AgentId, Exit, IdBytes, stage};
use crate::base::error::Error;

/// The name of the `--topology` file in an agent's scratch directory.
pub const TOPOLOGY_FILE: &str = "topology.xml";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SetupRequest {
    /// Has an idle agent forget the last attempt, so that it can serve the next.
    Reset,
    /// Takes over what the job saved in the scratch directory of an earlier attempt's agent.
    Inherit(AgentId),
    /// Kills what is left of a lost agent on this host, and asks how its ranks ended.
    Settle(AgentId),
    Stage(stage::ToReceiver),
    Files(FileRequest),
    /// Appends to a staged file, or to a file in the agent's scratch directory.
    File {
        path: OsString,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Prepare(Prepare),
    OpenRendezvous {
        network: SocketConfig,
        master_port: Option<u16>,
    },
    /// Asks at which address this host can connect to the rendezvous.
    ProbeRendezvous(IdBytes),
    /// Apart from `Start`, so that it is encoded once for all hosts.
    MpiLayout(MpiLayout),
    Start(Box<Start>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SetupReply {
    Settled {
        /// Empty unless all of the lost agent's ranks ended by themselves. `None` if they may
        /// still run.
        exits: Option<Vec<(u32, Exit)>>,
        /// Where the files are that they saved beside a copied program.
        note: Option<String>,
    },
    Stage(stage::FromReceiver),
    Files(FileReply),
    Ready(Box<Ready>),
    Rendezvous {
        id: IdBytes,
        /// The host's addresses other than loopback, the likeliest to work first.
        addresses: Vec<IpAddr>,
        master_port: u16,
    },
    /// The address that worked, or `None` if the rendezvous is on the same machine. The error
    /// lists the attempts.
    RendezvousProbed(Result<Option<IpAddr>, String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prepare {
    /// The initial credit for each output stream.
    pub credit: u64,
    pub environment: Vec<(OsString, OsString)>,
    /// `None` if no rank will start.
    pub wdir: Option<OsString>,
    /// Asks for [`Ready::wdir_id`].
    pub sharing_token: Option<u64>,
    pub programs: Vec<ProgramSpec>,
    pub scripts: Vec<Script>,
    /// The programs whose Python code the agent is to list in [`Ready::own_code`].
    pub listed_programs: Vec<usize>,
    /// [`TOPOLOGY_FILE`] has been sent, and replaces detection.
    pub is_described: bool,
    pub virtual_env: Option<VirtualEnv>,
    /// The head's soft resource limits.
    pub limits: Vec<u64>,
    /// The head's, which is added to the host's own.
    pub umask: u32,
}

/// The virtual environment or conda environment that gives the head its Python.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VirtualEnv {
    /// Its entry in `PATH`.
    pub bin: OsString,
    /// The interpreters there, and those of the job's programs that are there.
    pub programs: Vec<OsString>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramSpec {
    pub command: Vec<OsString>,
    /// The SHA-256 of the head's copy, if the head is to send it to a host that has no equal file.
    pub digest: Option<[u8; 32]>,
    /// Variables for this program only.
    pub environment: Vec<(OsString, OsString)>,
}

/// A Python program without `--sync`, whose modules the agent is to compare. Digests are SHA-256.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Script {
    /// Its index among the programs.
    pub program: usize,
    /// As they were at the launch.
    pub modules: Vec<Module>,
    pub is_restart: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// From the script's folder.
    pub path: OsString,
    pub digest: [u8; 32],
    /// An import statement leads to it. Otherwise the code only has its name somewhere.
    pub is_imported: bool,
}

/// What a host has of a [`Script`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostCode {
    pub script: Option<[u8; 32]>,
    /// The modules that differ, with the host's digests.
    pub modules: Vec<Module>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    pub topology: HostTopology,
    /// Why the working directory cannot be used, and where ranks would start instead.
    pub wdir_fault: Option<(String, String)>,
    /// Equal on hosts that share the ranks' directory.
    pub wdir_id: Option<u64>,
    pub programs: Vec<Result<Presence, Error>>,
    /// One for each of [`Prepare::scripts`].
    pub code: Vec<HostCode>,
    /// One for each of [`Prepare::listed_programs`].
    pub own_code: Vec<Vec<Module>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    Present,
    /// The head must send its copy to this path.
    Wanted {
        path: OsString,
        differs: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub job: JobInfo,
    /// This host's index among the hosts that have ranks.
    pub node: usize,
    pub ranks: Vec<RankStart>,
    /// The rank that reads standard input.
    pub input_rank: u32,
    /// Only for the host of that rank.
    pub input: Option<InputFile>,
}

/// A regular file on the head's standard input. A rank gets it as a file, so that it can seek back
/// over what it has read ahead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum InputFile {
    /// On the head's machine: where to open it, and the offset at which the input starts.
    Original { path: OsString, start: u64 },
    /// The same on another host, where the file at that path counts only if it has this stamp.
    Shared { path: OsString, start: u64, stamp: FileStamp },
    /// All of the input.
    Copy(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// What is the same for a file on every host that mounts it: its inode, size and time of change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileStamp(u64, u64, i64, i64);

impl From<Metadata> for FileStamp {
    fn from(file: Metadata) -> Self {
        Self(file.ino(), file.size(), file.ctime(), file.ctime_nsec())
    }
}

/// The part of [`Start`] that describes the whole job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobInfo {
    pub name: String,
    /// Counts from 0.
    pub attempt: u32,
    pub max_restarts: u32,
    pub size: usize,
    /// How many hosts have ranks.
    pub nodes: usize,
    pub id: IdBytes,
    /// `MASTER_ADDR` and `MASTER_PORT`, as this host reaches rank 0's.
    pub master: SocketAddr,
    pub network: SocketConfig,
    /// The ranks' limit for connecting to each other.
    pub connect_timeout: Option<Duration>,
    /// The algorithm directories, relative to the agent's scratch directory.
    pub algorithms: Vec<OsString>,
    /// For stdin, stdout and stderr: the size of the user's terminal, if the stream is one.
    pub windows: [Option<WindowSize>; 3],
    pub is_traced: bool,
    /// Each rank has one core, which its agent may exchange for one that no other job has.
    pub claims_cores: bool,
    pub runtime: PreloadMode,
    /// The time from TERM to KILL if the agent has to stop the ranks without the head.
    pub grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStart {
    pub rank: u32,
    /// An index into [`Prepare::programs`].
    pub program: usize,
    /// The CPUs to bind the rank to, or empty for no binding.
    pub cpus: Vec<u32>,
    pub local_rank: u32,
    /// The rank's GPU, and all that it may see, as indices into the host's topology.
    pub gpu: Option<usize>,
    pub visible_gpus: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum PreloadMode {
    /// Programs keep their library, and rcx observes it through its profiler interface
    #[default]
    Auto,
    /// They keep their library, and rcx does not observe it
    None,
    /// NCCL and RCCL programs use rcx's library
    Rcx,
    /// They keep their library, and rcx records their calls by preloading
    Watch,
}

impl PreloadMode {
    pub fn preloads(self) -> bool {
        matches!(self, Self::Rcx | Self::Watch)
    }
}
