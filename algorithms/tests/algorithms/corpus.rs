//! Public files, against the verdicts of their manifest.

use std::collections::HashMap;
use std::path::Path;
use std::{env, fs};

use rcx_algorithms::{Algorithm, Defect, FileAlgorithm, NodeMap};

use crate::pipelines;

#[test]
#[ignore = "not run: it needs the corpus, with which scripts/test runs it"]
fn every_corpus_file_gets_its_manifests_verdict() {
    let corpus = env::var_os("RCX_CORPUS").expect("RCX_CORPUS must name the corpus");
    let corpus = Path::new(&corpus).join("msccl");
    let manifest = fs::read_to_string(corpus.join("MANIFEST.tsv")).unwrap();
    let mut lines = manifest.lines().map(|line| line.split('\t'));
    let columns = lines.next().unwrap();
    let (mut files, mut warned, mut random) = (0, 0, fastrand::Rng::with_seed(6));
    for line in lines {
        let row: HashMap<_, _> = columns.clone().zip(line).collect();
        files += 1;
        match FileAlgorithm::load(&corpus.join(row["file"])) {
            Ok(file) => {
                let shape = file.shape();
                let placement = match (shape.in_place, shape.out_of_place) {
                    (true, true) => "both",
                    (true, false) => "in",
                    _ => "out",
                };
                assert_eq!(
                    ["ok", file.header().purpose, placement, &shape.depth.to_string()],
                    ["verdict", "collective", "placement", "slots_per_step"].map(|it| row[it]),
                    "{file}"
                );
                warned += file.warnings().len();
                if let Some(collective) =
                    file.header().collective.filter(|_| file.header().ranks <= 16)
                {
                    let (root, nodes) =
                        (file.schedule().root, NodeMap::uniform(1, file.header().ranks));
                    pipelines::check(
                        &Algorithm::File(file),
                        (collective, root),
                        &nodes,
                        &mut random,
                    );
                }
            }
            Err(error) => {
                let verdict = match error.kind {
                    Defect::WrongResult => "wrong".to_owned(),
                    other => other.to_string(),
                };
                assert_eq!(verdict, row["verdict"], "{error}");
                let parts = [row["file"], "rank ", "thread block"];
                assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
            }
        }
    }
    assert_eq!((files, warned), (44, 4));
}
