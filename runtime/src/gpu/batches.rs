//! Packs a group's calls into as few launches as keep their order.
//!
//! The blocks of one launch do not wait for each other, so a collective that touches what an
//! earlier one in the launch writes, or writes what it reads, starts the next launch. So does
//! one that offers its buffers.

use std::ops::Range;

use rcx_kernels::gpu::layout::{Batch, Message, Work};
use rcx_kernels::gpu::{Result, StreamRef};

use super::geometry::{Geometry, Mode};
use super::open::Opened;
use super::parking;
use crate::base::os::lock;

/// A longer call always tells the host that it has finished, since that costs it little.
const LARGEST_BRIEF: u64 = 1 << 20;

#[expect(clippy::large_enum_variant, reason = "nearly every item is a work")]
pub(super) enum Item {
    /// A collective, with its program's place in the store.
    Work {
        work: Work,
        stored: Option<usize>,
        footprint: Footprint,
    },
    /// They run beside the works before them.
    Messages(Vec<Message>),
    Copy {
        from: Range<u64>,
        to: u64,
    },
    /// A job that the ferry knows by this number.
    Ferry {
        dock: u64,
        job: u64,
    },
}

#[derive(Clone, Default)]
pub(super) struct Footprint {
    pub reads: [Range<u64>; 3],
    pub writes: Range<u64>,
}

impl Footprint {
    /// For a collective that must have a launch to itself.
    pub const EVERYTHING: Self = Self { reads: [0..0, 0..0, 0..0], writes: 0..u64::MAX };

    pub fn overwrites_input(&self) -> bool {
        self.reads.iter().any(|it| self.writes_to(it))
    }

    fn disturbs(&self, other: &Self) -> bool {
        self.writes.end == u64::MAX
            || self.writes_to(&other.writes)
            || other.reads.iter().any(|it| self.writes_to(it))
    }

    fn writes_to(&self, range: &Range<u64>) -> bool {
        range.start.max(self.writes.start) < range.end.min(self.writes.end)
    }
}

/// Only [`enqueue`] makes one, so its caller vouches for every batch.
pub(super) struct Packer<'a> {
    pub opened: &'a Opened,
    pub stream: StreamRef<'a>,
    pub batch: Batch,
    footprints: Vec<&'a Footprint>,
    /// What the batch's collectives move.
    bytes: u64,
}

/// # Safety
/// The items were made for this arena, and their buffers stay valid until the stream has run them.
pub(super) unsafe fn enqueue(opened: &Opened, items: &[Item], stream: StreamRef) -> Result<()> {
    let (batch, footprints) = (empty_batch(opened), Vec::new());
    let mut packer = Packer { opened, stream, batch, footprints, bytes: 0 };
    for item in items {
        match item {
            Item::Work { work, .. } if opened.geometry.parks() => {
                parking::launch_work(&mut packer, work)?
            }
            Item::Work { work, footprint, .. } => packer.push_work(work, footprint)?,
            Item::Messages(messages) => {
                packer.set_messages(messages)?;
                if opened.geometry.parks() {
                    parking::launch_messages(&mut packer, messages)?;
                }
                packer.flush()?;
            }
            Item::Copy { from, to } => {
                packer.flush()?;
                // SAFETY: as the caller promises.
                unsafe {
                    stream.copy(
                        *to as *mut u8,
                        from.start as *const u8,
                        (from.end - from.start) as usize,
                    )
                }?;
            }
            Item::Ferry { dock, job } => {
                packer.flush()?;
                packer.batch.ferry(*dock, *job, opened.geometry.ferry_blocks());
                packer.flush()?;
            }
        }
    }
    packer.flush()
}

fn empty_batch(opened: &Opened) -> Batch {
    let team = opened.resources.arena.as_ptr() as u64;
    Batch::new(team, team + u64::from(opened.geometry.areas.counters.offset))
}

impl<'a> Packer<'a> {
    fn push_work(&mut self, work: &Work, footprint: &'a Footprint) -> Result<()> {
        let conflicts = |it: &&Footprint| it.disturbs(footprint) || footprint.disturbs(it);
        if work.offers || self.footprints.iter().any(conflicts) {
            self.flush()?;
        }
        while !self.batch.push_work(*work) {
            self.flush()?;
        }
        self.footprints.push(footprint);
        self.bytes += work.bytes;
        Ok(())
    }

    /// However many they are they share one launch, since a peer may need the last one first.
    fn set_messages(&mut self, messages: &[Message]) -> Result<()> {
        let Opened { geometry, resources, kernel, .. } = self.opened;
        let bytes = messages.iter().map(|message| message.bytes).max().unwrap_or(0);
        let each = geometry.pair_slot_bytes * geometry.pair_crews;
        let blocks = Geometry::blocks_for(bytes, each, geometry.pair_blocks);
        if !self.batch.set_messages(messages, blocks) {
            let address = lock(&resources.stash).room(self.opened.gpu(), size_of_val(messages))?;
            let places = (address..).step_by(Batch::MOST_MESSAGES * size_of::<Message>());
            for (part, place) in messages.chunks(Batch::MOST_MESSAGES).zip(places) {
                let mut stash = empty_batch(self.opened);
                stash.stash(part, place);
                // SAFETY: it writes only the spare memory, which lives as long as the arena.
                unsafe { kernel.launch(&stash, self.stream, false) }?;
            }
            self.batch.set_stashed_messages(address, messages.len(), blocks);
        }
        Ok(())
    }

    /// Launches the batch, and keeps it.
    pub fn launch(&mut self) -> Result<()> {
        let Opened { resources, geometry, kernel, .. } = self.opened;
        let status = resources.status();
        let is_brief = geometry.mode == Mode::Spinning && (1..=LARGEST_BRIEF).contains(&self.bytes);
        if self.bytes == 0 {
            // It would not say which collective has finished.
            resources.progress.end_run();
        }
        resources.progress.with_ticket(status, |ticket, is_in_queue| {
            self.batch.ticket = ticket;
            if is_brief && is_in_queue {
                self.batch.followed = resources.status_page.on_gpu(&status.followed);
            }
            // SAFETY: the caller of `enqueue` vouches for the batch.
            unsafe { kernel.launch(&self.batch, self.stream, ticket != 0) }
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.batch.blocks() > 0 {
            self.launch()?;
            self.batch = empty_batch(self.opened);
        }
        self.footprints.clear();
        self.bytes = 0;
        Ok(())
    }
}
