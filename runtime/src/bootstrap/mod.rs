//! Brings the ranks of a new communicator together: the unique ID, the rendezvous that it names,
//! and authenticated connections. Init calls it, and the control plane reuses its sockets.

mod dial;
mod endpoint;
mod handshake;
mod id;
mod init_args;
mod join;
mod listener;
pub mod pm;
mod probe;
mod rendezvous;
#[cfg(any(test, feature = "simulation"))]
pub mod simulation;
mod single_use;
mod socket;
mod table;
#[cfg(test)]
mod tests;
mod tree;

pub(crate) use dial::{DialError, Route, dial};
pub(crate) use endpoint::{Endpoint, netns_id};
pub(crate) use handshake::{Key, Secret};
pub(crate) use join::{JoinRequest, Joined, join, lost, within};
pub(crate) use listener::Listener;
pub(crate) use socket::ControlSocket;
pub(crate) use table::{MOST_SERVED, Table};
pub(crate) use tree::TreeParent;

pub use endpoint::own_addresses;
pub use id::UniqueId;
pub use init_args::InitArgs;
pub use probe::ProbeListener;
pub use rendezvous::Rendezvous;

use sha2::{Digest, Sha256};

/// Returns a 64-bit hash of `parts`, from which they cannot be recovered.
pub fn fingerprint(parts: &[&[u8]]) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    u64::from_le_bytes(*hash.finalize().first_chunk().expect("a digest has 32 bytes"))
}
