//! Keeps the executor's plans in device memory for as long as a captured graph might run them.

use rcx_kernels::gpu::{Buffer, Gpu, Result, StreamRef};

/// Enough for hundreds of generated plans, or ten of the largest published files.
const SLAB_BYTES: usize = 1 << 20;

/// A plan's place in the store.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub address: u64,
    original: u64,
    bytes: usize,
    uploaded: bool,
}

pub(super) struct PlanStore {
    gpu: Gpu,
    /// Pinned originals and their copies on the GPU. The last slab is being filled.
    slabs: Vec<(Buffer, Buffer)>,
    used: usize,
}

impl PlanStore {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, slabs: Vec::new(), used: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.slabs.iter().map(|it| it.1.bytes()).sum()
    }

    fn add_slab(&mut self, bytes: usize) -> Result<()> {
        self.slabs.push((self.gpu.allocate_pinned(bytes)?, self.gpu.allocate(bytes)?));
        self.used = 0;
        Ok(())
    }

    pub fn add(&mut self, image: &[u8]) -> Result<Stored> {
        if self.slabs.last().is_none_or(|it| self.used + image.len() > it.0.bytes()) {
            self.add_slab(image.len().max(SLAB_BYTES))?;
        }
        let (pinned, device) = &self.slabs[self.slabs.len() - 1];
        let original = pinned.as_ptr().wrapping_add(self.used);
        let address = device.as_ptr() as u64 + self.used as u64;
        // SAFETY: the range is inside the pinned buffer, and nothing has used it yet.
        unsafe { original.copy_from_nonoverlapping(image.as_ptr(), image.len()) };
        self.used += image.len();
        Ok(Stored { address, original: original as u64, bytes: image.len(), uploaded: false })
    }
}

impl Stored {
    /// Enqueues the upload, unless an earlier one is sure to have run. A captured one may never
    /// run.
    ///
    /// # Safety
    /// The store outlives the stream's work.
    pub unsafe fn upload(&mut self, stream: StreamRef, captured: bool) -> Result<()> {
        if !self.uploaded {
            // SAFETY: both ranges lie in the store's slabs, which outlive the stream's work, and
            // the pinned original never changes.
            unsafe {
                stream.copy(self.address as *mut u8, self.original as *const u8, self.bytes)
            }?;
            self.uploaded = !captured;
        }
        Ok(())
    }
}
