//! Faults at random moments, start-up included, on hosts in namespaces.
//!
//! One round of each kind runs by default, after one for each kind of death in a running job.
//! `RCX_FAULT_ROUNDS=500` is the full run, and
//! `RCX_FAULT_SEED` picks other moments and victims.

use std::env;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};
use nix::sys::signal::kill;

use super::hosts::run_on;
use super::*;
use crate::support::{Cluster, Run};

const HOSTS: u32 = 2;
const RANKS: u32 = 4;
/// The ranks that note when their TERM comes, and that nothing else ends: one on each host.
const WITNESSES: [u32; 2] = [0, 2];
const TEARDOWN_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    KillRank,
    StopRank,
    KillAgent,
    KillHead,
    CutHost,
}

const FAULTS: [Fault; 5] =
    [Fault::KillRank, Fault::StopRank, Fault::KillAgent, Fault::KillHead, Fault::CutHost];

struct Bed {
    cluster: Cluster,
    /// Each host's network namespace, from host1 on.
    namespaces: Vec<PathBuf>,
    /// From the launch until all ranks are in their loop.
    start_up: Duration,
}

#[test]
fn every_fault_gets_the_right_culprit_and_leaves_nothing_behind() {
    let setting = |name: &str, usual: u64| env::var(name).map_or(usual, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(setting("RCX_FAULT_SEED", 1));
    let bed = Bed::new();
    let mut slowest = Duration::ZERO;
    for fault in [Fault::KillRank, Fault::KillAgent, Fault::KillHead] {
        println!("{fault:?} in a running job");
        slowest = slowest.max(bed.round(fault, RANKS - 1, None));
        bed.check_nothing_is_left();
    }
    for (round, fault) in (0..setting("RCX_FAULT_ROUNDS", 5)).zip(FAULTS.into_iter().cycle()) {
        let (victim, moment) = (random.u32(..RANKS), random.f64() * 1.5);
        println!("round {round}: {fault:?} at rank {victim}, {moment:.2} start-ups in");
        slowest = slowest.max(bed.round(fault, victim, Some(bed.start_up.mul_f64(moment))));
        bed.check_nothing_is_left();
    }
    println!("survivors had their TERM within {slowest:?} of a death");
    bed.cluster.wait_until_idle();
}

impl Bed {
    fn new() -> Self {
        let cluster = Cluster::up(HOSTS);
        let namespace = |host| cluster.sh(host, "readlink /proc/self/ns/net").trim().into();
        let mut bed = Self {
            namespaces: (1..=HOSTS).map(namespace).collect(),
            cluster,
            start_up: Duration::ZERO,
        };
        // The first launch also deploys rcx.
        for _ in 0..2 {
            let begun = Instant::now();
            bed.launch("", "none").finish().success();
            bed.start_up = begun.elapsed();
        }
        bed
    }

    /// Hosts cannot see the program, so each agent has a staged copy to clean up.
    fn launch(&self, flags: &str, mode: &str) -> Running {
        let mut command = run_on(
            &self.cluster,
            &format!("-n {RANKS} --hosts host1,host2 -x PATH=/nowhere {flags}"),
        );
        command
            .current_dir(program("misbehave").parent().unwrap())
            .env("TERM_NOTES", self.cluster.shared())
            .args(["./misbehave", mode, "0"])
            .start()
    }

    /// Strikes at `moment`, or else once all ranks are in their loop. Returns how long after a
    /// death the last TERM came.
    fn round(&self, fault: Fault, victim: u32, moment: Option<Duration>) -> Duration {
        let note = |rank: u32| self.cluster.shared().join(rank.to_string());
        WITNESSES.into_iter().for_each(|rank| _ = fs::remove_file(note(rank)));
        let host = host_of(victim);
        // Both limits must leave room for an ordinary start, however slow this machine is.
        let limit = |least: u64| Duration::from_secs(least).max(3 * self.start_up).as_millis();
        let flags = match fault {
            Fault::StopRank => format!("--stall-timeout {}ms", limit(1)),
            Fault::CutHost => format!("--host-timeout {}ms", limit(2)),
            _ => String::new(),
        };
        let job = self.launch(&flags, "loop");
        moment.map_or_else(|| job.wait_for("ready", RANKS as usize), sleep);
        let culprit = || format!("rank {victim} on host{host} (pid {})", pid_of(&job, victim));
        let (target, code, words) = match fault {
            Fault::KillRank => {
                (pid_of(&job, victim), 137, format!("rcx: {} was killed by SIGKILL", culprit()))
            }
            Fault::StopRank => (pid_of(&job, victim), 124, format!("{} is stopped", culprit())),
            Fault::KillAgent => {
                (self.agent(host), 125, format!(" host{host}: its agent was killed"))
            }
            Fault::KillHead => (job.pid(), 137, String::new()),
            Fault::CutHost => {
                self.cluster.cut(host);
                let job = job.finish().exits(125);
                let names = |verb: &str| job.stderr.contains(&format!("rcx: {verb} host{host}:"));
                assert!(names("lost") || names("cannot reach"), "{}", job.stderr);
                wait_until("the agent has cleaned up by itself", || {
                    self.named("misbehave").is_empty()
                });
                self.cluster.mend(host);
                return Duration::ZERO;
            }
        };
        let was_running = job.stdout().contains("ready");
        let (died, lag) = with_lag(|| {
            let died = SystemTime::now();
            kill(target, if fault == Fault::StopRank { SIGSTOP } else { SIGKILL }).unwrap();
            wait_until("the ranks have gone", || self.named("misbehave").is_empty());
            died
        });
        job.finish().exits(code).says(&words);

        let survives = |&rank: &u32| match fault {
            Fault::KillRank => rank != victim,
            Fault::KillAgent => host_of(rank) != host,
            _ => fault == Fault::KillHead,
        };
        let delay = |rank| {
            let termed = fs::metadata(note(rank)).and_then(|it| it.modified()).ok();
            // During the start, a witness may not be there yet.
            assert!(termed.is_some() || !was_running, "rank {rank} got no TERM");
            termed?.duration_since(died).ok()
        };
        let delay =
            WITNESSES.into_iter().filter(survives).filter_map(delay).max().unwrap_or_default();
        assert!(delay < TEARDOWN_LIMIT + lag, "TERM took {delay:?}, with a lag of {lag:?}");
        delay
    }

    fn processes(&self, host: u32) -> impl Iterator<Item = (Pid, String)> {
        let namespace = &self.namespaces[host as usize - 1];
        let is_there = move |pid: &Pid| {
            fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|it| it == *namespace)
        };
        let named =
            |pid| Some((pid, fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim().into()));
        all_processes().filter(is_there).filter_map(named)
    }

    fn named(&self, name: &str) -> Vec<Pid> {
        (1..=HOSTS)
            .flat_map(|host| self.processes(host))
            .filter(|it| it.1 == name)
            .map(|it| it.0)
            .collect()
    }

    fn agent(&self, host: u32) -> Pid {
        let mut agent = None;
        wait_until("the agent has started", || {
            let reapers: Vec<String> =
                self.named("job-guardian").iter().map(Pid::to_string).collect();
            agent = self
                .processes(host)
                .map(|it| it.0)
                .find(|&pid| stat(pid).is_some_and(|it| reapers.contains(&it[1])));
            agent.is_some()
        });
        agent.unwrap()
    }

    fn check_nothing_is_left(&self) {
        // The cluster's own. A session that was cut off lingers in sshd until TCP tries again.
        let is_labs = |name: &str| name == "sleep" || name.starts_with("sshd");
        for host in 1..=HOSTS {
            wait_until("only sshd is left", || {
                self.processes(host).all(|(_, name)| is_labs(&name))
            });
            let line =
                "find ~ /var/tmp -name 'job-*'; ls -A /dev/shm; sed -n /@rcx/p /proc/net/unix";
            assert_eq!(self.cluster.sh(host, line), "");
        }
    }
}

fn host_of(rank: u32) -> u32 {
    1 + rank * HOSTS / RANKS
}

/// Also returns for how long, meanwhile, the machine was too busy to wake a thread on time.
fn with_lag<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    const NAP: Duration = Duration::from_millis(20);
    let (working, done) = mpsc::channel::<()>();
    let mut since = Instant::now();
    let meter = thread::spawn(move || {
        let mut lag = Duration::ZERO;
        loop {
            let woken = done.recv_timeout(NAP);
            lag += std::mem::replace(&mut since, Instant::now()).elapsed().saturating_sub(NAP);
            if woken == Err(mpsc::RecvTimeoutError::Disconnected) {
                return lag;
            }
        }
    });
    let result = work();
    drop(working);
    (result, meter.join().unwrap())
}
