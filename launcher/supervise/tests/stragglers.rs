//! Seeded simulations of training jobs, from the counts on each rank's page to the warning.

use fastrand::Rng;
use rcx_runtime::recorder::Pace;

use super::*;
use crate::agent::PaceMeter;
use crate::protocol::pace::PaceReport;

const TICK: f64 = 0.25;

/// A job of `stages` pipeline stages. Within a stage, groups of `tensor` ranks synchronise twice in
/// a step, and then the ranks that have the same place in their groups do.
#[derive(Clone, Copy, Debug)]
struct Training {
    ranks: u32,
    tensor: u32,
    stages: u32,
    /// In seconds.
    step: f64,
    /// Each piece of work varies by up to this fraction.
    noise: f64,
}

/// The end of a call: when, in which communicator, and how long it took.
type Ended = (f64, u64, f64);

impl Training {
    fn random(random: &mut Rng) -> Self {
        let (tensor, stages) = (1 << random.u32(..3), [1, 1, 2, 4][random.usize(..4)]);
        let ranks = tensor * stages * (2 << random.u32(..2));
        Self { ranks, tensor, stages, step: 0.03 * 80_f64.powf(random.f64()), noise: 0.02 }
    }

    /// Returns each rank's calls. `extra` gives the seconds that a rank adds to a step's work, from
    /// the step's number and the time.
    fn calls(
        &self,
        seconds: f64,
        random: &mut Rng,
        extra: impl Fn(u32, u32, f64) -> f64,
    ) -> Vec<Vec<Ended>> {
        let (size, per_stage) = (self.ranks as usize, self.ranks / self.stages);
        let (mut clocks, mut calls) = (vec![0.0; size], vec![Vec::new(); size]);
        let mut meet = |clocks: &mut [f64], group_of: &dyn Fn(u32) -> u32| {
            let mut ends = std::collections::BTreeMap::<u32, f64>::new();
            for (rank, &clock) in (0..).zip(&*clocks) {
                let end = ends.entry(group_of(rank)).or_default();
                *end = end.max(clock + self.step / 50.0);
            }
            for (rank, clock) in (0..).zip(clocks) {
                let (group, end) = (group_of(rank), ends[&group_of(rank)]);
                calls[rank as usize].push((end, group.into(), end - *clock));
                *clock = end;
            }
        };
        for step in 0.. {
            if clocks[0] > seconds {
                break;
            }
            for _ in 0..2 {
                for (rank, clock) in (0..).zip(&mut clocks) {
                    let noise = self.noise * (2.0 * random.f64() - 1.0);
                    *clock += (self.step * (1.0 + noise) + extra(rank, step, *clock)) / 2.0;
                }
                meet(&mut clocks, &|rank| rank / self.tensor);
            }
            meet(&mut clocks, &|rank| 1000 + rank / per_stage * self.tensor + rank % self.tensor);
            if self.stages > 1 {
                meet(&mut clocks, &|rank| 2000 + rank % per_stage);
            }
        }
        calls
    }

    /// Plays the calls to the agents' meters and the supervisor. Returns when it first warned.
    fn play(&self, calls: &[Vec<Ended>], seconds: f64) -> (Simulation, Option<f64>) {
        let mut sim = Simulation::with(Policy::default(), self.ranks, self.ranks.min(8));
        let mut meters: Vec<PaceMeter> = calls.iter().map(|_| PaceMeter::default()).collect();
        let mut pages: Vec<Vec<Pace>> = vec![Vec::new(); calls.len()];
        let mut unplayed: Vec<&[Ended]> = calls.iter().map(Vec::as_slice).collect();
        let mut warned = None;
        for tick in 1..=(seconds / TICK) as u32 {
            sim.pass(TICK);
            let now = sim.now;
            for (rank, page) in pages.iter_mut().enumerate() {
                let count = unplayed[rank].partition_point(|it| it.0 <= now.as_secs_f64());
                for &(_, communicator, waited) in unplayed[rank].split_off(..count).unwrap() {
                    self.record(page, rank as u32, communicator, waited);
                }
                meters[rank].add(now, page);
                if let Some(sample) =
                    (tick % 4 == 0).then(|| meters[rank].take(now, Duration::ZERO)).flatten()
                {
                    let samples = PaceReport::Samples(vec![(rank as u32, sample)]);
                    sim.emit(rank as u32, RunReport::Pace(samples));
                }
            }
            for action in
                sim.actions.extract_if(.., |it| matches!(it, Action::Send(..))).collect::<Vec<_>>()
            {
                if let Action::Send(_, RunRequest::Inspect(rank)) = action {
                    let symptoms = vec!["its GPU is throttled by heat".into()];
                    sim.emit(rank, RunReport::Pace(PaceReport::Symptoms(rank, symptoms)));
                }
            }
            warned = warned.or((!sim.warnings().is_empty()).then_some(now.as_secs_f64()));
        }
        (sim, warned)
    }

