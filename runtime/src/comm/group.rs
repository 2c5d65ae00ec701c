//! Runs the calls, inits and finalizes of a group concurrently, on their communicators' engines.
//! The C ABI and the Rust API both end here, except for a [lone call](super::lone_call) on host memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use rcx_algorithms::Memory;

use super::algo_cache::request;
use super::{Comm, InitKind, Prepared, init};
use crate::base::os::spawn_thread;
use crate::base::settings;
use crate::base::wait::{self, BoxFuture};
use crate::recorder::GroupShape;
use crate::types::call::Operation;
use crate::{Error, Result};

pub enum GroupOp {
    Call(Arc<Comm>, Prepared),
    Init(Arc<Comm>, InitKind),
    Finalize(Arc<Comm>),
}

impl GroupOp {
    /// Returns the communicators that the operation keeps busy, which include a split's parent.
    pub(super) fn comms(&self) -> impl Iterator<Item = &Arc<Comm>> {
        let (Self::Call(comm, ..) | Self::Init(comm, _) | Self::Finalize(comm)) = self;
        let parent = match self {
            Self::Init(_, InitKind::Split(split)) => Some(&split.parent),
            _ => None,
        };
        parent.into_iter().chain([comm])
    }

    fn is_blocking(&self) -> bool {
        self.comms().any(|comm| comm.config.is_blocking)
    }

    /// Returns whether the operation may wait for a peer on a non-blocking communicator.
    fn needs_background(&self) -> bool {
        !self.is_blocking()
            && !matches!(self, Self::Call(_, Prepared { memory: Memory::Device, .. }))
    }
}

impl Comm {
    /// Records which way a group's messages go, by which the head recognises a pipeline.
    fn record_directions(&self, calls: &[Prepared]) {
        let Some(&(rank, _)) = self.place.get() else { return };
        let mut shape = GroupShape::default();
        for prepared in calls {
            match prepared.call.operation {
                Operation::Send { peer } => shape.add(rank, peer, true),
                Operation::Receive { peer } => shape.add(rank, peer, false),
                _ => {}
            }
        }
        self.shared().recorder.pace().grouped(shape);
    }

    /// Runs calls on host memory, and records how long they kept the rank waiting.
    #[inline]
    pub(super) fn run_timed<F: Future>(&self, from_start: bool, calls: F) -> F::Output {
        let mut waits_since = from_start.then(Instant::now);
        let output = wait::block_on_timed(calls, &mut waits_since);
        if let Some(since) = waits_since {
            self.shared().recorder.pace().waited(since.elapsed());
        }
        output
    }
}

/// Runs a group. Returns its first error, or false if it continues in the background.
///
/// # Safety
/// The calls' buffers stay valid, and nothing else writes to them or reads the outputs, until the
/// group has ended or, on a GPU, until their streams have run the calls.
pub unsafe fn run_group(work: Vec<GroupOp>) -> Result<bool> {
    check_messages_to_self(&work)?;
    work.iter().flat_map(GroupOp::comms).for_each(|comm| comm.queue.drain());
    if !work.iter().any(GroupOp::needs_background) {
        // SAFETY: host buffers are valid and reserved for the calls until the group ends, which is
        // when `run_here` returns. Device buffers are so until their streams have run the calls.
        return unsafe { run_here(work) }.map(|()| true);
    }
    if work.iter().any(GroupOp::is_blocking) {
        return Err(Error::usage(
            "a group mixes blocking and non-blocking communicators; use one group for each kind",
        ));
    }
    let in_progress: Vec<InProgress> =
        work.iter().flat_map(GroupOp::comms).map(InProgress::new).collect();
    spawn_thread("rcx/group", move || {
        // The result is dropped, since a communicator keeps its failure for the program to query.
        //
        // SAFETY: host buffers are valid and reserved for the calls until the group ends, which the
        // program sees only when `in_progress` is dropped below. Device buffers are so until their
        // streams have run the calls.
        let _ = unsafe { run_here(work) };
        // In reverse, so that a split's new communicator is ready by the time its parent is.
        in_progress.into_iter().rev().for_each(drop);
    })?;
    Ok(false)
}

