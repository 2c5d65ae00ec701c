//! Starts MPI programs on their own libraries: MPICH's family through PMI-1, Open MPI through PMIx.
//!
//! Each agent has a [`Server`] for its ranks. Both protocols need only one thing of the head: a
//! fence that hands every host what all hosts have put into it. The [`Relay`] does that.

mod detect;
mod pmi;
mod pmix;
mod relay;
mod server;

use std::collections::{HashMap, HashSet};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use self::relay::{Relay, Step};
pub use self::server::Server;
use crate::job::{Job, Placement};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Mode {
    /// By the libraries that the program links; for a script, by the MPI on your PATH
    #[default]
    Auto,
    /// PMI-1, for MPICH, MVAPICH and Intel MPI
    Pmi,
    /// PMIx, for Open MPI
    Pmix,
    /// Neither
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToServer {
    /// Comes before the ranks start.
    Layout(Layout),
    /// With the data of all hosts.
    Fenced(Fence),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToRelay {
    /// The program links an MPI library, so it should call.
    Expected,
    /// The rank has called `MPI_Init`.
    Joined(u32),
    /// The rank has called `MPI_Finalize`.
    Left(u32),
    /// The rank has called `MPI_Abort` with this code, or MPI has for it.
    Aborted(u32, i32),
    /// All members on this host have arrived.
    Fence(Fence),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    /// Ascending. Empty for all ranks.
    pub members: Vec<u32>,
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
}

/// The whole job as MPI sees it. A node is a host that has ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    mode: Mode,
    /// Differs between jobs and between attempts.
    id: u64,
    nodes: Vec<String>,
    node_of_rank: Vec<u32>,
    /// The first rank of each program.
    program_starts: Vec<u32>,
}

impl Layout {
    pub fn new(job: &Job, placement: &Placement) -> Self {
        let mut numbers: HashMap<usize, u32> = HashMap::new();
        let mut nodes: Vec<String> = Vec::new();
        let number = |place: &crate::job::RankPlace| {
            *numbers.entry(place.host).or_insert_with(|| {
                nodes.push(job.hosts[place.host].name.clone());
                nodes.len() as u32 - 1
            })
        };
        let node_of_rank = placement.ranks.iter().map(number).collect();
        // PMIx tells nodes apart by their names up to the first dot.
        let short: HashSet<_> = nodes.iter().map(|name| name.split('.').next()).collect();
        if short.len() < nodes.len() {
            let distinct =
                |(index, name): (usize, &String)| format!("{}-{index}", name.replace('.', "-"));
            nodes = nodes.iter().enumerate().map(distinct).collect();
        }
        let program_starts = job.programs.iter().map(|program| program.first_rank).collect();
        Self { mode: job.mpi, id: crate::system::random(), nodes, node_of_rank, program_starts }
    }

    fn size(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    fn name(&self) -> String {
        format!("rcx-{:016x}", self.id)
    }

    fn program_of(&self, rank: u32) -> u32 {
        self.program_starts.partition_point(|&first| first <= rank) as u32 - 1
    }
}
