//! Runs and starts the package's calls, and waits for its requests.

use std::time::Duration;

use rcx_runtime::{
    Call, Collective, CollectiveCall, DataType, Direction, Message, Operation, Pieces, Reduction,
    Stream, start,
};

use super::cpython::{Argument, Object, Python, Result};
use super::handles::{Request, communicator, inside_call};

// Operations below these are indices of `Collective::ALL`.
const ALL_TO_ALL_V: i64 = 8;
const SEND: i64 = 9;
const RECEIVE: i64 = 10;
/// Only [`post`] takes this one.
const RECEIVE_AT_MOST: i64 = 11;

/// How long a blocking message stays on the calling thread, which sees no signal meanwhile.
const LINGER: Duration = Duration::from_millis(1);

/// Returns a request if `is_async`, and else `None`. `root` is also a message's peer. For an
/// alltoallv it is the address of four 64-bit numbers for each rank, in the order of [`Pieces`].
///
/// # Safety
/// The addresses are valid for the call, and stay so until it has ended.
#[inline]
pub(super) unsafe fn call(
    python: Python,
    [handle, numbers @ ..]: [Argument; 10],
) -> Result<Object> {
    let communicator = communicator(python, &handle)?;
    let [operation, data_type, reduction, input, output, count, root, stream, is_async] =
        python.integers(numbers)?;
    let rank = u32::try_from(root).unwrap_or(u32::MAX);
    let operation = match operation {
        ALL_TO_ALL_V => {
            // SAFETY: the address is that of a row for each rank.
            let rows = unsafe {
                std::slice::from_raw_parts(root as *const [usize; 4], communicator.size() as usize)
            };
            let pieces =
                rows.iter().map(|&[input_offset, input_count, output_offset, output_count]| {
                    Pieces { input_offset, input_count, output_offset, output_count }
                });
            Operation::AllToAllV(pieces.collect())
        }
        SEND => Operation::Send { peer: rank },
        RECEIVE => Operation::Receive { peer: rank },
        index => Operation::Collective(CollectiveCall {
            reduction: Reduction::BUILT_IN[reduction as usize],
            root: rank,
            ..CollectiveCall::new(Collective::ALL[index as usize])
        }),
    };
    let call = Call {
        operation,
        data_type: DataType::ALL[data_type as usize],
        input: input as *const u8,
        output: output as *mut u8,
        count: count as usize,
        stream: Stream(stream as *mut _),
    };
    // SAFETY: the buffers stay valid until the call has ended.
    let pending = unsafe { communicator.prepare(call) };
    if is_async != 0 {
        // SAFETY: the package frees a request only once it has ended, and its buffers after that.
        return Ok(python.wrap(Request::new(unsafe { start([pending]) }?)));
    }
    python.without_gil(|handle_signals| {
        pending.run_unless(|| inside_call(communicator, handle_signals))
    })?;
    Ok(python.none())
}

/// Starts a tagged message, and returns its request. A receive from peer -1 takes any rank's.
///
/// # Safety
/// The buffer is in host memory, holds the count, and stays valid until the message has ended.
pub(super) unsafe fn post(python: Python, [handle, numbers @ ..]: [Argument; 8]) -> Result<Object> {
    let communicator = communicator(python, &handle)?;
    let [operation, data_type, buffer, count, peer, tag, is_async] = python.integers(numbers)?;
    let rank = u32::try_from(peer).unwrap_or(u32::MAX);
    let direction = match operation {
        SEND => Direction::Send { peer: rank },
        _ => Direction::Receive {
            peer: (peer != -1).then_some(rank),
            may_be_shorter: operation == RECEIVE_AT_MOST,
        },
    };
    let message = Message {
        direction,
        tag: tag as u32,
        data_type: DataType::ALL[data_type as usize],
        buffer: buffer as *mut u8,
        count: count as usize,
    };
    let linger = if is_async == 0 { LINGER } else { Duration::ZERO };
    // SAFETY: the buffer stays valid until the message has ended.
    let in_flight = python.without_gil(|_| unsafe { communicator.post(message, linger) })?;
    Ok(python.wrap(Request::new(in_flight)))
}

/// Returns whether the request has ended, well or badly, within the limit in microseconds.
pub(super) fn wait(python: Python, [request, limit]: [Argument; 2]) -> Result<Object> {
    let in_flight = python.unwrap::<Request>(&request)?.get()?;
    let limit = python.limit(limit)?.unwrap_or(Duration::MAX);
    let has_ended = in_flight.ends_within(Duration::ZERO)
        || (!limit.is_zero()
            && python
                .without_gil(|handle_signals| Ok(in_flight.ends_unless(limit, handle_signals)))?);
    Ok(python.integer(has_ended.into()))
}

/// Returns whether the request has ended, or raises its error.
pub(super) fn test(python: Python, [request]: [Argument; 1]) -> Result<Object> {
    Ok(python.integer(python.unwrap::<Request>(&request)?.get()?.test()?.into()))
}

/// Returns the sender of a tagged receive that has succeeded, and else `None`.
pub(super) fn received(python: Python, [request]: [Argument; 1]) -> Result<Object> {
    let received = python.unwrap::<Request>(&request)?.get()?.received();
    Ok(received.map_or_else(|| python.none(), |it| python.integer(it.source.into())))
}
