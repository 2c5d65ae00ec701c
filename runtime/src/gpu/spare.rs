//! Device memory for the rare call that needs an amount of its own choosing.

use rcx_kernels::gpu::{Buffer, Gpu, Result};

/// A graph may still use an outgrown buffer, so all are kept. Each is at least twice the last.
#[derive(Default)]
pub(super) struct Spare(Vec<Buffer>);

impl Spare {
    /// The address of at least `bytes`, which the next caller gets too.
    pub fn room(&mut self, gpu: Gpu, bytes: usize) -> Result<u64> {
        let largest = self.0.last().map_or(0, Buffer::bytes);
        if self.0.is_empty() || largest < bytes {
            self.0.push(gpu.allocate(bytes.max(2 * largest))?);
        }
        Ok(self.0[self.0.len() - 1].as_ptr() as u64)
    }
}
