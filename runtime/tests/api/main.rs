//! The safe API, with one thread driving every rank.

mod background;
mod gpu;
mod small_calls;

use rcx_runtime::{
    Algorithm, Call, Collective, CollectiveCall, Communicator, DataType, Element, ErrorKind,
    FileAlgorithm, HostBuffer, Memory, Operation, Pieces, Reduction, Request, Stream,
    estimate_group, group,
};

fn input(rank: u32, length: usize) -> Vec<i64> {
    (0..length as i64).map(|index| index * 7 + i64::from(rank) * 1_000_003).collect()
}

fn expected(collective: Collective, rank: u32, ranks: u32, root: u32, count: usize) -> Vec<i64> {
    let block = |of: u32, index: u32| {
        input(of, (index as usize + 1) * count).split_off(index as usize * count)
    };
    let sum = |index| {
        let blocks: Vec<_> = (0..ranks).map(|of| block(of, index)).collect();
        (0..count).map(|at| blocks.iter().map(|it| it[at]).sum()).collect()
    };
    match collective {
        _ if !collective.has_output(rank == root) => Vec::new(),
        Collective::AllReduce | Collective::Reduce => sum(0),
        Collective::ReduceScatter => sum(rank),
        Collective::AllGather | Collective::Gather => {
            (0..ranks).flat_map(|of| block(of, 0)).collect()
        }
        Collective::AllToAll => (0..ranks).flat_map(|of| block(of, rank)).collect(),
        Collective::Broadcast => block(root, 0),
        Collective::Scatter => block(root, rank),
    }
}

fn check(comms: &[Communicator], collective: Collective, count: usize, algorithm: &Algorithm) {
    let ranks = comms.len() as u32;
    let root = ranks - 1;
    let length = |used: bool, blocks: u32| usize::from(used) * blocks as usize * count;
    let mut buffers: Vec<_> = (0..ranks)
        .map(|rank| {
            let inputs = length(collective.has_input(rank == root), collective.input_blocks(ranks));
            let outputs =
                length(collective.has_output(rank == root), collective.output_blocks(ranks));
            let is_source = collective == Collective::Broadcast && rank == root;
            (input(rank, inputs), if is_source { input(rank, count) } else { vec![-1; outputs] })
        })
        .collect();
    group(comms.iter().zip(&mut buffers).map(|(comm, (input, output))| match collective {
        Collective::AllReduce => comm.all_reduce(input, output, Reduction::Sum),
        Collective::AllGather => comm.all_gather(input, output),
        Collective::ReduceScatter => comm.reduce_scatter(input, output, Reduction::Sum),
        Collective::AllToAll => comm.all_to_all(input, output),
        Collective::Broadcast => comm.broadcast(output, root),
        Collective::Reduce => comm.reduce(input, output, Reduction::Sum, root),
        Collective::Gather => comm.gather(input, output, root),
        Collective::Scatter => comm.scatter(input, output, root),
    }))
    .unwrap();
    for (rank, (_, output)) in (0..).zip(buffers) {
        let is_right = output == expected(collective, rank, ranks, root, count);
        assert!(is_right, "{collective} of {count} by {algorithm}, rank {rank} of {ranks}");
    }
}

#[test]
fn every_collective_is_right_by_every_algorithm() {
    for (ranks, counts) in [(1, [1, 9]), (2, [3, 70_001]), (3, [1, 40_003]), (4, [12, 1001])] {
        let comms = Communicator::new_all(ranks).unwrap();
        for (collective, count) in
            Collective::ALL.into_iter().flat_map(|it| counts.map(|count| (it, count)))
        {
            let request =
                Request { collective, count, element_size: 8, is_float: false, root: ranks - 1 };
            for algorithm in comms[0].candidates(Memory::Host, &request).unwrap() {
                for comm in &comms {
                    comm.force(Memory::Host, Some(algorithm.clone())).unwrap();
                    assert_eq!(comm.algorithm(Memory::Host, &request).unwrap(), algorithm);
                }
                check(&comms, collective, count, &algorithm);
            }
        }
    }
}

#[test]
fn in_place_forms_use_the_ranks_own_block() {
    let comms = Communicator::new_all(2).unwrap();
    let mut buffers = [[1, 2, 0, 0], [0, 0, 3, 4]];
    let call = CollectiveCall::new(Collective::AllGather);
    group(comms.iter().zip(&mut buffers).map(|(comm, it)| comm.in_place(call, it))).unwrap();
    assert_eq!(buffers, [[1, 2, 3, 4]; 2]);
    let call = CollectiveCall::new(Collective::ReduceScatter);
    group(comms.iter().zip(&mut buffers).map(|(comm, it)| comm.in_place(call, it))).unwrap();
    assert_eq!([&buffers[0][..2], &buffers[1][2..]], [[2, 4], [6, 8]]);
}

#[test]
fn each_rank_scales_by_its_own_factor_and_the_bias_joins_once() {
    let comms = Communicator::new_all(2).unwrap();
    let mut outputs = [[0.0_f32; 2]; 2];
    group(comms.iter().zip(&mut outputs).map(|(comm, output)| {
        let reduction = Reduction::PreMulSum([0.5_f32, 4.0][comm.rank() as usize].factor());
        comm.all_reduce_with_bias(&[2.0, 4.0], output, reduction, &[100.0, 200.0])
    }))
    .unwrap();
    assert_eq!(outputs, [[109.0, 218.0]; 2]);
}

