//! The whole path: 16 ranks on four hosts that have nothing but sshd.

use std::fs;
use std::path::Path;

use crate::support::{Cluster, RCX, REPOSITORY, Run, compile, corpus, program};

#[test]
fn sixteen_ranks_train_on_four_hosts_over_libssh2_with_the_detected_directory() {
    let train = compile("train", &[Path::new(REPOSITORY).join("examples/train/train.c")]);
    let cluster = Cluster::bare(4);
    // Only the head has this directory, and so the program and the host list.
    let folder = cluster.home(0);
    cluster.sh(0, &format!("cp {} ~", train.display()));
    for host in 1..=4 {
        cluster.sh(host, &format!("test ! -e {RCX} && test ! -e {}/train", folder.display()));
    }

    let mut run = cluster.rcx();
    run.current_dir(folder).env("RCX_DEBUG", "info");
    let run =
        run.args(["run", "-n", "16", "--hosts", "hostfile", "./train", "--epochs", "3"]).finish();
    let run = run.success().says("cpu-4x4/allreduce-hierarchical.xml");

    assert!(run.stdout.contains("with 16 CPU ranks"), "{}", run.stdout);
    assert!(run.stdout.contains("weights are identical on all ranks"), "{}", run.stdout);
    let losses = run.stdout.lines().filter_map(|line| line.split_once(": loss "));
    let losses: Vec<f64> = losses.map(|(_, loss)| loss.parse().unwrap()).collect();
    assert!(losses.len() == 3 && losses[2] < losses[0], "{losses:?}");
    for host in 1..=4 {
        let clients = cluster.ssh_clients(host);
        assert!(matches!(&clients[..], [only] if only.starts_with("libssh2")), "{clients:?}");
    }
    cluster.wait_until_idle();
}

#[test]
#[ignore = "not run: it needs the corpus, with which scripts/test runs it"]
fn sixteen_ranks_on_four_hosts_sum_exactly_with_rccls_ring_from_the_corpus() {
    const RING: &str = "rccl-all-reduce-ring-simple.xml.gz";
    let corpus = corpus();
    let sums = program("exact_sums");
    let cluster = Cluster::up(4);
    let algorithms = cluster.home(0).join("rings");
    fs::create_dir(&algorithms).unwrap();
    fs::copy(corpus.join("msccl").join(RING), algorithms.join(RING)).unwrap();

    let mut run = cluster.rcx();
    run.env("RCX_DEBUG", "info").args(["run", "-n", "16", "--hosts", "host[1-4]", "--algo-dir"]);
    let run =
        run.arg(algorithms).args([&cluster.share(&sums), "98304", "196608"]).finish().success();
    assert_eq!(run.stdout.matches(" of 16\n").count(), 16, "{}", run.stdout);
    let chosen: Vec<&str> = run.stderr.lines().filter(|it| it.contains("allreduce")).collect();
    let is_the_ring = |line: &&str| line.contains("rings/rccl-all-reduce-ring-simple");
    assert!(!chosen.is_empty() && chosen.iter().all(is_the_ring), "{}", run.stderr);
}
