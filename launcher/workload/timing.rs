//! Times batches of calls, as the slowest rank sees them.

use std::time::Instant;

use rcx_runtime::{Communicator, Reduction};

use super::{Workload, failed};
use crate::base::error::Result;

const BATCHES: usize = 7;

/// Seconds for one call.
pub struct Timing {
    pub median: f64,
    pub fastest: f64,
}

/// Times batches of back-to-back calls, each at least `batch_seconds` long.
pub fn measure(world: &Communicator, workload: &Workload, batch_seconds: f64) -> Result<Timing> {
    // Finding the batch's length is also the warm-up. It must be long enough twice in a row, or one
    // preemption would leave it too short to time.
    let mut calls = 1;
    while batch(world, workload, calls)? < batch_seconds
        || batch(world, workload, calls)? < batch_seconds
    {
        calls *= 2;
    }
    let mut times = [0.0; BATCHES];
    for time in &mut times {
        *time = batch(world, workload, calls)? / calls as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(Timing { median: times[BATCHES / 2], fastest: times[0] })
}

/// The seconds that the slowest rank took for this many calls, from a common start.
pub fn batch(world: &Communicator, workload: &Workload, calls: u64) -> Result<f64> {
    across_ranks(world, Reduction::Max, 0.0)?;
    let start = Instant::now();
    workload.run(world, calls)?;
    across_ranks(world, Reduction::Max, start.elapsed().as_secs_f64())
}

pub fn across_ranks(world: &Communicator, reduction: Reduction, value: f64) -> Result<f64> {
    let mut result = [0.0];
    world.all_reduce(&[value], &mut result, reduction).run().map_err(failed)?;
    Ok(result[0])
}
