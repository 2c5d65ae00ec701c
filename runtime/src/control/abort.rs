//! A communicator's first failure. It is sticky, and the program sees it only once it is published.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

#[derive(Default)]
pub(super) struct AbortState {
    cause: OnceLock<Error>,
    is_published: AtomicBool,
}

impl AbortState {
    /// Returns the failure once it is published.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        match self.is_published.load(Ordering::Acquire) {
            false => Ok(()),
            true => self.cause.get().cloned().map_or(Ok(()), Err),
        }
    }

    /// Returns the failure, even while the peers are still being told of it.
    pub(super) fn cause(&self) -> Option<&Error> {
        self.cause.get()
    }

    /// Returns false if an earlier failure stands.
    pub(super) fn set(&self, error: Error) -> bool {
        self.cause.set(error).is_ok()
    }

    pub(super) fn publish(&self) {
        self.is_published.store(true, Ordering::Release);
    }
}
