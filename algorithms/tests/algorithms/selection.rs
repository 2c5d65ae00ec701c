//! Which algorithm a call gets.

use rcx_algorithms::Collective::{AllGather, AllReduce, AllToAll, Broadcast, Reduce};
use rcx_algorithms::{
    AlgoSet, Collective, Generator, Memory, NodeMap, RdmaSpeed, Request, Selector, bundled,
};

use crate::directories::{differently_ordered, directory};
use crate::support::{floats, generated, preferences, swap};

fn on_one_host(ranks: u32, directories: &[AlgoSet], settings: &str) -> Selector {
    let (nodes, (preferences, _)) = (NodeMap::uniform(1, ranks), preferences(settings));
    Selector::new(nodes, Memory::Device, true, directories.to_vec(), preferences).unwrap()
}

fn name(selector: &Selector, collective: Collective, count: usize) -> String {
    selector.choose(&floats(collective, count)).choice().to_string()
}

#[test]
fn on_cpus_the_second_shot_starts_earlier_the_more_ranks_there_are() {
    for (collective, ranks, last_count) in [
        (AllReduce, 2, 4096),
        (AllReduce, 4, 512),
        (AllReduce, 16, 128),
        (Reduce, 4, 4096),
        (Reduce, 16, 1536),
    ] {
        let (nodes, (preferences, _)) = (NodeMap::uniform(1, ranks), preferences(""));
        let selector = Selector::new(nodes, Memory::Host, true, vec![], preferences).unwrap();
        let names = [last_count, last_count + 1].map(|count| name(&selector, collective, count));
        assert_eq!(names, ["one-shot", "two-shot"]);
    }
}

#[test]
fn a_file_is_chosen_by_collective_ranks_size_and_divisibility() {
    let ring = generated(Generator::Ring, AllReduce, 3, 0).for_sizes(24..=96).to_string();
    let gather = generated(Generator::Ring, AllGather, 3, 0).for_sizes(24..=24).to_string();
    let files = [directory(&[("ring.xml", &ring), ("gather.xml", &gather)]).unwrap()];
    let selector = on_one_host(3, &files, "");
    let served = |collective| {
        (0..30).filter(|&it| name(&selector, collective, it).ends_with(".xml")).collect::<Vec<_>>()
    };
    assert_eq!(served(AllReduce), [6, 9, 12, 15, 18, 21, 24]);
    assert_eq!(served(AllGather), [2]);
    assert_eq!(served(Broadcast), []);
    assert_eq!(name(&on_one_host(6, &files, ""), AllReduce, 12), "one-shot");
}

#[test]
fn a_file_that_gives_ranks_different_bits_serves_floats_only_by_name() {
    let text = differently_ordered();
    let index = "rcx-index 1\nallreduce 3 device 0 - a.xml measured";
    let plain = directory(&[("a.xml", &text)]).unwrap();
    let indexed = directory(&[("a.xml", &text), ("index.txt", index)]).unwrap();
    let shipped = AlgoSet::from_files("cache", plain.export().unwrap().files).unwrap();
    for files in [[plain], [indexed], [shipped]] {
        let (selector, request) = (on_one_host(3, &files, ""), floats(AllReduce, 8));
        assert_eq!(name(&selector, AllReduce, 8), "one-shot");
        assert!(selector.candidates(&request).iter().all(|it| it.choice().to_string() != "a.xml"));
        let for_integers = selector.choose(&Request { is_float: false, ..request });
        assert_eq!(for_integers.choice().to_string(), "a.xml");
        assert!(selector.can_run(&for_integers, &request));
        assert_eq!(name(&on_one_host(3, &files, "RCX_ALGO=a.xml"), AllReduce, 8), "a.xml");
    }
}

#[test]
fn earlier_directories_win_then_the_index_then_names() {
    let index = "rcx-index 1\n\
                 allreduce 2 host 0 - tree model\n\
                 allreduce 2 device 0 4 ring/simple measured\n\
                 allreduce 2 device 8 8 c.xml measured";
    let (small, any) = (swap("maxBytes='12'"), swap("maxBytes='0'"));
    let larger = swap("maxBytes='16'");
    let user = [("c.xml", &*any), ("b.xml", &larger), ("a.xml", &small), ("index.txt", index)];
    let directories = [directory(&user).unwrap(), directory(&[("0.xml", &any)]).unwrap()];
    let selector = on_one_host(2, &directories, "");
    let chosen = [1, 2, 3, 4, 5].map(|count| name(&selector, AllReduce, count));
    assert_eq!(chosen, ["ring/simple", "c.xml", "a.xml", "b.xml", "0.xml"]);
}

