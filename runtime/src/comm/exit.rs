//! An exit hook that finalizes the communicators still open when the process exits with code 0.
//! That delivers all sent data, and keeps mismatched or failed last calls from passing for success.

use std::ffi::{c_int, c_void};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

use super::Comm;
use crate::base::os::{lock, spawn_thread};
use crate::base::wait;
use crate::control::CommShared;

/// The launcher's exit code for mismatched calls.
const MISMATCH_CODE: c_int = 124;

static OPEN: Mutex<Vec<Weak<Comm>>> = Mutex::new(Vec::new());
/// The process that last made a communicator. A forked child has none of its parent's, and may find
/// `OPEN` locked.
static OWNER: AtomicU32 = AtomicU32::new(0);
static EXITS_WITH_0: AtomicBool = AtomicBool::new(false);

// This runs after all `atexit` handlers and destructors of the program, which may still make calls.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = finalize_all;

unsafe extern "C" {
    /// Like `atexit`, with the exit code.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub(super) fn register(comm: &Arc<Comm>) {
    extern "C" fn note_code(code: c_int, _: *mut c_void) {
        EXITS_WITH_0.store(code == 0, Ordering::Relaxed);
    }
    static HOOK: Once = Once::new();
    // SAFETY: the handler ignores its argument, and librcx.so is never unloaded.
    HOOK.call_once(|| _ = unsafe { on_exit(note_code, std::ptr::null_mut()) });
    OWNER.store(std::process::id(), Ordering::Relaxed);
    let mut open = lock(&OPEN);
    open.retain(|it| it.strong_count() > 0);
    open.push(Arc::downgrade(comm));
}

extern "C" fn finalize_all() {
    if OWNER.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    // The communicators are leaked, since the GPU driver may have shut down.
    let open = Vec::from_iter(lock(&OPEN).iter().filter_map(Weak::upgrade)).leak();
    for engine in open.iter().filter_map(|it| it.engine.try_lock().ok()) {
        if let Some(Ok(device)) = engine.as_ref().map(|it| &it.device) {
            device.executor.flush_trace();
        }
    }
    // A process that fails must not wait for its peers.
    if open.is_empty() || !EXITS_WITH_0.load(Ordering::Relaxed) {
        return;
    }
    // If a call has returned a mismatch already, the program's own exit code stands.
    let was_told = CommShared::has_returned_mismatch();
    let has_unreported_failure = open.iter().any(|it| it.shared().has_unreported_failure());
    // A new thread does the work, because this thread's thread-locals have been destroyed.
    let thread = spawn_thread("rcx/exit", || {
        open.iter().filter(|it| it.place().is_ok()).for_each(|comm| comm.end_requests());
        wait::block_on(wait::join_all(open.iter().map(|comm| finalize(comm))));
    });
    let has_finalized = thread.is_ok_and(|it| it.join().is_ok());
    if has_unreported_failure || (has_finalized && !was_told && CommShared::has_returned_mismatch())
    {
        // No call is left that could return the error, which has been logged.
        //
        // SAFETY: glibc lets an exit handler call `exit` again. It then flushes stdio, and exits
        // with the new code.
        unsafe { libc::exit(MISMATCH_CODE) };
    }
}

/// Skips a communicator that has failed already, or that another thread is using.
#[expect(clippy::await_holding_lock, reason = "the futures stay on one thread")]
async fn finalize(comm: &Comm) {
    if comm.check().is_ok()
        && comm.place().is_ok()
        && let Ok(mut engine) = comm.engine.try_lock()
        && let Some(engine) = engine.as_mut()
    {
        if let Ok(device) = &engine.device {
            device.executor.stop_receiving();
        }
        let _ =
            comm.shared().guard(pin!(engine.finalize_on_host(comm.shared(), &comm.mailbox))).await;
    }
}
