//! The ranks' side of `rcx tune`: times each candidate algorithm. Candidates take turns, so that a
//! disturbance affects them all alike.
//!
//! Every time is the slowest rank's and is known to all, so all ranks take the same decisions.

use std::collections::HashSet;
use std::io::{self, Write};

use rcx_runtime::{Algorithm, Collective, Communicator, DataType, Reduction};

use super::rounds::{Rounds, SWEEPS};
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

/// The measurement of one call, while it is under way.
struct Trial {
    case: Case,
    count: usize,
    bytes: u64,
    candidates: Vec<Candidate>,
    rounds: Rounds,
}

impl Trial {
    fn sweep(
        &mut self,
        world: &Communicator,
        location: &BufferLocation,
        workload: &Workload<'_>,
    ) -> Result<()> {
        for index in self.rounds.next_turns().unwrap_or_default() {
            let Candidate { algorithm, calls_per_batch: calls } = &self.candidates[index];
            force(world, location, Some(algorithm))?;
            self.rounds.record(index, batch(world, workload, *calls)? / *calls as f64);
        }
        force(world, location, None)
    }

    fn measurement(&self) -> Measurement {
        let time = |(candidate, seconds): (&Candidate, f64)| Time {
            choice: candidate.algorithm.choice(),
            seconds,
        };
        Measurement {
            collective: self.case.collective,
            bytes: self.bytes,
            times: self.candidates.iter().zip(self.rounds.times()).map(time).collect(),
            is_noisy: self.rounds.is_noisy(),
        }
    }
}

impl TuneConfig {
    pub fn run(&self, world: &Communicator, location: &BufferLocation) -> Result<()> {
        let calls: Vec<(Case, usize)> = self.calls(world.size());
        let footprint =
            |&(case, count): &(Case, usize)| Workload::footprint(case, count, world.size());
        location.ensure_room(calls.iter().map(footprint).max().unwrap_or(0))?;
        emit(world, &Event::Begin((calls.len() * SWEEPS) as u64))?;
        let mut trials: Vec<Trial> = Vec::new();
        for (case, count) in calls {
            trials.push(self.begin(world, location, case, count)?);
            emit(world, &Event::Advanced)?;
        }
        while trials.iter().any(|it| it.rounds.next_turns().is_some()) {
            for trial in &mut trials {
                if trial.rounds.next_turns().is_some() {
                    // New buffers, since all calls' together might not fit.
                    let mut workload = Workload::new(world, location, trial.case, trial.count)?;
                    check(world, &mut workload, &trial.candidates[0].algorithm)?;
                    trial.sweep(world, location, &workload)?;
                }
                emit(world, &Event::Advanced)?;
            }
        }
        let mut files_sent: HashSet<&str> = HashSet::new();
        for trial in &trials {
            for candidate in &trial.candidates {
                let Algorithm::File(file) = &candidate.algorithm else { continue };
                if files_sent.insert(file.name()) {
                    for part in file.contents().chunks(FILE_PART_BYTES) {
                        emit(
                            world,
                            &Event::FilePart { name: file.name().into(), bytes: part.into() },
                        )?;
                    }
                }
            }
            emit(world, &Event::Measured(trial.measurement()))?;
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

    /// Finds a call's candidates, and runs its first sweep.
    fn begin(
        &self,
        world: &Communicator,
        location: &BufferLocation,
        case: Case,
        count: usize,
    ) -> Result<Trial> {
        let mut workload: Workload<'_> = Workload::new(world, location, case, count)?;
        let mut timed: Vec<Candidate> = Vec::new();
        for algorithm in candidates(world, location, &workload)? {
            force(world, location, Some(&algorithm))?;
            timed.push(self.warm_up(world, &mut workload, algorithm)?);
        }
        let (bytes, rounds) = (workload.request().bytes(world.size()), Rounds::new(timed.len()));
        let mut trial: Trial = Trial { case, count, bytes, candidates: timed, rounds };
        trial.sweep(world, location, &workload).map(|()| trial)
    }

    /// Checks the result, which also opens the connections, and finds how many calls fill a batch.
    fn warm_up(
        &self,
        world: &Communicator,
        workload: &mut Workload<'_>,
        algorithm: Algorithm,
    ) -> Result<Candidate> {
        check(world, workload, &algorithm)?;
        let is_short = |calls: u64| batch(world, workload, calls).map(|it| it < self.batch_seconds);
        let mut calls_per_batch: u64 = 1;
        // Measure twice, or one preemption would leave the batch too short to time.
        while is_short(calls_per_batch)? || is_short(calls_per_batch)? {
            calls_per_batch *= 2;
        }
        Ok(Candidate { algorithm, calls_per_batch })
    }
}

fn force(
    world: &Communicator,
    location: &BufferLocation,
    algorithm: Option<&Algorithm>,
) -> Result<()> {
    world.force(location.memory(), algorithm.cloned()).map_err(failed)
}

/// Fills the buffers, and fails if the call, which gets `algorithm`, gives a wrong result.
fn check(world: &Communicator, workload: &mut Workload<'_>, algorithm: &Algorithm) -> Result<()> {
    if workload.check(world)? == 0 {
        return Ok(());
    }
    let request = workload.request();
    Err(failed(format!(
        "{algorithm} gave a wrong {} of {} bytes: a fault in rcx or in the hardware",
        request.collective,
        request.bytes(world.size())
    )))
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
