//! The argument of one launch. `device/layout.h` has its twin.

use std::mem::{MaybeUninit, offset_of};

use super::layout::{Message, Work};

const WORDS: usize = 503;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Task {
    /// Collectives that run in order, and beside them messages.
    Calls,
    /// Only copies its messages to `address`.
    Stash,
    Ferry,
}

/// Where a launch ends instead of waiting for a peer. The next one goes on from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Parks {
    Never,
    /// After the one round of its one work.
    AtMeeting,
    /// When none of its messages can move.
    WhenBlocked,
}

#[repr(C)]
pub struct Batch {
    team: u64,
    counters: u64,
    /// What the launch writes to its status as it ends, or 0 for nothing.
    pub ticket: u64,
    /// The address of the status's `followed`, or 0 to report in any case.
    pub followed: u64,
    /// The dock, or else where the messages are kept, unless among the items.
    address: u64,
    job: u64,
    messages: u32,
    works: u16,
    work_blocks: u16,
    pair_blocks: u16,
    task: Task,
    pub parks: Parks,
    /// Not zero if the launch before left these messages unfinished.
    pub resumes: u32,
    items: [MaybeUninit<u64>; WORDS],
}

impl Batch {
    /// The messages that fit into a batch without works.
    pub const MOST_MESSAGES: usize = 8 * WORDS / size_of::<Message>();

    /// Takes the addresses of the `Team` and of its area of counters.
    pub fn new(team: u64, counters: u64) -> Self {
        Self {
            team,
            counters,
            ticket: 0,
            followed: 0,
            address: 0,
            job: 0,
            messages: 0,
            works: 0,
            work_blocks: 0,
            pair_blocks: 0,
            task: Task::Calls,
            parks: Parks::Never,
            resumes: 0,
            items: [const { MaybeUninit::uninit() }; WORDS],
        }
    }

    /// Makes an empty batch announce `job` at the dock, and then do as the host commands.
    pub fn ferry(&mut self, dock: u64, job: u64, blocks: u32) {
        (self.task, self.address, self.job) = (Task::Ferry, dock, job);
        self.work_blocks = blocks as u16;
    }

    /// Makes an empty batch write messages to device memory, for a later one that has no room for
    /// them. Unlike a copy from the host, that leaves nothing to keep for as long as a graph lives.
    ///
    /// # Panics
    /// If there are over [`Self::MOST_MESSAGES`].
    pub fn stash(&mut self, messages: &[Message], address: u64) {
        assert!(self.set_messages(messages, 1), "too many messages for one launch");
        (self.task, self.address) = (Task::Stash, address);
    }

    /// False if there is no room, or if it already has messages.
    pub fn push_work(&mut self, work: Work) -> bool {
        let fits = self.messages == 0 && self.append(&[work]);
        if fits {
            self.works += 1;
            self.work_blocks = self.work_blocks.max(work.blocks as u16);
        }
        fits
    }

    /// Takes the messages, which need this many blocks. False if there is no room.
    pub fn set_messages(&mut self, messages: &[Message], blocks: u32) -> bool {
        let fits = self.append(messages);
        if fits {
            (self.messages, self.pair_blocks) = (messages.len() as u32, blocks as u16);
        }
        fits
    }

    /// Like [`Self::set_messages`], for `count` that were stashed.
    pub fn set_stashed_messages(&mut self, address: u64, count: usize, blocks: u32) {
        (self.address, self.messages, self.pair_blocks) = (address, count as u32, blocks as u16);
    }

    pub fn blocks(&self) -> u32 {
        u32::from(self.work_blocks + self.pair_blocks)
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        let has_messages = self.address == 0 || self.task == Task::Stash;
        let messages = if has_messages { self.messages as usize } else { 0 };
        offset_of!(Self, items) + self.bytes_of_works() + messages * size_of::<Message>()
    }

    fn bytes_of_works(&self) -> usize {
        usize::from(self.works) * size_of::<Work>()
    }

    fn append<T: Copy>(&mut self, items: &[T]) -> bool {
        let start = self.bytes_of_works() / 8;
        let Some(room) = self.items.get_mut(start..start + size_of_val(items) / 8) else {
            return false;
        };
        // SAFETY: `room` has the size of the items, and both kinds are aligned as words are.
        unsafe { room.as_mut_ptr().cast::<T>().copy_from(items.as_ptr(), items.len()) };
        true
    }
}

const _: () = assert!(size_of::<Batch>() == 4088);
