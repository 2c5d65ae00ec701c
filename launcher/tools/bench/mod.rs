//! The ranks' side of `rcx bench`: times one collective at a series of sizes through `workload`,
//! and checks its results. It can do the same through the host's NCCL or RCCL.

mod report;
pub mod sizes;

use rcx_runtime::Communicator;

use self::report::{Measured, Outcome, Report};
use crate::base::error::{Error, Result};
use crate::workload::vendor::{LibraryChoice, VendorComm};
use crate::workload::{BufferLocation, Case, Workload, failed, timing};

pub struct Series {
    pub case: Case,
    /// In rising order.
    pub sizes: Vec<u64>,
    pub batch_seconds: f64,
    pub json: bool,
    pub compare: Option<LibraryChoice>,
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
        let vendor = self.open_vendor(world, location)?;
        let begin = || {
            Report::begin(self.case, location.memory(), world, vendor.as_ref(), self.json)
                .map_err(unprinted)
        };
        let mut report = (world.rank() == 0).then(begin).transpose()?;
        let (mut wrong, mut wrong_by_vendor) = (0, 0);
        for count in counts {
            let measured = self.measure(world, vendor.as_ref(), location, count)?;
            wrong += measured.own.wrong;
            wrong_by_vendor += measured.vendor.as_ref().map_or(0, |it| it.wrong);
            report.as_mut().map(|it| it.add(measured)).transpose().map_err(unprinted)?;
        }
        let name = vendor.as_ref().map(|it| it.name).unwrap_or_default();
        vendor.map(VendorComm::destroy).transpose()?;
        let Some(report) = report else { return Ok(()) };
        report.finish().map_err(unprinted)?;
        match [(wrong, "rcx"), (wrong_by_vendor, name)].into_iter().find(|it| it.0 > 0) {
            None => Ok(()),
            Some((wrong, library)) => Err(failed(format!(
                "{wrong} elements were wrong: a fault in {library} or in the hardware"
            ))),
        }
    }

    fn open_vendor(
        &self,
        world: &Communicator,
        location: &BufferLocation,
    ) -> Result<Option<VendorComm>> {
        let Some(choice) = &self.compare else { return Ok(None) };
        let BufferLocation::Gpu(gpu, _) = location else {
            unreachable!("--compare selects device memory");
        };
        let vendor = VendorComm::open(choice, world, gpu, self.case.collective)?;
        vendor.type_number(self.case.data_type).map(|_| Some(vendor))
    }

    /// The two libraries run one after the other, on the same buffers and the same stream.
    fn measure(
        &self,
        world: &Communicator,
        vendor: Option<&VendorComm>,
        location: &BufferLocation,
        count: usize,
    ) -> Result<Measured> {
        let mut workload = Workload::new(world, location, self.case, count)?;
        let own = self.check_and_time(world, &mut workload)?;
        workload.vendor = vendor;
        let vendor = vendor.map(|_| self.check_and_time(world, &mut workload)).transpose()?;
        let request = workload.request();
        Ok(Measured {
            bytes: request.bytes(world.size()) as usize,
            count,
            algorithm: world.algorithm(location.memory(), &request).map_err(failed)?.to_string(),
            own,
            vendor,
        })
    }

    fn check_and_time(&self, world: &Communicator, workload: &mut Workload) -> Result<Outcome> {
        let mut wrong = workload.check(world)?;
        let timing = timing::measure(world, workload, self.batch_seconds)?;
        // Check again, since back-to-back calls can go wrong where a single one does not.
        if !self.case.in_place {
            wrong = wrong.max(workload.wrong_elements(world)?);
        }
        Ok(Outcome { timing, wrong })
    }
}

fn unprinted(error: std::io::Error) -> Error {
    failed(format!("cannot print the results: {error}"))
}
