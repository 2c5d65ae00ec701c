//! The messages between the agents' PMI servers and the head, which completes their fences.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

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
pub enum ToCoordinator {
    /// The program links an MPI library, so its ranks should call `MPI_Init`.
    Expected,
    /// The rank has called `MPI_Init`.
    Initialized(u32),
    /// The rank has called `MPI_Finalize`.
    Finalized(u32),
    /// The rank, or its MPI library, has called `MPI_Abort` with this code.
    Aborted(u32, i32),
    /// All of the fence's members on this host have entered it.
    Fence(Fence),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    /// The ranks in ascending order, or empty for all ranks.
    pub members: Vec<u32>,
    #[serde(with = "serde_bytes")]
    pub data: Vec<u8>,
}

/// The whole job as MPI sees it. A node is a host that has ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MpiLayout {
    pub mode: Mode,
    /// Differs between jobs and between attempts.
    pub id: u64,
    pub nodes: Vec<String>,
    pub node_of_rank: Vec<u32>,
    /// The first rank of each program.
    pub program_starts: Vec<u32>,
}

impl MpiLayout {
    pub fn size(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    pub fn name(&self) -> String {
        format!("rcx-{:016x}", self.id)
    }

    pub fn program_of(&self, rank: u32) -> u32 {
        self.program_starts.partition_point(|&first| first <= rank) as u32 - 1
    }
}
