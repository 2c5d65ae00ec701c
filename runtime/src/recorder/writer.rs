//! Writes one communicator's state to the recorder page. The calling thread records calls, and the
//! service thread records waits.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Duration;

use super::call_history::CallHistory;
use super::layout::{Layout, Record};
use super::pace::PaceCounters;
use super::trace::{TraceRing, Tracer};
use super::{Awaited, Failure, Mapping, Phase, Step};
use crate::Signature;
use crate::base::os::{forks, lock};
use crate::base::wait;

/// The value of `has_failed` while a failed call holds its stream. Readers treat it as not failed.
const FAILED_AND_HELD: u32 = 2;

/// The most awaited peers that fit in a record.
pub const MOST_AWAITED: usize = 16;

/// Serialises the writers of the page's failure, which all communicators share.
static FAILURE_WRITER: Mutex<()> = Mutex::new(());

pub struct Recorder {
    page: Option<&'static Layout>,
    record: Storage,
    trace: Option<&'static TraceRing>,
    forks: u32,
}

enum Storage {
    InPage(&'static Record),
    /// The check for mismatches reads recent calls too, so they are recorded even without an agent.
    Private(Box<Record>),
}

impl Recorder {
    pub fn new(page: Option<&'static Mapping>) -> Self {
        let page = page.map(Mapping::layout);
        page.inspect(|page| wait::count_blocked_threads_in(&page.blocked_threads));
        let record = page.and_then(claim).map_or_else(
            // SAFETY: a record is all atomics, for which zeros are valid.
            || Storage::Private(unsafe { Box::new_zeroed().assume_init() }),
            Storage::InPage,
        );
        let trace = page.map(|page| &page.trace).filter(|ring| ring.is_wanted.load(Relaxed));
        Self { page, record, trace, forks: forks() }
    }

    /// Records a timed event, if the agent asked for a trace.
    #[inline]
    pub fn trace(&self, step: Step) {
        self.trace_earlier(step, Duration::ZERO);
    }

    /// Like [`Self::trace`], for an event that happened `age` ago.
    #[inline]
    pub fn trace_earlier(&self, step: Step, age: Duration) {
        if let Some(tracer) = self.tracer() {
            tracer.push([step], age);
        }
    }

    /// Returns `None` unless the agent asked for a trace.
    #[inline]
    pub(crate) fn tracer(&self) -> Option<Tracer> {
        self.trace.map(|ring| Tracer { ring, communicator: self.id() })
    }

    fn record(&self) -> &Record {
        match &self.record {
            Storage::InPage(record) => record,
            Storage::Private(record) => record,
        }
    }

    pub fn joining(&self, mut id: u64, rank: u32, size: u32) {
        // A rank that is a script may run several programs, whose communicators repeat their IDs.
        let used = self.page.map_or(&[][..], Layout::used_records);
        while used.iter().any(|it| it.id.load(Relaxed) == id && it.rank.load(Relaxed) == rank) {
            id = id.wrapping_add(1);
        }
        let record = self.record();
        record.id.store(id, Relaxed);
        record.rank.store(rank, Relaxed);
        record.size.store(size, Relaxed);
        record.phase.store(Phase::Joining as u32, Release);
        self.trace(Step::Joining);
    }

    /// Returns the communicator's ID, which is the same on all of its ranks.
    pub fn id(&self) -> u64 {
        self.record().id.load(Relaxed)
    }

    /// Records the end of init. That clears the page's failure, since a process that creates a new
    /// communicator has recovered.
    pub fn ready(&self) {
        let _writing = lock(&FAILURE_WRITER);
        self.page.inspect(|page| page.failure.write(&()));
        self.record().phase.store(Phase::Ready as u32, Release);
        self.trace(Step::Ready);
    }

    /// Records that a collective was called or enqueued.
    pub fn entered(&self, signature: &Signature) {
        self.entered_untraced(signature);
        self.trace(Step::Entered(*signature));
    }

    /// For a collective of the GPU executor, which traces its calls itself.
    pub(crate) fn entered_untraced(&self, signature: &Signature) {
        let record = self.record();
        record.remember(signature);
        record.entered.store(signature.number(), Release);
    }

