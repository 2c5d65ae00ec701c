//! Counts how long a rank waits in a communicator's calls. The agent samples the counts, and the
//! head compares the ranks to find stragglers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use super::layout::Record;

/// One communicator's counts since its init.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
    pub communicator: u64,
    pub rank: u32,
    /// The collectives and messages that the program has asked for.
    pub calls: u64,
    /// Changes whenever a call ends, also in a replayed graph.
    pub progress: u64,
    pub waited: Duration,
    /// Some of the waits were on a GPU, which may have computed meanwhile.
    pub is_on_gpu: bool,
    /// The groups that only sent to, or only received from, ranks that include a lower one. The
    /// stages of a pipeline make such groups, and an all-to-all or a halo exchange does not.
    pub one_way_groups: u64,
    /// The nearest lower rank in those groups.
    pub one_way_peer: u32,
}

#[repr(C)]
pub struct PaceCounters {
    waited_nanoseconds: AtomicU64,
    gpu_progress: AtomicU64,
    one_way_groups: AtomicU64,
    one_way_peer: AtomicU32,
    is_on_gpu: AtomicBool,
}

/// The directions of the messages in one group.
#[derive(Clone, Copy, Default)]
pub struct GroupShape {
    sends: bool,
    receives: bool,
    nearest_lower_peer: Option<u32>,
}

impl GroupShape {
    pub fn add(&mut self, rank: u32, peer: u32, is_send: bool) {
        self.sends |= is_send;
        self.receives |= !is_send;
        self.nearest_lower_peer = self.nearest_lower_peer.max((peer < rank).then_some(peer));
    }
}

impl PaceCounters {
    pub fn waited(&self, time: Duration) {
        self.waited_nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn waited_on_gpu(&self, time: Duration) {
        self.is_on_gpu.store(true, Relaxed);
        self.waited(time);
    }

    pub fn progressed_on_gpu(&self) {
        self.gpu_progress.fetch_add(1, Relaxed);
    }

    pub fn grouped(&self, shape: GroupShape) {
        if let Some(peer) = shape.nearest_lower_peer.filter(|_| shape.sends != shape.receives) {
            self.one_way_peer.fetch_max(peer, Relaxed);
            self.one_way_groups.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn clear(&self) {
        for counter in [&self.waited_nanoseconds, &self.gpu_progress, &self.one_way_groups] {
            counter.store(0, Relaxed);
        }
        self.one_way_peer.store(0, Relaxed);
        self.is_on_gpu.store(false, Relaxed);
    }
}

impl Pace {
    pub(super) fn read(record: &Record) -> Self {
        let (counters, messages) = (&record.pace, record.messages.load(Relaxed));
        // A GPU may be far behind the calls that its program has made.
        let ended = match counters.gpu_progress.load(Relaxed) {
            0 => record.finished.load(Relaxed).wrapping_add(messages),
            on_gpu if record.call_history.is_open() => on_gpu,
            on_gpu => on_gpu.wrapping_add(record.finished.load(Relaxed)).wrapping_add(messages),
        };
        Self {
            communicator: record.id.load(Relaxed),
            rank: record.rank.load(Relaxed),
            calls: record.entered.load(Relaxed).wrapping_add(messages),
            progress: ended,
            waited: Duration::from_nanos(counters.waited_nanoseconds.load(Relaxed)),
            is_on_gpu: counters.is_on_gpu.load(Relaxed),
            one_way_groups: counters.one_way_groups.load(Relaxed),
            one_way_peer: counters.one_way_peer.load(Relaxed),
        }
    }
}
