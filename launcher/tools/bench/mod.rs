//! The ranks' side of `rcx bench`: times one collective at a series of sizes through `workload`,
//! and checks its results.

mod report;
pub mod sizes;

use rcx_runtime::Communicator;

use self::report::{Measured, Report};
use crate::base::error::{Error, Result};
use crate::workload::{BufferLocation, Case, Workload, failed, timing};

pub struct Series {
    pub case: Case,
    /// In rising order.
    pub sizes: Vec<u64>,
    pub batch_seconds: f64,
    pub json: bool,
}

impl Series {
    /// Every rank calls this. Rank 0 prints, and fails if any rank had a wrong result.
    pub fn run(&self, world: &Communicator, location: &BufferLocation) -> Result<()> {
        let ranks = world.size();
        let mut counts: Vec<usize> =
            self.sizes.iter().map(|&it| self.case.count(it, ranks)).collect();
        counts.dedup();
        if let Some(&largest) = counts.last() {
            location.ensure_room(Workload::footprint(self.case, largest, ranks))?;
        }
        let begin =
            || Report::begin(self.case, location.memory(), world, self.json).map_err(unprinted);
        let mut report = (world.rank() == 0).then(begin).transpose()?;
        let mut wrong = 0;
        for count in counts {
            let measured = self.measure(world, location, count)?;
            wrong += measured.wrong;
            report.as_mut().map(|it| it.add(measured)).transpose().map_err(unprinted)?;
        }
        let Some(report) = report else { return Ok(()) };
        report.finish().map_err(unprinted)?;
        match wrong {
            0 => Ok(()),
            _ => Err(failed(format!(
                "{wrong} elements were wrong: a fault in rcx or in the hardware"
            ))),
        }
    }

    fn measure(
        &self,
        world: &Communicator,
        location: &BufferLocation,
        count: usize,
    ) -> Result<Measured> {
        let mut workload = Workload::new(world, location, self.case, count)?;
        let mut wrong = workload.check(world)?;
        let timing = timing::measure(world, &workload, self.batch_seconds)?;
        // Check again, since back-to-back calls can go wrong where a single one does not.
        if !self.case.in_place {
            wrong = wrong.max(workload.wrong_elements(world)?);
        }
        let request = workload.request();
        Ok(Measured {
            bytes: request.bytes(world.size()) as usize,
            count,
            algorithm: world.algorithm(location.memory(), &request).map_err(failed)?.to_string(),
            timing,
            wrong,
        })
    }
}

fn unprinted(error: std::io::Error) -> Error {
    failed(format!("cannot print the results: {error}"))
}
