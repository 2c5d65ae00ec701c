//! Lists a group's sends and receives, or the pieces of an `AllToAllV`.

use std::ops::Range;

use rcx_kernels::gpu::layout::Message;

use crate::{Call, Error, Operation, Pieces, Result, Signature};

/// `None` unless the call is a send or a receive.
pub(super) fn of_call(call: &Call, signature: Signature) -> Option<Message> {
    match call.operation {
        Operation::Send { peer } => {
            Some(message(peer, true, call.input, call.block_bytes(), signature))
        }
        Operation::Receive { peer } => {
            Some(message(peer, false, call.output, call.block_bytes(), signature))
        }
        _ => None,
    }
}

pub(super) fn of_pieces(call: &Call, pieces: &[Pieces], signature: Signature) -> Vec<Message> {
    let size = call.data_type.size();
    let both_ways = (0..).zip(pieces).flat_map(|(peer, piece)| {
        let one = |is_send, buffer: *const u8, offset: usize, count: usize| {
            let data =
                if count == 0 { std::ptr::null() } else { buffer.wrapping_add(offset * size) };
            message(peer, is_send, data, count * size, signature.with_count(count))
        };
        [
            one(false, call.output, piece.output_offset, piece.output_count),
            one(true, call.input, piece.input_offset, piece.input_count),
        ]
    });
    both_ways.collect()
}

fn message(
    peer: u32,
    is_send: bool,
    data: *const u8,
    bytes: usize,
    signature: Signature,
) -> Message {
    Message {
        data: data as u64,
        bytes: bytes as u64,
        signature: signature.0,
        peer,
        is_send: is_send.into(),
    }
}

/// Puts each send of `rank` to itself right after the receive that takes it.
pub(super) fn pair_own(messages: &mut Vec<Message>, rank: u32) -> Result<()> {
    let (sends, receives): (Vec<_>, Vec<_>) =
        messages.extract_if(.., |it| it.peer == rank).partition(|it| it.is_send == 1);
    if !receives.iter().map(|it| it.signature).eq(sends.iter().map(|it| it.signature)) {
        return Err(Error::usage(
            "each send of a rank to itself needs a receive of the same count and type in the same group",
        ));
    }
    messages.extend(receives.into_iter().zip(sends).flat_map(<[Message; 2]>::from));
    Ok(())
}

/// From the first byte to the last that the messages send, or that they receive.
pub(super) fn extent(messages: &[Message], is_send: bool) -> Range<u64> {
    let used = messages.iter().filter(|it| it.is_send == u32::from(is_send) && it.bytes > 0);
    let ranges = used.map(|it| it.data..it.data + it.bytes);
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}
