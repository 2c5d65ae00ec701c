//! The part of `nccl.h` that the test matrix calls, as a C program sees it.

use std::ffi::{CStr, c_char, c_int};
use std::{ptr, thread};

use anyhow::{Result, bail};
// No Rust code names the crate, so without this its symbols would not be linked.
use rcx_capi as _;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_IMMEDIATE: c_int = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// Handles are opaque, so they are kept as numbers, which threads can share.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Comm(usize);

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Stream(pub usize);

/// `ncclConfig_t` as it was in NCCL 2.14, which every later release accepts.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

impl Config {
    pub fn new(blocking: bool) -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21400,
            blocking: blocking.into(),
        }
    }
}

#[must_use]
#[repr(transparent)]
pub struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(SUCCESS);

    /// A call that is still in progress has not failed yet; [`Comm::wait`] finds out.
    pub fn started(self) -> Result<()> {
        if matches!(self.0, SUCCESS | IN_PROGRESS) { Ok(()) } else { self.finished() }
    }

    pub fn finished(self) -> Result<()> {
        if self.0 != SUCCESS {
            // SAFETY: a null communicator is allowed, and the result is a C string.
            let reason = unsafe { CStr::from_ptr(ncclGetLastError(Comm::default())) };
            bail!("the library returned {}: {}", self.0, reason.to_string_lossy());
        }
        Ok(())
    }
}

impl Comm {
    /// Polls, as the user of a non-blocking communicator must, and reports an asynchronous error.
    ///
    /// # Safety
    /// The communicator has not been destroyed.
    pub unsafe fn wait(self) -> Result<()> {
        loop {
            let mut state = Status::SUCCESS;
            // SAFETY: the communicator has not been destroyed, and `state` is writable.
            unsafe { ncclCommGetAsyncError(self, ptr::from_mut(&mut state)) }.finished()?;
            if state.0 != IN_PROGRESS {
                return state.finished();
            }
            thread::yield_now();
        }
    }
}

type In = *const u8;
type Out = *mut u8;
type Counts = *const usize;
type Int = c_int;

#[rustfmt::skip]
unsafe extern "C" {
    fn ncclGetLastError(comm: Comm) -> *const c_char;
    fn ncclCommGetAsyncError(comm: Comm, state: *mut Status) -> Status;
    pub safe fn ncclGetUniqueId(id: &mut UniqueId) -> Status;
    pub fn ncclCommInitRankConfig(comm: *mut Comm, ranks: Int, id: UniqueId, rank: Int, config: &Config) -> Status;
    pub fn ncclCommFinalize(comm: Comm) -> Status;
    pub fn ncclCommDestroy(comm: Comm) -> Status;
    pub fn ncclCommAbort(comm: Comm) -> Status;

    pub safe fn ncclMemAlloc(buffer: &mut Out, bytes: usize) -> Status;
    pub fn ncclMemFree(buffer: Out) -> Status;
    pub fn ncclCommRegister(comm: Comm, buffer: Out, bytes: usize, handle: *mut usize) -> Status;
    pub fn ncclCommDeregister(comm: Comm, handle: usize) -> Status;

    pub safe fn ncclGroupStart() -> Status;
    pub fn ncclGroupEnd() -> Status;
    pub fn ncclRedOpCreatePreMulSum(op: &mut Int, scalar: In, element: Int, residence: Int, comm: Comm) -> Status;
    pub fn ncclRedOpDestroy(op: Int, comm: Comm) -> Status;

    pub fn ncclAllReduce(input: In, output: Out, count: usize, element: Int, op: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclAllReduceWithBias(input: In, output: Out, count: usize, element: Int, op: Int, comm: Comm, stream: Stream, bias: In) -> Status;
    pub fn ncclReduce(input: In, output: Out, count: usize, element: Int, op: Int, root: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclReduceScatter(input: In, output: Out, count: usize, element: Int, op: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclAllGather(input: In, output: Out, count: usize, element: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclBroadcast(input: In, output: Out, count: usize, element: Int, root: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclBcast(buffer: Out, count: usize, element: Int, root: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclGather(input: In, output: Out, count: usize, element: Int, root: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclScatter(input: In, output: Out, count: usize, element: Int, root: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclAlltoAll(input: In, output: Out, count: usize, element: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclAllToAll(input: In, output: Out, count: usize, element: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclAlltoAllv(input: In, counts: Counts, offsets: Counts, output: Out, counts: Counts, offsets: Counts, element: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclAllToAllv(input: In, counts: Counts, offsets: Counts, output: Out, counts: Counts, offsets: Counts, element: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclSend(input: In, count: usize, element: Int, peer: Int, comm: Comm, stream: Stream) -> Status;
    pub fn ncclRecv(output: Out, count: usize, element: Int, peer: Int, comm: Comm, stream: Stream) -> Status;
}
