//! How many blocks a communicator's kernels use, and how its arena is divided among them.

use std::fmt;

use rcx_kernels::gpu::layout::{
    Area, Areas, CELLS, COUNTERS_BYTES, FERRY_BLOCKS, OFFER_BYTES, PAIR_DEPTH, PAIR_FLAGS_BYTES,
    SIGNATURE_PACKETS_BYTES, Team, VECTOR,
};

const LINE: u32 = 128;
/// An arena has whole pages to itself. Peers may touch it after its owner has freed it, and their
/// mappings keep those pages from being handed out again.
const PAGE: u32 = 2 << 20;
const MOST_PLAN_BLOCKS: u32 = 64;
/// Blocks times ranks, which the inbox grows with.
const MOST_INBOXES: u32 = 256;
const PLAN_FLAGS: u32 = 2048;
const PLAN_PACKETS_BYTES: u32 = 64 << 10;
const PLAN_SLOTS_BYTES: u32 = 256 << 10;
const SCRATCH_BYTES: u32 = 256 << 10;
const PAIR_SLOTS_BYTES_PER_THREAD: u32 = 1 << 10;

/// How a communicator's kernels get their peers' data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    /// From their arenas, and they wait for it.
    Spinning,
    /// From their arenas, and they end if it is not there. A direct path has this many times the
    /// resident blocks.
    Parking { waves: u32 },
    /// Through host memory. Only a host's ranks may form a team, and only for the direct paths.
    Ferrying,
}

/// The same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub mode: Mode,
    /// In the team.
    pub ranks: u32,
    pub threads: u32,
    pub warps: u32,
    /// The most for a collective, which only the direct paths use.
    pub blocks: u32,
    pub packet_blocks: u32,
    pub plan_blocks: u32,
    pub pair_blocks: u32,
    pub pair_crews: u32,
    pub pair_slot_bytes: u32,
    pub areas: Areas,
    pub arena_bytes: usize,
}

impl Geometry {
    pub fn new(ranks: u32, resident: u32, mode: Mode, threads: u32, warps: u32) -> Self {
        let (blocks, for_packets, for_plans) = match mode {
            Mode::Spinning => (resident, resident, resident),
            Mode::Parking { waves } => (resident * waves, 0, resident),
            Mode::Ferrying => (resident, resident, 0),
        };
        let direct = |blocks: u32| if ranks <= CELLS { blocks } else { 0 };
        let packet_blocks = direct(for_packets).min(MOST_INBOXES / ranks);
        let plan_blocks =
            for_plans.min(if ranks <= CELLS { MOST_PLAN_BLOCKS } else { MOST_PLAN_BLOCKS / 2 });
        let pair_blocks = for_plans.div_ceil(4);
        let peers = (ranks - 1).max(1);
        let pair_crews = (warps / peers.next_power_of_two()).max(1);
        let pair_slots = pair_crews * peers * PAIR_DEPTH;
        let pair_slot_bytes = 1 << (threads * PAIR_SLOTS_BYTES_PER_THREAD / pair_slots).ilog2();

        let mut end = size_of::<Team>() as u32;
        let mut area = |parts: u32, bytes_per_block: u32| {
            let offset = end.next_multiple_of(LINE);
            end = offset + parts * bytes_per_block;
            Area { offset, bytes_per_block }
        };
        let areas = Areas {
            counters: area(blocks, COUNTERS_BYTES),
            arrivals: area(blocks, (8 * ranks).next_multiple_of(LINE)),
            signatures: area(2, ranks * SIGNATURE_PACKETS_BYTES),
            offers: area(direct(blocks), (ranks * OFFER_BYTES).next_multiple_of(LINE)),
            inbox: area(packet_blocks, 2 * ranks * threads * 2 * VECTOR),
            plan_flags: area(plan_blocks, 8 * PLAN_FLAGS),
            plan_packets: area(plan_blocks, PLAN_PACKETS_BYTES),
            pair_flags: area(pair_blocks, pair_crews * peers * PAIR_FLAGS_BYTES),
            outbox: area(direct(blocks), 2 * CELLS * threads * VECTOR),
            plan_slots: area(plan_blocks, PLAN_SLOTS_BYTES),
            scratch: area(plan_blocks, SCRATCH_BYTES),
            pair_slots: area(pair_blocks, pair_slots * pair_slot_bytes),
        };
        Self {
            mode,
            ranks,
            threads,
            warps,
            blocks,
            packet_blocks,
            plan_blocks,
            pair_blocks,
            pair_crews,
            pair_slot_bytes,
            areas,
            arena_bytes: end.next_multiple_of(PAGE) as usize,
        }
    }

    pub fn has_direct_paths(&self) -> bool {
        self.ranks <= CELLS
    }

    pub fn has_zero_copy(&self) -> bool {
        self.mode == Mode::Spinning && (2..=CELLS).contains(&self.ranks)
    }

    pub fn parks(&self) -> bool {
        matches!(self.mode, Mode::Parking { .. })
    }

    pub fn ferry_blocks(&self) -> u32 {
        self.blocks.min(FERRY_BLOCKS as u32)
    }

    /// A vector for each thread of a block.
    pub fn row_bytes(&self) -> u32 {
        self.threads * VECTOR
    }

    /// The blocks for `bytes` at `each` a block: at least one, and at most `most`.
    pub fn blocks_for(bytes: u64, each: u32, most: u32) -> u32 {
        bytes.div_ceil(each.into()).clamp(1, most.into()) as u32
    }
}

impl fmt::Display for Geometry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { blocks, arena_bytes, ranks, .. } = self;
        write!(
            formatter,
            "each rank uses up to {blocks} GPU blocks and {} MiB",
            arena_bytes >> 20
        )?;
        match self.mode {
            Mode::Spinning => Ok(()),
            Mode::Parking { .. } => {
                write!(formatter, "; ranks take turns on a GPU, so their streams do the waiting")
            }
            Mode::Ferrying => {
                write!(formatter, "; data goes through host memory, in teams of {ranks}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arena_for_16_ranks_leaves_room_for_the_rest_within_32_mb() {
        for (resident, mode) in [(128, Mode::Spinning), (64, Mode::Parking { waves: 8 })] {
            let bytes = Geometry::new(16, resident, mode, 256, 8).arena_bytes;
            assert!(bytes <= 28 << 20, "{mode:?}: {bytes}");
        }
    }
}
