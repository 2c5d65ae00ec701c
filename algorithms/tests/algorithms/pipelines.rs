//! Runs pipelines on numbers, in random orders and with FIFOs of the least depth.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;
use rcx_algorithms::pipeline::{FifoEnd, Op, Operand, Pipeline, Variant, WINDOW};
use rcx_algorithms::{
    Algorithm, Buffer, Collective, Draft, FileAlgorithm, Generated, Generator, NodeMap, Place,
    Protocol,
};

use crate::generators::{everything_for, layouts};

const PASSES: u32 = WINDOW + 2;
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
    memory: HashMap<(bool, u32, u32), u64>,
    /// The ops that each stage has run, in all passes.
    progress: Vec<u32>,
}

type Fifos = HashMap<(u32, u32, u16, u32), VecDeque<Vec<u64>>>;

fn fifo_key(rank: u32, end: FifoEnd) -> (u32, u32, u16, u32) {
    let (from, to) = if end.is_send { (rank, end.far.peer) } else { (end.far.peer, rank) };
    (from, to, end.far.channel, end.part)
}

impl Rank {
    fn address(&self, place: Place, pass: u32) -> (bool, u32, u32) {
        match place.buffer {
            Buffer::Scratch => (true, pass % WINDOW, place.chunk),
            buffer => (false, pass, self.starts[buffer as usize] + place.chunk),
        }
    }

    fn ready_op(&self, rank: u32, stage: usize, fifos: &Fifos) -> Option<(Op, u32)> {
        let Pipeline { stages, shape, .. } = &self.pipeline;
        let (done, length) = (self.progress[stage], stages[stage].len() as u32);
        let (op, pass) = (&stages[stage][(done % length) as usize], done / length);
        let is_ordered = op.after.iter().filter(|it| pass >= it.lag).all(|it| {
            let length = stages[it.stage as usize].len() as u32;
            self.progress[it.stage as usize] >= (pass - it.lag) * length + it.ops
        });
        let can_move = op.messages.iter().all(|message| {
            let end = self.pipeline.fifos[message.fifo as usize];
            let held = fifos.get(&fifo_key(rank, end)).map_or(0, VecDeque::len) as u32;
            if end.is_send { held < shape.pipeline_depth() } else { held > 0 }
        });
        (pass < PASSES && is_ordered && can_move).then(|| (op.clone(), pass))
    }

    fn run(&mut self, rank: u32, (mut op, pass): (Op, u32), fifos: &mut Fifos, random: &mut Rng) {
        random.shuffle(&mut op.moves);
        for step in op.moves {
            let mut sums = vec![if step.finishes { BIAS } else { 0 }; step.chunks as usize];
            let key = |fifo: u32| fifo_key(rank, self.pipeline.fifos[fifo as usize]);
            for source in step.sources {
                let read = |place: Place, factor: u64| -> Vec<u64> {
                    let value = |it| self.memory[&self.address(place.plus(it), pass)] * factor;
                    (0..step.chunks).map(value).collect()
                };
                let values = match source {
                    Operand::Place(place) => read(place, 1),
                    Operand::Scaled(place) => read(place, FACTOR),
                    Operand::Fifo(fifo) => fifos.get_mut(&key(fifo)).unwrap().pop_front().unwrap(),
                };
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
            }
            for target in step.targets {
                match target {
                    Operand::Fifo(fifo) => {
                        fifos.entry(key(fifo)).or_default().push_back(sums.clone())
                    }
                    Operand::Place(place) | Operand::Scaled(place) => {
                        for (chunk, &sum) in (0..).zip(&sums) {
                            self.memory.insert(self.address(place.plus(chunk), pass), sum);
                        }
                    }
                }
            }
        }
    }
}

fn check(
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
        let variant = Variant { in_place, scales, finishes, has_short_chunks: false };
        let pipeline = Pipeline::new(algorithm, (collective, root), nodes, rank, variant).unwrap();
        let most_scratch = Pipeline::most_scratch_chunks(algorithm, &pipeline.shape);
        assert!(pipeline.scratch_chunks <= most_scratch, "{case}");
        let starts = match in_place {
            false => [0, inputs],
            true => [inputs < outputs, inputs > outputs].map(|it| u32::from(it) * rank * chunks),
        };
        let memory = (0..PASSES).flat_map(|pass| {
            let value =
                move |chunk| ((false, pass, starts[0] + chunk), input_value(rank, chunk, pass));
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
            let got = state.memory[&(false, pass, state.starts[1] + chunk)];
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
                // A file that claims one placement runs on a copy in the other.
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
    let variant =
        Variant { in_place: false, scales: false, finishes: false, has_short_chunks: false };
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
