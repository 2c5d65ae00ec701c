//! Turns a group's sends and receives, or the pieces of an alltoallv, into queues for the kernel.

use std::ops::Range;

use rcx_kernels::gpu::abi::{
    self, DevConn, MAX_P2P_FIFOS, Message, P2pArgs, Part, Protocol, Queue,
};

use super::arena::ctas_for;
use super::conns::{Conns, FifoRequest};
use super::region::Division;
use super::routes::Route;
use super::setup::DeviceComm;
use super::slicing::{LEAST_NET_ROWS, net_shape};
use super::work::{for_kernel, poison_byte};
use crate::control::CommShared;
use crate::types::channel::{Lane, NetFifoShape, Traffic};
use crate::{Call, Error, Operation, Result, Signature};

const EMPTY: Message = Message {
    data: 0,
    bytes: 0,
    signature: abi::Signature { number: 0, count: 0, fields: 0 },
    piece_bytes: 0,
    poison: 0,
    part: Part::Whole,
    ticket: 0,
};

/// A send or a receive.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub peer: u32,
    pub is_send: bool,
    pub message: Message,
}

impl Transfer {
    fn addresses(&self) -> Range<usize> {
        self.message.data as usize..(self.message.data + self.message.bytes) as usize
    }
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
            poison: if is_send { 0 } else { poison_byte(comm, call.data_type) },
            ..EMPTY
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

/// The FIFOs that carry the transfers to a peer, or from it.
struct Lanes {
    /// Every transfer's signature takes these.
    first: FifoRequest,
    /// Under GPUDirect, for the data of those that would fill a slot of the first. Its receives are
    /// posted ahead of the calls, so a send that fits its slots ends without its receive.
    buffered: Option<FifoRequest>,
    /// For the data of those that do not fit these slots either.
    direct: Option<FifoRequest>,
}

impl Lanes {
    fn new(
        comm: &DeviceComm,
        conns: &Conns,
        shared: &CommShared,
        traffic: Traffic,
        &Transfer { peer, is_send, .. }: &Transfer,
    ) -> Self {
        let layout = &comm.layout;
        let depth =
            if layout.region(traffic).simple_bytes >= 64 * layout.row_bytes { 4 } else { 2 };
        let division = Some(Division { fifos: 1, depth, protocol: Protocol::Simple });
        // Any rank may come to talk to all others.
        let net = net_shape(layout, Traffic::P2p, layout.p2p_ctas, layout.ranks - 1, 2);
        let with = |net| FifoRequest { peer, is_send, traffic, index: 0, division, net };
        if !conns.gpudirect.as_ref().is_some_and(|it| it.is_used_with(peer))
            || !matches!(comm.routes.to(shared.peers(), peer), Route::Net)
        {
            return Self { first: with(net), buffered: None, direct: None };
        }
        let ctas = net.connections().min(MAX_P2P_FIFOS);
        let direct = NetFifoShape { ctas, depth: 4, stripes: 1, lane: Lane::Direct, ..net };
        // 64 KiB, and down to 16 KiB where a rank has so many peers that each gets fewer FIFOs.
        let slot_bytes = (direct.slot_bytes / 8) << ctas.min(4).ilog2();
        let eager = NetFifoShape { ctas: 1, slot_bytes, lane: Lane::Eager, ..direct };
        // 1 MiB in all, as one of NCCL's channels has, or half of that with one FIFO.
        let buffered = NetFifoShape { ctas: ctas.min(2), lane: Lane::Only, ..direct };
        Self { first: with(eager), buffered: Some(with(buffered)), direct: Some(with(direct)) }
    }

    /// For a message that the direct lane does not take.
    fn buffered_for(&self, message: &Message) -> Option<FifoRequest> {
        self.buffered.filter(|_| message.bytes >= self.first.net.slot_bytes.into())
    }

