//! The logging and profiling callbacks that rcx passes to a net plug-in's `init`.

use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::{LazyLock, Mutex};

use crate::base::log;
use crate::base::os::lock;

const WARNING: c_int = 2;
const INFO: c_int = 3;
const ARGUMENTS: usize = 8;

pub(super) type Logger = unsafe extern "C" fn(
    c_int,
    c_ulong,
    *const c_char,
    c_int,
    *const c_char,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
);

static LAST_WARNING: Mutex<Option<String>> = Mutex::new(None);

/// Takes the plug-in's last warning, which usually explains the error that follows it.
pub(super) fn take_warning() -> Option<String> {
    lock(&LAST_WARNING).take()
}

/// The plug-in calls this like `printf`. Stable Rust cannot define a variadic function, but on
/// Linux a variadic call passes integers and pointers as any other does, so this takes eight and
/// passes them on.
///
/// # Safety
/// `format` is a C string, which the arguments fit.
pub(super) unsafe extern "C" fn log(
    level: c_int,
    _: c_ulong,
    _: *const c_char,
    _: c_int,
    format: *const c_char,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
) {
    static IS_VERBOSE: LazyLock<bool> = LazyLock::new(log::is_verbose);
    if level != WARNING && !(level == INFO && *IS_VERBOSE) {
        return;
    }
    let mut buffer = [0u8; 1024];
    // SAFETY: `format` is a C string whose conversions match the arguments, and `are_all_passed_on`
    // checks that it needs only these eight. `snprintf` writes at most the buffer, and ends it with
    // a NUL.
    let text = unsafe {
        let unformatted = CStr::from_ptr(format);
        if are_all_passed_on(unformatted.to_bytes()) {
            libc::snprintf(
                buffer.as_mut_ptr().cast(),
                buffer.len(),
                format,
                a,
                b,
                c,
                d,
                e,
                f,
                g,
                h,
            );
            CStr::from_ptr(buffer.as_ptr().cast())
        } else {
            unformatted
        }
    };
    let text = text.to_string_lossy().trim().replace('\n', " ");
    if *IS_VERBOSE {
        log::line(format_args!("net plug-in: {text}"));
    }
    if level == WARNING {
        *lock(&LAST_WARNING) = Some(text);
    }
}

/// False if the format takes a float, or too many arguments.
fn are_all_passed_on(format: &[u8]) -> bool {
    let conversion = |rest: &[u8]| {
        rest.iter().copied().find(|it| it.is_ascii_alphabetic() && !b"hlLjzt".contains(it))
    };
    let takes_float =
        |rest: &[u8]| conversion(rest).is_some_and(|it| b"aefg".contains(&it.to_ascii_lowercase()));
    format.iter().filter(|it| b"%*".contains(it)).count() <= ARGUMENTS
        && !format.split(|&it| it == b'%').skip(1).any(takes_float)
}

/// Ignores its arguments, and reports success.
pub(super) extern "C" fn profile() -> c_int {
    0
}
