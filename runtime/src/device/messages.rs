//! Puts a group's sends and receives in an order that lets any run of them be one launch.
//!
//! A launch has room for some eighty. Both ends of a message give it the same rank in the order, so
//! the first that is unfinished is always under way at both.

use std::collections::BTreeMap;

use rcx_kernels::gpu::layout::Message;

use crate::{Call, Error, Pieces, Result, Signature};

pub(super) struct Messages {
    rank: u32,
    /// For each peer, the receives and the sends, in the caller's order.
    by_peer: BTreeMap<u32, [Vec<Message>; 2]>,
}

impl Messages {
    pub fn new(rank: u32) -> Self {
        Self { rank, by_peer: BTreeMap::new() }
    }

    pub fn add(
        &mut self,
        peer: u32,
        is_send: bool,
        data: *const u8,
        bytes: usize,
        signature: Signature,
    ) {
        let message = Message {
            data: data as u64,
            bytes: bytes as u64,
            signature: signature.0,
            peer,
            is_send: is_send.into(),
        };
        self.by_peer.entry(peer).or_default()[usize::from(is_send)].push(message);
    }

    pub fn add_all_to_all(&mut self, call: &Call, pieces: &[Pieces], signature: Signature) {
        let size = call.data_type.size();
        for (peer, piece) in (0..).zip(pieces) {
            let mut add = |is_send, buffer: *const u8, offset: usize, count: usize| {
                let data =
                    if count == 0 { std::ptr::null() } else { buffer.wrapping_add(offset * size) };
                self.add(peer, is_send, data, count * size, signature.with_count(count));
            };
            add(false, call.output, piece.output_offset, piece.output_count);
            add(true, call.input, piece.input_offset, piece.input_count);
        }
    }

    /// Runs of a receive, a send, or both in that order, which must share a launch.
    pub fn ordered(&self, ranks: u32) -> Result<Vec<Vec<Message>>> {
        if let Some([receives, sends]) = self.by_peer.get(&self.rank)
            && !receives.iter().map(|it| it.signature).eq(sends.iter().map(|it| it.signature))
        {
            return Err(Error::usage(
                "each send of a rank to itself needs a receive of the same count and type in the same group",
            ));
        }
        let mut runs: BTreeMap<(usize, u32), Vec<Message>> = BTreeMap::new();
        for (peer, directions) in &self.by_peer {
            for (ordinal, message) in directions.iter().flat_map(|it| it.iter().enumerate()) {
                runs.entry((ordinal, (self.rank + peer) % ranks)).or_default().push(*message);
            }
        }
        Ok(runs.into_values().collect())
    }
}
