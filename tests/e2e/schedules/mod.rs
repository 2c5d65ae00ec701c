//! Files really run on the CPU executor, against a plain reference.

mod mutation;
mod ranks;

use std::collections::BTreeMap;
use std::fs;

use rcx_algorithms::{AlgoSet, FileAlgorithm, bundled};

use crate::support::{Run, corpus, program, rcx, scratch};
use ranks::Ranks;

/// Runs each file with one element to a chunk, and with a few kilobytes.
fn run_all(files: Vec<FileAlgorithm>) {
    let mut by_ranks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in files {
        by_ranks.entry(file.header().ranks).or_default().push(file);
    }
    let mut random = fastrand::Rng::with_seed(1);
    for (size, files) in by_ranks {
        let ranks = Ranks::new(size);
        for file in files {
            let chunks = file.shape().chunks_per_block as usize;
            for per_chunk in [1, 2 + 512 / chunks] {
                ranks.check(&file, chunks * per_chunk, &mut random);
            }
        }
    }
}

#[test]
#[ignore = "not run: it needs the corpus, with which scripts/test runs it"]
fn every_correct_corpus_file_computes_its_collective() {
    let corpus = corpus();
    let names = AlgoSet::algorithm_names(&corpus.join("msccl")).unwrap();
    let load = |name: &String| FileAlgorithm::load(&corpus.join("msccl").join(name)).ok();
    let correct: Vec<_> = names.iter().filter_map(load).collect();
    assert_eq!(correct.len(), 40);
    run_all(correct);
}

#[test]
fn every_bundled_file_computes_its_collective() {
    let directories = bundled::names().into_iter().map(|name| bundled::directory(name).unwrap());
    let files: Vec<_> = directories.flat_map(|directory| directory.files().unwrap()).collect();
    assert_eq!(files.len(), 31);
    run_all(files);
}

#[test]
fn a_file_runs_in_many_passes_when_its_chunks_outgrow_a_connection() {
    let ranks = Ranks::new(4);
    for file in bundled::directory("gpu-pcie-4").unwrap().files().unwrap() {
        let chunks = file.shape().chunks_per_block as usize;
        ranks.check(&file, chunks * 50_001, &mut fastrand::Rng::with_seed(2));
    }
}

#[test]
fn sizes_that_a_file_cannot_take_fall_back_even_inside_a_group() {
    let folder = scratch();
    fs::write(folder.path().join("README"), "Not an algorithm.").unwrap();
    let generate = ["algo", "gen", "ring/ll", "-n", "3", "--max-bytes", "96", "-o"];
    rcx().args(generate).arg(folder.path().join("ring.xml")).finish().success();

    let mut job = rcx();
    job.args(["run", "-n", "3", "--algo-dir"]).arg(folder.path()).arg(program("small_sums"));
    let finished = job.env("RCX_DEBUG", "info").finish().success();
    assert_eq!(finished.sorted_lines(), ["right"; 3]);
    finished.says("ring.xml").says("one-shot");
}

#[test]
fn a_wrong_file_stops_the_launch_even_if_the_job_would_not_use_it() {
    let folder = scratch();
    let ring = rcx().args(["algo", "gen", "ring", "-n", "4"]).finish().success().stdout;
    fs::write(folder.path().join("ring.xml"), ring.replace("rrcs", "rcs")).unwrap();

    let mut job = rcx();
    job.args(["run", "-n", "2", "--algo-dir"]).arg(folder.path()).args(["echo", "started"]);
    let finished =
        job.finish().exits(2).says("ring.xml: wrong result").says("lacks rank 0's input");
    assert_eq!(finished.stdout, "");
}
