//! Packs the executor's items for a group into as few kernel launches as keep their order.
//!
//! The CTAs of one launch do not wait for each other, so a collective that touches what an earlier
//! one in the launch writes, or writes what it reads, starts the next launch. So does one on
//! registered buffers. Sends and receives wait for no collective of their group: they join its only
//! launch, or else run on a [forked stream](super::fork).

use std::ops::Range;
use std::sync::Mutex;

use rcx_kernels::gpu::abi::{DevWork, ITEM_WORDS, KernelArgs, Message, P2pArgs, Queue, Task};
use rcx_kernels::gpu::{Result, StreamRef};

use super::scratch::ScratchBuf;
use super::setup::DeviceComm;
use super::time_sliced;
use super::timing::TimedLaunches;
use crate::base::os::lock;

/// Launches that move more than this always write their number to host memory as they end. Smaller
/// ones may leave that to the next launch.
const LARGEST_BRIEF: u64 = 1 << 20;

#[expect(clippy::large_enum_variant, reason = "nearly every item is a work")]
pub(super) enum Item {
    /// A collective, with its plan's place in the store.
    Work { work: DevWork, stored: Option<usize>, footprint: Footprint },
    /// Sends and receives, which come last and run beside the other items.
    Messages(P2pArgs),
    /// Messages that need a launch to themselves, and the number of the collective that they end.
    Alone(P2pArgs, Option<u64>),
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

/// Builds up one launch. Only [`enqueue`] makes one, so that function's contract covers every
/// launch.
pub(super) struct Packer<'a> {
    pub comm: &'a DeviceComm,
    pub stream: StreamRef<'a>,
    pub args: KernelArgs,
    footprints: Vec<&'a Footprint>,
    /// The bytes that the launch's collectives move.
    bytes: u64,
    messages: Messages,
    timed: &'a mut TimedLaunches,
}

/// Where the group's sends and receives will run.
#[derive(Clone, Copy, PartialEq)]
enum Messages {
    None,
    InFirstLaunch,
    Forked,
}

/// # Safety
/// The items were made for this communicator, and their buffers stay valid until the stream has run
/// them.
pub(super) unsafe fn enqueue(
    comm: &DeviceComm,
    items: &[Item],
    stream: StreamRef,
    timed: &mut TimedLaunches,
) -> Result<()> {
    let has_messages = matches!(items.last(), Some(Item::Messages(_)));
    let messages = if has_messages { Messages::InFirstLaunch } else { Messages::None };
    let mut packer = Packer {
        comm,
        stream,
        args: empty_args(comm),
        footprints: Vec::new(),
        bytes: 0,
        messages,
        timed,
    };
    for item in items {
        match item {
            Item::Work { work, .. } if comm.suspends => {
                time_sliced::launch_work(&mut packer, work)?
            }
            Item::Work { work, footprint, .. } => packer.push_work(work, footprint)?,
            Item::Messages(p2p) => match std::mem::replace(&mut packer.messages, Messages::None) {
                Messages::Forked => packer.fork_messages(p2p)?,
                _ => packer.launch_messages(p2p, 0)?,
            },
            Item::Alone(p2p, ends_call) => {
                packer.flush()?;
                packer.launch_messages(p2p, ends_call.unwrap_or(0))?;
            }
        }
    }
    packer.flush()
}

fn empty_args(comm: &DeviceComm) -> KernelArgs {
    KernelArgs::new(comm.arena(), comm.arena() + u64::from(comm.layout.areas.counters.offset))
}

/// Allocates enough for any launch of so many messages to [`spill`] them.
pub(super) fn reserve_spill(comm: &DeviceComm, messages: usize) -> Result<()> {
    // Under GPUDirect, a message may have a part in each of two queues.
    let bytes = 2 * messages * (size_of::<Queue>() + size_of::<Message>());
    let mut all = comm.resources.spilled_args.iter().filter(|_| bytes > 0);
    all.try_for_each(|it| lock(it).room(comm.gpu(), bytes).map(drop))
}