#[test]
fn a_file_that_was_tuned_for_host_memory_does_not_claim_device_calls() {
    let index = "rcx-index 1\nallreduce 2 host 8 64 a.xml measured";
    let tuned = [directory(&[("a.xml", &swap("")), ("index.txt", index)]).unwrap()];
    assert_eq!(name(&on_one_host(2, &tuned, ""), AllReduce, 4), "one-shot");
}

#[test]
fn rccls_switches_decide_whether_files_are_used() {
    let files = [directory(&[("a.xml", &swap("nchannels='4'"))]).unwrap()];
    for (settings, expected) in [
        ("", "a.xml"),
        ("RCCL_MSCCL_ENABLE=0", "one-shot"),
        ("NCCL_MSCCL_ENABLE=0", "one-shot"),
        ("RCCL_MSCCL_ENABLE=0 RCCL_MSCCL_FORCE_ENABLE=1", "one-shot"),
        ("NCCL_MAX_NCHANNELS=4", "a.xml"),
        ("NCCL_MAX_NCHANNELS=3", "one-shot"),
        ("RCCL_MSCCL_ENABLE_SINGLE_PROCESS=0", "a.xml"),
        ("NCCL_ALGO=MSCCL,Ring", "a.xml"),
        ("NCCL_ALGO=Ring", "ring/ll"),
        ("NCCL_PROTO=LL", "one-shot"),
    ] {
        assert_eq!(name(&on_one_host(2, &files, settings), AllReduce, 4), expected, "{settings}");
    }
    for (value, enabled) in [("", true), ("1", true), ("0", false)] {
        let (mut shared, _) = preferences(&format!("RCCL_MSCCL_ENABLE_SINGLE_PROCESS={value}"));
        shared.note_shared_process();
        assert_eq!(shared.files_enabled(), enabled);
    }
    let forced = on_one_host(4, &[], "RCCL_MSCCL_FORCE_ENABLE=1");
    assert_eq!(name(&forced, AllReduce, 4), "allreduce-pairwise.xml");
}

#[test]
fn the_pivot_switch_turns_the_pivot_on_and_off() {
    let choose = |directory: &str, ranks, value: &str| {
        let settings = format!("RCCL_ALL_TO_ALL_PIVOT_ENABLE={value}");
        let selector = on_one_host(ranks, &[bundled::directory(directory).unwrap()], &settings);
        name(&selector, AllToAll, 1 << 20)
    };
    assert_eq!(choose("gpu-mi250-16", 16, ""), "alltoall-pivot.xml.gz");
    assert_eq!(choose("gpu-mi250-16", 16, "0"), "one-shot");
    assert_eq!(choose("gpu-pcie-8", 8, ""), "one-shot");
    assert_eq!(choose("gpu-pcie-8", 8, "1"), "pivot/simple");
    assert_eq!(choose("gpu-full-8", 8, "1"), "one-shot");
}

#[test]
fn nccls_lists_narrow_the_choice_for_each_collective() {
    for (settings, allreduce, allgather) in [
        ("", "one-shot", "one-shot"),
        ("NCCL_ALGO=Tree", "tree/ll", "one-shot"),
        ("NCCL_ALGO=ring NCCL_PROTO=Simple", "ring/simple", "ring/simple"),
        ("NCCL_ALGO=ring NCCL_PROTO=^LL", "ring/simple", "ring/simple"),
        ("NCCL_ALGO=ring;allreduce:tree", "tree/ll", "ring/ll"),
        ("NCCL_ALGO=AllGather:PAT", "one-shot", "halving-doubling/ll"),
        ("NCCL_ALGO=^Ring,NVLS", "one-shot", "one-shot"),
        ("NCCL_PROTO=Simple", "two-shot", "one-shot"),
        ("NCCL_ALGO=Ring RCX_ALGO=two-shot", "two-shot", "ring/ll"),
    ] {
        let selector = on_one_host(4, &[], settings);
        let chosen = [AllReduce, AllGather].map(|collective| name(&selector, collective, 4));
        assert_eq!(chosen, [allreduce, allgather], "{settings}");
        assert_eq!(preferences(settings).1, [""; 0]);
    }
}

