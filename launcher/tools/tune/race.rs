//! The ranks' side. Candidates take turns, so that a disturbance hits them all alike.
//!
//! Every time is the slowest rank's and is known to all, so all ranks take the same decisions.

use std::collections::HashSet;
use std::io::{self, Write};

use rcx_runtime::{Algorithm, Collective, Communicator, DataType, Reduction};

use super::{Event, Measurement, Time};
use crate::base::error::Result;
use crate::workload::timing::batch;
use crate::workload::{Case, Place, Workload, failed};

const ROUNDS: usize = 15;
/// From this round on, a candidate retires if its best batch takes `RETIRE_FACTOR` times the
/// leader's median.
const RETIRE_ROUND: usize = 5;
const RETIRE_FACTOR: f64 = 1.25;
/// A median this far above the same candidate's best batch means that something interfered.
const NOISY_FACTOR: f64 = 1.5;
const FILE_PART_BYTES: usize = 4096;

pub struct Course {
    pub collectives: Vec<Collective>,
    /// Ascending.
    pub sizes: Vec<u64>,
    pub batch_seconds: f64,
}

struct Runner {
    algorithm: Algorithm,
    calls_per_batch: u64,
    /// For one call, ascending.
    seconds: Vec<f64>,
}

impl Runner {
    fn median(&self) -> f64 {
        self.seconds[self.seconds.len() / 2]
    }

    /// The fastest batch, since other work on a host only ever adds time.
    fn time(&self) -> Time {
        Time { choice: self.algorithm.choice(), seconds: self.seconds[0] }
    }
}

impl Course {
    pub fn run(&self, world: &Communicator, place: &Place) -> Result<()> {
        let calls: Vec<(Case, usize)> = self.calls(world.size());
        let footprint =
            |&(case, count): &(Case, usize)| Workload::footprint(case, count, world.size());
        place.ensure_room(calls.iter().map(footprint).max().unwrap_or(0))?;
        tell(world, &Event::Begin(calls.len() as u64))?;
        let mut files_told: HashSet<String> = HashSet::new();
        for (case, count) in calls {
            let mut workload: Workload<'_> = Workload::new(world, place, case, count)?;
            let runners: Vec<Runner> = self.race(world, place, &mut workload)?;
            for runner in &runners {
                let Algorithm::File(file) = &runner.algorithm else { continue };
                if files_told.insert(file.name().to_owned()) {
                    for part in file.contents().chunks(FILE_PART_BYTES) {
                        tell(
                            world,
                            &Event::FilePart { name: file.name().into(), bytes: part.into() },
                        )?;
                    }
                }
            }
            let measurement = Measurement {
                collective: case.collective,
                bytes: workload.request().bytes(world.size()),
                times: runners.iter().map(Runner::time).collect(),
                is_noisy: runners.iter().any(|it| it.median() > it.seconds[0] * NOISY_FACTOR),
            };
            tell(world, &Event::Measured(measurement))?;
        }
        Ok(())
    }

    fn calls(&self, ranks: u32) -> Vec<(Case, usize)> {
        let calls = self.collectives.iter().flat_map(|&collective| {
            let (data_type, reduction) = (DataType::F32, Reduction::Sum);
            let case: Case = Case { collective, data_type, reduction, root: 0, in_place: false };
            let mut counts: Vec<usize> =
                self.sizes.iter().map(|&it| case.count(it, ranks)).collect();
            counts.dedup();
            counts.into_iter().map(move |count| (case, count))
        });
        calls.collect()
    }

    fn race(
        &self,
        world: &Communicator,
        place: &Place,
        workload: &mut Workload<'_>,
    ) -> Result<Vec<Runner>> {
        let force =
            |it: Option<&Algorithm>| world.force(place.memory(), it.cloned()).map_err(failed);
        let mut runners: Vec<Runner> = Vec::new();
        for algorithm in candidates(world, place, workload)? {
            force(Some(&algorithm))?;
            runners.push(self.warm_up(world, workload, algorithm)?);
        }
        let mut cutoff: f64 = f64::INFINITY;
        for round in 1..=ROUNDS {
            let is_in = |it: &Runner| it.seconds.first().is_none_or(|&fastest| fastest <= cutoff);
            let mut field: Vec<&mut Runner> = runners.iter_mut().filter(|it| is_in(it)).collect();
            if round > 1 && field.len() < 2 {
                break;
            }
            // In a fixed order, a periodic disturbance would keep hitting the same one.
            let first: usize = round % field.len();
            field.rotate_left(first);
            for runner in field {
                force(Some(&runner.algorithm))?;
                let calls: u64 = runner.calls_per_batch;
                runner.seconds.push(batch(world, workload, calls)? / calls as f64);
                runner.seconds.sort_by(f64::total_cmp);
            }
            if round >= RETIRE_ROUND {
                cutoff = runners.iter().map(Runner::median).fold(f64::INFINITY, f64::min)
                    * RETIRE_FACTOR;
            }
        }
        force(None).map(|()| runners)
    }

    /// Checks the result, which also opens the links, and finds how many calls fill a batch.
    fn warm_up(
        &self,
        world: &Communicator,
        workload: &mut Workload<'_>,
        algorithm: Algorithm,
    ) -> Result<Runner> {
        if workload.check(world)? > 0 {
            let request = workload.request();
            return Err(failed(format!(
                "{algorithm} gave a wrong {} of {} bytes: a fault in rcx or in the hardware",
                request.collective,
                request.bytes(world.size())
            )));
        }
        let is_short = |calls: u64| batch(world, workload, calls).map(|it| it < self.batch_seconds);
        let mut calls_per_batch: u64 = 1;
        // Asked twice, or one preemption would leave the batch too short to time.
        while is_short(calls_per_batch)? || is_short(calls_per_batch)? {
            calls_per_batch *= 2;
        }
        Ok(Runner { algorithm, calls_per_batch, seconds: Vec::new() })
    }
}

/// The selected one first. A file counts once, though several directories may have it or its name.
fn candidates(
    world: &Communicator,
    place: &Place,
    workload: &Workload<'_>,
) -> Result<Vec<Algorithm>> {
    let (memory, request) = (place.memory(), workload.request());
    let mut distinct: Vec<Algorithm> = vec![world.algorithm(memory, &request).map_err(failed)?];
    for candidate in world.candidates(memory, &request).map_err(failed)? {
        let is_same = |known: &Algorithm| match (known, &candidate) {
            (Algorithm::File(a), Algorithm::File(b)) if a.digest() == b.digest() => true,
            _ => known.choice() == candidate.choice(),
        };
        if !distinct.iter().any(is_same) {
            distinct.push(candidate);
        }
    }
    Ok(distinct)
}

fn tell(world: &Communicator, event: &Event) -> Result<()> {
    if world.rank() != 0 {
        return Ok(());
    }
    let line: String = serde_json::to_string(event).map_err(failed)?;
    writeln!(io::stdout(), "{line}").map_err(failed)
}