/// Enqueues launches that write messages for which one launch has no room, and returns where.
fn spill(
    comm: &DeviceComm,
    p2p: &P2pArgs,
    scratch: &Mutex<ScratchBuf>,
    stream: StreamRef,
) -> Result<u64> {
    let words = p2p.words();
    let address = lock(scratch).room(comm.gpu(), 8 * words.len())?.start;
    for (part, place) in words.chunks(ITEM_WORDS).zip((address..).step_by(8 * ITEM_WORDS)) {
        // SAFETY: the launch writes only the scratch, which has room for all the words and lives
        // as long as the arena.
        unsafe { comm.kernel.launch(&KernelArgs::spill(part, place), stream, false) }?;
    }
    Ok(address)
}

impl<'a> Packer<'a> {
    fn push_work(&mut self, work: &DevWork, footprint: &'a Footprint) -> Result<()> {
        let conflicts = |it: &&Footprint| it.disturbs(footprint) || footprint.disturbs(it);
        if work.is_registered || self.footprints.iter().any(conflicts) {
            self.flush()?;
        }
        while !self.args.push_work(*work) {
            self.flush()?;
        }
        self.footprints.push(footprint);
        self.bytes += work.bytes;
        Ok(())
    }

    /// Puts all sends and receives in one launch, since a peer may need the last one first.
    fn launch_messages(&mut self, p2p: &P2pArgs, ends_call: u64) -> Result<()> {
        // Beside collectives, they get only the CTAs that the communicator has reserved for that.
        let ctas =
            if self.args.ctas() > 0 { p2p.ctas.min(self.comm.ctas_beside_works) } else { p2p.ctas };
        if !self.args.set_p2p(p2p, ctas) {
            let scratch = &self.comm.resources.spilled_args[0];
            self.args.set_spilled(spill(self.comm, p2p, scratch, self.stream)?);
        }
        if self.comm.suspends {
            time_sliced::launch_messages(self, p2p)?;
        }
        self.args.ends_call = ends_call;
        self.flush()
    }

    /// The messages are launched after the collectives, though they do not wait for them. Where two
    /// streams share a hardware queue, they then keep NCCL's order, on which a peer may rely.
    fn fork_messages(&mut self, p2p: &P2pArgs) -> Result<()> {
        self.flush()?;
        let (comm, timed_group) = (self.comm, self.timed.add());
        lock(&comm.resources.fork).run_and_join(self.stream, |forked| {
            let mut args = empty_args(comm);
            (args.task, args.timed_group) = (Task::ForkedMessages, timed_group);
            if !args.set_p2p(p2p, p2p.ctas.min(comm.ctas_beside_works)) {
                args.set_spilled(spill(comm, p2p, &comm.resources.spilled_args[1], forked)?);
            }
            // SAFETY: `args` points to the calls' buffers and the communicator's resources. Both
            // stay valid until the program's stream, which joins this one, has run the group.
            unsafe { comm.kernel.launch(&args, forked, false) }
        })?;
        // Either stream may finish last, so an empty launch after both reports the group's end.
        self.args.set_p2p(&P2pArgs::default(), 1);
        self.flush()
    }

    /// Launches the kernel with `args`, and keeps them for a relaunch.
    pub fn launch(&mut self) -> Result<()> {
        let DeviceComm { resources, kernel, suspends, .. } = self.comm;
        if self.messages == Messages::InFirstLaunch {
            lock(&resources.fork).mark(self.stream)?;
            self.messages = Messages::Forked;
        }
        self.args.timed_group = self.timed.add();
        let status = resources.status();
        let is_brief = !suspends && (1..=LARGEST_BRIEF).contains(&self.bytes);
        if self.bytes == 0 {
            // A launch of messages alone may report no collective, so the one before it must.
            resources.launches.end_run();
        }
        resources.launches.with_number(status, |number, is_in_queue| {
            self.args.launch_seq = number;
            if is_brief && is_in_queue {
                self.args.followed = resources.status_page.on_gpu(&status.followed);
            }
            // SAFETY: `args` points to the communicator's resources, which are freed only once its
            // kernels have ended, and to the calls' buffers, which stay valid until they have run.
            unsafe { kernel.launch(&self.args, self.stream, number != 0) }
        })
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.args.ctas() > 0 {
            self.launch()?;
            self.args = empty_args(self.comm);
        }
        self.footprints.clear();
        self.bytes = 0;
        Ok(())
    }
}
