//! Inits, calls and tagged messages that run in the background.

use std::thread;
use std::time::Duration;

use rcx_runtime::{
    CommConfig, Communicator, ErrorKind, Received, Reduction, UniqueId, group, start,
};

const A_WHILE: Duration = Duration::from_millis(50);

#[test]
fn one_thread_can_start_each_ranks_init_and_split_in_turn() {
    let (id, config) = (UniqueId::new().unwrap(), CommConfig::default());
    let first = config.join(&id, 0, 2).start().unwrap();
    assert!(!first.ends_within(A_WHILE));
    let second = config.join(&id, 1, 2).run().unwrap();
    let first = first.wait().unwrap();

    let left_out = config.split(&first, None, 0).start().unwrap();
    let alone = config.split(&second, Some(3), 0).run().unwrap().unwrap();
    assert!(left_out.wait().unwrap().is_none());
    assert_eq!((alone.rank(), alone.size()), (0, 1));
}

#[test]
fn dropping_an_init_gives_up_on_a_rank_that_never_joins() {
    let id = UniqueId::new().unwrap();
    let init = CommConfig::default().join(&id, 0, 2).start().unwrap();
    assert!(!init.ends_within(A_WHILE));
    drop(init);
    let late = Communicator::new(&id, 1, 2).map(drop).unwrap_err();
    assert_eq!(late.kind(), ErrorKind::LostPeer, "{late}");
}

#[test]
fn started_calls_run_in_order_and_before_a_later_blocking_one() {
    let ranks = Communicator::new_all(2).unwrap();
    let mut values: Vec<[i32; 1]> = (0..100).map(|it| [it]).collect();
    let sum = |value| ranks[0].all_reduce_in_place(value, Reduction::Sum);
    // SAFETY: the requests are not leaked: each is waited for below.
    let requests: Vec<_> =
        values.iter_mut().map(|value| unsafe { start([sum(value)]) }.unwrap()).collect();
    assert!(!requests[0].ends_within(A_WHILE) && !requests[0].test().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..100 {
                let mut value = [1000 * round];
                ranks[1].all_reduce_in_place(&mut value, Reduction::Sum).run().unwrap();
                assert_eq!(value, [1001 * round]);
            }
            ranks[1].broadcast(&mut [7], 1).run().unwrap();
        });
        let mut last = [0];
        ranks[0].broadcast(&mut last, 1).run().unwrap();
        assert_eq!(last, [7]);
    });
    assert!(requests.into_iter().all(|it| it.test().unwrap()));
    assert!((0..).zip(values).all(|(round, value)| value == [1001 * round]));
}

#[test]
fn an_interrupted_wait_leaves_its_request_running() {
    let ranks = Communicator::new_all(2).unwrap();
    let mut value = [0];
    // SAFETY: the request is not leaked: it is waited for below.
    let request = unsafe { start([ranks[0].broadcast(&mut value, 1)]) }.unwrap();
    assert!(!request.ends_unless(Duration::MAX, || true));
    ranks[1].broadcast(&mut [5], 1).run().unwrap();
    request.wait().unwrap();
    assert_eq!(value, [5]);
}

#[test]
fn an_interrupted_blocking_call_aborts_its_communicator() {
    let ranks = Communicator::new_all(2).unwrap();
    let error = ranks[0].broadcast(&mut [0], 1).run_unless(|| true).unwrap_err();
    assert_eq!([error.kind(), ranks[0].check().unwrap_err().kind()], [ErrorKind::Aborted; 2]);
}

#[test]
fn a_timeout_fails_every_request_and_names_the_absent_rank() {
    let ranks = Communicator::new_all(2).unwrap();
    ranks[0].set_timeout(A_WHILE);
    let (mut first, mut second) = ([0], [0]);
    // SAFETY: the requests are not leaked: each is waited for below.
    let requests = unsafe {
        [start([ranks[0].broadcast(&mut first, 1)]), ranks[0].start_receive(&mut second, None, 0)]
    };
    for error in requests.map(|it| it.unwrap().wait().unwrap_err()) {
        assert_eq!(error.kind(), ErrorKind::Stalled);
        assert!(error.to_string().contains("waited 50ms for rank 1"), "{error}");
    }
}

#[test]
fn tagged_messages_match_by_tag_and_sender_while_collectives_run() {
    let ranks = Communicator::new_all(3).unwrap();
    let long: Vec<u32> = (0..1 << 20).collect();
    let (mut got_long, mut got_short, mut got_own) = (vec![0_u32; long.len()], [0_u8; 2], [0_u8]);
    // SAFETY: no request is leaked: each is waited for before its buffer is used again.
    unsafe {
        let own = ranks[1].start_receive(&mut got_own, Some(1), 3).unwrap();
        let sends = [ranks[2].start_send(&long, 1, 8), ranks[2].start_send(&[1_u8, 2], 1, 9)];
        let mut values = [[1], [2], [3]];
        let sums = ranks.iter().zip(&mut values);
        group(sums.map(|(rank, it)| rank.all_reduce_in_place(it, Reduction::Sum))).unwrap();
        assert_eq!(values, [[6]; 3]);

        let short = ranks[1].start_receive(&mut got_short, None, 9).unwrap();
        assert!(short.ends_within(Duration::MAX));
        assert_eq!(short.received(), Some(Received { source: 2, count: 2 }));
        sends.into_iter().for_each(|it| it.unwrap().wait().unwrap());
        ranks[1].start_receive(&mut got_long, Some(2), 8).unwrap().wait().unwrap();
        ranks[1].start_send(&[4_u8], 1, 3).unwrap().wait().unwrap();
        own.wait().unwrap();
    }
    assert!(got_long == long && got_short == [1, 2] && got_own == [4]);
}

#[test]
fn a_tagged_message_of_another_count_is_a_mismatch() {
    let ranks = Communicator::new_all(2).unwrap();
    // SAFETY: each request is waited for at once.
    let error = unsafe {
        ranks[0].start_send(&[1, 2], 1, 5).unwrap().wait().unwrap();
        ranks[1].start_receive(&mut [0; 3], Some(0), 5).unwrap().wait().unwrap_err()
    };
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert!(error.to_string().contains("sent a message with tag 5 (2 i32)"), "{error}");
}

#[test]
fn a_receive_from_any_rank_outlasts_one_that_has_left() {
    let mut ranks = Communicator::new_all(3).unwrap();
    drop(ranks.pop());
    let mut value = [0];
    // SAFETY: no request is leaked: each is waited for.
    unsafe {
        let any = ranks[0].start_receive(&mut value, None, 0).unwrap();
        assert!(!any.ends_within(A_WHILE));
        ranks[1].start_send(&[9], 0, 0).unwrap().wait().unwrap();
        any.wait().unwrap();
        let error = ranks[0].start_receive(&mut [0], Some(2), 0).unwrap().wait().unwrap_err();
        assert_eq!((value, error.kind()), ([9], ErrorKind::LostPeer));
    }
}

#[test]
fn dropping_an_unfinished_call_aborts_its_communicator() {
    let ranks = Communicator::new_all(2).unwrap();
    let mut never_sent = [0];
    // SAFETY: the result is dropped at once, which ends the receive while `never_sent` is alive.
    drop(unsafe { start([ranks[0].receive(&mut never_sent, 1)]) }.unwrap());
    assert_eq!(ranks[0].check().unwrap_err().kind(), ErrorKind::Aborted);
}
