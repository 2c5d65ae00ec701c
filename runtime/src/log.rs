//! The library's lines on stderr.

use std::fmt::Display;
use std::io::Write;

use crate::settings;

/// Whether the user asked what the library chooses.
pub(crate) fn is_verbose() -> bool {
    settings::text(&["RCX_DEBUG", "NCCL_DEBUG"])
        .is_some_and(|level| ["info", "trace"].iter().any(|it| level.eq_ignore_ascii_case(it)))
}

pub(crate) fn info(message: impl Display) {
    if is_verbose() {
        line(message);
    }
}

pub(crate) fn warn(message: impl Display) {
    line(format_args!("warning: {message}"));
}

/// One write, so that lines of several ranks do not interleave. A closed stderr is no error.
pub(crate) fn line(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("rcx: {message}\n").as_bytes());
}
