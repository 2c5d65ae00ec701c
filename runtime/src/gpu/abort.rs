//! Stops a communicator's kernels when its executor is dropped, so that none touches the program's
//! memory again.
//!
//! Waiting kernels have already been told to give up. But a launch may still be queued behind the
//! program's own work, for any time. So the host sets `is_aborted` in device memory, which every
//! CTA reads as it adds itself to `running_ctas`, and then waits only for that count to reach zero.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rcx_kernels::gpu::Result;
use rcx_kernels::gpu::abi::DevComm;

use super::resources::Resources;

const POLL: Duration = Duration::from_micros(200);
/// Most kernels have exited by then, which saves setting `is_aborted`: that copy may have to queue.
const TIME_TO_LEAVE: Duration = Duration::from_millis(100);

pub(super) fn stop_kernels(resources: &Resources) {
    let start = Instant::now();
    while !resources.is_idle() {
        if start.elapsed() > TIME_TO_LEAVE {
            // A GPU that reports an error runs nothing any more.
            let _ = resources.arena.gpu().despite_capture(|| mark_and_wait(resources));
            return;
        }
        std::thread::sleep(POLL);
    }
}

fn mark_and_wait(resources: &Resources) -> Result<()> {
    let (stream, word) = (resources.side_stream.as_ref(), resources.side_word());
    let [is_aborted, running_ctas] =
        [offset_of!(DevComm, is_aborted), offset_of!(DevComm, running_ctas)]
            .map(|offset| resources.arena.as_ptr().wrapping_add(offset));
    let copy = |to: *mut u8, from: *mut u8| {
        // SAFETY: one word is in the arena and the other in the status page. `resources` keeps
        // both, and the copy ends before this returns.
        unsafe { stream.copy(to, from, size_of::<u32>()) }?;
        stream.synchronize()
    };
    word.store(1, SeqCst);
    copy(is_aborted, word.as_ptr().cast())?;
    while copy(word.as_ptr().cast(), running_ctas).map(|()| word.load(SeqCst))? != 0 {
        std::thread::sleep(POLL);
    }
    Ok(())
}
