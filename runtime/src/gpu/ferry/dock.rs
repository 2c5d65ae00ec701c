//! The thread's side of the pinned memory: commands for the kernel, and room for data.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Poll;
use std::time::{Duration, Instant};

use rcx_kernels::gpu::layout::{self, DOCK_DEPTH, Direction, Transfer};

use crate::base::wait::{self, SpinPolicy};
use crate::gpu::geometry::Geometry;
use crate::gpu::page::HostPage;

/// A kernel cannot end a sleep.
const NAP: Duration = Duration::from_micros(20);
const HEADER_BYTES: usize = 4096;
/// Two slices are under way at once, each with an input and an output.
const STAGES: usize = 4;
const SLOTS: usize = 8;
const STAGE_BYTES_PER_THREAD: usize = 8 << 10;
const SLOT_BYTES_PER_THREAD: usize = 1 << 10;
/// So that a stage holds at least a few vectors of every rank's block.
const STAGE_BYTES_PER_RANK: usize = 64;

/// The same on all ranks.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub stage: usize,
    pub slot: usize,
    blocks: usize,
}

impl Sizes {
    pub fn new(geometry: &Geometry, ranks: u32) -> Self {
        let threads = geometry.threads as usize;
        Self {
            stage: (threads * STAGE_BYTES_PER_THREAD)
                .max((ranks as usize + 1) * STAGE_BYTES_PER_RANK),
            slot: threads * SLOT_BYTES_PER_THREAD,
            blocks: geometry.ferry_blocks() as usize,
        }
    }

    pub fn page_bytes(&self) -> usize {
        HEADER_BYTES + STAGES * self.stage + SLOTS * self.slot
    }
}

/// Rows of `bytes` each, which lie `stride` apart on the device.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub device: u64,
    pub stride: usize,
    pub bytes: usize,
    pub count: usize,
}

impl Rows {
    pub fn one(device: u64, bytes: usize) -> Self {
        Self { device, stride: 0, bytes, count: 1 }
    }
}

pub(super) struct Dock<'a> {
    page: &'a HostPage,
    pub sizes: Sizes,
    spin_policy: SpinPolicy,
    posted: Cell<u64>,
    free_slots: RefCell<Vec<usize>>,
}

/// Room for a piece of a message, until it is dropped.
pub(super) struct Slot<'a> {
    dock: &'a Dock<'a>,
    index: usize,
}

impl<'a> Dock<'a> {
    /// The page has [`Sizes::page_bytes`], and no other dock.
    pub fn new(page: &'a HostPage, sizes: Sizes, spin_policy: SpinPolicy) -> Self {
        Self {
            page,
            sizes,
            spin_policy,
            posted: Cell::new(0),
            free_slots: RefCell::new((0..SLOTS).collect()),
        }
    }

    fn shared(&self) -> &layout::Dock {
        // SAFETY: the page begins with a dock, for which zeros are valid.
        unsafe { &*self.page.at(0) }
    }

    /// The job of a launch that has just started.
    pub fn take_job(&self) -> Option<u64> {
        let job = &self.shared().job;
        (job.load(Acquire) != 0).then(|| job.swap(0, Acquire))
    }

    /// Room for one element.
    pub fn scalar(&self) -> *mut u8 {
        self.page.at(size_of::<layout::Dock>())
    }

    /// The input and the output of a slice, which the one after the next gets too.
    pub fn stages(&self, slice: usize) -> [*mut u8; 2] {
        [0, 1].map(|it| self.page.at(HEADER_BYTES + (slice % 2 * 2 + it) * self.sizes.stage))
    }

    pub async fn slot(&self) -> Slot<'_> {
        Slot { dock: self, index: self.until(|| self.free_slots.borrow_mut().pop()).await }
    }

    /// Has the kernel copy the rows to or from `host`, which lies in the page. Returns a number for
    /// [`Self::finish`]. Transfers overlap, so one that needs another must wait for it.
    pub async fn post(&self, direction: Direction, rows: Rows, host: *mut u8) -> u64 {
        if rows.bytes * rows.count > 0 || direction == Direction::End {
            let has_room = || (self.posted.get() - self.done() < DOCK_DEPTH as u64).then_some(());
            self.until(has_room).await;
            let transfer = Transfer {
                device: rows.device,
                host: self.page.on_gpu(host),
                stride: rows.stride as u64,
                bytes: rows.bytes as u32,
                rows: rows.count as u32,
                direction,
            };
            let (queue, number) = (&self.shared().queue, self.posted.get());
            // SAFETY: every block is done with what was there, and reads it again only once posted.
            unsafe { queue.transfers[number as usize % DOCK_DEPTH].get().write(transfer) };
            self.posted.set(number + 1);
            queue.posted.store(number + 1, Release);
        }
        self.posted.get()
    }

    /// Waits for a transfer and all before it.
    pub async fn finish(&self, number: u64) {
        self.until(|| (self.done() >= number).then_some(())).await;
    }

    pub async fn copy(&self, direction: Direction, rows: Rows, host: *mut u8) {
        self.finish(self.post(direction, rows, host).await).await;
    }

    /// Lets the launch end, once it has done what was posted.
    pub async fn end_launch(&self) {
        self.post(Direction::End, Rows::one(0, 0), self.scalar()).await;
    }

    fn done(&self) -> u64 {
        self.shared().done[..self.sizes.blocks].iter().map(|it| it.load(Acquire)).min().unwrap_or(0)
    }

    async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> T {
        poll_fn(|_| {
            let Some(found) = look() else {
                wait::set_spin_policy(self.spin_policy);
                wait::wake_at(Instant::now() + NAP);
                return Poll::Pending;
            };
            wait::note_progress();
            Poll::Ready(found)
        })
        .await
    }
}

impl Slot<'_> {
    pub fn start(&self) -> *mut u8 {
        let Sizes { stage, slot, .. } = self.dock.sizes;
        self.dock.page.at(HEADER_BYTES + STAGES * stage + self.index * slot)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.dock.free_slots.borrow_mut().push(self.index);
    }
}
