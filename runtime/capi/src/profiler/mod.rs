//! Shows the ABI's calls as ranges on the timeline of NVIDIA's or AMD's profiler, if one is
//! attached.

mod nvtx;
mod roctx;

use std::ffi::{CStr, CString};
use std::sync::LazyLock;

/// A profiler, which keeps a stack of ranges for each thread.
trait Profiler: Send + Sync {
    fn push(&self, title: &CStr);
    fn pop(&self);
}

static ATTACHED: LazyLock<Option<Box<dyn Profiler>>> =
    LazyLock::new(|| nvtx::attach().or_else(roctx::attach));

/// An open range. Dropping it ends the range, and must happen on the thread that opened it.
#[must_use]
pub(crate) struct Range(Option<&'static dyn Profiler>);

impl Range {
    /// Opens a range. Without a profiler this costs two loads, and `title` is not called.
    #[inline]
    pub(crate) fn new<T: Into<Vec<u8>>>(title: impl FnOnce() -> T) -> Self {
        let profiler = ATTACHED.as_deref();
        Self(profiler.inspect(|it| it.push(&CString::new(title()).unwrap_or_default())))
    }
}

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        self.0.inspect(|it| it.pop());
    }
}
