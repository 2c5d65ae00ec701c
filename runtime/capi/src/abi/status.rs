//! Turns the runtime's errors and panics into NCCL's result codes, and keeps the text that
//! `ncclGetLastError` returns.

use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU8, Ordering};

use rcx_runtime::raw::log;
use rcx_runtime::{Error, ErrorKind, Result};

use super::handles::Handle;
use super::store;

/// PyTorch accepts a configuration for a collective only from 2.31. From 2.32, XLA orders its
/// streams by `launchCompletionEvent`, which rcx does not record.
const VERSION: c_int = 23102;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const DESCRIPTIONS: [&CStr; 9] = [
    c"success",
    c"the GPU driver failed; ncclGetLastError says how",
    c"a system call failed; ncclGetLastError says which",
    c"a fault in rcx; ncclGetLastError has details",
    c"invalid argument; ncclGetLastError says which",
    c"invalid usage; ncclGetLastError says how",
    c"another rank failed or did not come; ncclGetLastError says which",
    c"in progress",
    c"timed out",
];

/// The text is never moved or freed, because programs keep pointers to it. Its last byte stays 0.
static LAST_ERROR: [AtomicU8; 2048] = [const { AtomicU8::new(0) }; 2048];

/// A successful result of an exported function, which maps to a result code.
pub(super) trait Outcome {
    fn code(self) -> c_int;
}

impl Outcome for () {
    fn code(self) -> c_int {
        SUCCESS
    }
}

/// False means that the work continues in the background.
impl Outcome for bool {
    fn code(self) -> c_int {
        if self { SUCCESS } else { IN_PROGRESS }
    }
}

#[inline]
pub(super) fn report<T: Outcome>(body: impl FnOnce() -> Result<T>) -> c_int {
    let panicked = |_| Err(Error::new(ErrorKind::Internal, "rcx panicked; stderr says where"));
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(panicked)
        .map_or_else(|it| failed(&it), T::code)
}

#[cold]
fn failed(error: &Error) -> c_int {
    remember(error);
    if error.kind() != ErrorKind::Aborted {
        log::failure(None, error);
    }
    match error.kind() {
        ErrorKind::Device => 1,
        ErrorKind::System => 2,
        ErrorKind::InvalidArgument => 4,
        ErrorKind::InvalidUsage | ErrorKind::Mismatch | ErrorKind::Aborted => 5,
        ErrorKind::LostPeer | ErrorKind::Stalled => 6,
        _ => 3,
    }
}

fn remember(error: &Error) {
    let text = error.to_string();
    let text = &text[..text.floor_char_boundary(LAST_ERROR.len() - 1)];
    for (slot, byte) in LAST_ERROR.iter().zip(text.bytes().chain([0])) {
        slot.store(byte, Ordering::Relaxed);
    }
}

export! {
    fn ncclGetVersion(version: *mut c_int) {
        // SAFETY: `version` is an output parameter, so it is null or writable.
        unsafe { store(version, VERSION) }
    }

    fn ncclCommGetAsyncError(handle: Handle, state: *mut c_int) {
        let comm = &handle.get()?.comm;
        // Background work records its failure before it ends, so reading in this order never
        // reports success for work that failed.
        let has_ended = !comm.is_in_progress();
        let code = comm.check().map_or_else(|error| failed(&error), |()| has_ended.code());
        // SAFETY: `state` is an output parameter, so it is null or writable.
        unsafe { store(state, code) }
    }
}

export! {
    fn ncclGetErrorString(code: c_int) => *const c_char {
        DESCRIPTIONS.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
    }

    fn ncclGetLastError(handle: Handle) => *const c_char {
        if let Some(error) = handle.get().ok().and_then(|entry| entry.comm.check().err()) {
            remember(&error);
        }
        LAST_ERROR.as_ptr().cast()
    }

    // The debug level is read anew for each communicator, so there is nothing to reset.
    fn ncclResetDebugInit() => () {}
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {}
