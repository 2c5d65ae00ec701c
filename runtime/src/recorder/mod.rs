//! The page that a rank writes and its agent reads, even when the rank is stopped or dead.
//!
//! It is all atomics, written with a few plain stores a call. A snapshot of a running rank may mix
//! two moments; one of a rank that waits does not.

pub(crate) mod call_history;
mod layout;
pub(crate) mod mapping;
mod snapshot;
mod trace;
pub(crate) mod writer;

pub use call_history::{History, Messages};
pub(crate) use mapping::Mapping;
pub use snapshot::{Awaited, CommunicatorState, Failure, Phase, Snapshot};
pub use trace::{Event, Step};
pub use writer::MOST_AWAITED;
pub(crate) use writer::Recorder;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::base::os::SharedMemory;
use layout::{Layout, RECENT_CALLS};

/// Of each watched communicator, in an ordinary snapshot.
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

    /// A snapshot with all the calls that the page still has of watched communicators.
    pub fn long_snapshot(&self) -> Snapshot {
        Snapshot::read(self.mapping.layout(), RECENT_CALLS as u64)
    }

    /// How many of the program's threads are asleep in a call.
    pub fn blocked_threads(&self) -> u32 {
        self.mapping.layout().blocked_threads.load(Relaxed)
    }

    /// Each communicator's ID, with a number that changes only while its wait is looked at in vain.
    /// That tells a rank that waits from one that would find its data if it ran.
    pub fn idle_polls(&self) -> impl Iterator<Item = (u64, u64)> {
        let records = self.mapping.layout().used_records().iter();
        records.map(|record| (record.id.load(Relaxed), record.idle_polls.load(Relaxed)))
    }

    /// Makes the rank's calls fail if they wait for `job_rank`. A peer whose host has been cut off
    /// closes no connection, so the library would never find out by itself.
    pub fn declare_lost(&self, job_rank: u32) {
        if let Some(byte) = self.mapping.layout().lost.get(job_rank as usize / 8) {
            byte.fetch_or(1 << (job_rank % 8), Relaxed);
        }
    }

    /// Asks the rank to time its calls. It must not have been given the page yet.
    pub fn start_trace(&self) {
        self.mapping.layout().trace.is_wanted.store(true, Relaxed);
    }

    /// The events from index `next` on, which is advanced past them, and how many have been lost.
    pub fn trace(&self, next: &mut u64) -> (Vec<Event>, u64) {
        self.mapping.layout().trace.read(next)
    }

    /// The shared memory, for a rank to map.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
