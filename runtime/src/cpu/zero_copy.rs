//! Lets the direct paths read a peer's input in place, if it is in a buffer from `ncclMemAlloc`.
//!
//! Each rank decides alone, and publishes its buffer in the inline data of a call's first round.
//! Peers never write to it, so a rank that aborts can reuse the buffer at once. Peers may then read
//! wrong data, so a zero-copy call ends with one more barrier, which confirms that no rank aborted.

use std::collections::HashMap;

use super::Task;
use super::shm_barrier::ShmBarrier;
use crate::Result;
use crate::base::os::{SharedMemory, buffers};

/// Smaller blocks are copied in less time than the extra barriers take.
pub(super) const SMALLEST_BLOCK: usize = 16 << 10;

/// A buffer's number, or 0 for none, and the input's offset in it.
type BufferRef = [u64; 2];

pub(super) struct ZeroCopy {
    /// Each peer's buffers that this rank has mapped, by their numbers.
    mapped: Vec<HashMap<u64, SharedMemory>>,
    /// The address of each peer's input in the running call, or null if it is copied.
    inputs: Vec<*const u8>,
    is_sharing: bool,
}

// SAFETY: the addresses are of mappings, which belong to no thread.
unsafe impl Send for ZeroCopy {}

impl ZeroCopy {
    pub(super) fn new(ranks: usize) -> Self {
        let mapped = (0..ranks).map(|_| HashMap::new()).collect();
        Self { mapped, inputs: vec![std::ptr::null(); ranks], is_sharing: false }
    }

    /// Publishes this rank's buffer before a call's first round. `may_share` is false if the call
    /// would overwrite the input while peers read it.
    pub(super) fn publish(&mut self, barrier: &ShmBarrier, task: &Task<'_>, may_share: bool) {
        self.is_sharing = false;
        if task.block_bytes >= SMALLEST_BLOCK {
            let bytes = task.block_bytes * task.collective.input_blocks(task.ranks) as usize;
            let is_usable = may_share && !task.arithmetic.scales();
            let found = is_usable.then(|| buffers::find(task.input, bytes)).flatten();
            self.is_sharing = found.is_some();
            let buffer: BufferRef =
                found.map_or([0, 0], |(number, offset)| [number, offset as u64]);
            // SAFETY: the inline data is aligned, and large enough for a `BufferRef`.
            unsafe { barrier.next_inline_data().cast::<BufferRef>().write(buffer) };
        }
    }

    /// Maps the buffers that peers published in that round. Returns whether any rank shares its
    /// input.
    pub(super) async fn map_peers(
        &mut self,
        barrier: &ShmBarrier,
        task: &Task<'_>,
    ) -> Result<bool> {
        let mut any = self.is_sharing;
        for peer in task.peers() {
            self.inputs[peer] = std::ptr::null();
            if task.block_bytes < SMALLEST_BLOCK {
                continue;
            }
            // SAFETY: the peer made the same call, so it wrote a `BufferRef`.
            let [number, offset] =
                unsafe { barrier.inline_data_of(peer).cast::<BufferRef>().read() };
            if number != 0 {
                let mapped = &mut self.mapped[peer];
                if !mapped.contains_key(&number) {
                    let mapping =
                        Box::pin(task.ctx.connector().map_buffer(peer as u32, number)).await?;
                    mapped.retain(|number, _| mapping.live.contains(number));
                    mapped.insert(number, mapping.memory);
                }
                (self.inputs[peer], any) = (mapped[&number].at(offset as usize), true);
            }
        }
        Ok(any)
    }

    #[inline]
    pub(super) fn is_sharing(&self) -> bool {
        self.is_sharing
    }

    #[inline]
    pub(super) fn input_of(&self, peer: usize) -> Option<*const u8> {
        Some(self.inputs[peer]).filter(|input| !input.is_null())
    }
}