#[test]
fn a_setting_that_cannot_be_honoured_warns_and_falls_back() {
    for (settings, warning) in [
        ("NCCL_ALGO=NVLS", "nvls needs switch hardware"),
        ("NCCL_ALGO=CollnetDirect", "collnetdirect needs switch hardware"),
        ("NCCL_ALGO=Star", "\"star\" is unknown"),
        ("NCCL_ALGO=barrier:ring", "not a collective"),
        ("NCCL_PROTO=^LL,LL128,Simple", "leaves nothing"),
        ("RCX_ALGO=star", "use one-shot, two-shot, ring"),
        ("RCCL_MSCCL_ENABLE=no", "not a number"),
    ] {
        let (parsed, warnings) = preferences(settings);
        assert!(warnings.len() == 1 && warnings[0].contains(warning), "{warnings:?}");
        assert_eq!(parsed, preferences("").0);
    }
    let custom = swap("").replace("allreduce", "custom");
    let files = [directory(&[("a.xml", &swap("")), ("custom.xml", &custom)]).unwrap()];
    assert_eq!(on_one_host(2, &files, "RCX_ALGO=a.xml").warnings(), [""; 0]);
    for (ranks, settings, warning) in [
        (2, "RCX_ALGO=b.xml", "no algorithm directory has b.xml"),
        (4, "RCX_ALGO=a.xml", "a.xml is for 2 ranks, not 4"),
        (2, "RCX_ALGO=custom.xml", "no result to prove"),
        (2, "RCX_ALGO=a.xml RCCL_MSCCL_ENABLE=0", "turns a.xml off"),
    ] {
        assert!(on_one_host(ranks, &files, settings).warnings()[0].contains(warning), "{settings}");
    }
}

#[test]
fn every_candidate_can_be_forced_by_its_name() {
    let files = [bundled::directory("gpu-full-4").unwrap()];
    for collective in Collective::ALL {
        let request = floats(collective, 1024);
        let candidates = on_one_host(4, &files, "").candidates(&request);
        assert!(candidates.len() >= 3);
        for candidate in candidates {
            let forced = on_one_host(4, &files, &format!("RCX_ALGO={}", candidate.choice()));
            assert_eq!(forced.choose(&request), candidate);
            assert!(on_one_host(4, &[], "").can_run(&candidate, &request));
            let is_file = candidate.choice().to_string().ends_with(".xml");
            assert_eq!(on_one_host(2, &[], "").can_run(&candidate, &request), !is_file);
        }
    }
}

#[test]
fn an_estimate_grows_with_the_size_and_with_a_network() {
    let estimate = |nodes: NodeMap, files: Option<AlgoSet>, collective, count| {
        let (direct, directories) = (nodes.hosts().len() == 1, files.into_iter().collect());
        let selector = Selector::new(nodes, Memory::Host, direct, directories, preferences("").0);
        selector.unwrap().estimate(&floats(collective, count))
    };
    for collective in Collective::ALL {
        let on =
            |hosts, count| estimate(NodeMap::uniform(hosts, 16 / hosts), None, collective, count);
        assert!(0.0 < on(1, 1) && on(1, 1) < on(4, 1), "{collective}");
        assert!(on(1, 1) < on(1, 1 << 20) && on(4, 1) < on(4, 1 << 20), "{collective}");
    }
    let with = |files| estimate(NodeMap::uniform(4, 4), files, AllReduce, 1 << 17);
    let ratio = with(bundled::directory("cpu-4x4")) / with(None);
    assert!((0.8..1.25).contains(&ratio), "a file and its generator differ by {ratio}");
}

#[test]
fn between_hosts_the_model_follows_the_speed_of_the_links() {
    let selector = |gigabits: Option<u32>| {
        let (nodes, directories) =
            (NodeMap::uniform(2, 8), Vec::from_iter(bundled::directory("gpu-2x8")));
        let mut selector =
            Selector::new(nodes, Memory::Device, false, directories, preferences("").0).unwrap();
        if let Some(it) = gigabits {
            selector.use_rdma(RdmaSpeed { of_rank: it * 1000, of_host: it * 8000 });
        }
        selector
    };
    let collective = Collective::AllReduce;
    let request = |count| Request { collective, count, element_size: 1, is_float: true, root: 0 };
    // Each host sends the buffer once, so a slow link sets the time.
    let seconds = selector(Some(1)).estimate(&request(1_000_000_000)) / 1e6;
    assert!((1.0..1.05).contains(&seconds), "{seconds}");
    // The faster one adapter is, the later it pays to use all eight.
    let first_hierarchical = |gigabits| {
        let selector = selector(gigabits);
        (10..30)
            .find(|it| selector.choose(&request(1 << it)).to_string().contains("hierarchical"))
            .unwrap()
    };
    let [tcp, slow, fast] = [None, Some(1), Some(400)].map(first_hierarchical);
    assert!(slow < tcp && tcp < fast, "{tcp} {slow} {fast}");
}
