//! Sends ranges to AMD's profilers through ROCTX. Each generation of profiler has its own library.

use std::ffi::{CStr, c_char, c_int};

use libloading::Library;
use rcx_runtime::raw::{log, settings};

use super::Profiler;

struct Roctx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
    _library: Library,
}

/// Loads ROCTX if a profiler's variables are set. That the library is already loaded proves
/// nothing, because PyTorch always loads it.
pub(super) fn attach() -> Option<Box<dyn Profiler>> {
    let name = if settings::text(&["ROCP_TOOL_LIBRARIES"]).is_some() {
        "librocprofiler-sdk-roctx.so.1"
    } else if settings::text(&["ROCTRACER_DOMAIN"]).is_some_and(|it| it.contains("roctx")) {
        "libroctx64.so.4"
    } else {
        return None;
    };
    // SAFETY: the library's initialisers are sound to run, and roctx.h gives these types.
    let load = || unsafe {
        let library = Library::new(name)?;
        let (push, pop) = (*library.get(b"roctxRangePushA")?, *library.get(b"roctxRangePop")?);
        Ok(Roctx { push, pop, _library: library })
    };
    let tell = |error: &libloading::Error| log::info(format_args!("no ROCTX ranges: {error}"));
    Some(Box::new(load().inspect_err(tell).ok()?))
}

impl Profiler for Roctx {
    fn push(&self, title: &CStr) {
        // SAFETY: `self` keeps the library loaded, and ROCTX copies the string.
        unsafe { (self.push)(title.as_ptr()) };
    }

    fn pop(&self) {
        // SAFETY: `self` keeps the library loaded, and the function takes no arguments.
        unsafe { (self.pop)() };
    }
}
