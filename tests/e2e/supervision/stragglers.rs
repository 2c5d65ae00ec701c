//! The seeded fault run for slow ranks, and for healthy jobs whose work is uneven.
//!
//! One round runs by default. `RCX_FAULT_ROUNDS` asks for more, and `RCX_FAULT_SEED` picks other
//! victims.

use std::env;

use super::*;
use crate::support::{Run, scratch};

/// Long enough for several verdicts.
const HEALTHY_SECONDS: &str = "16";

fn paced(flags: &str, scenario: &str, victim: u32, seconds: &str) -> Running {
    let mut command = run(&format!("--hosts localhost:4 --bind none {flags}"));
    command.arg(program("paced")).args([scenario, &victim.to_string(), seconds]).start()
}

#[test]
fn every_straggler_is_named_and_no_healthy_job_is() {
    let setting = |name: &str, usual: u64| env::var(name).map_or(usual, |it| it.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(setting("RCX_FAULT_SEED", 1));
    for round in 0..setting("RCX_FAULT_ROUNDS", 1) {
        let victim = random.u32(..4);
        println!("round {round}: rank {victim} is slow");
        let healthy = ["checkpoints", "uneven", "pipeline"]
            .map(|scenario| (scenario, paced("", scenario, random.u32(..1000), HEALTHY_SECONDS)));
        check_straggler(victim);
        for (scenario, job) in healthy {
            assert_eq!(job.finish().success().stderr, "", "{scenario}");
        }
    }
}

fn check_straggler(victim: u32) {
    let (folder, name) = (scratch(), format!("slow-{:x}", fastrand::u64(..)));
    let logs = folder.path().display();
    let flags = format!("--name {name} --log-dir {logs} --metrics {logs}/job.prom");
    let job = paced(&flags, "slow", victim, "200");
    job.wait_for("made every step", 1);
    assert!(
        job.stderr().starts_with(&format!("rcx: warning: rank {victim} on ")),
        "{}",
        job.stderr()
    );

    let status = rcx().args(["status", "--json", &name]).finish().success().stdout;
    let status = &serde_json::from_str::<serde_json::Value>(&status).unwrap()["jobs"][0];
    assert_eq!((&status["stragglers"][0]["rank"], &status["attempt"]), (&victim.into(), &0.into()));
    let share = |rank: u32| status["ranks"][rank as usize]["waiting_share"].as_f64().unwrap();
    assert!((0..4).all(|rank| rank == victim || share(rank) > share(victim) + 0.1), "{status}");
    let gauge = format!("rcx_rank_straggler{{name=\"{name}\",rank=\"{victim}\",");
    let metrics = || fs::read_to_string(folder.path().join("job.prom")).unwrap();
    wait_until("the metrics have it", || {
        metrics().lines().any(|it| it.starts_with(&gauge) && it.ends_with(" 1"))
    });
    super::unattended::check_metrics(&metrics());

    job.signal(Signal::SIGTERM);
    job.finish().says("was a straggler, and cost the job");
    let report = json(&folder.path().join("report.json"));
    let [straggler] = &report["stragglers"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(
        (&straggler["rank"], &straggler["host"]),
        (&victim.into(), &report["ranks"][0]["host"])
    );
    // Its steps take half as long again, so a third of the time is lost.
    let lost = straggler["seconds"].as_f64().unwrap() / report["seconds"].as_f64().unwrap();
    assert!((0.1..0.45).contains(&lost), "{report}");
}
