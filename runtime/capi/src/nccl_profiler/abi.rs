//! The plug-in's exported tables, and the layouts of the library's event descriptions.
//!
//! |Version|From NCCL|What differs|
//! |-|-|-|
//! |3|2.26|Every call names its communicator, and init does not. Kernels have no times|
//! |4|2.27|Init names the communicator|
//! |5|2.28|The event's type has 64 bits, and init has another order of arguments|
//! |6|2.29|Nothing that rcx reads|
//!
//! Later releases adapt the newest table that they find. Earlier ones report no kernels, and with
//! them a graph replay is announced on some ranks only.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::calls::{Announced, Identity};
use super::release;
use super::table::{self, Handle};

// The types of events. They are also the bits of the mask by which a plug-in asks for them.
const GROUP: u8 = 1 << 0;
const COLLECTIVE: u8 = 1 << 1;
const MESSAGE: u8 = 1 << 2;
const KERNEL: u8 = 1 << 6;
/// The state whose argument is the GPU's time at a kernel's end.
const KERNEL_STOPPED: c_int = 22;
/// The only result. After a failed init, some releases crash when the communicator is destroyed.
const SUCCESS: c_int = 0;

#[repr(C)]
struct Table<Init, Type, Details> {
    name: &'static u8,
    init: Init,
    start_event:
        unsafe extern "C" fn(Handle, Option<&mut Handle>, *const Event<Type, Details>) -> c_int,
    stop_event: extern "C" fn(Handle) -> c_int,
    record_event_state: unsafe extern "C" fn(Handle, c_int, *const u64) -> c_int,
    finalize: extern "C" fn(Handle) -> c_int,
}

/// The start of an event's description. The library sets only the details of that type of event.
#[repr(C)]
struct Event<Type, Details> {
    kind: Type,
    parent: Handle,
    rank: c_int,
    details: Details,
}

#[repr(C)]
union Details {
    collective: Collective,
    message: Message,
    kernel: Kernel,
}