    fn record(&self, page: &mut Vec<Pace>, rank: u32, communicator: u64, waited: f64) {
        let (stage, is_pipeline) = (rank / (self.ranks / self.stages), communicator >= 2000);
        let index =
            page.iter().position(|it| it.communicator == communicator).unwrap_or_else(|| {
                page.push(Pace {
                    communicator,
                    rank: if is_pipeline { stage } else { rank },
                    ..Pace::default()
                });
                page.len() - 1
            });
        let pace = &mut page[index];
        (pace.calls, pace.progress) = (pace.calls + 1, pace.progress + 1);
        pace.waited += Duration::from_secs_f64(waited);
        if is_pipeline && stage > 0 {
            (pace.one_way_groups, pace.one_way_peer) = (pace.one_way_groups + 1, stage - 1);
        }
    }
}

/// `RCX_FAULT_ROUNDS` makes the run longer.
fn seeds() -> impl Iterator<Item = (u64, Rng)> {
    let rounds = std::env::var("RCX_FAULT_ROUNDS").map_or(40, |it| it.parse().unwrap());
    (0..rounds).map(|seed| (seed, Rng::with_seed(seed)))
}

fn stragglers(sim: &Simulation) -> Vec<u32> {
    sim.supervisor.job().stragglers.keys().copied().collect()
}

#[test]
fn a_rank_that_turns_a_tenth_slower_is_found_within_30_seconds_in_any_layout() {
    for (seed, mut random) in seeds() {
        let job = Training::random(&mut random);
        let (victim, onset) = (random.u32(..job.ranks), 30.0 * random.f64());
        let extra =
            |rank, _, now| if rank == victim && now > onset { job.step / 10.0 } else { 0.0 };
        let (sim, warned) = job.play(&job.calls(75.0, &mut random, extra), 75.0);
        let case =
            format!("seed {seed}, {job:?}, from {onset}: {:?}", sim.supervisor.job().stragglers);
        assert_eq!(stragglers(&sim), [victim], "{case}");
        assert!(warned.unwrap() < onset + 30.0, "warned at {warned:?}; {case}");
        let straggler = &sim.supervisor.job().stragglers[&victim];
        assert!((straggler.since.as_secs_f64() - onset).abs() < 3.0 + 2.0 * job.step, "{case}");
        let lost = (75.0 - onset) / 12.0;
        assert!((0.65..1.35).contains(&(straggler.cost / lost)), "lost {lost}; {case}");
    }
}

#[test]
fn checkpoints_evaluation_uneven_work_and_uneven_stages_raise_no_alarm() {
    for (seed, mut random) in seeds() {
        let job = Training { noise: 0.6 * random.f64().powi(2), ..Training::random(&mut random) };
        let stage_work: Vec<f64> = (0..job.stages).map(|_| job.step * random.f64()).collect();
        let (every, pause) =
            (random.u32(5..50).max((1.5 / job.step) as u32), 30.0 * random.f64().powi(2));
        let extra = |rank: u32, step: u32, _| {
            let checkpoint = if rank == 0 && step % every == every - 1 { pause } else { 0.0 };
            stage_work[(rank / (job.ranks / job.stages)) as usize] + checkpoint
        };
        let (sim, _) = job.play(&job.calls(240.0, &mut random, extra), 240.0);
        assert_eq!(sim.warnings(), [""; 0], "seed {seed}, {job:?}, {pause} s every {every} steps");
    }
}

#[test]
fn a_slow_host_is_one_warning_with_its_cost_and_symptoms() {
    let job = Training { ranks: 16, tensor: 2, stages: 1, step: 0.25, noise: 0.0 };
    let extra = |rank, _, now| if rank >= 8 && now > 20.0 { 0.06 } else { 0.0 };
    let (sim, _) = job.play(&job.calls(60.0, &mut Rng::with_seed(1), extra), 60.0);
    let [warning] = &sim.warnings()[..] else { panic!("{:?}", sim.warnings()) };
    assert!(warning.starts_with("ranks 8-15 on host2 have made every step 2"), "{warning}");
    assert!(warning.contains("% longer since 20s into the job\n"), "{warning}");
    assert!(warning.contains("\n  rank 8 on host2: its GPU is throttled by heat"), "{warning}");
}

#[test]
fn a_rank_that_is_late_once_in_a_long_step_of_many_calls_is_found() {
    let job = Training { ranks: 8, tensor: 1, stages: 1, step: 0.05, noise: 0.02 };
    let extra = |rank, step, _| if rank == 5 && step % 20 == 0 { 0.2 } else { 0.0 };
    let (sim, _) = job.play(&job.calls(30.0, &mut Rng::with_seed(1), extra), 30.0);
    assert_eq!(stragglers(&sim), [5]);
}

#[test]
fn a_straggler_costs_nothing_more_once_it_has_recovered() {
    let job = Training { ranks: 4, tensor: 1, stages: 1, step: 0.1, noise: 0.0 };
    let extra = |rank, _, now| if rank == 2 && now < 40.0 { 0.1 } else { 0.0 };
    let (sim, _) = job.play(&job.calls(120.0, &mut Rng::with_seed(1), extra), 120.0);
    let straggler = &sim.supervisor.job().stragglers[&2];
    assert!(!straggler.is_slow_now && (17.0..23.0).contains(&straggler.cost), "{straggler:?}");
}
