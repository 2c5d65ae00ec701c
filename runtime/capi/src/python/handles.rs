//! What the package's handles own, and the rules for using them from a signal handler or a child.

use std::cell::Cell;
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::ptr;

use rcx_runtime::raw::forks;
use rcx_runtime::{Communicator, Error, InFlight};

use super::cpython::{Argument, Capsule, Python, Result};

thread_local! {
    /// The communicator whose call this thread is in, while it runs Python's signal handlers.
    static INTERRUPTED: Cell<*const Communicator> = const { Cell::new(ptr::null()) };
}

impl Capsule for Communicator {
    const NAME: &'static CStr = c"rcx.communicator";
}

/// The package keeps a request's buffers alive, and frees it only once it has ended.
pub(super) struct Request {
    in_flight: ManuallyDrop<InFlight<'static, ()>>,
    forks: u32,
}

impl Capsule for Request {
    const NAME: &'static CStr = c"rcx.request";
}

impl Request {
    pub(super) fn new(in_flight: InFlight<'_, ()>) -> Self {
        // SAFETY: the lifetime stands for the buffers alone, which the package keeps alive.
        let in_flight =
            unsafe { std::mem::transmute::<InFlight<'_, ()>, InFlight<'static, ()>>(in_flight) };
        Self { in_flight: ManuallyDrop::new(in_flight), forks: forks() }
    }

    pub(super) fn get(&self) -> rcx_runtime::Result<&InFlight<'static, ()>> {
        match self.forks == forks() {
            true => Ok(&self.in_flight),
            false => Err(Error::usage("a forked child cannot use its parent's request")),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // In a forked child no thread would ever end it.
        if self.forks == forks() {
            // SAFETY: nothing uses the field afterwards.
            unsafe { ManuallyDrop::drop(&mut self.in_flight) };
        }
    }
}

/// Returns whether this thread is in a signal handler, inside a call on `communicator`.
#[inline]
pub(super) fn is_inside_call(communicator: &Communicator) -> bool {
    ptr::eq(INTERRUPTED.get(), communicator)
}

/// Runs signal handlers from inside a call on `communicator`.
pub(super) fn inside_call(communicator: &Communicator, run: &mut dyn FnMut() -> bool) -> bool {
    let outer = INTERRUPTED.replace(communicator);
    let has_raised = run();
    INTERRUPTED.set(outer);
    has_raised
}

/// Returns a communicator that can take a call from this thread.
#[inline]
pub(super) fn communicator(python: Python, handle: &Argument) -> Result<&Communicator> {
    let communicator = python.unwrap(handle)?;
    if is_inside_call(communicator) {
        let message = "a signal handler cannot make a call on the communicator whose call it has \
                       interrupted; set a flag there, and make the call afterwards";
        return Err(Error::usage(message).into());
    }
    Ok(communicator)
}