    /// Records a collective of a vendor's library, which counts as finished once it is made.
    pub fn made(&self, signature: &Signature) {
        self.record().finished.store(signature.number(), Release);
        self.entered(signature);
    }

    /// Records the stream of a collective that was enqueued outside a graph. `stream` is the same
    /// for two calls of this process only if one cannot start before the other has ended.
    pub(crate) fn enqueued(&self, number: u64, stream: u64) {
        self.record().remember_stream(number, stream);
    }

    pub fn finished(&self, number: u64) {
        self.finished_untraced(number);
        self.trace(Step::Finished(number));
    }

    pub(crate) fn finished_untraced(&self, number: u64) {
        self.record().finished.store(number, Release);
    }

    pub fn finished_messages(&self, count: usize) {
        self.record().messages.fetch_add(count as u64, Release);
        self.trace(Step::Delivered);
    }

    pub fn pace(&self) -> &PaceCounters {
        &self.record().pace
    }

    /// Returns whether an agent reads this record.
    pub(crate) fn is_read(&self) -> bool {
        matches!(self.record, Storage::InPage(_))
    }

    pub fn call_history(&self) -> &CallHistory {
        &self.record().call_history
    }

    pub(crate) fn last_entered(&self) -> u64 {
        self.record().entered.load(Acquire)
    }

    /// Returns the collective with this number, if it was entered and is still recent.
    pub(crate) fn recall(&self, number: u64) -> Option<Signature> {
        self.record().recall(number).filter(|_| number <= self.last_entered())
    }

    pub(crate) fn is_declared_lost(&self, job_rank: u32) -> bool {
        let byte = self.page.and_then(|page| page.lost.get(job_rank as usize / 8));
        byte.is_some_and(|byte| byte.load(Relaxed) >> (job_rank % 8) & 1 == 1)
    }

    /// Records the peers that the rank is waiting for. Only the service thread calls this.
    pub(crate) fn waits_for(&self, awaited: &[Awaited]) {
        self.record().awaited.write(&&awaited[..awaited.len().min(MOST_AWAITED)]);
    }

    pub(crate) fn note_idle_polls(&self, idle_polls: u64) {
        self.record().idle_polls.store(idle_polls, Relaxed);
    }

    /// Records that the rank no longer waits for its unfinished calls.
    pub fn abandoned(&self) {
        self.record().has_failed.store(1, Relaxed);
    }

    /// Records that a failed call holds its stream, so that the rank counts as waiting in it.
    pub(crate) fn held(&self) {
        self.record().has_failed.store(FAILED_AND_HELD, Relaxed);
    }

    pub(crate) fn released(&self) {
        let _ = self.record().has_failed.compare_exchange(FAILED_AND_HELD, 1, Relaxed, Relaxed);
    }

    /// Records a failure. The page keeps only the process's first, since later ones tend to follow
    /// from it.
    pub(crate) fn failed(&self, failure: &Failure) {
        self.abandoned();
        let _writing = lock(&FAILURE_WRITER);
        if let Some(page) = self.page.filter(|page| page.failure.read::<Failure>().is_none()) {
            page.failure.write(failure);
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if self.forks == forks() {
            self.record().phase.store(Phase::Closed as u32, Release);
        }
    }
}

/// Claims a record. Unused ones are taken first, so that the agent can still read closed ones.
fn claim(page: &'static Layout) -> Option<&'static Record> {
    let take = |record: &Record, from: u32| {
        record.phase.compare_exchange(from, Phase::Starting as u32, AcqRel, Relaxed).is_ok()
    };
    if let Some(index) = page.records.iter().position(|record| take(record, 0)) {
        page.records_used.fetch_max(index as u32 + 1, Release);
        return Some(&page.records[index]);
    }
    let record = page.records.iter().find(|record| take(record, Phase::Closed as u32))?;
    for counter in [&record.id, &record.entered, &record.finished, &record.messages] {
        counter.store(0, Relaxed);
    }
    record.has_failed.store(0, Relaxed);
    record.pace.clear();
    record.forget_streams();
    record.call_history.clear();
    record.awaited.write(&Vec::<Awaited>::new());
    Some(record)
}
