//! The proxy's own cost, over a transport that moves no data. One thread plays the kernels too, so
//! the figures include their part.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::stripe::Stripe;
use super::{ProxyFifos, Slots};
use crate::transport::{Completion, NetComm, NetMemory};
use crate::types::channel::{Lane, NetFifoShape};

const BYTES: u32 = 512 << 10;
const SHAPE: NetFifoShape = NetFifoShape {
    ctas: 8,
    depth: 4,
    slot_bytes: BYTES,
    stripes: 1,
    is_ll: false,
    lane: Lane::Only,
};

/// A connection end whose sends complete at once, and pass only their sizes to the other end.
struct Empty {
    sizes: Arc<Mutex<VecDeque<usize>>>,
    sent: Option<VecDeque<usize>>,
}

impl NetComm for Empty {
    fn register(&mut self, _: &Arc<NetMemory>) -> io::Result<()> {
        Ok(())
    }

    unsafe fn post(&mut self, range: Range<usize>) {
        if let Some(sent) = &mut self.sent {
            sent.push_back(range.len());
            self.sizes.lock().unwrap().push_back(range.len());
        }
    }

    fn test(&mut self) -> io::Result<Completion> {
        let size = self
            .sent
            .as_mut()
            .map_or_else(|| self.sizes.lock().unwrap().pop_front(), VecDeque::pop_front);
        Ok(size.map_or(Completion::Pending(0), Completion::Done))
    }

    fn has_unsent(&self) -> bool {
        false
    }
}

/// Returns the seconds for a message to leave and arrive, one at a time, while all 16 stripes are
/// polled.
fn time_of_message(slots: &Slots, bytes: u32, messages: u64) -> f64 {
    let [from, to] =
        [true, false].map(|is_send| ProxyFifos::new(SHAPE, is_send, slots.clone()).unwrap());
    let (status, wires) = (Arc::default(), Vec::from_iter((0..SHAPE.ctas).map(|_| Arc::default())));
    let end = |sizes, sent| Box::new(Empty { sizes: Arc::clone(sizes), sent }) as Box<dyn NetComm>;
    let senders = wires.iter().map(|it| end(it, Some(VecDeque::new()))).collect();
    let mut stripes = Stripe::senders(&from, 1, senders, &status).unwrap();
    for (index, wire) in (0..).zip(&wires) {
        let mut receiver = Some(end(wire, None));
        stripes.push(Stripe::receiver(&to, 0, index, Box::new(move || receiver.take()), &status));
    }
    let (stripes, start) = (Vec::from_iter(stripes.into_iter().map(Mutex::new)), Instant::now());
    for number in 1..=messages {
        let word = number << 32 | u64::from(bytes);
        from.header(0, number).bytes.store(word, Release);
        while to.header(0, number).bytes.load(Acquire) >> 32 != number {
            stripes.iter().for_each(|it| _ = it.try_lock().unwrap().progress());
        }
        assert_eq!(to.header(0, number).bytes.load(Acquire), word);
        to.released(0).store(number, Release);
    }
    assert_eq!(from.released(0).load(Acquire), messages);
    start.elapsed().as_secs_f64() / messages as f64
}

#[test]
#[ignore = "a benchmark: cargo test --release -p rcx-runtime proxy::speed -- --ignored --nocapture"]
fn one_thread_drives_messages() {
    // With GPUDirect the proxy does the same work as for `PinnedApart`, since it touches no slot.
    for (name, slots) in [("one part", Slots::Pinned), ("two parts", Slots::PinnedApart)] {
        let [small, large] = [8, BYTES].map(|bytes| time_of_message(&slots, bytes, 1_000_000));
        let gigabits = f64::from(BYTES) * 8.0 / large / 1e9;
        println!(
            "{name}: {:.2} µs for a small message; {gigabits:.0} Gb/s at 512 KiB",
            small * 1e6
        );
    }
}
