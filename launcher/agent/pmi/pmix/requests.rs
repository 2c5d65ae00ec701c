//! The callbacks through which libpmix reports what ranks do. They run on libpmix's thread, so they
//! queue requests for the agent's loop.

use std::ffi::{c_char, c_int, c_void};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::slice;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};

use super::ffi::{ALL_RANKS, Done, Gathered, Info, Module, OPERATION_SUCCEEDED, Process, SUCCESS};
use crate::protocol::mpi::{Fence, ToCoordinator};

pub static MODULE: Module =
    Module { client_connected, client_finalized, abort, fence, others: [None; 60] };

/// A static, since the callbacks take no context argument. A process has only one server.
static QUEUE: OnceLock<(Sender<PmixRequest>, UnixStream)> = OnceLock::new();

pub enum PmixRequest {
    Initialized(u32),
    /// A finalize or an abort. The rank waits for the reply, so the head learns of this before it
    /// learns of the exit.
    Exiting(ToCoordinator, Reply<Option<Done>>),
    Fence(Fence, Reply<Gathered>),
}

/// libpmix's callback and its context. Any thread may call it, once.
pub struct Reply<F>(F, *mut c_void);

// SAFETY: rcx never dereferences the context, and libpmix's callbacks may be called from any
// thread.
unsafe impl<F: Send> Send for Reply<F> {}

pub struct RequestQueue {
    /// Readable while requests are waiting.
    pub wakeup: UnixStream,
    queue: Receiver<PmixRequest>,
}

impl RequestQueue {
    pub fn open() -> io::Result<Self> {
        let ((wakeup, wakeup_writer), (sender, queue)) = (UnixStream::pair()?, mpsc::channel());
        wakeup.set_nonblocking(true)?;
        wakeup_writer.set_nonblocking(true)?;
        QUEUE
            .set((sender, wakeup_writer))
            .map_err(|_| io::Error::other("a server is already running"))?;
        Ok(Self { wakeup, queue })
    }

    pub fn take(&mut self) -> Vec<PmixRequest> {
        let _ = self.wakeup.read(&mut [0; 4096]);
        self.queue.try_iter().collect()
    }
}

impl Reply<Option<Done>> {
    pub fn send(self) {
        if let Some(done) = self.0 {
            // SAFETY: libpmix gave this callback with this context, and taking `self` makes this
            // the only call.
            unsafe { done(SUCCESS, self.1) }
        }
    }
}

impl Reply<Gathered> {
    pub fn send(self, data: Vec<u8>) {
        unsafe extern "C" fn release(data: *mut c_void) {
            // SAFETY: `data` is the box that `send` leaked, and libpmix releases it only once.
            drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
        }
        let start = if data.is_empty() { std::ptr::null() } else { data.as_ptr() };
        let (length, owner) = (data.len(), Box::into_raw(Box::new(data)));
        // SAFETY: libpmix gave this callback with this context, and the data lives until `release`.
        unsafe { self.0(SUCCESS, start, length, self.1, release, owner.cast()) }
    }
}

fn post(request: PmixRequest) {
    if let Some((queue, wakeup_writer)) = QUEUE.get() {
        let _ = queue.send(request);
        // If the socket is full, the agent's loop will wake anyway.
        let _ = (&*wakeup_writer).write(&[0]);
    }
}

extern "C" fn client_connected(
    client: &Process,
    _: *mut c_void,
    _: Option<Done>,
    _: *mut c_void,
) -> c_int {
    post(PmixRequest::Initialized(client.rank));
    OPERATION_SUCCEEDED
}

extern "C" fn client_finalized(
    client: &Process,
    _: *mut c_void,
    done: Option<Done>,
    context: *mut c_void,
) -> c_int {
    post(PmixRequest::Exiting(ToCoordinator::Finalized(client.rank), Reply(done, context)));
    SUCCESS
}

extern "C" fn abort(
    client: &Process,
    _: *mut c_void,
    code: c_int,
    _: *const c_char,
    _: *const Process,
    _: usize,
    done: Option<Done>,
    context: *mut c_void,
) -> c_int {
    post(PmixRequest::Exiting(ToCoordinator::Aborted(client.rank, code), Reply(done, context)));
    SUCCESS
}

unsafe extern "C" fn fence(
    members: *const Process,
    count: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    length: usize,
    gathered: Gathered,
    context: *mut c_void,
) -> c_int {
    // SAFETY: libpmix passes arrays of these lengths, or null, and keeps them during the call.
    let (members, data) = unsafe { (array(members, count), array(data, length)) };
    let mut members: Vec<u32> = members.iter().map(|member| member.rank).collect();
    members.sort_unstable();
    if members.contains(&ALL_RANKS) {
        members.clear();
    }
    post(PmixRequest::Fence(Fence { members, data: data.into() }, Reply(gathered, context)));
    SUCCESS
}

/// # Safety
/// `start` is null, or points to `length` elements that outlive the slice.
unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: a non-null `start` points to `length` elements that outlive `'a`.
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, length) } }
}
