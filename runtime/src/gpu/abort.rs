//! Makes sure that no kernel of a communicator touches the program's memory again.
//!
//! Kernels that wait have been told to give up. But a launch may still be queued behind the
//! program's own work, for any time. So the host marks the communicator in device memory, where every
//! CTA reads the mark as it counts itself in, and then waits only for those that were counted.

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rcx_kernels::gpu::Result;
use rcx_kernels::gpu::abi::DevComm;

use super::resources::Resources;

const POLL: Duration = Duration::from_micros(200);
/// Most kernels have left by then, and the mark, whose copy may itself have to queue, is not needed.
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
        // SAFETY: both words belong to the resources, and the copy ends before this returns.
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
