//! HIP adapters for the driver table's stream and event functions, which differ from CUDA's during
//! graph capture.
//!
//! HIP counts an event as captured whenever the stream that last recorded it is capturing, even if
//! it was recorded long before. And a forked stream that waits for a captured event becomes a child
//! of the event's stream, even of itself or of its own child. Ending the capture then recurses for
//! ever. So a stream that is in the capture already takes the event's nodes as dependencies instead.

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{api, forget, hip};
use crate::gpu::driver::{self, Handle, SUCCESS, Status};

type AddNode = unsafe extern "C" fn(*mut Handle, Handle, *const Handle, usize, Handle) -> Status;

/// By event: the capture in which it was last recorded, and the nodes that it stands for.
type CapturedEvents = BTreeMap<usize, (u64, Vec<usize>)>;

fn captured_events() -> MutexGuard<'static, CapturedEvents> {
    static EVENTS: Mutex<CapturedEvents> = Mutex::new(BTreeMap::new());
    EVENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The graph that a stream is capturing, and the nodes that its next node will depend on.
struct Capture {
    id: u64,
    graph: Handle,
    last_nodes: *const Handle,
    count: usize,
}

impl Capture {
    /// # Safety
    /// The stream has not been used since [`capture_of`].
    unsafe fn nodes(&self) -> Vec<usize> {
        // SAFETY: HIP keeps the list of `count` nodes valid until the stream is next used.
        (0..self.count).map(|it| unsafe { *self.last_nodes.add(it) } as usize).collect()
    }
}

/// # Safety
/// The stream is alive.
unsafe fn capture_of(stream: Handle) -> Result<Option<Capture>, Status> {
    let (mut state, mut it) =
        (0, Capture { id: 0, graph: null_mut(), last_nodes: null(), count: 0 });
    let (graph, nodes, count) = (&raw mut it.graph, &raw mut it.last_nodes, &raw mut it.count);
    let info = hip().hipStreamGetCaptureInfo_v2;
    // SAFETY: the stream is alive, and each output points to a local of the type that HIP writes.
    match unsafe { info(stream, &mut state, &mut it.id, graph.cast(), nodes.cast(), count.cast()) }
    {
        SUCCESS => Ok((state == driver::CAPTURE_ACTIVE).then_some(it)),
        failure => Err(failure),
    }
}

/// Adds an event node to the captured graph, as CUDA's "external" flag does. HIP 6 lacks that flag.
///
/// # Safety
/// The stream and the event are alive.
unsafe fn capture_node(stream: Handle, add: AddNode, event: Handle) -> Status {
    let mut node = null_mut();
    // SAFETY: the stream and the event are alive, and HIP keeps the list of nodes valid until the
    // stream is next used, which is after `add`.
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

/// HIP 6 has no stream ids.
pub extern "C" fn id(_stream: Handle, _out: *mut u64) -> Status {
    api::hipErrorNotSupported
}

/// Creates the event with timing enabled, which `query_event` needs.
pub unsafe extern "C" fn create_event(out: *mut Handle, _flags: c_uint) -> Status {
    // SAFETY: `out` is writable for one handle during this call, and HIP writes nothing else.
    unsafe { (hip().hipEventCreateWithFlags)(out, api::hipEventDefault) }
}

pub unsafe extern "C" fn record_event(event: Handle, stream: Handle, flags: c_uint) -> Status {
    // SAFETY: the stream and the event are alive: the `StreamRef` method that calls this borrows
    // both.
    unsafe {
        if flags == driver::EXTERNAL {
            return capture_node(stream, hip().hipGraphAddEventRecordNode, event);
        }
        match capture_of(stream) {
            Ok(Some(it)) => captured_events().insert(event as usize, (it.id, it.nodes())),
            Ok(None) => captured_events().remove(&(event as usize)),
            Err(failure) => return failure,
        };
        (hip().hipEventRecord)(event, stream)
    }
}

pub unsafe extern "C" fn destroy_event(event: Handle) -> Status {
    captured_events().remove(&(event as usize));
    // SAFETY: the `Event` that owns the handle is being dropped.
    unsafe { (hip().hipEventDestroy)(event) }
}

pub unsafe extern "C" fn wait_for_event(stream: Handle, event: Handle, flags: c_uint) -> Status {
    // SAFETY: the stream and the event are alive: the `StreamRef` method that calls this borrows
    // both.
    unsafe {
        if flags == driver::EXTERNAL {
            return capture_node(stream, hip().hipGraphAddEventWaitNode, event);
        }
        let captured = captured_events().get(&(event as usize)).cloned();
        if let Some((id, mut nodes)) = captured
            && let Ok(Some(capture)) = capture_of(stream)
            && capture.id == id
        {
            let own = capture.nodes();
            nodes.retain(|it| !own.contains(it));
            let (update, add) =
                (hip().hipStreamUpdateCaptureDependencies, api::hipStreamAddCaptureDependencies);
            return match nodes.len() {
                0 => SUCCESS,
                count => update(stream, nodes.as_mut_ptr().cast(), count, add),
            };
        }
        match forget((hip().hipStreamWaitEvent)(stream, event, 0)) {
            api::hipErrorStreamCaptureIsolation if query_event(event) == SUCCESS => SUCCESS,
            status => status,
        }
    }
}

/// Avoids `hipEventQuery`, which looks at the event's stream: it invalidates a capture that has
/// begun there since, and reads freed memory if the program has destroyed the stream.
/// `hipEventElapsedTime` does neither.
pub unsafe extern "C" fn query_event(event: Handle) -> Status {
    // SAFETY: an `Event` keeps the handle alive during this call, and HIP writes only a temporary.
    match forget(unsafe { (hip().hipEventElapsedTime)(&mut 0.0, event, event) }) {
        // It was never recorded.
        api::hipErrorInvalidHandle => SUCCESS,
        status => status,
    }
}

/// Fails if the stream is capturing. HIP does not capture stream waits and writes of a value: it
/// would run them at once, and never in a replay.
///
/// # Safety
/// The stream is alive.
unsafe fn unless_capturing(stream: Handle, enqueue: impl FnOnce() -> Status) -> Status {
    // SAFETY: the stream is alive during this call, which is all that `capture_of` needs.
    match unsafe { capture_of(stream) } {
        Ok(None) => enqueue(),
        Ok(Some(_)) => api::hipErrorStreamCaptureUnsupported,
        Err(failure) => failure,
    }
}

pub unsafe extern "C" fn wait_value(on: Handle, at: *const u64, value: u64, how: c_uint) -> Status {
    // SAFETY: the stream is alive, and `at` is an aligned word of device or pinned memory that
    // stays allocated until the wait is over.
    unsafe { unless_capturing(on, || (hip().hipStreamWaitValue64)(on, at, value, how, u64::MAX)) }
}

pub unsafe extern "C" fn write_value(on: Handle, at: *mut u64, value: u64, how: c_uint) -> Status {
    // SAFETY: the stream is alive, and `at` is an aligned word of device or pinned memory that
    // stays allocated until the store has run.
    unsafe { unless_capturing(on, || (hip().hipStreamWriteValue64)(on, at, value, how)) }
}
