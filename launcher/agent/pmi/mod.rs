//! Lets MPI programs start on their own libraries: MPICH's family through PMI-1, and Open MPI
//! through PMIx.
//!
//! Each agent has a [`Server`] for its ranks. Both protocols need only one thing from the head: a
//! fence that gives every host the data of all hosts. `supervise::fence` does that.

mod detect;
mod pmi1;
mod pmix;
mod server;

pub use self::detect::{open_mpi_prefix, start_listing};
pub use self::server::{Endpoint, MpiRank, Server};
