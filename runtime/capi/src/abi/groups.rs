//! Collects a thread's calls between `ncclGroupStart` and the outermost `ncclGroupEnd`, and then
//! hands them to the runtime's [`run_group`].

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use rcx_runtime::raw::{Comm, GroupOp, estimate, run_group};
use rcx_runtime::{Error, Result};

use super::require;
use crate::profiler::Range;

const SIMULATION_MAGIC: u32 = 0x7468_5283;

thread_local! {
    // These have no destructors, so calls still work from exit handlers. Nothing leaks, because a
    // closed group owns no memory.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static MEMBERS: RefCell<ManuallyDrop<Result<Vec<GroupOp>>>> =
        const { RefCell::new(ManuallyDrop::new(Ok(Vec::new()))) };
    static ABORTED: RefCell<ManuallyDrop<Vec<Arc<Comm>>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    static RANGE: RefCell<ManuallyDrop<Option<Range>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

#[repr(C)]
struct SimulationInfo {
    size: usize,
    magic: u32,
    version: u32,
    estimated_microseconds: f32,
}

#[inline]
pub(super) fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Adds work to the open group, or runs it if none is open. Returns false if it continues in the
/// background. An error cancels the open group, and `ncclGroupEnd` reports that error again.
///
/// # Safety
/// The work's buffers stay valid until it has completed.
pub(super) unsafe fn submit(work: Result<Vec<GroupOp>>) -> Result<bool> {
    if !is_open() {
        // SAFETY: the work's buffers stay valid until it has completed.
        return unsafe { run_group(work?) };
    }
    let outcome = work.as_ref().map(|_| true).map_err(Error::clone);
    MEMBERS.with_borrow_mut(|members| match (&mut **members, work) {
        (Ok(members), Ok(work)) => members.extend(work),
        (members @ Ok(_), Err(error)) => *members = Err(error),
        (Err(_), _) => {}
    });
    outcome
}

/// Aborts the communicator when the outermost group closes, even if an error cancels that group.
pub(super) fn abort(comm: Arc<Comm>) {
    if is_open() { ABORTED.with_borrow_mut(|aborted| aborted.push(comm)) } else { comm.abort() }
}

/// Returns the outermost group's profiler range, if that group is about to be closed.
fn take_range() -> Option<Range> {
    RANGE.with_borrow_mut(|range| range.take_if(|_| DEPTH.get() == 1))
}

/// Closes the innermost group. Returns the collected work if it was the outermost.
fn close() -> Result<Vec<GroupOp>> {
    let depth = DEPTH.get().checked_sub(1);
    DEPTH.set(
        depth.ok_or_else(|| Error::usage("ncclGroupEnd has no ncclGroupStart on this thread"))?,
    );
    if is_open() {
        return Ok(Vec::new());
    }
    let aborted = ABORTED.with_borrow_mut(|aborted| std::mem::take(&mut **aborted));
    aborted.iter().for_each(|comm| comm.abort());
    MEMBERS.with_borrow_mut(|members| std::mem::replace(&mut **members, Ok(Vec::new())))
}

export! {
    fn ncclGroupStart() {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            RANGE.with_borrow_mut(|range| **range = Some(Range::new(|| "group")));
        }
        Ok(())
    }

    fn ncclGroupEnd() {
        let _range = take_range();
        // SAFETY: NCCL's API requires the buffers of a group's calls to stay valid until those
        // complete.
        unsafe { run_group(close()?) }
    }

    fn ncclGroupSimulateEnd(info: *mut SimulationInfo) {
        let _range = take_range();
        let work = close()?;
        require(info)?;
        // SAFETY: `info` is not null, and NCCL's API requires it to point at an `ncclSimInfo_t`.
        let info = unsafe { &mut *info };
        if info.magic != SIMULATION_MAGIC {
            return Err(Error::argument("the info is not initialised; start from NCCL_SIM_INFO_INITIALIZER"));
        }
        info.estimated_microseconds = estimate(&work) as f32;
        Ok(())
    }
}
