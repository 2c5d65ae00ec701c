//! Tests that unauthenticated callers and garbled messages cannot harm a rendezvous. All
//! connections stay on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rcx_fuzz::fuzz;

use super::socket::frame;
use super::*;
use crate::SocketConfig;
use crate::base::os::Descriptor;
use crate::base::wait::block_on;

fn request(round: u64, rank: u32, size: u32) -> JoinRequest {
    let limit = Some(Duration::from_secs(60));
    JoinRequest { round, rank, size, limit, peer_info: Ok(vec![7; 20]), source: None }
}

#[track_caller]
fn assert_serves(id: &UniqueId) {
    let round = crate::base::os::random_number().unwrap();
    let ask = async |_| unreachable!("a lone rank is not referred");
    let table = block_on(join(id, &[request(round, 0, 1)], ask)).unwrap().table;
    assert_eq!((table.len(), table.entry(0)), (1, &[7; 20][..]));
}

fn connect(endpoint: &Endpoint) -> TcpStream {
    TcpStream::connect((Ipv4Addr::LOCALHOST, endpoint.port)).unwrap()
}

#[test]
fn many_silent_connections_do_not_hold_up_a_rank() {
    let rendezvous = Rendezvous::open(&SocketConfig::default()).unwrap();
    let (key, endpoint) = rendezvous.id().decode().unwrap();
    let _idle: Vec<TcpStream> = (0..560).map(|_| connect(&endpoint)).collect();
    let start = Instant::now();
    block_on(dial(&endpoint, &key, Route::Loopback)).unwrap();
    // Waiting out the handshake timeout of each would take ten seconds.
    assert!(start.elapsed() < Duration::from_secs(4), "{:?}", start.elapsed());
}

#[test]
fn a_caller_that_knows_only_the_key_id_is_refused() {
    let rendezvous = Rendezvous::open(&SocketConfig::default()).unwrap();
    let (key, endpoint) = rendezvous.id().decode().unwrap();
    let hello = [&handshake::MAGIC[..], &key.name.to_le_bytes(), &[1; 16]].concat();
    let attempt = [hello, vec![2; 32], frame(&vec![request(0, 0, 1)])].concat();
    fuzz(500, &[attempt], |bytes| {
        let (mut caller, mut answer) = (connect(&endpoint), Vec::new());
        // The rendezvous may hang up at any point.
        let _ = caller.write_all(bytes).and_then(|()| caller.shutdown(Shutdown::Write));
        let _ = caller.read_to_end(&mut answer);
        // The answer has at most a verdict, a nonce and a proof, and never the confirmation.
        assert!(answer.len() <= 1 + 16 + 32);
        answer.len() > 1
    });
    assert_serves(&rendezvous.id());
}

#[test]
fn garbled_join_requests_leave_the_rendezvous_serving() {
    let examples = [vec![request(1, 0, 1)], vec![request(2, 0, 3), request(2, 1, 3)]];
    let hasty = JoinRequest { limit: Some(Duration::ZERO), ..request(3, 1, 3) };
    let examples: Vec<_> =
        examples.iter().chain([&vec![hasty]]).map(|it| frame(it).split_off(4)).collect();
    let (mut rendezvous, mut uses) = (Rendezvous::open(&SocketConfig::default()).unwrap(), 0);
    fuzz(600, &examples, |body| {
        // Each rank that waits holds a descriptor.
        uses += 1;
        if uses % 50 == 0 {
            rendezvous = Rendezvous::open(&SocketConfig::default()).unwrap();
        }
        let (key, endpoint) = rendezvous.id().decode().unwrap();
        block_on(async {
            let stream = dial(&endpoint, &key, Route::Local).await.unwrap();
            let bytes = [&(body.len() as u32).to_le_bytes(), body].concat();
            stream.write_all(&bytes).await.unwrap();
        });
        assert_serves(&rendezvous.id());
        postcard::from_bytes::<Vec<JoinRequest>>(body).is_ok()
    });
}

#[test]
fn a_garbled_message_takes_no_more_memory_than_it_brings() {
    let peer_infos: crate::Result<Vec<Vec<u8>>> = Ok(vec![vec![1; 30]; 3]);
    fuzz(2000, &[frame(&peer_infos), frame(&Err::<(), _>(crate::Error::usage("no")))], |bytes| {
        let (mut sender, receiver) = UnixStream::pair().unwrap();
        sender.write_all(bytes).and_then(|()| sender.shutdown(Shutdown::Write)).unwrap();
        let stream = ControlSocket::new(Descriptor::open(|| Ok::<_, ()>(receiver.into())).unwrap());
        let message = stream.receive::<crate::Result<Vec<Vec<u8>>>>();
        block_on(message).is_ok()
    });
}

#[test]
fn a_garbled_id_is_read_or_refused() {
    let addresses = vec![Ipv4Addr::LOCALHOST.into(), std::net::Ipv6Addr::LOCALHOST.into()];
    let id = UniqueId::encode([7; 16], Endpoint { netns_id: 1, socket: 2, port: 3, addresses });
    fuzz(3000, &[id.as_bytes()], |bytes| {
        let padded = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
        UniqueId::from_bytes(padded).decode().is_ok()
    });
}
