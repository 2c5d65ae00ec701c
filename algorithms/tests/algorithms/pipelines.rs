//! Runs pipelines on numbers, in random orders and with FIFOs of the least depth.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;
use rcx_algorithms::pipeline::{FifoEnd, INTERLEAVED, Op, Operand, Pipeline, Variant, WINDOW};
use rcx_algorithms::{
    Algorithm, Buffer, Collective, Draft, FileAlgorithm, Generated, Generator, NodeMap, Place,
    Protocol,
};

use crate::generators::{everything_for, layouts};
use crate::support::{load, xml};

const PASSES: u32 = WINDOW + 3;
const FACTOR: u64 = 3;
const BIAS: u64 = 1000;

fn input_value(rank: u32, chunk: u32, pass: u32) -> u64 {
    Rng::with_seed(u64::from(rank) << 40 | u64::from(chunk) << 8 | u64::from(pass)).u32(..).into()
}

struct Rank {
    pipeline: Pipeline,
    /// Where the input and the output start. They overlap in place.
    starts: [u32; 2],
    /// By whether it is scratch, by its pass or its copy of scratch, and by its chunk.
    memory: HashMap<(bool, u32, u32), Sum>,
    /// The ops that each stage has run, in all passes.
    progress: Vec<u32>,
}

type Fifos = HashMap<(u32, u32, u16, u32), VecDeque<Vec<Sum>>>;
/// A value, and its terms.
type Sum = (u64, u32);

fn fifo_key(rank: u32, end: FifoEnd) -> (u32, u32, u16, u32) {
    let (from, to) = if end.is_send { (rank, end.far.peer) } else { (end.far.peer, rank) };
    (from, to, end.far.channel, end.part)
}

impl Rank {
    fn address(&self, place: Place, pass: u32) -> (bool, u32, u32) {
        match place.buffer {
            Buffer::Scratch => {
                assert!(place.chunk < self.pipeline.shape.scratch_chunks);
                (true, pass % WINDOW, place.chunk)
            }
            buffer => (false, pass, self.starts[buffer as usize] + place.chunk),
        }
    }

    /// The op and the pass that a stage runs as its `index`th.
    fn job(&self, stage: usize, index: u32) -> (u32, u32) {
        let length = self.pipeline.stages[stage].len() as u32;
        let first_pass = index / (INTERLEAVED * length) * INTERLEAVED;
        let width = INTERLEAVED.min(PASSES - first_pass);
        let within = index - first_pass * length;
        (within / width, first_pass + within % width)
    }

    fn has_ended(&self, stage: usize, pass: u32) -> bool {
        let last = (self.pipeline.stages[stage].len() as u32 - 1, pass);
        (0..self.progress[stage]).rev().any(|it| self.job(stage, it) == last)
    }

    fn ready_op(&self, rank: u32, stage: usize, fifos: &Fifos) -> Option<(Op, u32)> {
        let Pipeline { stages, shape, .. } = &self.pipeline;
        let index =
            Some(self.progress[stage]).filter(|&it| it < stages[stage].len() as u32 * PASSES);
        let (position, pass) = self.job(stage, index?);
        let op = &stages[stage][position as usize];
        let is_ordered = match stage {
            _ if position > 0 => true,
            0 if shape.scratch_chunks == 0 || pass < WINDOW => true,
            0 => self.has_ended(stages.len() - 1, pass - WINDOW),
            _ => self.has_ended(stage - 1, pass),
        };
        let can_move = op.messages.iter().all(|message| {
            let end = self.pipeline.fifos[message.fifo as usize];
            let held = fifos.get(&fifo_key(rank, end)).map_or(0, VecDeque::len) as u32;
            if end.is_send { held < shape.pipeline_depth() } else { held > 0 }
        });
        (is_ordered && can_move).then(|| (op.clone(), pass))
    }

