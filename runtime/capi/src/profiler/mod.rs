//! Shows calls as ranges on the timeline of NVIDIA's or AMD's profiler, if one is attached.

mod nvtx;
mod roctx;

use std::ffi::{CStr, CString};
use std::sync::LazyLock;

/// Each thread has a stack of ranges.
trait Profiler: Send + Sync {
    fn push(&self, title: &CStr);
    fn pop(&self);
}

static ATTACHED: LazyLock<Option<Box<dyn Profiler>>> =
    LazyLock::new(|| nvtx::attach().or_else(roctx::attach));

/// It ends when it is dropped, which must be on the same thread.
#[must_use]
pub(crate) struct Range(Option<&'static dyn Profiler>);

impl Range {
    /// Without a profiler it costs two loads, and `title` is not called.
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