/// Returns the time in microseconds that the cost model predicts for a group's collectives.
pub fn estimate(work: &[GroupOp]) -> f64 {
    let one = |work: &GroupOp| {
        let GroupOp::Call(comm, Prepared { call, memory, .. }) = work else { return None };
        let Operation::Collective(collective) = &call.operation else { return None };
        let mut engine = comm.lock_engine();
        Some(
            engine
                .as_mut()?
                .algo_cache(*memory)
                .ok()?
                .selector
                .estimate(&request(call, collective)),
        )
    };
    work.iter().filter_map(one).sum()
}

/// # Safety
/// As for [`run_group`].
pub(super) unsafe fn run_here(work: Vec<GroupOp>) -> Result<()> {
    let mut calls: Vec<(Arc<Comm>, Vec<Prepared>)> = Vec::new();
    let mut others: Vec<BoxFuture<'_, Result<()>>> = Vec::new();
    for member in work {
        match member {
            GroupOp::Call(comm, prepared) => {
                match calls.iter_mut().rfind(|(it, _)| Arc::ptr_eq(it, &comm)) {
                    Some((_, calls)) => calls.push(prepared),
                    None => calls.push((comm, vec![prepared])),
                }
            }
            GroupOp::Init(comm, kind) => others.push(Box::pin(init::init(comm, kind))),
            GroupOp::Finalize(comm) => others.push(Box::pin(async move { comm.finalize().await })),
        }
    }
    // Launches that share a stream run one after another, so all ranks need the same order. With
    // the setting, the program's own order is that one, also on ranks that do not group these calls.
    if !settings::orders_launches() {
        calls.sort_by_key(|(comm, _)| comm.shared().recorder.id());
    }
    if calls.len() > 1 {
        // An allocation may wait for a GPU's running kernels, which may wait for a rank that this
        // thread has yet to enqueue. So all ranks allocate before any enqueues.
        let prepares = calls.iter().map(|(comm, calls)| {
            comm.with_engine(async |engine| engine.prepare_gpu(comm.shared(), calls).await)
        });
        // Errors are dropped here: a communicator keeps its failure, and its calls return it below.
        wait::block_on(wait::join_all(prepares));
    }
    calls.iter().for_each(|(comm, calls)| comm.record_directions(calls));
    let on_host = calls.iter().find(|(_, calls)| calls.iter().any(|it| it.memory == Memory::Host));
    let timed = on_host.map(|(comm, _)| Arc::clone(comm));
    let calls = calls.into_iter().map(|(comm, calls)| -> BoxFuture<'_, _> {
        Box::pin(async move {
            // SAFETY: `prepare` has validated the calls. Host buffers are valid and reserved for
            // them until `block_on` below returns, and device buffers until their streams have run
            // them.
            comm.with_engine(async |engine| unsafe { engine.run(comm.shared(), &calls) }.await)
                .await
        })
    });
    let all = wait::join_all(calls.chain(others));
    let results = match timed {
        Some(comm) => comm.run_timed(true, all),
        None => wait::block_on(all),
    };
    results.into_iter().collect()
}

/// Fails unless each send of a rank to itself has its receive in this group. No later call could
/// match it.
pub(super) fn check_messages_to_self(work: &[GroupOp]) -> Result<()> {
    let mut unmatched: Vec<(&Arc<Comm>, Memory, i64)> = Vec::new();
    for member in work {
        let GroupOp::Call(comm, Prepared { call, memory, .. }) = member else { continue };
        let is_self = |peer: u32| comm.place.get().is_some_and(|&(rank, _)| rank == peer);
        let change = match call.operation {
            Operation::Send { peer } if is_self(peer) => 1,
            Operation::Receive { peer } if is_self(peer) => -1,
            _ => continue,
        };
        match unmatched.iter_mut().find(|it| Arc::ptr_eq(it.0, comm) && it.1 == *memory) {
            Some((.., balance)) => *balance += change,
            None => unmatched.push((comm, *memory, change)),
        }
    }
    match unmatched.iter().all(|&(.., balance)| balance == 0) {
        true => Ok(()),
        false => Err(Error::usage("a rank's send to itself and its receive must be in one group")),
    }
}

struct InProgress(Arc<Comm>);

impl InProgress {
    fn new(comm: &Arc<Comm>) -> Self {
        comm.background.fetch_add(1, Ordering::AcqRel);
        Self(Arc::clone(comm))
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        self.0.background.fetch_sub(1, Ordering::AcqRel);
    }
}
