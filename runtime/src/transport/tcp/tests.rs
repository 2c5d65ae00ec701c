//! The proxy's two ends, over loopback.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::*;
use crate::base::os::{Descriptor, SharedMemory};
use crate::transport::net::{Completion, NetMemory};

const SLOT: usize = 1 << 20;
const SLOTS: usize = 4;

struct End {
    comm: Box<dyn NetComm>,
    memory: Arc<NetMemory>,
}

impl End {
    fn slot(&mut self, number: usize, bytes: usize) -> &mut [u8] {
        // SAFETY: the range is inside the mapping, and the tests use it only between requests.
        unsafe {
            std::slice::from_raw_parts_mut(self.memory.mapping.at(number % SLOTS * SLOT), bytes)
        }
    }

    fn post(&mut self, number: usize, bytes: usize) {
        let start = number % SLOTS * SLOT;
        // SAFETY: the tests leave a slot alone until its request has ended.
        unsafe { self.comm.post(start..start + bytes) };
    }
}

fn connected() -> (TcpTransport, End, End) {
    let (transport, listener) =
        (TcpTransport::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let socket = |stream: TcpStream| {
        stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
        let descriptor = Descriptor::open(|| Ok::<_, ()>(OwnedFd::from(stream))).unwrap();
        Socket::new(descriptor, &transport.0).unwrap()
    };
    let end = |mut comm: Box<dyn NetComm>| {
        let (mapping, file) = SharedMemory::create(c"test", SLOTS * SLOT).unwrap();
        let memory = Arc::new(NetMemory { mapping: Arc::new(mapping), file: Some(file) });
        comm.register(&memory).unwrap();
        End { comm, memory }
    };
    let sender =
        TcpSender::new(socket(TcpStream::connect(listener.local_addr().unwrap()).unwrap()));
    let receiver = TcpReceiver::new(socket(listener.accept().unwrap().0));
    let (sender, receiver) = (end(Box::new(sender)), end(Box::new(receiver)));
    (transport, sender, receiver)
}

fn outcome(transport: &TcpTransport, end: &mut End) -> std::io::Result<Completion> {
    loop {
        transport.progress();
        match end.comm.test() {
            Ok(Completion::Pending(_)) => std::thread::yield_now(),
            other => return other,
        }
    }
}

/// Slots are overwritten as soon as their sends end, which would show in pages still in a socket.
#[test]
fn messages_of_all_sizes_arrive_whole_and_in_order_while_slots_are_reused() {
    let (transport, mut sender, mut receiver) = connected();
    let mut random = fastrand::Rng::with_seed(1);
    let edges = [0, 1, 4603, 4604, 4605, LARGEST_COPIED, LARGEST_COPIED + 1, SLOT];
    let sizes: Vec<usize> = (0..200)
        .map(|it| if it % 2 == 0 { edges[random.usize(..8)] } else { random.usize(..SLOT / 4) })
        .collect();
    let [mut posted, mut sent, mut expected, mut received] = [0; 4];
    while sent < sizes.len() || received < sizes.len() {
        transport.progress();
        if posted < sizes.len().min(sent + SLOTS) {
            sender.slot(posted, sizes[posted]).fill(posted as u8);
            sender.post(posted, sizes[posted]);
            posted += 1;
        }
        sent += usize::from(matches!(sender.comm.test().unwrap(), Completion::Done(_)));
        if expected < received + SLOTS && random.u8(..4) == 0 {
            receiver.post(expected, SLOT);
            expected += 1;
        }
        if let Completion::Done(bytes) = receiver.comm.test().unwrap() {
            assert!(*receiver.slot(received, bytes) == vec![received as u8; sizes[received]]);
            received += 1;
        }
    }
}

#[test]
fn a_small_send_ends_alone_and_arrives_after_its_sender_has_gone() {
    let (transport, mut sender, mut receiver) = connected();
    sender.post(0, 100);
    assert_eq!(outcome(&transport, &mut sender).unwrap(), Completion::Done(100));
    drop(sender);
    (0..2).for_each(|number| receiver.post(number, SLOT));
    assert_eq!(outcome(&transport, &mut receiver).unwrap(), Completion::Done(100));
    assert_eq!(outcome(&transport, &mut receiver).unwrap(), Completion::Closed);
}

#[test]
fn a_message_that_is_too_large_or_that_nobody_takes_is_an_error() {
    let (transport, mut sender, mut receiver) = connected();
    sender.post(0, LARGEST_COPIED + 1);
    assert!(matches!(sender.comm.test(), Ok(Completion::Pending(1..))));
    receiver.post(0, LARGEST_COPIED);
    assert!(outcome(&transport, &mut receiver).unwrap_err().to_string().contains("too large"));
    drop(receiver);
    assert!(outcome(&transport, &mut sender).is_err());
}