#[test]
fn uneven_pieces_go_to_their_ranks() {
    let comms = Communicator::new_all(2).unwrap();
    let piece = |input_offset, input_count, output_offset, output_count| Pieces {
        input_offset,
        input_count,
        output_offset,
        output_count,
    };
    let (mut first, mut second) = ([0; 1], [0; 3]);
    group([
        comms[0].all_to_all_v(&[1, 2, 3], &mut first, &[piece(0, 1, 0, 1), piece(1, 2, 0, 0)]),
        comms[1].all_to_all_v(&[4], &mut second, &[piece(0, 0, 1, 2), piece(0, 1, 0, 1)]),
    ])
    .unwrap();
    assert_eq!((first, second), ([1], [4, 2, 3]));
}

#[test]
fn slices_of_the_wrong_length_are_refused_and_harm_nothing() {
    let world = Communicator::world().unwrap();
    let error = world.all_reduce(&[1, 2, 3], &mut [0; 2], Reduction::Sum).run().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(error.to_string(), "the output has 2 elements; it needs 3");
    let outside = Pieces { input_count: 2, output_count: 2, ..Pieces::default() };
    assert!(world.all_to_all_v(&[1], &mut [0; 2], &[outside]).run().is_err());
    let mut output = [0; 3];
    world.all_reduce(&[1, 2, 3], &mut output, Reduction::Sum).run().unwrap();
    assert_eq!(output, [1, 2, 3]);
    world.finalize().unwrap();
}

#[test]
fn a_split_orders_by_key_and_a_shrink_keeps_the_order() {
    let places: Vec<_> = std::thread::scope(|scope| {
        let run = |comm: Communicator| {
            let rank = comm.rank();
            let members = |part: Communicator| {
                let mut all = vec![0; part.size() as usize];
                part.all_gather(&[rank], &mut all).run().unwrap();
                all
            };
            let part = comm.split((rank < 4).then_some(rank as i32 % 2), -(rank as i32)).unwrap();
            (part.map(members), (rank != 1).then(|| members(comm.shrink(&[1]).unwrap())))
        };
        let comms = Communicator::new_all(5).unwrap().into_iter();
        let threads: Vec<_> = comms.map(|comm| scope.spawn(move || run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (even, odd, rest) = (Some(vec![2, 0]), Some(vec![3, 1]), Some(vec![0, 2, 3, 4]));
    assert_eq!(places[0], (even, rest.clone()));
    assert_eq!(places[1], (odd, None));
    assert_eq!(places[4], (None, rest));
}

#[test]
fn ranks_that_force_different_algorithms_get_an_error() {
    let comms = Communicator::new_all(2).unwrap();
    comms[0].force(Memory::Host, Some(Algorithm::TwoShot)).unwrap();
    let mut buffers = [[1; 64]; 2];
    let calls = comms
        .iter()
        .zip(&mut buffers)
        .map(|(comm, it)| comm.all_reduce_in_place(it, Reduction::Sum));
    assert_eq!(group(calls).unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn buffers_from_the_library_start_as_zeros_and_serve_as_slices() {
    let comms = Communicator::new_all(2).unwrap();
    // The last is large enough for peers to read it in place.
    for length in [0, 5, 100_000] {
        let mut buffers = [(); 2].map(|()| HostBuffer::<i32>::zeroed(length).unwrap());
        assert!(buffers[0].iter().all(|&it| it == 0) && buffers[0].len() == length);
        buffers[1].fill(7);
        let calls = comms.iter().zip(&mut buffers);
        group(calls.map(|(comm, it)| comm.all_reduce_in_place(it, Reduction::Sum))).unwrap();
        assert!(buffers[0].iter().all(|&it| it == 7));
    }
    assert!(HostBuffer::<f64>::zeroed(usize::MAX / 2).is_err());
}

#[test]
fn an_estimate_grows_with_the_call_and_runs_nothing() {
    let comms = Communicator::new_all(2).unwrap();
    let estimate = |length| {
        estimate_group([comms[0].all_reduce_in_place(&mut vec![1; length], Reduction::Sum)])
            .unwrap()
    };
    assert!(estimate(1) < estimate(1 << 20));
}

#[test]
fn a_named_file_runs_only_the_collective_that_it_computes() {
    let path = "../algorithms/bundled/gpu-pcie-2/allreduce-ring.xml";
    let file = FileAlgorithm::load(path.as_ref()).unwrap();
    let comms = Communicator::new_all(2).unwrap();
    let mut buffers = [[1_u8; 8], [2; 8]];
    let mut run = |collective| {
        group(comms.iter().zip(&mut buffers).map(|(comm, buffer)| {
            let call = Call {
                operation: Operation::Collective(CollectiveCall::new(collective)),
                data_type: DataType::U8,
                input: buffer.as_mut_ptr(),
                output: buffer.as_mut_ptr(),
                count: 8,
                stream: Stream::NULL,
            };
            // SAFETY: the buffer has 8 bytes, and outlives the group.
            unsafe { comm.prepare_with_file(file.clone(), call) }
        }))
    };
    assert!(run(Collective::Broadcast).unwrap_err().to_string().contains("it is for allreduce"));
    run(Collective::AllReduce).unwrap();
    assert_eq!(buffers, [[3; 8]; 2]);
}
