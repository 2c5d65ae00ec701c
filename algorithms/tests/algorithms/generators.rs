//! Every generator, through the verifier.

use std::collections::BTreeSet;

use fastrand::Rng;
use rcx_algorithms::{
    Algorithm, Buffer, Collective, Draft, FileAlgorithm, Generated, Generator, Memory, NodeMap,
    Preferences, Protocol, Request, Schedule, Selector, verify,
};

/// One host; equal hosts where the number allows; and unequal hosts with their ranks shuffled.
pub fn layouts(ranks: u32, random: &mut Rng) -> [NodeMap; 3] {
    let divisors = (2..=ranks).filter(|&hosts| ranks.is_multiple_of(hosts)).collect::<Vec<_>>();
    let equal = random.choice(divisors).unwrap_or(1);
    let hosts = random.u32(1..=ranks.min(9));
    let unequal = (0..ranks).map(|_| random.u32(..hosts).min(random.u32(..=hosts))).collect();
    [NodeMap::uniform(1, ranks), NodeMap::uniform(equal, ranks / equal), NodeMap::new(unequal)]
}

pub fn everything_for(nodes: &NodeMap, random: &mut Rng) -> Vec<Generated> {
    let pairs =
        Generator::ALL.iter().flat_map(|&it| Collective::ALL.map(|collective| (it, collective)));
    pairs
        .filter(|(generator, collective)| generator.serves(*collective, nodes))
        .map(|(generator, collective)| {
            let root = if collective.has_root() { random.u32(..nodes.ranks()) } else { 0 };
            Generated { generator, collective, root, protocol: Protocol::Simple }
        })
        .collect()
}

fn check(generated: &Generated, nodes: &NodeMap) {
    let case = format!("{generated:?} on {:?}", nodes.hosts());
    let schedule = generated.schedule(nodes);
    let shape = schedule.shape();
    let proof = verify(&schedule).unwrap_or_else(|fault| panic!("{case}: {fault}"));
    assert!(proof.depth <= shape.depth, "{case} needs depth {}", proof.depth);
    assert!(proof.placements_mix && proof.differing_order.is_none(), "{case}: {proof:?}");
    for rank in [0, nodes.ranks() / 3, nodes.ranks() - 1] {
        let terms = Algorithm::Generated(*generated).terms(nodes, rank);
        assert!(!generated.collective.reduces() || terms == schedule.terms(rank), "{case}");
    }
    for plan in &schedule.plans {
        let steps = &plan.sequences[0].steps;
        let incoming: BTreeSet<_> =
            steps.iter().filter_map(|it| it.action.receives_from()).collect();
        assert_eq!(plan.shape, shape, "{case}");
        assert!(incoming.len() as u32 <= shape.most_incoming, "{case}");
        let sends: Vec<_> = steps.iter().filter_map(|it| it.action.sends_to()).collect();
        for peer in BTreeSet::from_iter(sends.iter().map(|it| it.peer)) {
            let to_peer = || sends.iter().filter(|it| it.peer == peer);
            assert!(to_peer().count() as u32 <= shape.most_messages, "{case}");
            assert!(BTreeSet::from_iter(to_peer()).len() as u32 <= shape.most_channels, "{case}");
        }
        for step in steps {
            assert!(
                step.action.sends_to().is_none() || step.chunks <= shape.widest_message,
                "{case}"
            );
            assert!(step.action.target().is_none_or(|it| it.buffer != Buffer::Input), "{case}");
        }
    }
}

#[test]
fn every_generator_is_proven_right_for_1_to_64_ranks() {
    let mut random = Rng::with_seed(1);
    for ranks in 1..=64 {
        for (index, nodes) in layouts(ranks, &mut random).iter().enumerate() {
            for generated in everything_for(nodes, &mut random) {
                // A pivot has n³ steps in all, and only the order of its ring depends on the hosts.
                if generated.generator != Generator::Pivot || ranks <= 16 || index == 2 {
                    check(&generated, nodes);
                }
            }
        }
    }
}

