//! Streams and events, where HIP differs from CUDA while a graph is being captured.
//!
//! HIP counts an event as captured whenever the stream that last recorded it is capturing, even if
//! it was recorded long before.

use std::ffi::c_uint;
use std::ptr::{null, null_mut};

use super::{api, forget, hip};
use crate::gpu::driver::{self, Handle, SUCCESS, Status};

type AddNode = unsafe extern "C" fn(*mut Handle, Handle, *const Handle, usize, Handle) -> Status;

/// Where a stream's capture has got to.
struct Capture {
    graph: Handle,
    last_nodes: *const Handle,
    count: usize,
}

/// # Safety
/// The stream is alive.
unsafe fn capture_of(stream: Handle) -> Result<Option<Capture>, Status> {
    let (mut state, mut it) = (0, Capture { graph: null_mut(), last_nodes: null(), count: 0 });
    let (graph, nodes, count) = (&raw mut it.graph, &raw mut it.last_nodes, &raw mut it.count);
    let info = hip().hipStreamGetCaptureInfo_v2;
    // SAFETY: each result has a place of its type.
    match unsafe { info(stream, &mut state, &mut 0, graph.cast(), nodes.cast(), count.cast()) } {
        SUCCESS => Ok((state == driver::CAPTURE_ACTIVE).then_some(it)),
        failure => Err(failure),
    }
}

/// Does what CUDA's "external" flag does, which HIP 6 lacks.
///
/// # Safety
/// The stream and the event are alive.
unsafe fn capture_node(stream: Handle, add: AddNode, event: Handle) -> Status {
    let mut node = null_mut();
    // SAFETY: the list of nodes is valid until the stream is next used.
    unsafe {
        let added = match capture_of(stream) {
            Ok(Some(it)) => add(&mut node, it.graph, it.last_nodes, it.count, event),
            Ok(None) => api::hipErrorInvalidValue,
            Err(failure) => failure,
        };
        if added != SUCCESS {
            return added;
        }
        let replace = api::hipStreamSetCaptureDependencies;
        (hip().hipStreamUpdateCaptureDependencies)(stream, &mut node, 1, replace)
    }
}

/// HIP 6 has none.
pub extern "C" fn id(_stream: Handle, _out: *mut u64) -> Status {
    api::hipErrorNotSupported
}

/// With timing, which `query_event` needs.
pub unsafe extern "C" fn create_event(out: *mut Handle, _flags: c_uint) -> Status {
    // SAFETY: the caller gives a place for the result.
    unsafe { (hip().hipEventCreateWithFlags)(out, api::hipEventDefault) }
}

pub unsafe extern "C" fn record_event(event: Handle, stream: Handle, flags: c_uint) -> Status {
    // SAFETY: the caller vouches for both.
    unsafe {
        match flags {
            driver::EXTERNAL => capture_node(stream, hip().hipGraphAddEventRecordNode, event),
            _ => (hip().hipEventRecord)(event, stream),
        }
    }
}

pub unsafe extern "C" fn wait_for_event(stream: Handle, event: Handle, flags: c_uint) -> Status {
    // SAFETY: the caller vouches for both.
    unsafe {
        if flags == driver::EXTERNAL {
            return capture_node(stream, hip().hipGraphAddEventWaitNode, event);
        }
        match forget((hip().hipStreamWaitEvent)(stream, event, 0)) {
            api::hipErrorStreamCaptureIsolation if query_event(event) == SUCCESS => SUCCESS,
            status => status,
        }
    }
}

/// `hipEventQuery` looks at the event's stream: it ruins a capture that has begun there since, and
/// reads freed memory if the program has destroyed the stream. Asking for a time does neither.
pub unsafe extern "C" fn query_event(event: Handle) -> Status {
    // SAFETY: the caller vouches for the event, and it writes one float.
    match forget(unsafe { (hip().hipEventElapsedTime)(&mut 0.0, event, event) }) {
        // It was never recorded.
        api::hipErrorInvalidHandle => SUCCESS,
        status => status,
    }
}

/// HIP does not capture waits for values and stores of them. It would run them at once, and never
/// in a replay.
///
/// # Safety
/// The stream is alive.
unsafe fn unless_capturing(stream: Handle, enqueue: impl FnOnce() -> Status) -> Status {
    // SAFETY: as the caller promises.
    match unsafe { capture_of(stream) } {
        Ok(None) => enqueue(),
        Ok(Some(_)) => api::hipErrorStreamCaptureUnsupported,
        Err(failure) => failure,
    }
}

pub unsafe extern "C" fn wait_value(on: Handle, at: *const u64, value: u64, how: c_uint) -> Status {
    // SAFETY: the caller vouches for the stream and the address.
    unsafe { unless_capturing(on, || (hip().hipStreamWaitValue64)(on, at, value, how, u64::MAX)) }
}

pub unsafe extern "C" fn write_value(on: Handle, at: *mut u64, value: u64, how: c_uint) -> Status {
    // SAFETY: the caller vouches for the stream and the address.
    unsafe { unless_capturing(on, || (hip().hipStreamWriteValue64)(on, at, value, how)) }
}
