//! The ranks' side of `rcx tune`: times each candidate algorithm. Candidates take turns, so that a
//! disturbance affects them all alike.
//!
//! Every time is the slowest rank's and is known to all, so all ranks take the same decisions.

use std::collections::HashSet;
use std::io::{self, Write};

use rcx_runtime::{Algorithm, Collective, Communicator, DataType, Reduction};

use super::rounds::Rounds;
use super::{Event, Measurement, Time};
use crate::base::error::Result;
use crate::workload::timing::batch;
use crate::workload::{BufferLocation, Case, Workload, failed};

const FILE_PART_BYTES: usize = 4096;

pub struct TuneConfig {
    pub collectives: Vec<Collective>,
    pub data_type: DataType,
    /// Ascending.
    pub sizes: Vec<u64>,
    pub batch_seconds: f64,
}

struct Candidate {
    algorithm: Algorithm,
    calls_per_batch: u64,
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
            let (timed, rounds) = self.time_candidates(world, location, &mut workload)?;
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
            let time = |(candidate, seconds): (&Candidate, f64)| Time {
                choice: candidate.algorithm.choice(),
                seconds,
            };
            let measurement = Measurement {
                collective: case.collective,
                bytes: workload.request().bytes(world.size()),
                times: timed.iter().zip(rounds.times()).map(time).collect(),
                is_noisy: rounds.is_noisy(),
            };
            emit(world, &Event::Measured(measurement))?;
        }
        Ok(())
    }

    fn calls(&self, ranks: u32) -> Vec<(Case, usize)> {
        let calls = self.collectives.iter().flat_map(|&collective| {
            let (data_type, reduction) = (self.data_type, Reduction::Sum);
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
    ) -> Result<(Vec<Candidate>, Rounds)> {
        let force =
            |it: Option<&Algorithm>| world.force(location.memory(), it.cloned()).map_err(failed);
        let mut timed: Vec<Candidate> = Vec::new();
        for algorithm in candidates(world, location, workload)? {
            force(Some(&algorithm))?;
            timed.push(self.warm_up(world, workload, algorithm)?);
        }
        let mut rounds: Rounds = Rounds::new(timed.len());
        while let Some(turns) = rounds.next_turns() {
            for index in turns {
                let Candidate { algorithm, calls_per_batch: calls } = &timed[index];
                force(Some(algorithm))?;
                rounds.record(index, batch(world, workload, *calls)? / *calls as f64);
            }
        }
        force(None).map(|()| (timed, rounds))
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
        Ok(Candidate { algorithm, calls_per_batch })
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
