//! The part of the seeded fault run that a job must survive: resets, pauses and lost hosts, at
//! random moments from the launch on. It has the settings of `faults`.

use std::env;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use super::connections::break_connections;
use super::hosts::run_on;
use super::*;
use crate::support::{Cluster, Run};

const HOSTS: u32 = 3;
/// Fails if a rank of the last attempt still holds its lock, and counts until `go` exists.
const COUNTING: &str = "
    for rank in 0 1 2; do flock -sn lock-$((RCX_ATTEMPT - 1))-$rank true || exit 9; done
    exec 3>lock-$RCX_ATTEMPT-$RANK; flock 3; echo ready of $WORLD_SIZE; n=0
    until [ -e go ]; do echo count $RCX_ATTEMPT $RANK $((n += 1)); sleep 0.05; done
    echo count $RCX_ATTEMPT $RANK $((n + 1)) last; echo $RCX_ATTEMPT >>finished";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outage {
    ResetConnection,
    PauseNetwork,
    PauseHead,
    LoseHost,
}

const OUTAGES: [Outage; 4] =
    [Outage::ResetConnection, Outage::PauseNetwork, Outage::PauseHead, Outage::LoseHost];

#[test]
fn every_fault_of_the_network_is_survived_without_overlap_or_lost_output() {
    let setting = |name: &str, usual: u64| env::var(name).map_or(usual, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(setting("RCX_FAULT_SEED", 1));
    let cluster = Cluster::up(HOSTS);
    // The first launch also unpacks rcx.
    let [_, start_up] = [(); 2].map(|()| {
        let begun = Instant::now();
        run_on(&cluster, "--hosts host[1-3]:1 true").finish().success();
        begun.elapsed()
    });
    // It must leave room for an ordinary start after a pause, however slow this machine is.
    let limit = Duration::from_secs(4).max(2 * start_up);
    for (round, outage) in (0..setting("RCX_FAULT_ROUNDS", 4)).zip(OUTAGES.into_iter().cycle()) {
        let (host, moment) = (random.u32(1..=HOSTS), start_up.mul_f64(random.f64()));
        let pause = limit.mul_f64(random.f64() / 4.0);
        println!("round {round}: {outage:?} at host{host}, after {moment:?}, for {pause:?}");
        let flags = format!(
            "--hosts host[1-3]:1 --nnodes 2:3 --restarts 1 --grace 1s --host-timeout {}ms sh -c",
            limit.as_millis()
        );
        let job = run_on(&cluster, &flags).arg(COUNTING).start();
        sleep(moment);
        match outage {
            Outage::ResetConnection => break_connections(&cluster, host),
            Outage::PauseNetwork => {
                cluster.cut(host);
                sleep(pause);
                cluster.mend(host);
            }
            Outage::PauseHead => {
                job.signal(SIGSTOP);
                sleep(pause);
                job.signal(SIGCONT);
            }
            Outage::LoseHost => cluster.cut(host),
        }
        let size = HOSTS as usize - usize::from(outage == Outage::LoseHost);
        job.wait_for(&format!("ready of {size}"), size);
        fs::write(cluster.shared().join("go"), "").unwrap();
        let job = job.finish().success();
        cluster.mend(host);

        let finished = fs::read_to_string(cluster.shared().join("finished")).unwrap();
        let attempt = finished.lines().next().unwrap();
        assert_eq!(finished, format!("{attempt}\n").repeat(size), "{}", job.stderr);
        assert!(attempt == "0" || outage == Outage::LoseHost, "{}", job.stderr);
        (0..size).for_each(|rank| check_counts(&job.stdout, &format!("count {attempt} {rank} ")));
        wait_until("only sshd is left", || {
            cluster.processes().iter().all(|it| it.contains("sshd"))
        });
        cluster.sh(0, "rm go finished lock-*");
    }
}

/// A rank's lines must count from 1 to its last, each once.
fn check_counts(output: &str, start: &str) {
    let counts: Vec<&str> = output.lines().filter_map(|it| it.strip_prefix(start)).collect();
    let before_last = (1..counts.len()).map(|it| it.to_string());
    assert_eq!(counts, Vec::from_iter(before_last.chain([format!("{} last", counts.len())])));
}