    fn run(&mut self, rank: u32, (mut op, pass): (Op, u32), fifos: &mut Fifos, random: &mut Rng) {
        let mut slots = HashMap::new();
        for message in &op.messages {
            let end = self.pipeline.fifos[message.fifo as usize];
            let slot = match end.is_send {
                true => vec![(u64::MAX, 0); message.chunks as usize],
                false => fifos.get_mut(&fifo_key(rank, end)).unwrap().pop_front().unwrap(),
            };
            assert_eq!(slot.len() as u32, message.chunks);
            assert!(message.chunks <= self.pipeline.shape.widest_message);
            slots.insert(message.fifo, slot);
        }
        random.shuffle(&mut op.moves);
        for (step, offset) in op.moves.iter().flat_map(|it| (0..it.chunks).map(move |at| (it, at)))
        {
            let mut sum = (if step.finishes { BIAS } else { 0 }, 0);
            for &(source, claimed_terms) in &step.sources {
                let read = |place: Place| self.memory[&self.address(place.plus(offset), pass)];
                let (value, terms) = match source {
                    Operand::Place(place) => read(place),
                    Operand::Scaled(place) => (read(place).0 * FACTOR, read(place).1),
                    Operand::Fifo { fifo, chunk } => slots[&fifo][(chunk + offset) as usize],
                };
                assert!(step.sources.len() == 1 || terms == claimed_terms, "{step:?}");
                sum = (sum.0 + value, sum.1 + terms);
            }
            for &target in &step.targets {
                match target {
                    Operand::Fifo { fifo, chunk } => {
                        slots.get_mut(&fifo).unwrap()[(chunk + offset) as usize] = sum
                    }
                    Operand::Place(place) | Operand::Scaled(place) => {
                        self.memory.insert(self.address(place.plus(offset), pass), sum);
                    }
                }
            }
        }
        for (fifo, slot) in slots {
            let end = self.pipeline.fifos[fifo as usize];
            if end.is_send {
                fifos.entry(fifo_key(rank, end)).or_default().push_back(slot);
            }
        }
    }
}

pub fn check(
    algorithm: &Algorithm,
    (collective, root): (Collective, u32),
    nodes: &NodeMap,
    random: &mut Rng,
) {
    let (size, reduces) = (nodes.ranks(), collective.reduces());
    let (scales, finishes) = (reduces && random.bool(), reduces && random.bool());
    let case =
        format!("{algorithm}, {collective} at {root}, {scales} {finishes}, {:?}", nodes.hosts());
    let chunks = algorithm.plan(nodes, 0).unwrap().shape.chunks_per_block;
    let [inputs, outputs] =
        [collective.input_blocks(size), collective.output_blocks(size)].map(|it| it * chunks);
    let new_rank = |rank: u32| {
        let has_input = collective.has_input(rank == root);
        let in_place = has_input && collective.has_output(rank == root) && random.bool();
        let variant = Variant { in_place, scales, finishes };
        let pipeline = Pipeline::new(algorithm, (collective, root), nodes, rank, variant).unwrap();
        let starts = match in_place {
            false => [0, inputs],
            true => [inputs < outputs, inputs > outputs].map(|it| u32::from(it) * rank * chunks),
        };
        let memory = (0..PASSES).flat_map(|pass| {
            let value = move |chunk| {
                ((false, pass, starts[0] + chunk), (input_value(rank, chunk, pass), 1))
            };
            (0..inputs).filter(move |_| has_input).map(value)
        });
        Rank {
            progress: vec![0; pipeline.stages.len()],
            pipeline,
            starts,
            memory: memory.collect(),
        }
    };
    let mut ranks: Vec<Rank> = (0..size).map(new_rank).collect();

    let mut fifos = Fifos::new();
    let mut stages: Vec<(u32, usize)> = (0..size)
        .flat_map(|rank| (0..ranks[rank as usize].progress.len()).map(move |it| (rank, it)))
        .collect();
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        random.shuffle(&mut stages);
        for &(rank, stage) in &stages {
            let state = &mut ranks[rank as usize];
            while let Some(op) = state.ready_op(rank, stage, &fifos) {
                state.run(rank, op, &mut fifos, random);
                state.progress[stage] += 1;
                has_moved = true;
            }
        }
    }

    for (rank, state) in (0..).zip(&ranks) {
        let all_ops = state.pipeline.stages.iter().map(|it| it.len() as u32 * PASSES);
        assert!(all_ops.eq(state.progress.iter().copied()), "{case} deadlocks");
        for (pass, chunk) in (0..PASSES).flat_map(|pass| (0..outputs).map(move |it| (pass, it))) {
            let (block, within) = (chunk / chunks, chunk % chunks);
            let own = if inputs > chunks { rank * chunks + within } else { within };
            let expected = match collective {
                _ if !collective.has_output(rank == root) => continue,
                _ if reduces => (0..size).map(|it| input_value(it, own, pass)).sum(),
                Collective::Broadcast | Collective::Scatter => input_value(root, own, pass),
                _ => input_value(block, own, pass),
            } * if scales { FACTOR } else { 1 };
            let (got, _) = state.memory[&(false, pass, state.starts[1] + chunk)];
            assert_eq!(got, expected + u64::from(finishes) * BIAS, "{case}: rank {rank}");
        }
    }
}