#[repr(C)]
union DetailsV3 {
    collective: Named<Collective>,
    message: Named<Message>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Named<Call> {
    name: *const c_char,
    communicator: u64,
    call: Call,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Collective {
    /// Counts the communicator's earlier calls of this function.
    sequence: u64,
    function: *const c_char,
    input: *const c_void,
    output: *const c_void,
    count: usize,
    root: c_int,
    data_type: *const c_char,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Message {
    function: *const c_char,
    buffer: *const c_void,
    data_type: *const c_char,
    count: usize,
    peer: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Kernel {
    channel: u8,
    started: u64,
}

type Out<'a, T> = Option<&'a mut T>;
/// The mask is one variable for all communicators, which other threads read meanwhile.
type Mask<'a> = Option<&'a std::sync::atomic::AtomicI32>;
type InitV3 = extern "C" fn(Out<Handle>, Mask) -> c_int;
type InitV4 =
    extern "C" fn(Out<Handle>, Mask, *const c_char, u64, c_int, c_int, c_int, usize) -> c_int;
type InitV5 =
    extern "C" fn(Out<Handle>, u64, Mask, *const c_char, c_int, c_int, c_int, usize) -> c_int;

const fn table<Init, Type, Details>(
    init: Init,
    start_event: unsafe extern "C" fn(Handle, Out<Handle>, *const Event<Type, Details>) -> c_int,
) -> Table<Init, Type, Details> {
    // SAFETY: the pointer is to a literal, which lives as long as the library.
    let name = unsafe { &*c"rcx".as_ptr().cast() };
    Table { name, init, start_event, stop_event, record_event_state, finalize }
}

#[unsafe(export_name = "ncclProfiler_v3")]
static V3: Table<InitV3, u8, DetailsV3> = table(init_v3, start_event_v3);
#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Table<InitV4, u8, Details> = table(init_v4, start_event::<u8>);
#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Table<InitV5, u64, Details> = table(init_v5, start_event::<u64>);
#[unsafe(export_name = "ncclProfiler_v6")]
static V6: Table<InitV5, u64, Details> = table(init_v5, start_event::<u64>);

/// Runs a callback's work, and stores the handle that it returns, or null.
fn answer(out: Out<Handle>, work: impl FnOnce() -> Option<Handle>) -> c_int {
    let handle = catch_unwind(AssertUnwindSafe(work)).ok().flatten();
    if let Some(out) = out {
        *out = handle.unwrap_or(Handle::NULL);
    }
    SUCCESS
}

fn init(
    context: Out<Handle>,
    mask: Mask,
    logger: Option<usize>,
    identity: Option<Identity>,
) -> c_int {
    answer(context, || {
        let has_kernel_events = logger.is_some_and(release::allows_kernel_events);
        let events = GROUP | COLLECTIVE | MESSAGE | if has_kernel_events { KERNEL } else { 0 };
        // The library gets the mask even if this communicator finds no room, so that it takes the
        // same paths on every rank.
        mask?.store(events.into(), std::sync::atomic::Ordering::Relaxed);
        table::open(identity, has_kernel_events)
    })
}

/// Asks for no kernel events, since NCCL 2.26 loses count of them in a replayed graph.
extern "C" fn init_v3(context: Out<Handle>, mask: Mask) -> c_int {
    init(context, mask, None, None)
}

extern "C" fn init_v4(
    context: Out<Handle>,
    mask: Mask,
    _name: *const c_char,
    id: u64,
    _hosts: c_int,
    size: c_int,
    rank: c_int,
    logger: usize,
) -> c_int {
    let identity = Identity { id, rank: rank as u32, size: size as u32 };
    init(context, mask, Some(logger), Some(identity))
}

extern "C" fn init_v5(
    context: Out<Handle>,
    id: u64,
    mask: Mask,
    name: *const c_char,
    hosts: c_int,
    size: c_int,
    rank: c_int,
    logger: usize,
) -> c_int {
    init_v4(context, mask, name, id, hosts, size, rank, logger)
}

/// # Safety
/// `event` is null, or a description whose details are those of its type.
unsafe extern "C" fn start_event<Type: Copy + TryInto<u8>>(
    context: Handle,
    handle: Out<Handle>,
    event: *const Event<Type, Details>,
) -> c_int {
    // SAFETY: the description is valid during this call, and only the details of its type are read.
    answer(handle, || unsafe {
        let Event { kind, parent, details, .. } = event.as_ref()?;
        match (*kind).try_into().ok()? {
            GROUP => table::start_group(context),
            COLLECTIVE => table::announce(context, None, details.collective.read()),
            MESSAGE => table::announce(context, None, details.message.read()),
            KERNEL => table::start_kernel(context, *parent, details.kernel.started),
            _ => None,
        }
    })
}

/// # Safety
/// As for [`start_event`].
unsafe extern "C" fn start_event_v3(
    context: Handle,
    handle: Out<Handle>,
    event: *const Event<u8, DetailsV3>,
) -> c_int {
    // SAFETY: the description is valid during this call, and only the details of its type are read.
    answer(handle, || unsafe {
        let Event { kind, rank, details, .. } = event.as_ref()?;
        let (id, call) = match *kind {
            GROUP => return table::start_group(context),
            COLLECTIVE => (details.collective.communicator, details.collective.call.read()),
            MESSAGE => (details.message.communicator, details.message.call.read()),
            _ => return None,
        };
        table::announce(context, Some(Identity { id, rank: *rank as u32, size: 0 }), call)
    })
}

extern "C" fn stop_event(handle: Handle) -> c_int {
    answer(None, || table::stop(handle, None).and(None))
}

/// # Safety
/// `arguments` is null, or the library's arguments for `state`.
unsafe extern "C" fn record_event_state(
    handle: Handle,
    state: c_int,
    arguments: *const u64,
) -> c_int {
    if state != KERNEL_STOPPED || arguments.is_null() {
        return SUCCESS;
    }
    // SAFETY: this state's arguments start with the time.
    let stopped = unsafe { *arguments };
    answer(None, || table::stop(handle, Some(stopped)).and(None))
}

extern "C" fn finalize(context: Handle) -> c_int {
    answer(None, || table::close(context).and(None))
}

/// # Safety
/// `name` is null or one of the library's string constants.
unsafe fn text(name: *const c_char) -> &'static [u8] {
    // SAFETY: a constant is terminated, and lives as long as the library that is calling.
    if name.is_null() { b"" } else { unsafe { CStr::from_ptr(name) }.to_bytes() }
}

impl Collective {
    /// # Safety
    /// The library has filled it in.
    unsafe fn read(&self) -> Announced {
        // SAFETY: the library names functions and types by string constants.
        let (function, data_type) = unsafe { (text(self.function), text(self.data_type)) };
        let (count, root_or_peer) = (self.count, self.root as u32);
        Announced { function, data_type, count, root_or_peer, sequence: Some(self.sequence) }
    }
}

impl Message {
    /// # Safety
    /// The library has filled it in.
    unsafe fn read(&self) -> Announced {
        // SAFETY: the library names functions and types by string constants.
        let (function, data_type) = unsafe { (text(self.function), text(self.data_type)) };
        let (count, root_or_peer) = (self.count, self.peer as u32);
        Announced { function, data_type, count, root_or_peer, sequence: None }
    }
}
