//! Simulated ranks that only join a rendezvous, each claiming a host that it shares with a few
//! others. They test the broadcast tree, and let a benchmark load the root with thousands of hosts.

use std::net::Ipv4Addr;
use std::ops::Range;

use super::join::{HasPeerInfos, register};
use super::{Endpoint, JoinRequest, Table, TreeParent, UniqueId};
use crate::base::wait;
use crate::bootstrap::pm;

/// About the size of a real peer info.
const ENTRY_BYTES: usize = 160;

fn source(rank: u32, per_host: u32) -> TreeParent {
    let (netns_id, addresses) = ((rank / per_host).into(), vec![Ipv4Addr::LOCALHOST.into()]);
    // No socket can listen on port 0, so a rank that is sent there is refused.
    TreeParent {
        endpoint: Endpoint { netns_id, socket: 0, port: 0, addresses },
        key_name: rank.into(),
    }
}

fn request(rank: u32, size: u32, per_host: u32) -> JoinRequest {
    let (peer_info, source) = (Ok(entry(rank)), source(rank, per_host));
    JoinRequest { round: 0, rank, size, limit: None, peer_info, source: Some(source) }
}

fn entry(rank: u32) -> Vec<u8> {
    rank.to_le_bytes().repeat(ENTRY_BYTES / 4)
}

fn assert_complete(table: &Table, size: u32) {
    assert_eq!(table.len(), size as usize);
    assert!((0..size).all(|rank| table.entry(rank as usize) == entry(rank)));
}

/// Joins `ranks` over one connection, as an agent does. Returns the rank that is its tree parent,
/// from which it pretends to have got the peer table.
async fn join_as_caller(id: &UniqueId, ranks: Range<u32>, size: u32, per_host: u32) -> Option<u32> {
    let requests: Vec<_> = ranks.clone().map(|rank| request(rank, size, per_host)).collect();
    let (stream, listener) = register(id, &requests).await.unwrap();
    let Some(listener) = listener else {
        assert_complete(&Table::receive(&stream).await.unwrap(), size);
        return None;
    };
    let parent = listener.key_name as u32;
    assert!(parent < ranks.start && listener == source(parent, per_host));
    stream.send(&(true as HasPeerInfos)).await.unwrap();
    Some(parent)
}

/// Joins `ranks` to the rendezvous of the `rcx run` that started this process, as one host of a job
/// with `size` ranks. Returns whether it got the peer table from the root.
pub fn join_as_host(ranks: Range<u32>, size: u32) -> bool {
    let id = pm::attach().unwrap().expect("rcx run started this process").id;
    let per_host = ranks.len() as u32;
    wait::block_on(join_as_caller(&id, ranks, size, per_host)).is_none()
}

/// Joins all hosts of a job from this thread. Returns each one's parent, or `None` for the root.
pub fn join_as_job(id: &UniqueId, hosts: u32, per_host: u32) -> Vec<Option<u32>> {
    let ranks = |host| host * per_host..(host + 1) * per_host;
    let joins = (0..hosts).map(|host| join_as_caller(id, ranks(host), hosts * per_host, per_host));
    wait::block_on(wait::join_all(joins))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::join;
    use crate::{Rendezvous, SocketConfig};

    #[test]
    fn nobody_sends_the_peer_table_to_more_than_a_few() {
        let (rendezvous, size) = (Rendezvous::open(&SocketConfig::default()).unwrap(), 400);
        let id = rendezvous.id();
        let ranks = (0..size).map(|rank| join_as_caller(&id, rank..rank + 1, size, 2));
        // A rank that calls for itself also serves its neighbour.
        let ranks = (wait::block_on(wait::join_all(ranks)), 8 + 1);
        for (parents, most) in [ranks, (join_as_job(&id, size / 2, 2), 8)] {
            let served = |by: Option<u32>| parents.iter().filter(|&&it| it == by).count();
            assert_eq!((served(None), (0..size).map(Some).map(served).max()), (8, Some(most)));
        }
    }

    #[test]
    fn a_rank_whose_parent_fails_gets_the_peer_table_from_the_root() {
        let (id, size) = (UniqueId::new().unwrap(), 80);
        let rank = async |rank| {
            let ask = async |_| unreachable!("nobody listens there");
            assert_complete(&join(&id, &[request(rank, size, 4)], ask).await.unwrap().table, size);
        };
        wait::block_on(wait::join_all((0..size).map(&rank)));
    }
}
