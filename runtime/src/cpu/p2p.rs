//! Runs sends, receives and alltoallv on host memory, over the transports' connections. Messages of
//! one peer and direction run in order, and all others progress together.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::future::poll_fn;
use std::ptr::NonNull;
use std::task::Poll;

use crate::base::wait;
use crate::control::CallCtx;
use crate::control::CommShared;
use crate::transport::{CallControl, Connection};
use crate::types::call::{Call, Operation, Pieces};
use crate::types::channel::ChannelId;
use crate::{Result, Signature};

/// The point-to-point connections of one channel, by peer.
pub(crate) struct P2p {
    channel: ChannelId,
    connections: HashMap<u32, Connection>,
}

/// The remainder of one send or receive.
struct Transfer {
    signature: Signature,
    next: *mut u8,
    bytes: usize,
}

#[derive(Default)]
struct Queues {
    sends: VecDeque<Transfer>,
    receives: VecDeque<Transfer>,
}

impl Transfer {
    fn new(signature: Signature, start: *const u8, bytes: usize) -> Self {
        // An empty message may have no buffer, but a copy of 0 bytes still needs a non-null
        // pointer.
        let next = if bytes == 0 { NonNull::dangling().as_ptr() } else { start.cast_mut() };
        Self { signature, next, bytes }
    }
}

impl P2p {
    pub(crate) fn new(channel: ChannelId) -> Self {
        Self { channel, connections: HashMap::new() }
    }

    pub(crate) fn connections(&self) -> impl Iterator<Item = &Connection> {
        self.connections.values()
    }

    /// Makes sure that no adapter uses the buffers of a call that has failed.
    pub(crate) fn withdraw(&mut self) {
        self.connections.values_mut().for_each(Connection::withdraw);
    }

    /// # Safety
    /// The calls are validated sends and receives, whose buffers stay valid until the future ends,
    /// or after an error until [`Self::withdraw`].
    pub(crate) async unsafe fn messages(
        &mut self,
        shared: &CommShared,
        calls: impl Iterator<Item = (&Call, Signature)>,
    ) -> Result<()> {
        let mut peers = BTreeMap::<u32, Queues>::new();
        for (call, signature) in calls {
            let transfer = |start| Transfer::new(signature, start, call.block_bytes());
            match call.operation {
                Operation::Send { peer } => {
                    peers.entry(peer).or_default().sends.push_back(transfer(call.input))
                }
                Operation::Receive { peer } => {
                    peers.entry(peer).or_default().receives.push_back(transfer(call.output));
                }
                _ => unreachable!("the caller passes only messages"),
            }
        }
        // SAFETY: the transfers are the calls' buffers, which stay valid until the future ends.
        unsafe { self.exchange(shared, peers) }.await
    }

    /// # Safety
    /// The call is validated, and its buffers stay valid as for [`Self::messages`].
    pub(crate) async unsafe fn all_to_all_v(
        &mut self,
        ctx: CallCtx<'_>,
        call: &Call,
        pieces: &[Pieces],
    ) -> Result<()> {
        let element = call.data_type.size();
        let transfer = |buffer: *const u8, offset: usize, count: usize| {
            let start = buffer.wrapping_add(offset.wrapping_mul(element));
            Transfer::new(ctx.signature.with_count(count), start, count * element)
        };
        let written = pieces.iter().filter(|it| it.output_count > 0);
        let written = written.map(|it| transfer(call.output, it.output_offset, it.output_count));
        let first = written.clone().map(|it| it.next).min().unwrap_or_default();
        let end = written.map(|it| it.next.wrapping_add(it.bytes)).max().unwrap_or_default();
        // Input that the output overlaps is copied first, since it could be overwritten before it
        // is sent.
        let mut copies: Vec<Vec<u8>> = Vec::new();
        let mut peers = BTreeMap::new();
        for (peer, piece) in (0..).zip(pieces) {
            let mut send = transfer(call.input, piece.input_offset, piece.input_count);
            if send.next < end && first < send.next.wrapping_add(send.bytes) {
                // SAFETY: the piece lies in the input, which nothing writes to yet.
                let mut copy =
                    unsafe { std::slice::from_raw_parts(send.next, send.bytes) }.to_vec();
                send.next = copy.as_mut_ptr();
                copies.push(copy);
            }
            let receive = transfer(call.output, piece.output_offset, piece.output_count);
            peers.insert(peer, Queues { sends: [send].into(), receives: [receive].into() });
        }
        // SAFETY: the transfers lie in the call's buffers or in `copies`, and both outlive the
        // exchange.
        unsafe { self.exchange(ctx.shared, peers) }.await
    }

