//! Simulated ranks that only join a rendezvous, each claiming a host that it shares with a few
//! others. They test the broadcast tree, and let a benchmark load the root with thousands of hosts.

use std::net::Ipv4Addr;
use std::ops::Range;

use super::join::{HasPeerInfos, register};
use super::{Endpoint, JoinRequest, TreeParent, UniqueId};
use crate::base::wait;
use crate::bootstrap::pm;

/// A peer info of about the real size.
type Info = (u32, String);

fn source(rank: u32, per_host: u32) -> TreeParent {
    let (netns_id, addresses) = ((rank / per_host).into(), vec![Ipv4Addr::LOCALHOST.into()]);
    // No socket can listen on port 0, so a rank that is sent there is refused.
    TreeParent {
        endpoint: Endpoint { netns_id, socket: 0, port: 0, addresses },
        key_name: rank.into(),
    }
}

fn request(rank: u32, size: u32, per_host: u32) -> JoinRequest {
    let peer_info: Info = (rank, "x".repeat(100));
    let (peer_info, source) =
        (Ok(postcard::to_stdvec(&peer_info).unwrap()), source(rank, per_host));
    JoinRequest { round: 0, rank, size, limit: None, peer_info, source: Some(source) }
}

fn assert_complete(peer_infos: &[Info], size: u32) {
    assert!(peer_infos.iter().map(|peer_info| peer_info.0).eq(0..size));
}

/// Joins as one rank. Returns its tree parent, from which it pretends to have got the peer table.
async fn join_as_rank(id: &UniqueId, rank: u32, size: u32, per_host: u32) -> Option<u32> {
    let (stream, listener) = register(id, &request(rank, size, per_host)).await.unwrap();
    let Some(listener) = listener else {
        assert_complete(&stream.receive::<Vec<Info>>().await.unwrap(), size);
        return None;
    };
    let parent = listener.key_name as u32;
    assert!(parent < rank && listener == source(parent, per_host));
    stream.send(&(true as HasPeerInfos)).await.unwrap();
    Some(parent)
}

/// Joins `ranks` to the rendezvous of the `rcx run` that started this process, as one host of a job
/// with `size` ranks. Returns how many of them got the peer table from the root.
pub fn join_as_host(ranks: Range<u32>, size: u32) -> usize {
    let id = pm::attach().unwrap().expect("rcx run started this process").id;
    let per_host = ranks.len() as u32;
    let joins = ranks.map(|rank| join_as_rank(&id, rank, size, per_host));
    wait::block_on(wait::join_all(joins)).iter().filter(|parent| parent.is_none()).count()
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
        let parents =
            wait::block_on(wait::join_all((0..size).map(|rank| join_as_rank(&id, rank, size, 2))));
        let served = |by: Option<u32>| parents.iter().filter(|&&it| it == by).count();
        assert_eq!((served(None), (0..size).map(Some).map(served).max()), (8, Some(8 + 1)));
    }

    #[test]
    fn a_rank_whose_parent_fails_gets_the_peer_table_from_the_root() {
        let (id, size) = (UniqueId::new().unwrap(), 80);
        let rank = async |rank| {
            let ask = async |_| unreachable!("nobody listens there");
            assert_complete(&join(&id, &request(rank, size, 4), ask).await.unwrap(), size);
        };
        wait::block_on(wait::join_all((0..size).map(&rank)));
    }
}
