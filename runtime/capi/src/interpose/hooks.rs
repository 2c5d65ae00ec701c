//! The hooks that `preload/watch.c` calls before and after each of the program's NCCL calls. They
//! update the [`registry`]. The declarations in that file must match these.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::slice;

use rcx_runtime::raw::{fingerprint, log, recording};

use super::communicator::{Describe, InterposedCall, InterposedComm};
use super::registry::{Address, registry};

const SUCCESS: c_int = 0;
const INVALID_ARGUMENT: c_int = 4;
const IN_PROGRESS: c_int = 7;
const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// A communicator's record, if it has one. `watch.c` owns it during the call that creates or
/// destroys the communicator.
type OwnedRecord = Option<Box<InterposedComm>>;

#[repr(C)]
struct Hooks {
    call: extern "C" fn(&InterposedCall),
    refused: extern "C" fn(&InterposedCall, c_int),
    group_start: extern "C" fn(),
    group_end: extern "C" fn(c_int),
    group_ended: extern "C" fn(c_int),
    join: unsafe extern "C" fn(*const u8, usize, c_int, c_int) -> OwnedRecord,
    split: extern "C" fn(Address, c_int) -> OwnedRecord,
    shrink: unsafe extern "C" fn(Address, *const c_int, c_int, c_int) -> OwnedRecord,
    made: extern "C" fn(OwnedRecord, Address, Address, c_int),
    polled: extern "C" fn(Address),
    broken: extern "C" fn(Address),
    closing: extern "C" fn(Address) -> OwnedRecord,
    closed: extern "C" fn(OwnedRecord),
}

/// The thread's open group. Its calls are recorded at its end, because until then it may be
/// cancelled.
struct Group {
    depth: usize,
    calls: Vec<InterposedCall>,
    is_cancelled: bool,
}

thread_local! {
    // This has no destructor, so calls still work from exit handlers. A closed group owns no
    // memory.
    static GROUP: RefCell<ManuallyDrop<Group>> = const {
        RefCell::new(ManuallyDrop::new(Group { depth: 0, calls: Vec::new(), is_cancelled: false }))
    };
}

/// Returns the hooks, or `None` unless `rcx run` started this process.
#[unsafe(no_mangle)]
extern "C" fn rcxWatchBegin(describe: Describe) -> Option<&'static Hooks> {
    let warn = |error: &_| log::warn(format_args!("this rank's calls go unwatched: {error}"));
    recording::page().inspect_err(warn).ok()??;
    registry().describe = Some(describe);
    Some(&Hooks {
        call,
        refused,
        group_start,
        group_end,
        group_ended,
        join,
        split,
        shrink,
        made,
        polled,
        broken,
        closing,
        closed,
    })
}

extern "C" fn call(call: &InterposedCall) {
    GROUP.with_borrow_mut(|group| match group.depth {
        0 => _ = registry().in_use(call.communicator).map(|it| it.record(call)),
        _ => group.calls.push(*call),
    });
}

extern "C" fn refused(call: &InterposedCall, result: c_int) {
    GROUP.with_borrow_mut(|group| match (group.depth, result) {
        (_, IN_PROGRESS) => {}
        (0, INVALID_ARGUMENT) => _ = registry().get(call.communicator).map(|it| it.retract(call)),
        (0, _) => {}
        _ => group.is_cancelled = true,
    });
}

extern "C" fn group_start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

extern "C" fn group_end(runs: c_int) {
    GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.saturating_sub(1);
        if group.depth > 0 {
            return;
        }
        let calls = std::mem::take(&mut group.calls);
        if !std::mem::take(&mut group.is_cancelled) && runs != 0 {
            let mut registry = registry();
            for call in &calls {
                if let Some(it) = registry.in_use(call.communicator) {
                    it.record(call);
                }
            }
        }
    });
}

extern "C" fn group_ended(result: c_int) {
    if GROUP.with_borrow(|group| group.depth == 0) {
        registry().end_grouped_inits(result == SUCCESS);
    }
}

/// # Safety
/// `id` is valid for `bytes`.
unsafe extern "C" fn join(id: *const u8, bytes: usize, rank: c_int, ranks: c_int) -> OwnedRecord {
    // SAFETY: `watch.c` passes the address and the size of an ID that outlives this call.
    let name = fingerprint(&[b"watched", unsafe { slice::from_raw_parts(id, bytes) }]);
    (0..ranks).contains(&rank).then(|| InterposedComm::joining(name, rank as u32, ranks as u32))
}

extern "C" fn split(parent: Address, color: c_int) -> OwnedRecord {
    let name = registry().in_use(parent)?.split(color);
    (color != NO_COLOR).then(|| InterposedComm::derived(name))
}

/// # Safety
/// `excluded` is null or valid for `count` elements.
unsafe extern "C" fn shrink(
    parent: Address,
    excluded: *const c_int,
    count: c_int,
    flags: c_int,
) -> OwnedRecord {
    let count = usize::try_from(count).ok().filter(|_| !excluded.is_null())?;
    // SAFETY: `excluded` is not null, so it is valid for `count` elements.
    let excluded = unsafe { slice::from_raw_parts(excluded, count) };
    let name = registry().get(parent)?.shrink(excluded);
    if flags & SHRINK_ABORT != 0 {
        broken(parent);
    }
    Some(InterposedComm::derived(name))
}

/// Registers a new communicator. `handle` is what the call has stored at the program's
/// `out_pointer`.
extern "C" fn made(record: OwnedRecord, out_pointer: Address, handle: Address, result: c_int) {
    if let Some(record) = record.filter(|_| [SUCCESS, IN_PROGRESS].contains(&result)) {
        registry().add(record, out_pointer, handle);
        group_ended(result);
    }
}

extern "C" fn polled(handle: Address) {
    registry().polled(handle);
}

extern "C" fn broken(handle: Address) {
    registry().get(handle).inspect(|it| it.abandon());
}

extern "C" fn closing(handle: Address) -> OwnedRecord {
    registry().remove(handle)
}

extern "C" fn closed(_record: OwnedRecord) {}
