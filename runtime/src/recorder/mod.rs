//! The flight recorder: a shared page in which a rank records its calls and waits. Its agent reads
//! the page, even when the rank is stopped or dead.
//!
//! The page is all atomics, and a call costs a few plain stores. A snapshot of a running rank may
//! mix two moments; a snapshot of a waiting rank does not.

pub(crate) mod call_history;
mod gpu_clock;
mod layout;
pub(crate) mod mapping;
mod pace;
mod snapshot;
mod trace;
pub(crate) mod writer;

pub use call_history::{History, KernelProgress, Messages};
pub use gpu_clock::GpuClock;
pub(crate) use mapping::Mapping;
pub use pace::{GroupShape, Pace, PaceCounters};
pub use snapshot::{Awaited, CommunicatorState, Failure, Phase, Snapshot};
pub(crate) use trace::Tracer;
pub use trace::{Event, GpuCall, Step};
pub use writer::MOST_AWAITED;
pub(crate) use writer::Recorder;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::Result;
use crate::base::os::SharedMemory;
use layout::{Layout, RECENT_CALLS};

/// The collectives of each interposed communicator that an ordinary snapshot includes.
const CALLS_SHOWN: u64 = 32;

/// The agent's side of one rank's page.
#[derive(Debug)]
pub struct Page {
    mapping: Mapping,
    file: OwnedFd,
}

impl Page {
    pub fn create() -> Result<Self> {
        let (memory, file) = SharedMemory::create(c"rcx-progress", size_of::<Layout>())?;
        Ok(Self { mapping: Mapping(memory), file })
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot::read(self.mapping.layout(), CALLS_SHOWN)
    }

    /// Returns a snapshot with every call of interposed communicators that the page still holds.
    pub fn long_snapshot(&self) -> Snapshot {
        Snapshot::read(self.mapping.layout(), RECENT_CALLS as u64)
    }

    /// Returns how many of the program's threads are asleep in a call.
    pub fn blocked_threads(&self) -> u32 {
        self.mapping.layout().blocked_threads.load(Relaxed)
    }

    /// Returns each communicator's ID and its count of polls that found nothing. A rising count
    /// tells a rank that really waits from one that has not been scheduled since its data arrived.
    pub fn idle_polls(&self) -> impl Iterator<Item = (u64, u64)> {
        let records = self.mapping.layout().used_records().iter();
        records.map(|record| (record.id.load(Relaxed), record.idle_polls.load(Relaxed)))
    }

    /// Returns the counts of each communicator that has finished its init and is still open.
    pub fn paces(&self) -> Vec<Pace> {
        let records = self.mapping.layout().used_records().iter();
        records.filter(|it| it.phase.load(Acquire) == Phase::Ready as u32).map(Pace::read).collect()
    }

    /// Makes the rank's calls fail if they wait for `job_rank`. A peer whose host has been cut off
    /// closes no connection, so the library would never find out by itself.
    pub fn declare_lost(&self, job_rank: u32) {
        if let Some(byte) = self.mapping.layout().lost.get(job_rank as usize / 8) {
            byte.fetch_or(1 << (job_rank % 8), Relaxed);
        }
    }

    /// Asks the rank to time its calls. This must be called before the rank gets the page.
    pub fn start_trace(&self) {
        self.mapping.layout().trace.is_wanted.store(true, Relaxed);
    }

    /// Returns the events from index `next` on and the number that were lost, and advances `next`.
    pub fn trace(&self, next: &mut u64) -> (Vec<Event>, u64) {
        self.mapping.layout().trace.read(next)
    }

    /// Returns the shared memory, for a rank to map.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
