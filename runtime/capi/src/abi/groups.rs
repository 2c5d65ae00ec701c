//! The calling thread's open group.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use rcx_runtime::raw::{GroupOp, estimate, run_group};
use rcx_runtime::{Error, Result};

use super::require;
use crate::profiler::Range;

const SIMULATION_MAGIC: u32 = 0x7468_5283;

thread_local! {
    // None has a destructor, so calls still work from exit handlers. A closed group owns nothing.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static MEMBERS: RefCell<ManuallyDrop<Result<Vec<GroupOp>>>> =
        const { RefCell::new(ManuallyDrop::new(Ok(Vec::new()))) };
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

/// Adds work to the open group, or else runs it. False if it goes on in the background.
/// An error in an open group cancels the group, and its end reports that again.
///
/// # Safety
/// As for [`run_group`].
pub(super) unsafe fn submit(work: Result<Vec<GroupOp>>) -> Result<bool> {
    if !is_open() {
        // SAFETY: as the caller promises.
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

/// The outermost group's range, if it is about to be closed.
fn take_range() -> Option<Range> {
    RANGE.with_borrow_mut(|range| range.take_if(|_| DEPTH.get() == 1))
}

/// The members, if this closes the outermost group.
fn close() -> Result<Vec<GroupOp>> {
    let depth = DEPTH.get().checked_sub(1);
    DEPTH.set(
        depth.ok_or_else(|| Error::usage("ncclGroupEnd has no ncclGroupStart on this thread"))?,
    );
    if is_open() {
        return Ok(Vec::new());
    }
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
        // SAFETY: the header has callers keep their buffers until the group has run.
        unsafe { run_group(close()?) }
    }

    fn ncclGroupSimulateEnd(info: *mut SimulationInfo) {
        let _range = take_range();
        let work = close()?;
        require(info)?;
        // SAFETY: the header asks for this structure.
        let info = unsafe { &mut *info };
        if info.magic != SIMULATION_MAGIC {
            return Err(Error::argument("the info is not initialised; start from NCCL_SIM_INFO_INITIALIZER"));
        }
        info.estimated_microseconds = estimate(&work) as f32;
        Ok(())
    }
}
