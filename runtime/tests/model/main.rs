//! A model check of the lock-free protocols, with loom.
//!
//! It compiles the library's own files. What they import from the rest of the crate is defined
//! here: atomics and cells that loom checks, and capacities that a few messages exhaust. A data
//! race, a wrong byte or a rank that sleeps for ever fails the check.

#[expect(dead_code, reason = "the model has no watchdog, which asks who is behind")]
#[path = "../../src/cpu/broadcast_queue.rs"]
mod broadcast_queue;
#[path = "../../src/transport/shm/ring.rs"]
mod ring;
#[path = "../../src/cpu/shm_barrier.rs"]
mod shm_barrier;
#[path = "../../src/base/wait/sleep_flags.rs"]
mod sleep_flags;

pub(crate) mod lock_free;
mod ranks;
mod scenarios;

use scenarios::BufferKind::{Inline, Pair, Slot};

type Signature = u64;

mod base {
    pub(crate) use crate::lock_free;

    pub(crate) mod wait {
        pub(crate) use crate::sleep_flags::SleepFlags;
    }
}

/// Polls that are not the last before a sleep only read, so the model leaves them out.
fn about_to_sleep() -> bool {
    true
}

#[test]
fn a_ring_delivers_more_messages_than_it_has_envelopes() {
    scenarios::stream(&[8, 0, 32, 8]);
}

#[test]
fn a_ring_delivers_messages_that_wrap_around_its_data_area() {
    scenarios::stream(&[128, 33, 128, 128]);
}

#[test]
fn a_ring_takes_its_stated_depth_without_waiting() {
    scenarios::acknowledged(1);
    scenarios::acknowledged(2);
}

#[test]
fn two_ranks_reuse_their_slots_and_swap_their_inline_data_and_pair_buffers() {
    // The third round is the first to reuse a buffer.
    for kinds in [&[Inline; 3], &[Slot; 3], &[Pair; 3], &[Pair, Inline, Pair]] {
        scenarios::barrier(2, kinds);
    }
}

#[test]
fn three_ranks_wake_each_other() {
    scenarios::barrier(3, &[Pair, Pair]);
}

#[test]
fn roots_run_ahead_of_their_readers_and_reuse_their_cells() {
    scenarios::broadcasts(2, &[0, 1, 0]);
    scenarios::broadcasts(3, &[0, 0, 0]);
}

#[test]
fn the_check_fails_when_any_one_ordering_is_weakened() {
    let scenarios: [fn(); 3] = [
        || scenarios::stream(&[8, 8, 8]),
        || scenarios::barrier(2, &[Pair, Pair]),
        || scenarios::broadcasts(2, &[0, 0, 0]),
    ];
    let mut tried = 0;
    for scenario in scenarios {
        for site in lock_free::ordered_sites(scenario) {
            let panic = lock_free::weakening(site, scenario)
                .expect_err(&format!("the check passes with a weaker ordering at {site}"));
            let message = panic.downcast_ref::<String>().map_or("", String::as_str);
            let expected =
                if site.file().ends_with("sleep_flags.rs") { "deadlock" } else { "Causality" };
            assert!(message.contains(expected), "{site}: {message}");
            tried += 1;
        }
    }
    // There are four in the ring, two in the barrier, four in the queues, and the two fences of the
    // sleep flags under each.
    assert_eq!(tried, 16);
}
