//! Small calls on one host, which try to end without a future, and whose roots run ahead.

use std::thread;

use rcx_runtime::{Communicator, ErrorKind, Reduction, group};

#[test]
fn a_root_does_not_wait_for_its_peers() {
    let ranks = Communicator::new_all(3).unwrap();
    for value in 0..20 {
        ranks[1].broadcast(&mut [value; 100], 1).run().unwrap();
    }
    for (rank, value) in [0, 2].into_iter().flat_map(|rank| (0..20).map(move |it| (rank, it))) {
        let mut received = [-1; 100];
        ranks[rank].broadcast(&mut received, 1).run().unwrap();
        assert_eq!(received, [value; 100]);
    }
}

#[test]
fn a_broadcast_of_another_count_gives_no_data_and_fails_its_root_too() {
    // The last count takes another path than the root's.
    for count in [7, 9, 5000] {
        let ranks = Communicator::new_all(2).unwrap();
        ranks[0].broadcast(&mut [1; 8], 0).run().unwrap();
        let mut received = vec![0; count];
        let error = ranks[1].broadcast(&mut received, 0).run().unwrap_err();
        assert!(error.to_string().contains(&format!("8 on rank 0 but {count} on")), "{error}");
        assert_eq!(received, vec![0; count]);
        let later = ranks[0].all_reduce_in_place(&mut [0], Reduction::Sum).run();
        assert_eq!(later.unwrap_err().kind(), ErrorKind::Mismatch);
    }
}

#[test]
fn lone_and_grouped_calls_meet_at_sizes_on_both_sides_of_each_limit() {
    // In bytes: inline data, a cell, and one round.
    let counts = [32, 4096, (16 << 10) - 4].map(|it| [it / 4, it / 4 + 1]).concat();
    let calls = |comm: Communicator| {
        let rank = comm.rank() as usize;
        for (turn, &count) in counts.iter().cycle().take(120).enumerate() {
            let (root, value) = (turn as u32 / 6 % 3, turn as i32);
            let mut data = vec![0; count];
            // More broadcasts than a root can run ahead, in some turns.
            for more in 0..turn as i32 % 50 {
                data.fill(if comm.rank() == root { value + more } else { -1 });
                comm.broadcast(&mut data, root).run().unwrap();
                assert!(data.iter().all(|&it| it == value + more));
            }
            data.fill(value + rank as i32);
            let sum = comm.all_reduce_in_place(&mut data, Reduction::Sum);
            if comm.rank() == root { group([sum]) } else { sum.run() }.unwrap();
            assert!(data.iter().all(|&it| it == 3 * value + 3));
        }
        comm.finalize().unwrap();
    };
    thread::scope(|scope| {
        for comm in Communicator::new_all(3).unwrap() {
            scope.spawn(|| calls(comm));
        }
    });
}
