//! Device scratch memory for the executor, which grows with what calls need.

use std::ops::Range;

use rcx_kernels::gpu::{Buffer, Gpu, Result};

/// A graph may still use an outgrown buffer, so all are kept. Each is at least twice the last.
#[derive(Default)]
pub(super) struct ScratchBuf(Vec<Buffer>);

impl ScratchBuf {
    /// Returns a range of at least `bytes`. Later calls get the same memory while it is large
    /// enough.
    pub fn room(&mut self, gpu: Gpu, bytes: usize) -> Result<Range<u64>> {
        let largest = self.0.last().map_or(0, Buffer::bytes);
        if self.0.is_empty() || largest < bytes {
            self.0.push(gpu.allocate(bytes.max(2 * largest))?);
        }
        let buffer = &self.0[self.0.len() - 1];
        Ok(buffer.as_ptr() as u64..buffer.as_ptr() as u64 + buffer.bytes() as u64)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(Buffer::bytes).sum()
    }
}
