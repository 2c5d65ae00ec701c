//! Wraps the driver's streams and events, on which the runtime enqueues and orders its GPU work.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use super::driver::{self, Handle, Vendor};
use super::{Gpu, Result};

/// A stream that never waits for the default stream.
#[derive(Debug)]
pub struct Stream {
    gpu: Gpu,
    handle: usize,
}

/// A borrowed stream, which is either the program's or a [`Stream`].
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    pub(super) gpu: Gpu,
    pub(super) handle: Handle,
    owner: PhantomData<&'a Stream>,
}

/// A CUDA or HIP event, which marks a point in a stream.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: usize,
}

impl Gpu {
    pub fn stream(&self) -> Result<Stream> {
        let handle: Handle = self.get("create a stream", |out| {
            // SAFETY: `out` points to a live handle, which is all that the driver writes.
            unsafe { (self.driver.create_stream)(out, driver::NON_BLOCKING) }
        })?;
        Ok(Stream { gpu: *self, handle: handle as usize })
    }

    pub fn event(&self) -> Result<Event> {
        let handle: Handle = self.get("create an event", |out| {
            // SAFETY: `out` points to a live handle, which is all that the driver writes.
            unsafe { (self.driver.create_event)(out, driver::DISABLE_TIMING) }
        })?;
        Ok(Event { gpu: *self, handle: handle as usize })
    }
}

impl Stream {
    /// The `cudaStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle as Handle
    }

    pub fn as_ref(&self) -> StreamRef<'_> {
        StreamRef { gpu: self.gpu, handle: self.as_raw(), owner: PhantomData }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.as_ref().synchronize()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this value owns the stream.
        self.gpu.release(|| unsafe { (self.gpu.driver.destroy_stream)(self.as_raw()) });
    }
}

impl StreamRef<'_> {
    /// # Safety
    /// `handle` is null for the default stream, or a stream that outlives the result.
    pub unsafe fn from_raw(gpu: Gpu, handle: *mut c_void) -> Self {
        Self { gpu, handle, owner: PhantomData }
    }

    /// Returns a key that differs between the live streams of this process. `None` for the
    /// per-thread default stream.
    pub fn identity(&self) -> Option<u64> {
        match self.handle as usize {
            // Each context has its own default stream: both null and `CU_STREAM_LEGACY` name it.
            0 | 1 => Some(self.gpu.context() as u64),
            2 => None,
            handle => Some(handle as u64),
        }
    }

    /// Returns the stream's id, which unlike its handle is never reused. `None` on AMD's GPUs.
    pub fn id(&self) -> Result<Option<u64>> {
        if self.gpu.vendor() == Vendor::Amd {
            return Ok(None);
        }
        // SAFETY: the stream outlives `self`, and the driver writes only the `u64` at `out`.
        let id = |out| unsafe { (self.gpu.driver.stream_id)(self.handle, out) };
        self.gpu.get("use the stream", id).map(Some)
    }

    /// The id of the graph capture that the stream is part of.
    pub fn capture(&self) -> Result<Option<u64>> {
        let mut id = 0;
        let state = self.gpu.get("use the stream", |out| {
            let info = self.gpu.driver.capture_info;
            // SAFETY: the stream is alive, and the results that are not wanted may be null.
            unsafe { info(self.handle, out, &mut id, null_mut(), null_mut(), null_mut()) }
        })?;
        Ok((state == driver::CAPTURE_ACTIVE).then_some(id))
    }

    pub fn synchronize(&self) -> Result<()> {
        self.gpu.call("wait for a stream", || {
            // SAFETY: the stream is alive.
            unsafe { (self.gpu.driver.synchronize_stream)(self.handle) }
        })
    }

    /// Enqueues a copy between any kinds of memory.
    ///
    /// # Safety
    /// Both pointers are valid for `bytes` until the copy has run.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the stream outlives `self`, and `from` stays readable and `to` writable for
        // `bytes` until the copy has run.
        let copy = || unsafe { (self.gpu.driver.copy)(to, from, bytes, self.handle) };
        if bytes == 0 { Ok(()) } else { self.gpu.call("copy GPU memory", copy) }
    }

    /// Holds later work back until the number at `address` is at least `value`. Both stay below
    /// 2^63. The wait takes no multiprocessor, and only a change of the number ends it. On AMD's
    /// GPUs neither this nor [`Self::write_value`] can be captured.
    ///
    /// # Safety
    /// The address is aligned, in device or pinned memory, and valid until the wait is over.
    pub unsafe fn wait_value(&self, address: *const u64, value: u64) -> Result<()> {
        let wait = self.gpu.driver.wait_value;
        self.gpu.call("make a stream wait for a flag", || {
            // SAFETY: the stream outlives `self`, and `address` is an aligned word of device or
            // pinned memory that stays allocated until the wait is over.
            unsafe { wait(self.handle, address, value, driver::WAIT_UNTIL_AT_LEAST) }
        })
    }

    /// Enqueues a store, which becomes visible only after the stream's earlier writes.
    ///
    /// # Safety
    /// The address is aligned, in device or pinned memory, and valid until the store has run.
    pub unsafe fn write_value(&self, address: *mut u64, value: u64) -> Result<()> {
        self.gpu.call("make a stream set a flag", || {
            // SAFETY: the stream outlives `self`, and `address` is an aligned word of device or
            // pinned memory that stays allocated until the store has run.
            unsafe { (self.gpu.driver.write_value)(self.handle, address, value, 0) }
        })
    }

    /// Records the event after the stream's work so far. During a capture, `at_replay` records it
    /// anew at each replay.
    pub fn record(&self, event: &Event, at_replay: bool) -> Result<()> {
        self.gpu.call("record an event", || {
            // SAFETY: the stream and the event are alive.
            unsafe { (self.gpu.driver.record_event)(event.raw(), self.handle, flags(at_replay)) }
        })
    }

    /// Makes later work wait for the event. During a capture, `at_replay` makes each replay wait
    /// for the event's latest recording.
    pub fn wait_for(&self, event: &Event, at_replay: bool) -> Result<()> {
        self.gpu.call("order two streams", || {
            // SAFETY: the stream and the event are alive.
            unsafe { (self.gpu.driver.wait_for_event)(self.handle, event.raw(), flags(at_replay)) }
        })
    }
}

fn flags(at_replay: bool) -> u32 {
    if at_replay { driver::EXTERNAL } else { 0 }
}

impl Event {
    /// Whether all work before it has finished. True if it was never recorded.
    pub fn is_reached(&self) -> Result<bool> {
        if self.gpu.was_reset() {
            return Err(super::Error::WasReset);
        }
        let query = |reached: *mut bool| {
            // SAFETY: the event is alive, and `reached` points to the result.
            unsafe {
                let status = (self.gpu.driver.query_event)(self.raw());
                *reached = status == driver::SUCCESS;
                if status == driver::NOT_READY { driver::SUCCESS } else { status }
            }
        };
        self.gpu.despite_capture(|| self.gpu.get("wait for the GPU", query))
    }

    fn raw(&self) -> Handle {
        self.handle as Handle
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this value owns the event.
        self.gpu.release(|| unsafe { (self.gpu.driver.destroy_event)(self.raw()) });
    }
}