#[test]
fn a_generated_file_reads_back_as_the_same_collective_between_the_same_ranks() {
    let mut random = Rng::with_seed(2);
    for ranks in 1..=10 {
        for nodes in layouts(ranks, &mut random) {
            for generated in everything_for(&nodes, &mut random) {
                let case = format!("{generated:?} on {:?}", nodes.hosts());
                let text = Draft::new(&generated, &nodes).to_string();
                let file = FileAlgorithm::from_bytes(&case, text.into()).unwrap();
                let (read, written) = (file.schedule(), generated.schedule(&nodes));
                assert_eq!(
                    (read.collective, read.root),
                    (written.collective, written.root),
                    "{case}"
                );
                assert_eq!(read.chunks_between_ranks(), written.chunks_between_ranks(), "{case}");
                assert!(file.shape().in_place && file.warnings().is_empty(), "{case}");
            }
        }
    }
}

fn chosen(nodes: &NodeMap, collective: Collective, count: usize) -> Schedule {
    let selector =
        Selector::new(nodes.clone(), Memory::Host, false, vec![], Preferences::default());
    match selector.unwrap().choose(&Request {
        collective,
        count,
        element_size: 4,
        is_float: true,
        root: 0,
    }) {
        Algorithm::Generated(generated) => generated.schedule(nodes),
        other => panic!("{other} needs a file or a direct path"),
    }
}

#[test]
fn a_small_reduction_takes_a_logarithmic_number_of_steps() {
    for (hosts, per_host) in [(1, 64), (1, 200), (64, 1), (100, 1), (16, 8), (37, 3)] {
        for collective in [Collective::AllReduce, Collective::Reduce] {
            let nodes = NodeMap::uniform(hosts, per_host);
            let schedule = chosen(&nodes, collective, 2);
            let longest =
                schedule.plans.iter().map(|plan| plan.sequences[0].steps.len()).max().unwrap();
            // The first rank of a small host talks to each neighbour itself, which takes one hop.
            let neighbours = if per_host <= 8 { per_host as usize - 1 } else { 0 };
            let bound = 2 * (nodes.ranks().ilog2() as usize).max(neighbours + 2) + 4;
            assert!((1..=bound).contains(&longest), "{collective}, {hosts}x{per_host}: {longest}");
            let reducers = schedule.plans.iter().filter(|plan| {
                plan.sequences[0]
                    .steps
                    .iter()
                    .any(|step| step.action.reduces() && step.action.sends_to().is_some())
            });
            assert_eq!(reducers.count(), 0, "{collective}, {hosts}x{per_host} got a chain");
        }
    }
}

#[test]
fn a_large_allreduce_sends_at_most_twice_the_buffer_out_of_any_host() {
    let mut random = Rng::with_seed(3);
    for ranks in 2..=64 {
        for nodes in &layouts(ranks, &mut random)[1..] {
            let schedule = chosen(nodes, Collective::AllReduce, 1 << 24);
            assert!(most_leaving(&schedule, nodes) <= 2.0, "{:?}", nodes.hosts());
        }
    }
}

/// The blocks that leave the busiest host.
fn most_leaving(schedule: &Schedule, nodes: &NodeMap) -> f64 {
    let mut leaving = vec![0; nodes.hosts().len()];
    for ((from, to), chunks) in schedule.chunks_between_ranks() {
        leaving[nodes.host_of(from)] +=
            chunks * u64::from(nodes.host_of(from) != nodes.host_of(to));
    }
    leaving.into_iter().max().unwrap() as f64 / f64::from(schedule.shape().chunks_per_block)
}

#[test]
fn large_calls_on_gpus_cross_the_network_no_more_often_than_they_must() {
    for (hosts, per_host) in [(2, 1), (2, 2), (2, 8), (3, 8), (4, 8), (6, 4), (16, 8)] {
        let (nodes, others) = (NodeMap::uniform(hosts, per_host), f64::from(hosts - 1));
        let selector =
            Selector::new(nodes.clone(), Memory::Device, false, vec![], Preferences::default());
        for (collective, least) in [
            (Collective::AllReduce, 2.0 * others / f64::from(hosts)),
            (Collective::AllGather, others * f64::from(per_host)),
            (Collective::ReduceScatter, others * f64::from(per_host)),
            (Collective::AllToAll, others * f64::from(per_host * per_host)),
            (Collective::Broadcast, 1.0),
        ] {
            let request =
                Request { collective, count: 1 << 26, element_size: 2, is_float: true, root: 1 };
            let Algorithm::Generated(chosen) = selector.as_ref().unwrap().choose(&request) else {
                panic!("no file and no direct path was offered");
            };
            let leaving = most_leaving(&chosen.schedule(&nodes), &nodes);
            assert!(leaving <= least + 1e-9, "{chosen:?} on {hosts}x{per_host}: {leaving}");
        }
    }
}
