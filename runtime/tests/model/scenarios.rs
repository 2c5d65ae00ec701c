//! What the ranks do. Each call checks every execution of one scenario.

use crate::lock_free::{expect, fill};
use crate::ranks::{Host, check, wait_for};
use crate::ring::{Receiver, Ring, Sender, largest_message};
use crate::rounds::Rounds;
use crate::sleepers::Sleepers;

#[repr(C)]
struct Shared {
    sleepers: Sleepers,
    rings: [Ring; 2],
}

/// Uses the rings and the sleepers as the library's link through shared memory does.
struct Link<'a> {
    host: &'a Host,
    shared: &'a Shared,
    side: usize,
    sender: Sender,
    receiver: Receiver,
}

impl<'a> Link<'a> {
    fn new(host: &'a Host, side: usize) -> Self {
        // SAFETY: the memory is aligned and zeroed, and all that changes in it is in cells.
        let shared = unsafe { &*host.memory(size_of::<Shared>()).cast() };
        let (sender, receiver) = crate::ring::ends(0);
        Self { host, shared, side, sender, receiver }
    }

    fn try_send(&mut self, number: u64, bytes: usize) -> Option<()> {
        let ring = &self.shared.rings[self.side];
        let room = self.shared.sleepers.look(self.side, || self.sender.reserve(ring, bytes))?;
        fill(room, bytes, number);
        self.sender.commit(ring, &number, bytes);
        self.changed();
        Some(())
    }

    fn receive(&mut self, number: u64, bytes: usize) {
        let ring = &self.shared.rings[1 - self.side];
        let peek = || self.receiver.peek(ring, bytes);
        let (signature, message) = wait_for(|| self.shared.sleepers.look(self.side, peek));
        assert_eq!(signature, number);
        expect(message, bytes, number);
        self.receiver.release(ring, bytes);
        self.changed();
    }

    fn changed(&self) {
        self.shared.sleepers.wake_others(self.side, |rank| self.host.ring_bell(rank));
    }
}

/// Rank 0 sends messages of these sizes to rank 1.
pub fn stream(sizes: &'static [usize]) {
    check(2, move |host, rank| {
        let mut link = Link::new(host, rank);
        for (number, &bytes) in (1..).zip(sizes) {
            match rank {
                0 => wait_for(|| link.try_send(number, bytes)),
                _ => link.receive(number, bytes),
            }
        }
    });
}

/// Rank 0 never has more than `depth` messages unanswered, and so must never find the ring full.
pub fn acknowledged(depth: usize) {
    let bytes = largest_message(depth);
    assert!(bytes > 0);
    check(2, move |host, rank| {
        let mut link = Link::new(host, rank);
        let (depth, total) = (depth as u64, depth as u64 + 1);
        for number in 1..=total {
            if rank == 0 {
                if number > depth {
                    link.receive(number - depth, 0);
                }
                link.try_send(number, bytes).expect("the promised depth");
            } else {
                link.receive(number, bytes);
                if number + depth <= total {
                    wait_for(|| link.try_send(number, 0));
                }
            }
        }
    });
}

/// In each round every rank posts so many bytes, and reads everyone's.
pub fn rounds(ranks: usize, sizes: &'static [usize]) {
    check(ranks, move |host, rank| {
        // SAFETY: the memory is aligned, zeroed and large enough, and each rank waits for the others.
        let mut rounds = unsafe { Rounds::new(host.memory(Rounds::bytes(ranks)), rank, ranks) };
        for (round, &bytes) in (1..).zip(sizes) {
            let mark = |rank: usize| 10 * round + rank as u64;
            fill(rounds.outgoing(bytes), bytes, mark(rank));
            let mut missing = rounds.post(&mark(rank), |rank| host.ring_bell(rank));
            let verify = |peer: u32, signature: &u64| match *signature == mark(peer as usize) {
                true => Ok(()),
                false => Err(*signature),
            };
            wait_for(|| rounds.look(&mut missing, verify)).unwrap();
            (0..ranks).for_each(|peer| expect(rounds.posted(peer, bytes), bytes, mark(peer)));
        }
    });
}
