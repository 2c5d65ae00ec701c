//! Tests of the ring at its real size. They are not in `ring.rs`, which the model check compiles
//! too.

use std::collections::VecDeque;
use std::slice;

use super::ring::{Receiver, Ring, ends, largest_message};
use crate::Signature;
use crate::base::lock_free::RING_MESSAGES;

#[test]
fn a_ring_takes_the_promised_depth_of_messages_wherever_it_stands() {
    let mut random = fastrand::Rng::with_seed(7);
    // SAFETY: a ring is valid when zeroed.
    let ring = unsafe { Box::<Ring>::new_zeroed().assume_init() };
    let (mut sender, mut receiver) = ends(0);
    let mut number = 0;
    // One ring throughout, so that each depth starts where another has left off.
    for _ in 0..1000 {
        let depth = random.usize(1..=RING_MESSAGES).div_ceil(1 << random.u32(0..5));
        let largest = largest_message(depth);
        let mut unread = VecDeque::new();
        for _ in 0..4 {
            while unread.len() < depth {
                let sizes = [0, 32, 33, random.usize(..=largest), largest - 63, largest, largest];
                let bytes =
                    if depth.is_multiple_of(3) { largest } else { random.choice(sizes).unwrap() };
                let room = sender.reserve(&ring, bytes).unwrap_or_else(|| {
                    panic!("no room for {bytes} bytes at depth {depth} after {unread:?}")
                });
                number += 1;
                // SAFETY: the ring has given this much room.
                unsafe { room.write_bytes(number as u8, bytes) };
                sender.commit(&ring, &Signature([number, 0, 0]), bytes);
                unread.push_back((number, bytes));
            }
            for (number, bytes) in unread.drain(..random.usize(1..=depth)) {
                take(&ring, &mut receiver, number, bytes);
            }
        }
        unread.into_iter().for_each(|(number, bytes)| take(&ring, &mut receiver, number, bytes));
        assert!(receiver.peek(&ring, 0).is_none());
    }
    assert_eq!(largest_message(RING_MESSAGES + 1), 0);
}

fn take(ring: &Ring, receiver: &mut Receiver, number: u64, bytes: usize) {
    let (signature, start) = receiver.peek(ring, bytes).unwrap();
    assert_eq!(signature, Signature([number, 0, 0]));
    // SAFETY: the message is in the ring until it is released.
    let message = unsafe { slice::from_raw_parts(start, bytes) };
    assert!(message == vec![number as u8; bytes], "message {number} was overwritten");
    receiver.release(ring, bytes);
}
