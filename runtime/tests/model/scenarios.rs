//! The scenarios of the model check. Each function checks every execution of one.

use crate::lock_free::{SLOT_BYTES, expect, fill};
use crate::ranks::{Host, check, wait_for};
use crate::ring::{Receiver, Ring, Sender, largest_message};
use crate::shm_barrier::{NOTE_BYTES, ShmBarrier};
use crate::sleep_flags::SleepFlags;

#[repr(C)]
struct Shared {
    sleep_flags: SleepFlags,
    rings: [Ring; 2],
}

/// Uses the rings and the sleep flags as the library's shared-memory connection does.
struct Link<'a> {
    host: &'a Host,
    shared: &'a Shared,
    side: usize,
    sender: Sender,
    receiver: Receiver,
}

impl<'a> Link<'a> {
    fn new(host: &'a Host, side: usize) -> Self {
        // SAFETY: the memory is aligned and zeroed, and all that changes in it is in `UnsafeCell`s.
        let shared = unsafe { &*host.memory(size_of::<Shared>()).cast() };
        let (sender, receiver) = crate::ring::ends(0);
        Self { host, shared, side, sender, receiver }
    }

    fn try_send(&mut self, number: u64, bytes: usize) -> Option<()> {
        let ring = &self.shared.rings[self.side];
        let room = self.shared.sleep_flags.look(self.side, || self.sender.reserve(ring, bytes))?;
        fill(room, bytes, number);
        self.sender.commit(ring, &number, bytes);
        self.changed();
        Some(())
    }

    fn receive(&mut self, number: u64, bytes: usize) {
        let ring = &self.shared.rings[1 - self.side];
        let peek = || self.receiver.peek(ring, bytes);
        let (signature, message) = wait_for(|| self.shared.sleep_flags.look(self.side, peek));
        assert_eq!(signature, number);
        expect(message, bytes, number);
        self.receiver.release(ring, bytes);
        self.changed();
    }

    fn changed(&self) {
        self.shared.sleep_flags.wake_others(self.side, |rank| self.host.ring_bell(rank));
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

/// The kind of buffer that carries a round's data.
#[derive(Clone, Copy)]
pub enum Route {
    Note,
    Slot,
    Cells,
}

/// In each round every rank writes data for its peers, and reads theirs.
pub fn barrier(ranks: usize, routes: &'static [Route]) {
    check(ranks, move |host, rank| {
        // SAFETY: the memory is aligned, zeroed and large enough, and each rank waits for the others.
        let mut barrier =
            unsafe { ShmBarrier::new(host.memory(ShmBarrier::bytes(ranks)), rank, ranks) };
        assert!(barrier.cell_bytes() >= SLOT_BYTES);
        let peers = || (0..ranks).filter(|&peer| peer != rank);
        for (round, &route) in (1..).zip(routes) {
            let mark = |rank: usize| 10 * round + rank as u64;
            match route {
                Route::Note => fill(barrier.next_note(), NOTE_BYTES, mark(rank)),
                Route::Slot => fill(barrier.next_slot(), SLOT_BYTES, mark(rank)),
                Route::Cells => {
                    peers().for_each(|it| fill(barrier.cell(it), SLOT_BYTES, mark(rank)))
                }
            }
            let mut missing = barrier.post(&mark(rank));
            let verify = |peer: u32, signature: &u64| match *signature == mark(peer as usize) {
                true => Ok(()),
                false => Err(*signature),
            };
            let wake = |rank| host.ring_bell(rank);
            wait_for(|| barrier.look(|| barrier.try_wait(&mut missing, verify), wake)).unwrap();
            for peer in peers() {
                match route {
                    Route::Note => expect(barrier.note_of(peer), NOTE_BYTES, mark(peer)),
                    Route::Slot => expect(barrier.slot_of(peer), SLOT_BYTES, mark(peer)),
                    Route::Cells => expect(barrier.cell(peer), SLOT_BYTES, mark(peer)),
                }
            }
        }
    });
}
