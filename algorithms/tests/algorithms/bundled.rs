use std::collections::BTreeSet;
use std::io::Read;

use flate2::read::GzDecoder;
use rcx_algorithms::{
    Algorithm, Collective, Index, Memory, NodeMap, Preferences, Request, Selector, bundled,
};

#[test]
fn the_bundled_files_are_what_the_generators_write_today() {
    let mut embedded = Vec::new();
    for name in bundled::names() {
        let directory = bundled::directory(name).unwrap();
        for file in directory.files().unwrap() {
            assert_eq!(file.warnings(), [""; 0]);
            assert!(file.shape().in_place && file.shape().out_of_place, "{file}");
            let mut text = String::new();
            match file.name().ends_with(".gz") {
                true => GzDecoder::new(file.contents()).read_to_string(&mut text).unwrap(),
                false => file.contents().read_to_string(&mut text).unwrap(),
            };
            embedded.push((name, file.name().to_owned(), text));
        }
        embedded.push((name, Index::FILE_NAME.to_owned(), directory.index().to_string()));
    }
    let mut generated = bundled::generate();
    generated.sort();
    embedded.sort();
    assert!(embedded == generated, "run: cargo run -p rcx-algorithms --example write_bundled");
}

#[test]
fn the_mi250_schedules_use_only_the_links_that_the_directory_requires() {
    let required: BTreeSet<_> = bundled::required_links("gpu-mi250-16").into_iter().collect();
    assert_eq!(required.len(), 28);
    for file in bundled::directory("gpu-mi250-16").unwrap().files().unwrap() {
        let links = file.schedule().chunks_between_ranks().into_keys();
        let used: BTreeSet<_> = links.map(|(from, to)| (from.min(to), from.max(to))).collect();
        assert_eq!(used, required, "{file}");
    }
}

fn choose(
    name: &str,
    nodes: NodeMap,
    memory: Memory,
    collective: Collective,
    count: usize,
) -> Algorithm {
    let (direct, directories) = (nodes.hosts().len() == 1, vec![bundled::directory(name).unwrap()]);
    let selector = Selector::new(nodes, memory, direct, directories, Preferences::default());
    selector.unwrap().choose(&Request {
        collective,
        count,
        element_size: 4,
        is_float: true,
        root: 0,
    })
}

#[test]
fn gradients_on_four_hosts_of_four_get_the_bundled_file() {
    for count in [9, 16, 25, 64, 129, 256].map(|it| it * 1024) {
        let nodes = NodeMap::uniform(4, 4);
        let algorithm = choose("cpu-4x4", nodes, Memory::Host, Collective::AllReduce, count);
        assert_eq!(algorithm.to_string(), "MSCCL file bundled/cpu-4x4/allreduce-hierarchical.xml");
    }
}

#[test]
fn fully_connected_gpus_keep_the_direct_paths_and_sparse_ones_get_rings_when_large() {
    let on = |name, ranks, collective, count| {
        choose(name, NodeMap::uniform(1, ranks), Memory::Device, collective, count)
            .choice()
            .to_string()
    };
    assert_eq!(on("gpu-full-8", 8, Collective::AllReduce, 256), "one-shot");
    assert_eq!(on("gpu-full-8", 8, Collective::AllReduce, 1 << 24), "two-shot");
    assert_eq!(on("gpu-pcie-8", 8, Collective::AllReduce, 256), "one-shot");
    assert_eq!(on("gpu-pcie-8", 8, Collective::AllReduce, 1 << 24), "allreduce-ring.xml");
    assert_eq!(on("gpu-mi250-16", 16, Collective::AllToAll, 1 << 20), "alltoall-pivot.xml.gz");
}
