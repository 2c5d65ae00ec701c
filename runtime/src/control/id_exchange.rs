//! Hands the unique ID of a split or shrunk communicator from its new rank 0 to its other ranks.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use super::PeerTable;
use super::request::{Request, ask};
use crate::base::os::lock;
use crate::{Result, UniqueId};

/// The published IDs by key, each with the number of ranks that have yet to fetch it.
#[derive(Default)]
pub(crate) struct IdExchange(Mutex<HashMap<u64, (UniqueId, usize)>>);

impl IdExchange {
    pub(crate) fn publish(&self, number: u64, id: UniqueId, readers: usize) {
        if readers > 0 {
            lock(&self.0).insert(number, (id, readers));
        }
    }

    /// Waits for the peer to publish the ID. It works on a failed communicator too.
    pub(crate) async fn fetch(
        &self,
        peers: &PeerTable,
        peer: u32,
        number: u64,
    ) -> Result<UniqueId> {
        let socket = peers.reach(peer, None).await?;
        let bytes = ask::<Vec<u8>>(&socket, &Request::FetchId(number)).await;
        let bytes =
            bytes.and_then(|it| it.try_into().map_err(|_| io::ErrorKind::InvalidData.into()));
        bytes.map(UniqueId::from_bytes).map_err(|cause| peers.lost(peer, None, &cause.to_string()))
    }

    pub(super) fn take(&self, number: u64) -> Option<UniqueId> {
        let (id, readers) = lock(&self.0).remove(&number)?;
        self.publish(number, id, readers - 1);
        Some(id)
    }
}
