//! The ranks' side of `rcx tune`: times each candidate algorithm. Candidates take turns, so that a
//! disturbance affects them all alike.
//!
//! Every time is the slowest rank's and is known to all, so all ranks take the same decisions.

use std::collections::HashSet;
use std::io::{self, Write};

use rcx_runtime::{Algorithm, Collective, Communicator, DataType, Reduction};

use super::{Event, Measurement, Time};
use crate::base::error::Result;
use crate::workload::timing::batch;
use crate::workload::{BufferLocation, Case, Workload, failed};

const ROUNDS: usize = 15;
/// From this round on, a candidate retires if its best batch takes `RETIRE_FACTOR` times the
/// leader's median.
const RETIRE_ROUND: usize = 5;
const RETIRE_FACTOR: f64 = 1.25;
/// A median this far above the same candidate's best batch means that something interfered.
const NOISY_FACTOR: f64 = 1.5;
const FILE_PART_BYTES: usize = 4096;

pub struct TuneConfig {
    pub collectives: Vec<Collective>,
    /// Ascending.
    pub sizes: Vec<u64>,
    pub batch_seconds: f64,
}

struct Candidate {
    algorithm: Algorithm,
    calls_per_batch: u64,
    /// For one call, ascending.
    seconds: Vec<f64>,
}

impl Candidate {
    fn median(&self) -> f64 {
        self.seconds[self.seconds.len() / 2]
    }

    /// The fastest batch, since other work on a host only ever adds time.
    fn time(&self) -> Time {
        Time { choice: self.algorithm.choice(), seconds: self.seconds[0] }
    }
}

impl TuneConfig {
    pub fn run(&self, world: &Communicator, location: &BufferLocation) -> Result<()> {
        let calls: Vec<(Case, usize)> = self.calls(world.size());
        let footprint =
            |&(case, count): &(Case, usize)| Workload::footprint(case, count, world.size());
        location.ensure_room(calls.iter().map(footprint).max().unwrap_or(0))?;
        emit(world, &Event::Begin(calls.len() as u64))?;
        let mut files_sent: HashSet<String> = HashSet::new();
        for (case, count) in calls {
            let mut workload: Workload<'_> = Workload::new(world, location, case, count)?;
            let timed: Vec<Candidate> = self.time_candidates(world, location, &mut workload)?;
            for candidate in &timed {
                let Algorithm::File(file) = &candidate.algorithm else { continue };
                if files_sent.insert(file.name().to_owned()) {
                    for part in file.contents().chunks(FILE_PART_BYTES) {
                        emit(
                            world,
                            &Event::FilePart { name: file.name().into(), bytes: part.into() },
                        )?;
                    }
                }
            }
            let measurement = Measurement {
                collective: case.collective,
                bytes: workload.request().bytes(world.size()),
                times: timed.iter().map(Candidate::time).collect(),
                is_noisy: timed.iter().any(|it| it.median() > it.seconds[0] * NOISY_FACTOR),
            };
            emit(world, &Event::Measured(measurement))?;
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

    fn time_candidates(
        &self,
        world: &Communicator,
        location: &BufferLocation,
        workload: &mut Workload<'_>,
    ) -> Result<Vec<Candidate>> {
        let force =
            |it: Option<&Algorithm>| world.force(location.memory(), it.cloned()).map_err(failed);
        let mut timed: Vec<Candidate> = Vec::new();
        for algorithm in candidates(world, location, workload)? {
            force(Some(&algorithm))?;
            timed.push(self.warm_up(world, workload, algorithm)?);
        }
        let mut cutoff: f64 = f64::INFINITY;
        for round in 1..=ROUNDS {
            let is_in =
                |it: &Candidate| it.seconds.first().is_none_or(|&fastest| fastest <= cutoff);
            let mut remaining: Vec<&mut Candidate> =
                timed.iter_mut().filter(|it| is_in(it)).collect();
            if round > 1 && remaining.len() < 2 {
                break;
            }
            // In a fixed order, a periodic disturbance would keep hitting the same one.
            let first: usize = round % remaining.len();
            remaining.rotate_left(first);
            for candidate in remaining {
                force(Some(&candidate.algorithm))?;
                let calls: u64 = candidate.calls_per_batch;
                candidate.seconds.push(batch(world, workload, calls)? / calls as f64);
                candidate.seconds.sort_by(f64::total_cmp);
            }
            if round >= RETIRE_ROUND {
                cutoff = timed.iter().map(Candidate::median).fold(f64::INFINITY, f64::min)
                    * RETIRE_FACTOR;
            }
        }
        force(None).map(|()| timed)
    }

    /// Checks the result, which also opens the connections, and finds how many calls fill a batch.
    fn warm_up(
        &self,
        world: &Communicator,
        workload: &mut Workload<'_>,
        algorithm: Algorithm,
    ) -> Result<Candidate> {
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
        // Measure twice, or one preemption would leave the batch too short to time.
        while is_short(calls_per_batch)? || is_short(calls_per_batch)? {
            calls_per_batch *= 2;
        }
        Ok(Candidate { algorithm, calls_per_batch, seconds: Vec::new() })
    }
}

/// The selected one first. A file counts once, though several directories may have it or its name.
fn candidates(
    world: &Communicator,
    location: &BufferLocation,
    workload: &Workload<'_>,
) -> Result<Vec<Algorithm>> {
    let (memory, request) = (location.memory(), workload.request());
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

fn emit(world: &Communicator, event: &Event) -> Result<()> {
    if world.rank() != 0 {
        return Ok(());
    }
    let line: String = serde_json::to_string(event).map_err(failed)?;
    writeln!(io::stdout(), "{line}").map_err(failed)
}
