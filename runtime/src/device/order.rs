//! Keeps a communicator's launches in order, whichever streams and graphs they are in.

use rcx_kernels::gpu::{Event, Gpu, Result, StreamRef};

pub(super) struct Order {
    /// Carries one stream's position to another, in a capture too.
    join: Event,
    /// After the latest launch that was captured, and the id of that capture.
    last_captured: (Event, Option<u64>),
}

impl Order {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { join: gpu.event()?, last_captured: (gpu.event()?, None) })
    }

    /// Puts what `enqueue` adds to `stream` after the earlier launches and after the work in
    /// `others`, and puts those streams' later work after it.
    pub fn around(
        &mut self,
        last_launch: &Event,
        (stream, capture): (StreamRef, Option<u64>),
        others: &[StreamRef],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        for other in others {
            other.record(&self.join, false)?;
            stream.wait_for(&self.join, false)?;
        }
        let (last_captured, last_capture) = &mut self.last_captured;
        if capture.is_some() && capture == *last_capture {
            stream.wait_for(last_captured, false)?;
        } else {
            stream.wait_for(last_launch, capture.is_some())?;
        }

        // Whatever did get enqueued must be waited for.
        let result = enqueue();
        stream.record(last_launch, capture.is_some())?;
        if capture.is_some() {
            stream.record(last_captured, false)?;
            *last_capture = capture;
        }
        let end = if capture.is_some() { &*last_captured } else { last_launch };
        others.iter().try_for_each(|other| other.wait_for(end, false)).and(result)
    }
}
