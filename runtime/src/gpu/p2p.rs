//! Turns a group's sends and receives, or the pieces of an alltoallv, into queues for the kernel.

use std::ops::Range;

use rcx_kernels::gpu::abi::{DevConn, MAX_P2P_FIFOS, Message, P2pArgs, Queue};

use super::arena::ctas_for;
use super::conns::{Conns, FifoRequest};
use super::region::Division;
use super::setup::DeviceComm;
use super::slicing::{LEAST_NET_ROWS, net_shape};
use super::work::{for_kernel, poison_byte};
use crate::control::CommShared;
use crate::types::channel::Traffic;
use crate::{Call, Error, Operation, Result, Signature};

/// A send or a receive.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub peer: u32,
    pub is_send: bool,
    pub message: Message,
}

/// Returns a call's sends and receives: none for a collective other than an alltoallv.
pub(super) fn transfers(comm: &DeviceComm, call: &Call, signature: Signature) -> Vec<Transfer> {
    let size = call.data_type.size();
    let one = |peer, is_send: bool, offset: usize, count: usize, signature| {
        let buffer = if is_send { call.input as u64 } else { call.output as u64 };
        let message = Message {
            data: if count == 0 { 0 } else { buffer + (offset * size) as u64 },
            bytes: (count * size) as u64,
            signature: for_kernel(signature),
            piece_bytes: 0,
            poison: if is_send { 0 } else { poison_byte(comm, call.data_type).into() },
        };
        Transfer { peer, is_send, message }
    };
    match &call.operation {
        Operation::Send { peer } => vec![one(*peer, true, 0, call.count, signature)],
        Operation::Receive { peer } => vec![one(*peer, false, 0, call.count, signature)],
        Operation::AllToAllV(pieces) => {
            let both_ways = (0..).zip(pieces).flat_map(|(peer, it)| {
                [
                    (false, it.output_offset, it.output_count),
                    (true, it.input_offset, it.input_count),
                ]
                .map(|(is_send, offset, count)| {
                    one(peer, is_send, offset, count, signature.with_count(count))
                })
            });
            both_ways.collect()
        }
        Operation::Collective(_) => Vec::new(),
    }
}

/// From the first byte to the last that the transfers send, or that they receive.
pub(super) fn extent(transfers: &[Transfer], is_send: bool) -> Range<u64> {
    let used = transfers.iter().filter(|it| it.is_send == is_send && it.message.bytes > 0);
    let ranges = used.map(|it| it.message.data..it.message.data + it.message.bytes);
    ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
}

/// Returns the FIFOs that carry such transfers.
pub(super) fn request(
    comm: &DeviceComm,
    traffic: Traffic,
    peer: u32,
    is_send: bool,
) -> FifoRequest {
    let layout = &comm.layout;
    let depth = if layout.region(traffic).simple_bytes >= 64 * layout.row_bytes { 4 } else { 2 };
    let division = Some(Division { fifos: 1, depth, is_ll: false });
    // Any rank may come to talk to all others.
    let net = net_shape(layout, Traffic::P2p, layout.p2p_ctas, layout.ranks - 1, 2);
    FifoRequest { peer, is_send, traffic, index: 0, division, net }
}

/// A launch that only copies within the rank.
pub(super) fn copy(comm: &DeviceComm, from: Range<u64>, to: u64) -> P2pArgs {
    let bytes = from.end - from.start;
    let at =
        |data| Message { data, bytes, signature: Default::default(), piece_bytes: 0, poison: 0 };
    let ctas = ctas_for(bytes, 4 * comm.layout.row_bytes, comm.layout.p2p_ctas);
    P2pArgs { queues: Vec::new(), messages: vec![at(to), at(from.start)], self_copies: 1, ctas }
}

/// Builds the kernel's queues for the transfers, whose FIFOs must be connected.
pub(super) fn queue_up(
    comm: &DeviceComm,
    conns: &Conns,
    shared: &CommShared,
    traffic: Traffic,
    mut transfers: Vec<Transfer>,
) -> Result<P2pArgs> {
    let layout = &comm.layout;
    let all_bytes = transfers.iter().map(|it| it.message.bytes).sum();
    let ctas = ctas_for(all_bytes, 4 * layout.row_bytes, layout.p2p_ctas);
    let (sends, receives): (Vec<_>, Vec<_>) =
        transfers.extract_if(.., |it| it.peer == comm.rank).partition(|it| it.is_send);
    let signature = |it: &Transfer| it.message.signature;
    if !receives.iter().map(signature).eq(sends.iter().map(signature)) {
        return Err(Error::usage(
            "each send of a rank to itself needs a receive of the same count and type in the same group",
        ));
    }
    let messages =
        receives.iter().zip(&sends).flat_map(|(to, from)| [to.message, from.message]).collect();
    let mut args = P2pArgs { queues: Vec::new(), messages, self_copies: sends.len() as u32, ctas };

    transfers.sort_by_key(|it| (it.peer, it.is_send));
    let mut next_cta = 0;
    for queue in transfers.chunk_by(|a, b| (a.peer, a.is_send) == (b.peer, b.is_send)) {
        let request = request(comm, traffic, queue[0].peer, queue[0].is_send);
        let mut conn = conns.describe(comm, shared, request);
        let (most_fifos, least, most) = match conn.is_proxied {
            true => (request.net.ctas, LEAST_NET_ROWS * layout.row_bytes, request.net.slot_bytes),
            false => (
                layout.regions_per_peer(traffic).min(MAX_P2P_FIFOS),
                2 * layout.row_bytes,
                conn.slot_bytes,
            ),
        };
        if traffic == Traffic::P2p {
            // These regions are never divided in another way.
            conn.drained = 0;
        }
        let (first_message, mut fifos) = (args.messages.len() as u32, 1);
        for Transfer { message, .. } in queue {
            let even = message.bytes.div_ceil(most_fifos.into()).next_power_of_two();
            let piece_bytes = even.max(least.into()).min(most.into()) as u32;
            fifos = ctas_for(message.bytes, piece_bytes, most_fifos).max(fifos);
            args.messages.push(Message { piece_bytes, ..*message });
        }
        let conn = DevConn { wake_flag: comm.wake_flag_of(conn.peer), ..conn };
        let end_message = args.messages.len() as u32;
        args.queues.push(Queue { conn, fifos, first_cta: next_cta, first_message, end_message });
        next_cta += fifos;
    }
    Ok(args)
}
