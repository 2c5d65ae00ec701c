//! Starts MPI programs on their own libraries: MPICH's family through PMI-1, Open MPI through PMIx.
//!
//! Each agent has a [`Server`] for its ranks. Both protocols need only one thing of the head: a
//! fence that hands every host what all hosts have put into it. The [`FenceCoordinator`] does that.

mod detect;
mod pmi1;
mod pmix;
mod server;

pub use self::server::{Endpoint, MpiRank, Server};
