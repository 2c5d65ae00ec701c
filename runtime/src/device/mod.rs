//! Enqueues calls on device memory.

use std::sync::Arc;

use rcx_algorithms::Memory;

use crate::comm::{Exchange, Scheduled};
use crate::service::Station;
use crate::{Call, Error, Result};

/// The GPU of a communicator's rank.
#[derive(Clone)]
pub(crate) enum Gpu {}

impl Gpu {
    /// The calling thread's, if the program uses one.
    pub(crate) fn current() -> Result<Option<Self>> {
        Ok(None)
    }

    /// For `ncclCommInitAll`. `None` on a machine without GPUs.
    pub(crate) fn with_ordinal(_ordinal: i32) -> Result<Option<Self>> {
        Ok(None)
    }

    pub(crate) fn ordinal(&self) -> i32 {
        match *self {}
    }

    pub(crate) fn bus_id(&self) -> String {
        match *self {}
    }
}

/// Where a validated call runs.
#[inline]
pub(crate) fn locate(_gpu: Option<&Gpu>, call: &Call) -> Result<Memory> {
    if call.stream.0.is_null() {
        return Ok(Memory::Host);
    }
    Err(Error::argument("the communicator has no GPU; pass a null stream with host buffers"))
}

/// Memory on the calling thread's GPU, if it has one.
pub(crate) fn allocate(_bytes: usize) -> Result<Option<*mut u8>> {
    Ok(None)
}

/// False if `allocate` did not return `start`.
pub(crate) fn free(_start: *mut u8) -> Result<bool> {
    Ok(false)
}

pub(crate) enum DeviceExecutor {}

impl DeviceExecutor {
    /// All ranks call it together, at init.
    pub(crate) async fn open(
        gpu: &Gpu,
        _station: &Arc<Station>,
        _exchange: &mut Exchange<'_>,
        _most_blocks: Option<u32>,
    ) -> Result<Self> {
        match *gpu {}
    }

    pub(crate) fn has_direct_paths(&self) -> bool {
        match *self {}
    }

    /// Enqueues one communicator's part of a group, in order.
    ///
    /// # Safety
    /// The calls are validated, and their buffers stay valid until their streams have run them.
    pub(crate) async unsafe fn launch(
        &mut self,
        _station: &Station,
        _calls: &[Scheduled<'_>],
    ) -> Result<()> {
        match *self {}
    }

    /// Waits until all that was enqueued has finished.
    pub(crate) async fn drain(&mut self) -> Result<()> {
        match *self {}
    }
}
