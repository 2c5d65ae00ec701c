//! The fault run for programs on other libraries: PyTorch's Gloo, Open MPI and MPICH. Each hang and
//! each rank that fails but exits last must be named, and healthy jobs must raise no alarm.
//!
//! `RCX_HANG_ROUNDS=500 RCX_HEALTHY_ROUNDS=100` is the full run, and `RCX_FAULT_SEED` picks other
//! faults, victims and steps.

use std::env;

use super::hosts::run_on;
use super::*;
use crate::mpi::Mpi;
use crate::support::{Cluster, REPOSITORY, Run};

const RANKS: u32 = 3;
const WARNING: &str = "so it may hang";

struct Library {
    name: &'static str,
    command: Vec<String>,
    flags: &'static str,
    /// The call in which the other ranks wait.
    call: &'static str,
    hangs: &'static [&'static str],
    /// Each with the job's exit code and the culprit's last words.
    failures: &'static [(&'static str, i32, &'static str)],
}

fn setting(name: &str, usual: usize) -> usize {
    env::var(name).map_or(usual, |it| it.parse().unwrap())
}

fn libraries(cluster: &Cluster) -> [Library; 3] {
    let script = cluster.share(&Path::new(REPOSITORY).join("tests/programs/gloo_trouble.py"));
    let mpi = |name, mpi: Mpi, flags| Library {
        name,
        command: vec![mpi.compile("mpi_trouble", &cluster.shared()).display().to_string()],
        flags,
        call: "MPI_Allreduce",
        hangs: &["sleep", "poll", "spin", "epoll", "stop"],
        failures: &[("fail", 7, "bad batch"), ("crash", 137, "SIGKILL")],
    };
    const RAISED: &str = "ValueError: bad batch";
    let gloo = Library {
        name: "Gloo",
        command: vec!["/usr/bin/python3".into(), script],
        flags: "",
        call: "all_reduce",
        hangs: &["sleep", "poll", "lock", "loader", "stop"],
        failures: &[("fail", 1, RAISED), ("fail_and_linger", 1, RAISED)],
    };
    // MPICH's UCX transport can hang in MPI_Finalize over TCP, under its own launcher too.
    let without_ucx = "-x MPIR_CVAR_CH4_NETMOD=ofi -x FI_PROVIDER=tcp";
    [gloo, mpi("Open MPI", Mpi::OpenMpi5, ""), mpi("MPICH", Mpi::Mpich5, without_ucx)]
}

impl Library {
    /// The warning is due after a second of silence.
    fn start(
        &self,
        cluster: &Cluster,
        mode: &str,
        random: &mut fastrand::Rng,
    ) -> (Running, String) {
        // Before the first allreduce, the others may still be in init.
        let (victim, step) = (random.u32(..RANKS), random.u32(1..10));
        println!("{}: {mode} at rank {victim}, step {step}", self.name);
        let flags =
            format!("--hosts host1:2,host2:1 --stall-timeout 10s --grace 1s {}", self.flags);
        let mut job = run_on(cluster, &flags);
        job.args(&self.command).args([mode, &victim.to_string(), &step.to_string()]);
        (job.start(), format!("rank {victim} on host{}", 1 + victim / 2))
    }

    fn hang(&self, cluster: &Cluster, random: &mut fastrand::Rng) {
        let mode = random.choice(self.hangs).unwrap();
        let (job, victim) = self.start(cluster, mode, random);
        job.wait_for(WARNING, 1);
        // On a busy host one reading may be late, which ends the guess until the next ones.
        wait_until("rcx status marks the victim", || {
            let status = cluster.rcx().arg("status").finish().success().stdout;
            let marked = status.lines().filter(|it| it.ends_with("<- slowest"));
            let marked: Vec<_> = marked.map(|it| format!("rank {} on", &it[..1])).collect();
            marked.len() == 1 && victim.starts_with(&marked[0])
        });
        job.signal(Signal::SIGTERM);
        // Only the signal has ended it.
        let job = job.finish().exits(143);
        let start = format!("rcx: warning: {victim} is ");
        let headline = job.stderr.lines().find(|line| line.starts_with(&start));
        let (odd, others) = headline.and_then(|it| it.split_once("; ")).expect(&job.stderr);
        let function = if *mode == "loader" { "Batches.__getitem__" } else { mode };
        let is_right = odd.contains("_trouble.")
            && odd.ends_with(function)
            && others.starts_with("the other 2 wait at ")
            && others.ends_with(self.call);
        assert!(is_right && job.stderr.matches(WARNING).count() == 1, "{}", job.stderr);
    }

    fn fail(&self, cluster: &Cluster, random: &mut fastrand::Rng) {
        let &(mode, code, words) = random.choice(self.failures).unwrap();
        let (job, victim) = self.start(cluster, mode, random);
        let job = job.finish().exits(code);
        let summary = job.stderr.split_once(&format!("rcx: {victim} (pid "));
        assert!(summary.is_some_and(|it| it.1.contains(words)), "{}", job.stderr);
    }
}

#[test]
fn every_hang_and_late_exit_on_gloo_and_mpi_gets_the_right_culprit() {
    let mut random = fastrand::Rng::with_seed(setting("RCX_FAULT_SEED", 1) as u64);
    let cluster = Cluster::up(2);
    let libraries = libraries(&cluster);
    for (round, library) in (0..setting("RCX_HANG_ROUNDS", 6)).zip(libraries.iter().cycle()) {
        let strike = if round % 2 == 0 { Library::hang } else { Library::fail };
        strike(library, &cluster, &mut random);
    }
    cluster.wait_until_idle();
}

#[test]
fn healthy_jobs_on_gloo_and_mpi_raise_no_alarm() {
    let seed = setting("RCX_FAULT_SEED", 1);
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let cluster = Cluster::up(2);
    let libraries = libraries(&cluster);
    for (round, library) in (0..setting("RCX_HEALTHY_ROUNDS", 3)).zip(libraries.iter().cycle()) {
        // Nine rounds give each library each kind of work.
        let mode = ["checkpoint", "evaluate", "uneven"][(seed + round + round / 3) % 3];
        let job = library.start(&cluster, mode, &mut random).0.finish().success();
        assert!(!job.stderr.contains(WARNING), "{}", job.stderr);
    }
}
