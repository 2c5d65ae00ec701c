//! A stream of the communicator's own, on which a group's sends and receives run while the
//! program's stream runs its collectives.

use rcx_kernels::gpu::{Event, Gpu, Result, Stream, StreamRef};

pub(super) struct Fork {
    gpu: Gpu,
    /// A stream that has joined a capture stays in it to its end, so each open capture takes one.
    streams: Vec<Stream>,
    start: Event,
    end: Event,
}

impl Fork {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { gpu, streams: Vec::new(), start: gpu.event()?, end: gpu.event()? })
    }

    /// Marks the point in the program's stream at which the forked work may start.
    pub fn mark(&self, stream: StreamRef) -> Result<()> {
        stream.record(&self.start, false)
    }

    /// Puts what `enqueue` adds to the forked stream after the mark, and `stream`'s later work after
    /// that.
    pub fn run_and_join(
        &mut self,
        stream: StreamRef,
        enqueue: impl FnOnce(StreamRef) -> Result<()>,
    ) -> Result<()> {
        let capture = stream.capture()?;
        let fits =
            |it: &Stream| it.as_ref().capture().is_ok_and(|it| it.is_none() || it == capture);
        let index = self.streams.iter().position(fits).unwrap_or(self.streams.len());
        if index == self.streams.len() {
            self.streams.push(self.gpu.despite_capture(|| self.gpu.stream())?);
        }
        let forked = self.streams[index].as_ref();
        forked.wait_for(&self.start, false)?;
        // Whatever did get enqueued must be waited for.
        let result = enqueue(forked);
        forked.record(&self.end, false)?;
        stream.wait_for(&self.end, false).and(result)
    }
}
