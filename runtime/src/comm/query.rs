//! Facts about a communicator that the C ABI reports to programs.

use super::Comm;

impl Comm {
    /// Returns a number that identifies the communicator, and is the same on all of its ranks.
    pub fn id(&self) -> u64 {
        self.shared().recorder.id()
    }

    /// Returns the GPU memory that this rank's part of the communicator has allocated.
    pub fn gpu_bytes(&self) -> usize {
        let engine = self.lock_engine();
        let device = engine.as_ref().and_then(|engine| engine.device.as_ref().ok());
        device.map_or(0, |device| device.executor.gpu_bytes())
    }
}
