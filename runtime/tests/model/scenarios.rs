//! The scenarios of the model check. Each function checks every execution of one.

use crate::broadcast_queue::BroadcastQueues;
use crate::lock_free::{CELL_BYTES, SLOT_BYTES, expect, fill};
use crate::ranks::{Host, check, wait_for};
use crate::ring::{Receiver, Ring, Sender, largest_message};
use crate::shm_barrier::{INLINE_BYTES, ShmBarrier};
use crate::sleep_flags::SleepFlags;

#[repr(C)]
struct Shared {
    sleep_flags: SleepFlags,
    rings: [Ring; 2],
}

/// Uses the rings and the sleep flags as the library's shared-memory connection does.
struct Connection<'a> {
    host: &'a Host,
    shared: &'a Shared,
    side: usize,
    sender: Sender,
    receiver: Receiver,
}

impl<'a> Connection<'a> {
    fn new(host: &'a Host, side: usize) -> Self {
        // SAFETY: the memory is aligned and zeroed, and all that changes in it is in `UnsafeCell`s.
        let shared = unsafe { &*host.memory(size_of::<Shared>()).cast() };
        let (sender, receiver) = crate::ring::ends(0);
        Self { host, shared, side, sender, receiver }
    }

    fn try_send(&mut self, number: u64, bytes: usize) -> Option<()> {
        let ring = &self.shared.rings[self.side];
        let room = self.shared.sleep_flags.poll(self.side, || self.sender.reserve(ring, bytes))?;
        fill(room, bytes, number);
        self.sender.commit(ring, &number, bytes);
        self.changed();
        Some(())
    }

    fn receive(&mut self, number: u64, bytes: usize) {
        let ring = &self.shared.rings[1 - self.side];
        let peek = || self.receiver.peek(ring, bytes);
        let (signature, message) = wait_for(|| self.shared.sleep_flags.poll(self.side, peek));
        assert_eq!(signature, number);
        expect(message, bytes, number);
        self.receiver.release(ring, bytes);
        self.changed();
    }

    fn changed(&self) {
        self.shared.sleep_flags.wake_others(self.side, |rank| self.host.notify(rank));
    }
}

/// Rank 0 sends messages of these sizes to rank 1.
pub fn stream(sizes: &'static [usize]) {
    check(2, move |host, rank| {
        let mut connection = Connection::new(host, rank);
        for (number, &bytes) in (1..).zip(sizes) {
            match rank {
                0 => wait_for(|| connection.try_send(number, bytes)),
                _ => connection.receive(number, bytes),
            }
        }
    });
}

/// Rank 0 never has more than `depth` messages unanswered, and so must never find the ring full.
pub fn acknowledged(depth: usize) {
    let bytes = largest_message(depth);
    assert!(bytes > 0);
    check(2, move |host, rank| {
        let mut connection = Connection::new(host, rank);
        let (depth, total) = (depth as u64, depth as u64 + 1);
        for number in 1..=total {
            if rank == 0 {
                if number > depth {
                    connection.receive(number - depth, 0);
                }
                connection.try_send(number, bytes).expect("the promised depth");
            } else {
                connection.receive(number, bytes);
                if number + depth <= total {
                    wait_for(|| connection.try_send(number, 0));
                }
            }
        }
    });
}

/// The ranks make a small broadcast from each of these roots.
pub fn broadcasts(ranks: usize, roots: &'static [usize]) {
    check(ranks, move |host, rank| {
        let memory = host.memory(BroadcastQueues::bytes(ranks));
        // SAFETY: the memory is aligned, zeroed and large enough.
        let mut queues = unsafe { BroadcastQueues::new(memory, rank, ranks) };
        let own = queues.own_part();
        let wake = |rank| host.notify(rank);
        for (number, &root) in (1..).zip(roots) {
            if rank == root {
                let room = wait_for(|| queues.poll(BroadcastQueues::reserve));
                assert!(own.contains(&room.addr()));
                fill(room, CELL_BYTES, number);
                queues.publish(&number, CELL_BYTES, wake);
            } else {
                let (signature, data) = wait_for(|| queues.poll(|it| it.peek(root)));
                assert_eq!(signature, number);
                expect(data, CELL_BYTES, number);
                queues.release(wake);
            }
        }
    });
}

/// The kind of buffer that carries a round's data.
#[derive(Clone, Copy)]
pub enum BufferKind {
    Inline,
    Slot,
    Pair,
}

/// In each round every rank writes data for its peers, and reads theirs.
pub fn barrier(ranks: usize, kinds: &'static [BufferKind]) {
    check(ranks, move |host, rank| {
        // SAFETY: the memory is aligned, zeroed and large enough, and each rank waits for the
        // others.
        let mut barrier =
            unsafe { ShmBarrier::new(host.memory(ShmBarrier::bytes(ranks)), rank, ranks) };
        assert!(barrier.pair_buf_bytes() >= SLOT_BYTES);
        assert!(barrier.own_parts()[0].contains(&barrier.next_slot().addr()));
        let peers = || (0..ranks).filter(|&peer| peer != rank);
        for (round, &kind) in (1..).zip(kinds) {
            let mark = |rank: usize| 10 * round + rank as u64;
            match kind {
                BufferKind::Inline => fill(barrier.next_inline_data(), INLINE_BYTES, mark(rank)),
                BufferKind::Slot => fill(barrier.next_slot(), SLOT_BYTES, mark(rank)),
                BufferKind::Pair => {
                    peers().for_each(|it| fill(barrier.pair_buf(it), SLOT_BYTES, mark(rank)))
                }
            }
            let mut missing = barrier.arrive(&mark(rank));
            let verify = |peer: u32, signature: &u64| match *signature == mark(peer as usize) {
                true => Ok(()),
                false => Err(*signature),
            };
            let wake = |rank| host.notify(rank);
            wait_for(|| barrier.poll(|| barrier.try_wait(&mut missing, verify), wake)).unwrap();
            for peer in peers() {
                match kind {
                    BufferKind::Inline => {
                        expect(barrier.inline_data_of(peer), INLINE_BYTES, mark(peer))
                    }
                    BufferKind::Slot => expect(barrier.slot_of(peer), SLOT_BYTES, mark(peer)),
                    BufferKind::Pair => expect(barrier.pair_buf(peer), SLOT_BYTES, mark(peer)),
                }
            }
        }
    });
}
