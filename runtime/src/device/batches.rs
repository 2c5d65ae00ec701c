//! Packs a group's calls into as few launches as keep their order.
//!
//! The blocks of one launch do not wait for each other, so a collective that touches what an
//! earlier one in the launch writes, or writes what it reads, starts the next launch.

use std::ops::Range;

use rcx_kernels::gpu::layout::{Batch, Message, Work};
use rcx_kernels::gpu::{Result, StreamRef};

use super::geometry::Geometry;
use super::open::Opened;

/// A collective.
pub(super) struct Item {
    pub work: Work,
    /// The pieces of an `AllToAllV`.
    pub runs: Vec<Vec<Message>>,
    /// Its program's place in the store.
    pub stored: Option<usize>,
    pub footprint: Footprint,
}

#[derive(Clone, Default)]
pub(super) struct Footprint {
    pub reads: [Range<u64>; 3],
    pub writes: Range<u64>,
}

impl Footprint {
    /// For a collective that must have a launch to itself.
    pub const EVERYTHING: Self = Self { reads: [0..0, 0..0, 0..0], writes: 0..u64::MAX };

    /// From the first byte to the last that the messages send, and that they receive.
    pub fn of_messages(runs: &[Vec<Message>]) -> Self {
        let extent = |is_send: u32| {
            let used = runs.iter().flatten().filter(|it| it.is_send == is_send && it.bytes > 0);
            let ranges = used.map(|it| it.data..it.data + it.bytes);
            ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
        };
        Self { reads: [extent(1), 0..0, 0..0], writes: extent(0) }
    }

    fn disturbs(&self, other: &Self) -> bool {
        let meets = |it: &Range<u64>| it.start.max(self.writes.start) < it.end.min(self.writes.end);
        self.writes.end == u64::MAX || meets(&other.writes) || other.reads.iter().any(meets)
    }
}

struct Packer<'a> {
    opened: &'a Opened,
    stream: StreamRef<'a>,
    batch: Batch,
    footprints: Vec<&'a Footprint>,
}

/// Launches the collectives in order, and the sends and receives beside the last of them.
///
/// # Safety
/// All were made for this arena, and their buffers stay valid until the stream has run them.
pub(super) unsafe fn enqueue(
    opened: &Opened,
    items: &[Item],
    runs: &[Vec<Message>],
    stream: StreamRef,
) -> Result<()> {
    let team = opened.resources.arena.as_ptr() as u64;
    let batch = Batch::new(team, team + u64::from(opened.geometry.areas.counters.offset));
    let mut packer = Packer { opened, stream, batch, footprints: Vec::new() };
    for Item { work, runs, footprint, .. } in items {
        if packer.footprints.iter().any(|it| it.disturbs(footprint) || footprint.disturbs(it)) {
            packer.flush()?;
        }
        while !packer.batch.push_work(*work) {
            packer.flush()?;
        }
        packer.push_messages(runs)?;
        packer.footprints.push(footprint);
    }
    packer.push_messages(runs)?;
    packer.flush()
}

impl Packer<'_> {
    fn push_messages(&mut self, runs: &[Vec<Message>]) -> Result<()> {
        let Geometry { pair_slot_bytes, pair_crews, pair_blocks, .. } = self.opened.geometry;
        for run in runs {
            let bytes = run.iter().map(|message| message.bytes).max().unwrap_or(0);
            let blocks = Geometry::blocks_for(bytes, pair_slot_bytes * pair_crews, pair_blocks);
            while !self.batch.push_messages(run, blocks) {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.batch.blocks() > 0 {
            // SAFETY: only `enqueue` makes a packer, and its caller vouches for the batch.
            unsafe { self.opened.kernel.launch(&self.batch, self.stream) }?;
        }
        self.batch.clear();
        self.footprints.clear();
        Ok(())
    }
}
