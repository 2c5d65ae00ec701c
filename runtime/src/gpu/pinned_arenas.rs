//! The one-shot LL path for a host whose GPUs lack peer access.
//!
//! A plan's hop costs several round trips over PCIe, and this path needs one. So the parts of the
//! arenas that it uses lie in pinned memory, which all ranks map.

use std::sync::Arc;

use rcx_kernels::gpu::abi::{Area, Areas, MAILBOX_BYTES};

use super::arena::ArenaLayout;
use super::config::KernelConfig;
use super::pinned::PinnedMemory;
use super::resources::Resources;
use crate::Result;
use crate::base::os::lock;
use crate::control::CommShared;
use crate::types::channel::ChannelId;

const LINE: u32 = 128;
/// Beyond this many rows from one rank to all its peers, a plan is faster, since it sends less.
const MOST_ROWS_SENT: u32 = 4;
const MOST_RANKS: u32 = 8;

pub(super) struct PinnedArenas {
    /// This GPU's address for the first rank's arena, and the bytes from one arena to the next.
    start: u64,
    stride: u32,
    pub largest_block: u64,
}

impl PinnedArenas {
    /// For ranks without direct paths, which all call it together. It points `layout` at the new
    /// memory, unless the ranks cannot share any.
    pub async fn open(
        config: &KernelConfig,
        layout: &mut ArenaLayout,
        resources: &Resources,
        shared: &CommShared,
    ) -> Result<Option<Self>> {
        let ArenaLayout { ranks, row_bytes, .. } = *layout;
        let is_small_host = layout.team_size == ranks && ranks <= MOST_RANKS;
        if !is_small_host || ranks == 1 || config.is_shm_disabled || config.is_time_sliced {
            return Ok(None);
        }
        let largest_block =
            (MOST_ROWS_SENT * row_bytes / (ranks - 1)).min(layout.plan_ctas * row_bytes);
        (layout.ll_ctas, layout.ll_rows) = (largest_block.div_ceil(row_bytes), 1);
        let mut stride = 0;
        let mut area = |parts: u32, bytes_per_rank: u32| {
            let bytes_per_cta = (ranks * bytes_per_rank).next_multiple_of(LINE);
            stride += parts * bytes_per_cta;
            Area { offset: stride - parts * bytes_per_cta, bytes_per_cta }
        };
        layout.areas = Areas {
            arrivals: area(layout.ll_ctas, 8),
            signatures: area(2, MAILBOX_BYTES),
            ll_buf: area(layout.ll_ctas, 4 * row_bytes),
            ..layout.areas
        };

        let (connector, bytes) = (shared.connector(None), (ranks * stride) as usize);
        let memory = connector.share_on_host(c"rcx-ll", ChannelId::PinnedArenas, bytes).await?;
        let memory = PinnedMemory::of(resources.arena.gpu(), Arc::new(memory))?;
        let start = memory.on_gpu(memory.at::<u8>(0));
        lock(&resources.fifo_memory).push(memory);
        Ok(Some(Self { start, stride, largest_block: largest_block.into() }))
    }

    pub fn of_rank(&self, rank: usize) -> u64 {
        self.start + rank as u64 * u64::from(self.stride)
    }
}
