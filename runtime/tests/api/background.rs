//! Inits and calls that run in the background.

use std::time::Duration;

use rcx_runtime::{CommConfig, Communicator, ErrorKind, Reduction, UniqueId, start};

const A_WHILE: Duration = Duration::from_millis(50);

#[test]
fn one_thread_can_start_each_ranks_init_and_split_in_turn() {
    let (id, config) = (UniqueId::new().unwrap(), CommConfig::default());
    let mut first = config.join(&id, 0, 2).start().unwrap();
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
    let mut init = CommConfig::default().join(&id, 0, 2).start().unwrap();
    assert!(!init.ends_within(A_WHILE));
    drop(init);
    let late = Communicator::new(&id, 1, 2).map(drop).unwrap_err();
    assert_eq!(late.kind(), ErrorKind::LostPeer, "{late}");
}

#[test]
fn a_started_call_keeps_other_calls_out_until_it_has_ended() {
    let ranks = Communicator::new_all(2).unwrap();
    let (mut first, mut second) = ([1, 2], [10, 20]);
    // SAFETY: `call` is not leaked: it is waited for before `first` is used again.
    let mut call =
        unsafe { start([ranks[0].all_reduce_in_place(&mut first, Reduction::Sum)]) }.unwrap();
    assert!(!call.ends_within(A_WHILE));
    let refusal = ranks[0].broadcast(&mut [0], 0).run().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument, "{refusal}");
    ranks[1].all_reduce_in_place(&mut second, Reduction::Sum).run().unwrap();
    call.wait().unwrap();
    assert_eq!([first, second], [[11, 22]; 2]);
    ranks[0].broadcast::<i32>(&mut [], 0).run().unwrap();
    ranks[1].broadcast::<i32>(&mut [], 0).run().unwrap();
}

#[test]
fn dropping_an_unfinished_call_aborts_its_communicator() {
    let ranks = Communicator::new_all(2).unwrap();
    let mut never_sent = [0];
    // SAFETY: the result is dropped at once, which ends the receive while `never_sent` is alive.
    drop(unsafe { start([ranks[0].receive(&mut never_sent, 1)]) }.unwrap());
    assert_eq!(ranks[0].check().unwrap_err().kind(), ErrorKind::Aborted);
}
