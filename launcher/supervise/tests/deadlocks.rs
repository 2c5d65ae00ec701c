//! Deadlocks of ranks whose other threads still run, and waits that only look like one.

use super::*;

const MESSAGE: u64 = 9;
const ON_DEVICE: u64 = 1 << 12;

fn signature(number: u64, fields: u64) -> Signature {
    serde_json::from_value(json!([number, 1024, fields])).unwrap()
}

fn waiting(mut status: RankStatus, peer: u32, call: Signature) -> RankStatus {
    let state = &mut status.snapshot.communicators[0];
    state.awaited.push(Awaited { peer, job_rank: Some(peer), call: Some(call) });
    status.stuck_comms.push(state.id);
    status
}

fn receiving(from: u32, memory: u64) -> RankStatus {
    waiting(at(2, 4, 4), from, signature(1, MESSAGE | memory))
}

/// Both ranks have enqueued a call of two communicators, each the other one first.
fn crossed(rank: u32, streams: [Option<u64>; 2]) -> RankStatus {
    let call = signature(5, ON_DEVICE);
    let mut status = at(2, 5, 4);
    let state = |id: u32, stream| CommunicatorState {
        id: id.into(),
        entered: Some(call),
        current: Some(call),
        stream,
        ..status.snapshot.communicators[0].clone()
    };
    status.snapshot.communicators = vec![state(rank, streams[0]), state(rank ^ 1, streams[1])];
    waiting(status, rank ^ 1, call)
}

fn simulated(policy: Policy, status: impl Fn(u32) -> RankStatus) -> Simulation {
    let mut sim = Simulation::with(policy, 2, 1);
    sim.wait(4.0, status);
    sim
}

fn is_deadlock(status: impl Fn(u32) -> RankStatus) -> bool {
    simulated(Policy::default(), status).supervisor.is_stopping()
}

#[test]
fn a_cycle_within_one_communicator_is_a_deadlock_on_the_host_and_on_a_gpu() {
    for memory in [0, ON_DEVICE] {
        assert!(is_deadlock(|rank| receiving(rank ^ 1, memory)));
        let in_collective = || waiting(at(2, 5, 4), 1, signature(5, memory));
        assert!(is_deadlock(|rank| if rank == 0 { in_collective() } else { receiving(0, memory) }));
    }
}

#[test]
fn two_communicators_in_opposite_orders_on_one_stream_are_a_deadlock() {
    simulated(Policy::default(), |rank| crossed(rank, [Some(7); 2]))
        .ends_as(124, "crossed_streams");
}

#[test]
fn a_cycle_that_could_still_open_is_no_deadlock() {
    assert!(!is_deadlock(|rank| crossed(rank, [Some(7), Some(8)])), "on two streams");
    assert!(!is_deadlock(|rank| crossed(rank, [None; 2])), "in graphs");
    assert!(!is_deadlock(|rank| receiving(rank ^ 1, ON_DEVICE * u64::from(rank))), "two memories");
    assert!(!is_deadlock(|rank| waiting(at(2, 5, 4), rank ^ 1, call(5))), "in one collective");
    let has_not_looked = || RankStatus { stuck_comms: Vec::new(), ..receiving(0, 0) };
    assert!(!is_deadlock(|rank| if rank == 0 { receiving(1, 0) } else { has_not_looked() }));
    let keep_going = Policy { keep_going: true, ..Policy::default() };
    assert!(!simulated(keep_going, |rank| receiving(rank ^ 1, 0)).supervisor.is_stopping());
}
