//! Deals a rank's messages to FIFOs.

use std::collections::{BTreeMap, HashMap};

use super::{INTERLEAVED, Message};
use crate::{PeerChannel, Shape};

/// Where no two ranks exchange more messages than this in a pass, each message gets a FIFO to
/// itself. The ops can then be cut into stages anywhere.
pub(crate) const MOST_SPLIT_MESSAGES: u32 = 4;

/// One end of a channel, with whether it sends.
pub(super) type End = (bool, PeerChannel);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FifoEnd {
    pub is_send: bool,
    pub far: PeerChannel,
    /// Which of the channel's messages it carries, where each has its own FIFO. Otherwise 0.
    pub part: u32,
    pub messages_per_pass: u32,
}

impl Shape {
    fn splits_channels(&self) -> bool {
        self.most_messages <= MOST_SPLIT_MESSAGES
    }

    /// Returns an upper bound on the FIFOs that a pipeline has from any rank to any other.
    pub fn pipeline_fifos(&self) -> u32 {
        if self.splits_channels() { self.most_messages } else { self.most_channels }
    }

    /// The messages that each FIFO of a pipeline must hold.
    pub fn pipeline_depth(&self) -> u32 {
        INTERLEAVED * if self.splits_channels() { 1 } else { self.depth.max(2) }
    }
}

pub(super) struct Fifos {
    pub ends: Vec<FifoEnd>,
    /// The messages that have been dealt so far.
    counts: HashMap<End, u32>,
}

impl Fifos {
    /// `messages` has an entry for each message of a pass.
    pub fn new(shape: &Shape, messages: impl Iterator<Item = End>) -> Self {
        let mut counts: BTreeMap<End, u32> = BTreeMap::new();
        messages.for_each(|end| *counts.entry(end).or_default() += 1);
        let ends = counts.into_iter().flat_map(|((is_send, far), messages)| {
            let (parts, messages_per_pass) =
                if shape.splits_channels() { (messages, 1) } else { (1, messages) };
            (0..parts).map(move |part| FifoEnd { is_send, far, part, messages_per_pass })
        });
        Self { ends: ends.collect(), counts: HashMap::new() }
    }

    pub fn next_message(&mut self, end: End, chunks: u32) -> Message {
        let earlier = *self.counts.entry(end).and_modify(|it| *it += 1).or_default();
        let first = self.ends.partition_point(|it| (it.is_send, it.far) < end);
        let each = self.ends[first].messages_per_pass;
        Message { fifo: first as u32 + earlier / each, ordinal: earlier % each, chunks }
    }
}