    /// # Safety
    /// The transfers' buffers stay valid until the future ends.
    async unsafe fn exchange(
        &mut self,
        shared: &CommShared,
        mut peers: BTreeMap<u32, Queues>,
    ) -> Result<()> {
        let rank = shared.peers().rank;
        let own = peers.remove(&rank).unwrap_or_default();
        for (send, receive) in own.sends.iter().zip(&own.receives) {
            CallCtx { shared, signature: &receive.signature }
                .check_signature(rank, &send.signature)?;
            // SAFETY: both buffers are valid, and equal signatures mean equal sizes.
            unsafe { std::ptr::copy(send.next, receive.next, send.bytes) };
        }
        let transfers = peers.values().flat_map(|it| it.sends.iter().chain(&it.receives));
        let _lent = Vec::from_iter(transfers.filter_map(|it| {
            CallCtx { shared, signature: &it.signature }.lend_to_adapters(it.next, it.bytes)
        }));
        let channel = self.channel;
        let mut work: Vec<_> = peers
            .into_iter()
            .map(|(peer, it)| (peer, self.connections.remove(&peer), it))
            .collect();
        let result = wait::try_join(work.iter_mut().map(async |(peer, connection, queues)| {
            let first = queues.sends.front().or(queues.receives.front());
            let signature = &first.expect("a peer is listed for a transfer").signature.clone();
            let ctx = CallCtx { shared, signature };
            let connection = match connection {
                Some(connection) => connection,
                None => connection.insert(ctx.connector().open(*peer, channel).await?),
            };
            // SAFETY: the transfers' buffers stay valid until the future ends.
            poll_fn(|_| match unsafe { queues.advance(connection, ctx) } {
                Ok(false) => Poll::Pending,
                done => Poll::Ready(done.map(drop)),
            })
            .await
        }))
        .await;
        self.connections
            .extend(work.into_iter().filter_map(|(peer, connection, _)| Some((peer, connection?))));
        result
    }
}

impl Queues {
    /// Moves what the connection is ready for, and returns whether all transfers have ended.
    ///
    /// # Safety
    /// The transfers' buffers are valid.
    unsafe fn advance(&mut self, connection: &mut Connection, first: CallCtx<'_>) -> Result<bool> {
        let shared = first.shared;
        loop {
            // SAFETY: `step` passes only ranges within a transfer's buffer, which stays valid and
            // is used by nothing else until the exchange ends.
            let (sent, received) = unsafe {
                (
                    step(&mut self.sends, shared, |ctx, start, bytes| {
                        connection.send_piece(ctx, start, bytes)
                    })?,
                    step(&mut self.receives, shared, |ctx, start, bytes| {
                        connection.receive_piece(ctx, start, bytes)
                    })?,
                )
            };
            if !sent && !received {
                return Ok(connection.flush(first)?
                    && self.sends.is_empty()
                    && self.receives.is_empty());
            }
        }
    }
}

/// Moves the next piece of the oldest transfer, if the connection is ready for it.
fn step(
    queue: &mut VecDeque<Transfer>,
    shared: &CommShared,
    attempt: impl FnOnce(CallCtx<'_>, *mut u8, usize) -> Result<Option<usize>>,
) -> Result<bool> {
    let Some(transfer) = queue.front_mut() else { return Ok(false) };
    let ctx = CallCtx { shared, signature: &transfer.signature };
    let Some(bytes) = attempt(ctx, transfer.next, transfer.bytes)? else { return Ok(false) };
    (transfer.next, transfer.bytes) = (transfer.next.wrapping_add(bytes), transfer.bytes - bytes);
    if transfer.bytes == 0 {
        queue.pop_front();
    }
    Ok(true)
}
