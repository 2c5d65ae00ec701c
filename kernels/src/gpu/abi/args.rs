//! The argument of one launch.

use std::mem::{MaybeUninit, offset_of};

use bytemuck::{NoUninit, cast_slice};

use super::{BytePtr, DevWork, Message, Queue, WordPtr};

pub const ITEM_WORDS: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Task {
    /// Collectives that run in order, and beside them sends and receives.
    Calls,
    /// Sends and receives on a stream of their own, while other launches run their group's
    /// collectives.
    ForkedMessages,
    /// Only copies its items to `spilled`.
    Spill,
    /// Its items are pairs of addresses. It copies a word from the second of each to the first.
    Probe,
    /// Its items are the addresses of three [`LineTest`](super::LineTest)s.
    TestLines,
}

/// Where a time-sliced launch ends instead of waiting for a peer. The next one goes on from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Suspends {
    Never,
    /// After the one step of its one work.
    AtBarrier,
    /// When none of its messages can move.
    WhenBlocked,
}

/// The items are the works, then the queues, and then the messages.
#[repr(C)]
pub struct KernelArgs {
    comm: BytePtr,
    counters: BytePtr,
    /// What the launch writes to its status as it ends, or 0 for nothing.
    pub launch_seq: u64,
    /// The address of the status's `followed`, or 0 to write the number in any case.
    pub followed: WordPtr,
    /// The number of the collective that the messages make up, or 0.
    pub ends_call: u64,
    /// The number that the launch writes to its communicator's [`Timings`](super::Timings), or 0
    /// if it is not timed.
    pub timed_group: u64,
    /// Where the queues and messages lie, or 0 if they are among the items.
    spilled: BytePtr,
    item_words: u32,
    queues: u32,
    messages: u32,
    /// The first messages are this many pairs of a receive and a send within the rank.
    self_copies: u32,
    works: u16,
    work_ctas: u16,
    p2p_ctas: u16,
    pub task: Task,
    pub suspends: Suspends,
    /// Not zero if the launch before left these messages unfinished.
    pub resumes: u64,
    items: [MaybeUninit<u64>; ITEM_WORDS],
}

/// The sends and receives of one launch.
#[derive(Default)]
pub struct P2pArgs {
    pub queues: Vec<Queue>,
    pub messages: Vec<Message>,
    /// The first messages are this many pairs of a receive and a send within the rank.
    pub self_copies: u32,
    /// The CTAs that they can keep busy.
    pub ctas: u32,
}

impl P2pArgs {
    /// The queues and the messages, as the kernel reads them.
    pub fn words(&self) -> Vec<u64> {
        [cast_slice(&self.queues), cast_slice(&self.messages)].concat()
    }
}

impl KernelArgs {
    /// Takes the addresses of the `DevComm` and of its area of counters.
    pub fn new(comm: BytePtr, counters: BytePtr) -> Self {
        Self {
            comm,
            counters,
            launch_seq: 0,
            followed: 0,
            ends_call: 0,
            timed_group: 0,
            spilled: 0,
            item_words: 0,
            queues: 0,
            messages: 0,
            self_copies: 0,
            works: 0,
            work_ctas: 0,
            p2p_ctas: 0,
            task: Task::Calls,
            suspends: Suspends::Never,
            resumes: 0,
            items: [const { MaybeUninit::uninit() }; ITEM_WORDS],
        }
    }

    /// A launch that writes words to device memory, for a later one that has no room for them.
    /// Unlike a copy from the host, that leaves nothing to keep for as long as a graph lives.
    ///
    /// # Panics
    /// If there are over [`ITEM_WORDS`].
    pub fn spill(words: &[u64], address: BytePtr) -> Self {
        let mut args =
            Self { task: Task::Spill, spilled: address, work_ctas: 1, ..Self::new(0, 0) };
        assert!(args.append(words), "too many words for one launch");
        args
    }

    /// A launch that copies a word from the second address of each pair to the first.
    ///
    /// # Panics
    /// If the pairs have over [`ITEM_WORDS`] words.
    pub fn probe(pairs: &[[WordPtr; 2]]) -> Self {
        Self { task: Task::Probe, ..Self::spill(pairs.as_flattened(), 0) }
    }

    /// A launch of init's test for LL128, given this rank's part, the next rank's and the previous
    /// one's.
    pub fn line_test(parts: [BytePtr; 3]) -> Self {
        Self { task: Task::TestLines, ..Self::spill(&parts, 0) }
    }

    /// Returns false if there is no room, or if the launch already has messages.
    pub fn push_work(&mut self, work: DevWork) -> bool {
        let fits = self.messages == 0 && self.append(&[work]);
        if fits {
            self.works += 1;
            self.work_ctas = self.work_ctas.max(work.ctas as u16);
        }
        fits
    }

    /// Adds sends and receives, on so many CTAs. Returns false if there is no room, and [`Self::set_spilled`] must
    /// then follow.
    pub fn set_p2p(&mut self, p2p: &P2pArgs, ctas: u32) -> bool {
        (self.queues, self.messages) = (p2p.queues.len() as u32, p2p.messages.len() as u32);
        (self.self_copies, self.p2p_ctas) = (p2p.self_copies, ctas as u16);
        self.append(&p2p.words())
    }

    /// Says where earlier launches have put [`P2pArgs::words`].
    pub fn set_spilled(&mut self, address: BytePtr) {
        self.spilled = address;
    }

    pub fn ctas(&self) -> u32 {
        u32::from(self.work_ctas + self.p2p_ctas)
    }

    pub(crate) fn bytes_in_use(&self) -> usize {
        offset_of!(Self, items) + 8 * self.item_words as usize
    }

    fn append<T: NoUninit>(&mut self, items: &[T]) -> bool {
        let (start, words) = (self.item_words as usize, cast_slice::<T, u64>(items));
        let Some(room) = self.items.get_mut(start..start + words.len()) else { return false };
        room.write_copy_of_slice(words);
        self.item_words += words.len() as u32;
        true
    }
}

// Older drivers take no more than 4 KiB of arguments.
const _: () = assert!(size_of::<KernelArgs>() <= 4088);
