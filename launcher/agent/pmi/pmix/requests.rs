//! The callbacks through which libpmix reports what ranks do. They run on libpmix's thread, so they
//! queue requests for the agent's loop.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::slice;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};

use rcx_runtime::pm::pmix_types::kind;

use super::ffi::{
    ALL_RANKS, Done, Gathered, Grouped, Info, Module, OPERATION_SUCCEEDED, Process, SUCCESS,
};
use super::group::GroupCall;
use crate::protocol::OutputStream;
use crate::protocol::mpi::{Fence, ToCoordinator};

pub static MODULE: Module = Module {
    client_connected,
    client_finalized,
    abort,
    fence,
    before_log: [None; 13],
    log,
    before_group: [None; 7],
    group,
    others: [None; 38],
};

const GROUP_CONSTRUCT: c_int = 0;

/// A static, since the callbacks take no context argument. A process has only one server.
static QUEUE: OnceLock<(Sender<PmixRequest>, UnixStream)> = OnceLock::new();

pub enum PmixRequest {
    Initialized(u32),
    /// A finalize or an abort. The rank waits for the reply, so the head learns of this before it
    /// learns of the exit.
    Exiting(ToCoordinator, Reply<Option<Done>>),
    Fence(Fence, Reply<Gathered>),
    Group(GroupCall),
    /// Messages of a rank's MPI library. Replying from within the callback would hang libpmix.
    Log(Vec<Message>, Reply<Option<Done>>),
}

/// Text to show as if the rank had written it.
pub type Message = (u32, OutputStream, Vec<u8>);

/// libpmix's callback and its context. Any thread may call it, once.
pub struct Reply<F>(pub F, pub *mut c_void);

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
    let (members, copy) = unsafe { (ranks_of(array(members, count)), array(data, length).into()) };
    // SAFETY: the data is null or from `malloc`, and is the server's to free.
    unsafe { libc::free(data.cast_mut().cast()) };
    post(PmixRequest::Fence(Fence { members, data: copy }, Reply(gathered, context)));
    SUCCESS
}

/// As [`Fence::members`] lists them.
pub fn ranks_of(members: &[Process]) -> Vec<u32> {
    let mut ranks: Vec<u32> = members.iter().map(|member| member.rank).collect();
    ranks.sort_unstable();
    if ranks.contains(&ALL_RANKS) {
        ranks.clear();
    }
    ranks
}

/// Open MPI 5 sends its errors and warnings this way.
unsafe extern "C" fn log(
    client: &Process,
    entries: *const Info,
    count: usize,
    _: *const Info,
    _: usize,
    done: Option<Done>,
    context: *mut c_void,
) {
    let message = |entry: &Info| {
        let streams =
            [("pmix.log.stdout", OutputStream::Stdout), ("pmix.log.stderr", OutputStream::Stderr)];
        let (_, stream) = streams.into_iter().find(|(key, _)| entry.has_key(key))?;
        // SAFETY: a value of this kind is null or a C string, which lasts for the call.
        let text = (entry.value.kind == kind::STRING).then(|| unsafe {
            Some(CStr::from_ptr(entry.value.data.pointer.cast::<c_char>().as_ref()?))
        });
        Some((client.rank, stream, text??.to_bytes().into()))
    };
    // SAFETY: libpmix passes an array of this length, or null, and keeps it during the call.
    let messages = unsafe { array(entries, count) }.iter().filter_map(message).collect();
    post(PmixRequest::Log(messages, Reply(done, context)));
}

unsafe extern "C" fn group(
    operation: c_int,
    _: *const c_char,
    members: *const Process,
    count: usize,
    directives: *const Info,
    directive_count: usize,
    grouped: Grouped,
    context: *mut c_void,
) -> c_int {
    // rcx keeps nothing of a group, so there is nothing to destruct. A later reply would also make
    // libpmix 5.0 ask twice, and then use the call after freeing it.
    if operation != GROUP_CONSTRUCT {
        return OPERATION_SUCCEEDED;
    }
    // SAFETY: libpmix passes arrays of these lengths, or null. It keeps the first during the call,
    // and the second until the reply.
    let call = unsafe {
        let directives = array(directives, directive_count);
        GroupCall::new(array(members, count), directives, Reply(grouped, context))
    };
    post(PmixRequest::Group(call));
    SUCCESS
}

/// # Safety
/// `start` is null, or points to `length` elements that outlive the slice.
pub unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: a non-null `start` points to `length` elements that outlive `'a`.
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, length) } }
}