#[test]
fn the_pipelines_of_every_generator_finish_with_the_right_result() {
    let mut random = Rng::with_seed(4);
    for ranks in (1..=18).chain([24, 40]) {
        for nodes in layouts(ranks, &mut random) {
            for it in everything_for(&nodes, &mut random) {
                if it.generator != Generator::Pivot || ranks <= 12 {
                    check(&Algorithm::Generated(it), (it.collective, it.root), &nodes, &mut random);
                }
            }
        }
    }
}

#[test]
fn the_pipelines_of_files_finish_with_the_right_result_in_any_placement() {
    let mut random = Rng::with_seed(5);
    for ranks in 2..=8 {
        for nodes in layouts(ranks, &mut random) {
            for it in everything_for(&nodes, &mut random) {
                let text = Draft::new(&it, &nodes).to_string();
                let text = if random.bool() {
                    text.replace("outofplace=\"1\"", "outofplace=\"0\"")
                } else {
                    text
                };
                let file = FileAlgorithm::from_bytes("generated.xml", text.into()).unwrap();
                check(&Algorithm::File(file), (it.collective, it.root), &nodes, &mut random);
            }
        }
    }
}

/// A stage that talks to other hosts can then run ahead of one that does not, or behind it.
#[test]
fn a_two_level_plan_on_two_hosts_is_a_few_stages_of_one_op_each() {
    let nodes = NodeMap::uniform(2, 8);
    let variant = Variant { in_place: false, scales: false, finishes: false };
    for collective in
        Collective::ALL.into_iter().filter(|&it| Generator::Hierarchical.serves(it, &nodes))
    {
        let generator = Generator::Hierarchical;
        let plan = Generated { generator, collective, root: 0, protocol: Protocol::Simple };
        let pipeline =
            Pipeline::new(&Algorithm::Generated(plan), (collective, 0), &nodes, 9, variant);
        let lengths: Vec<usize> = pipeline.unwrap().stages.iter().map(Vec::len).collect();
        assert!((2..=7).contains(&lengths.len()), "{collective}: {lengths:?}");
        assert!(lengths.iter().all(|&it| it == 1), "{collective}: {lengths:?}");
    }
}

fn ops_of(file: String, rank: u32, in_place: bool) -> Vec<Op> {
    let file = load(file).unwrap();
    let (nodes, variant) = (
        NodeMap::uniform(1, file.header().ranks),
        Variant { in_place, scales: false, finishes: false },
    );
    let pipeline =
        Pipeline::new(&Algorithm::File(file), (Collective::AllReduce, 0), &nodes, rank, variant);
    pipeline.unwrap().stages.concat()
}

#[test]
fn a_file_with_a_thread_block_for_each_peer_becomes_three_ops_without_scratch() {
    let rank = |own: u32| {
        let [a, b] = [(own + 1) % 3, (own + 2) % 3];
        let with_peer = |peer, slot| {
            format!("{peer} {peer}: s i{peer} -, r - s{slot}, s i{own} - @2.1, r - i{peer}")
        };
        format!(
            "{} | {} | -1 -1: re s0 i{own} @0.1, re s1 i{own} @1.1",
            with_peer(a, 0),
            with_peer(b, 1)
        )
    };
    let ranks = [0, 1, 2].map(rank);
    let header = "coll='allreduce' nchunksperloop='3' inplace='1'";
    let ops = ops_of(xml(header, &ranks.each_ref().map(String::as_str)), 1, true);
    let operands =
        |op: &Op| op.moves.iter().map(|it| (it.sources.len(), it.targets.len())).collect();
    let operands: Vec<Vec<_>> = ops.iter().map(operands).collect();
    assert_eq!(operands, [vec![(1, 1); 2], vec![(3, 3)], vec![(1, 1); 2]]);
}

#[test]
fn input_that_is_overwritten_in_place_is_saved_first() {
    let header = "coll='custom' nchunksperloop='2' inplace='1'";
    let swap = "-1 -1: cpy i0 s0, cpy i1 i0, cpy s0 i1";
    let ops = ops_of(xml(header, &[swap, swap]), 0, true);
    let writes = |op: &Op, buffer| {
        let mut targets = op.moves.iter().flat_map(|it| &it.targets);
        targets.all(|it| matches!(it, Operand::Place(place) if place.buffer == buffer))
    };
    assert!(ops.len() == 2 && writes(&ops[0], Buffer::Scratch) && writes(&ops[1], Buffer::Output));
}

#[test]
fn a_custom_file_that_reads_other_values_in_place_is_noticed() {
    let header = "coll='custom' nchunksperloop='2' inplace='1' outofplace='1'";
    let depends = |steps| load(xml(header, &[steps, steps])).unwrap().depends_on_placement();
    assert!(!depends("-1 -1: cpy i0 o0, cpy i0 o1"));
    assert!(depends("-1 -1: cpy i1 o0, cpy i0 o1"));
}