    fn direct_for(&self, message: &Message) -> Option<FifoRequest> {
        let NetFifoShape { ctas, depth, slot_bytes, .. } = self.buffered?.net;
        self.direct.filter(|_| message.bytes > (ctas * depth * slot_bytes).into())
    }
}

/// Makes the connections that a call's transfers need, and registers their buffers with adapters.
pub(super) async fn prepare(
    comm: &DeviceComm,
    conns: &mut Conns,
    shared: &CommShared,
    call: &Call,
    signature: Signature,
) -> Result<()> {
    let waits_in = Some(signature).filter(|it| it.number() > 0);
    let is_collective = matches!(call.operation, Operation::AllToAllV(_));
    let traffic = if is_collective { Traffic::Collectives } else { Traffic::P2p };
    for it in transfers(comm, call, signature).iter().filter(|it| it.peer != comm.rank) {
        let lanes = Lanes::new(comm, conns, shared, traffic, it);
        // Both at once, since a later send may have to end before its receive is called.
        for request in [lanes.first].into_iter().chain(lanes.buffered) {
            conns.connect(comm, shared, waits_in, request).await?;
        }
        if let Some(direct) = lanes.direct_for(&it.message) {
            conns.connect(comm, shared, waits_in, direct).await?;
            let gpudirect = conns.gpudirect.as_ref().expect("a direct lane needs it");
            gpudirect.register(shared, it.peer, it.is_send, it.addresses()).await;
        }
    }
    Ok(())
}

/// A launch that only copies within the rank.
pub(super) fn copy(comm: &DeviceComm, from: Range<u64>, to: u64) -> P2pArgs {
    let bytes = from.end - from.start;
    let at = |data| Message { data, bytes, ..EMPTY };
    let ctas = ctas_for(bytes, 4 * comm.layout.row_bytes, comm.layout.p2p_ctas);
    P2pArgs { queues: Vec::new(), messages: vec![at(to), at(from.start)], self_copies: 1, ctas }
}

/// Builds the kernel's queues for the transfers, which were [prepared](prepare).
pub(super) fn queue_up(
    comm: &DeviceComm,
    conns: &Conns,
    shared: &CommShared,
    traffic: Traffic,
    mut transfers: Vec<Transfer>,
    is_captured: bool,
) -> Result<P2pArgs> {
    let layout = &comm.layout;
    let mut copied_bytes: u64 = transfers.iter().map(|it| it.message.bytes).sum();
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
    let mut args =
        P2pArgs { queues: Vec::new(), messages, self_copies: sends.len() as u32, ctas: 0 };

    transfers.sort_by_key(|it| (it.peer, it.is_send));
    for queue in transfers.chunk_by(|a, b| (a.peer, a.is_send) == (b.peer, b.is_send)) {
        let lanes = Lanes::new(comm, conns, shared, traffic, &queue[0]);
        let (mut first, mut buffered, mut direct) = (Vec::new(), Vec::new(), Vec::new());
        for transfer @ Transfer { message, .. } in queue {
            if lanes.direct_for(message).is_none() {
                if lanes.buffered_for(message).is_some() {
                    // Without this, two ends that choose different lanes would see no mismatch.
                    first.push(Message { signature: message.signature, ..EMPTY });
                    buffered.push(*message);
                } else {
                    first.push(*message);
                }
                continue;
            }
            // By the time of a replay, the same addresses may be other memory.
            let ticket = if is_captured { None } else { ticket_for(conns, traffic, transfer) };
            first.push(Message {
                part: Part::Announcement,
                ticket: ticket.unwrap_or(0),
                ..*message
            });
            match ticket {
                Some(_) => copied_bytes -= message.bytes,
                None => direct.push(Message { part: Part::Data, poison: 0, ..*message }),
            }
        }
        let all = [(Some(lanes.first), first), (lanes.buffered, buffered), (lanes.direct, direct)];
        for (request, messages) in all {
            let Some(request) = request.filter(|_| !messages.is_empty()) else { continue };
            push_queue(&mut args, comm, conns.describe(comm, shared, request), request, messages);
        }
    }
    args.ctas = ctas_for(copied_bytes, 4 * layout.row_bytes, layout.p2p_ctas);
    Ok(args)
}

/// Returns `None` if a large message must pass through the slots.
fn ticket_for(conns: &Conns, traffic: Traffic, it: &Transfer) -> Option<u16> {
    let buffer = conns.gpudirect.as_ref()?.registered(it.peer, it.is_send, it.addresses())?;
    Some(conns.proxy.as_ref()?.ticket_for((it.peer, it.is_send, traffic), buffer, it.message.data))
}

fn push_queue(
    args: &mut P2pArgs,
    comm: &DeviceComm,
    mut conn: DevConn,
    FifoRequest { traffic, net, .. }: FifoRequest,
    messages: Vec<Message>,
) {
    let layout = &comm.layout;
    let (shape, least) = match net.lane {
        _ if !conn.is_proxied => {
            let ctas = layout.regions_per_peer(traffic).min(MAX_P2P_FIFOS);
            (NetFifoShape { ctas, slot_bytes: conn.slot_bytes, ..net }, Some(2))
        }
        Lane::Direct => (net, None),
        _ => (net, Some(LEAST_NET_ROWS)),
    };
    if traffic == Traffic::P2p {
        // These regions are never divided in another way.
        conn.drained = 0;
    }
    let (first_message, mut fifos) = (args.messages.len() as u32, 1);
    for message in messages {
        let piece_bytes = match least {
            Some(rows) => shape.piece_bytes(message.bytes, rows * layout.row_bytes),
            None => shape.direct_piece_bytes(message.bytes),
        };
        fifos = ctas_for(message.bytes, piece_bytes, shape.ctas).max(fifos);
        args.messages.push(Message { piece_bytes, ..message });
    }
    let conn = DevConn { wake_flag: comm.wake_flag_of(conn.peer), ..conn };
    let first_cta = args.queues.last().map_or(0, |it| it.first_cta + it.fifos);
    let end_message = args.messages.len() as u32;
    args.queues.push(Queue { conn, fifos, first_cta, first_message, end_message });
}
