//! A copy of a recorder page as plain values, which the agent sends to the head.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use serde::{Deserialize, Serialize};

use super::History;
use super::layout::{Layout, Record};
use crate::{Error, ErrorKind, Signature};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// This is empty if the rank has not used the library.
    pub communicators: Vec<CommunicatorState>,
    /// The first failure of any of the rank's communicators since it last created one.
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommunicatorState {
    /// The ID is the same on all of the communicator's ranks.
    pub id: u64,
    pub rank: u32,
    pub size: u32,
    pub phase: Phase,
    /// False while a failed call holds its stream, since the rank then still waits.
    pub has_failed: bool,
    /// The last collective that was called. On a GPU it may not have started.
    pub entered: Option<Signature>,
    /// The number of the last collective that finished, or 0.
    pub finished: u64,
    /// The oldest collective that has not finished.
    pub current: Option<Signature>,
    /// The ID of the stream that `current` is on, if that is known.
    pub stream: Option<u64>,
    /// The number of sends and receives that have finished.
    pub messages: u64,
    /// Some of the peers that the rank has waited for, without any data moving, for a tenth of a
    /// second or more.
    pub awaited: Vec<Awaited>,
    /// This is set for an interposed communicator, whose calls count as finished once they are
    /// made.
    pub history: Option<History>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[repr(u32)]
pub enum Phase {
    /// The communicator's ID, rank and size are not known yet. Snapshots leave it out.
    Starting = 1,
    /// Init is running.
    Joining,
    Ready,
    /// The communicator was destroyed or aborted.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Awaited {
    /// The peer's rank in the communicator.
    pub peer: u32,
    /// The peer's rank in the job.
    pub job_rank: Option<u32>,
    /// The collective or message that needs the peer. `None` in init.
    pub call: Option<Signature>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub error: Error,
    /// The rank of the job whose loss, absence or own error caused it.
    pub culprit: Option<u32>,
}

impl CommunicatorState {
    /// Returns the collective that the rank, or its GPU, is in.
    pub fn running(&self) -> Option<Signature> {
        let running = self.current.or_else(|| self.history.as_ref()?.running());
        running.filter(|_| self.phase != Phase::Closed && !self.has_failed)
    }

    /// Returns whether the rank is in init, or has a call that has not finished.
    pub fn is_in_call(&self) -> bool {
        let is_busy =
            self.phase == Phase::Joining || self.current.is_some() || !self.awaited.is_empty();
        is_busy && self.phase != Phase::Closed && !self.has_failed
    }
}

impl Snapshot {
    /// Returns the error's text, if the failure was a mismatch.
    pub fn mismatch(&self) -> Option<String> {
        let error = &self.failure.as_ref()?.error;
        (error.kind() == ErrorKind::Mismatch).then(|| error.to_string())
    }

    /// Returns the latest collective of the communicator that has had the most.
    pub fn last_call(&self) -> Option<Signature> {
        self.communicators.iter().filter_map(|it| it.entered).max_by_key(Signature::number)
    }

    pub(super) fn read(page: &Layout, calls_shown: u64) -> Self {
        let used = page.used_records().iter().filter_map(|it| read_record(it, calls_shown));
        Self { communicators: used.collect(), failure: page.failure.read() }
    }
}

fn read_record(record: &Record, calls_shown: u64) -> Option<CommunicatorState> {
    let stored = record.phase.load(Acquire);
    let phase = [Phase::Joining, Phase::Ready, Phase::Closed]
        .into_iter()
        .find(|&it| it as u32 == stored)?;
    let (finished, entered) = (record.finished.load(Acquire), record.entered.load(Acquire));
    let finished = if record.call_history.is_open() { entered } else { finished };
    Some(CommunicatorState {
        id: record.id.load(Relaxed),
        rank: record.rank.load(Relaxed),
        size: record.size.load(Relaxed),
        phase,
        has_failed: record.has_failed.load(Relaxed) == 1,
        entered: record.recall(entered),
        finished,
        current: (finished < entered).then(|| record.recall(finished + 1)).flatten(),
        stream: (finished < entered).then(|| record.stream_of(finished + 1)).flatten(),
        messages: record.messages.load(Acquire),
        awaited: record.awaited.read().unwrap_or_default(),
        history: History::read(record, entered, calls_shown),
    })
}
