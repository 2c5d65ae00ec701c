//! The ranks' side of `rcx bench`: checked timings of one collective at a series of sizes.

mod buffer;
mod report;
pub mod sizes;
pub mod timing;
mod values;
mod workload;

use std::fmt::Display;

use rcx_runtime::{Collective, Communicator, DataType, Reduction};

pub use self::buffer::Place;
use self::report::{Measured, Report};
pub use self::workload::Workload;
use crate::error::{Error, Result, code};

pub const REDUCTIONS: [(&str, Reduction); 5] = [
    ("sum", Reduction::Sum),
    ("prod", Reduction::Prod),
    ("max", Reduction::Max),
    ("min", Reduction::Min),
    ("avg", Reduction::Avg),
];

/// A call, but for its size.
#[derive(Clone, Copy)]
pub struct Case {
    pub collective: Collective,
    pub data_type: DataType,
    /// One of [`REDUCTIONS`].
    pub reduction: Reduction,
    pub root: u32,
    pub in_place: bool,
}

impl Case {
    pub fn op_name(&self) -> &'static str {
        let named = REDUCTIONS.iter().find(|(_, reduction)| *reduction == self.reduction);
        named.expect("a case's reduction has a name").0
    }

    /// The elements in a block when the larger buffer has `bytes`: rounded down, but at least one.
    pub fn count(&self, bytes: u64, ranks: u32) -> usize {
        let blocks = self.collective.blocks(ranks) as usize;
        (bytes as usize / self.data_type.size() / blocks).max(1)
    }
}

pub struct Series {
    pub case: Case,
    /// In rising order.
    pub sizes: Vec<u64>,
    pub batch_seconds: f64,
    pub json: bool,
}

impl Series {
    /// Every rank calls this. Rank 0 prints, and fails if any rank had a wrong result.
    pub fn run(&self, world: &Communicator, place: &Place) -> Result<()> {
        let ranks = world.size();
        let mut counts: Vec<usize> =
            self.sizes.iter().map(|&it| self.case.count(it, ranks)).collect();
        counts.dedup();
        if let Some(&largest) = counts.last() {
            place.ensure_room(Workload::footprint(self.case, largest, ranks))?;
        }
        let begin =
            || Report::begin(self.case, place.memory(), ranks, self.json).map_err(unprinted);
        let mut report = (world.rank() == 0).then(begin).transpose()?;
        let mut wrong = 0;
        for count in counts {
            let measured = self.measure(world, place, count)?;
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

    fn measure(&self, world: &Communicator, place: &Place, count: usize) -> Result<Measured> {
        let mut workload = Workload::new(world, place, self.case, count)?;
        let mut wrong = workload.check(world)?;
        let timing = timing::measure(world, &workload, self.batch_seconds)?;
        // Calls that follow each other closely can go wrong where a lone one does not.
        if !self.case.in_place {
            wrong = wrong.max(workload.wrong_elements(world)?);
        }
        let request = workload.request();
        Ok(Measured {
            bytes: request.bytes(world.size()) as usize,
            count,
            algorithm: world.algorithm(place.memory(), &request).map_err(failed)?.to_string(),
            timing,
            wrong,
        })
    }
}

pub fn failed(error: impl Display) -> Error {
    Error::new(code::FAILED, error)
}

fn unprinted(error: std::io::Error) -> Error {
    failed(format!("cannot print the results: {error}"))
}
