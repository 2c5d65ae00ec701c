//! Ranks that do nothing but meet, each claiming a machine that it shares with a few others.

use std::net::Ipv4Addr;

use super::join::{HasPeerInfos, register};
use super::{Endpoint, JoinRequest, Rendezvous, TreeParent, UniqueId, join};
use crate::SocketConfig;
use crate::base::{settings, wait};
use crate::bootstrap::pm;

/// About the size of a real one.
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

/// Returns the rank to which it was referred, and pretends to have got the cards there.
async fn meet(id: &UniqueId, rank: u32, size: u32, per_host: u32) -> Option<u32> {
    let (stream, referral) = register(id, &request(rank, size, per_host)).await.unwrap();
    let Some(referral) = referral else {
        assert_complete(&stream.receive::<Vec<Info>>().await.unwrap(), size);
        return None;
    };
    let parent = referral.key_name as u32;
    assert!(parent < rank && referral == source(parent, per_host));
    stream.send(&(true as HasPeerInfos)).await.unwrap();
    Some(parent)
}

#[test]
fn nobody_sends_the_cards_to_more_than_a_few() {
    let (rendezvous, size) = (Rendezvous::open(&SocketConfig::default()).unwrap(), 400);
    let id = rendezvous.id();
    let parents = wait::block_on(wait::join_all((0..size).map(|rank| meet(&id, rank, size, 2))));
    let served = |by: Option<u32>| parents.iter().filter(|&&it| it == by).count();
    assert_eq!((served(None), (0..size).map(Some).map(served).max()), (8, Some(8 + 1)));
}

#[test]
fn a_rank_whose_source_fails_gets_the_cards_from_the_rendezvous() {
    let (id, size) = (UniqueId::new().unwrap(), 80);
    let rank = async |rank| {
        let ask = async |_| unreachable!("nobody listens there");
        assert_complete(&join(&id, &request(rank, size, 4), ask).await.unwrap(), size);
    };
    wait::block_on(wait::join_all((0..size).map(&rank)));
}

/// benches/compare_launcher.py runs this under `rcx run`. Each host's first rank plays them all.
#[test]
#[ignore = "it is a rank of a benchmark"]
fn the_ranks_of_one_host() {
    let number = |name| settings::text(&[name]).unwrap().parse::<u32>().unwrap();
    let (first, size, per_host) =
        (number("RCX_RANK"), number("RCX_SIZE"), number("RCX_LOCAL_SIZE"));
    let mut parents = vec![Some(first)];
    if number("RCX_LOCAL_RANK") == 0 {
        let id = pm::attach().unwrap().unwrap().id;
        let ranks = (first..first + per_host).map(|rank| meet(&id, rank, size, per_host));
        parents = wait::block_on(wait::join_all(ranks));
    }
    println!("rank {first} served {}", parents.iter().filter(|it| it.is_none()).count());
}
