//! Prints the library's messages on stderr, each as one line that starts with `rcx:`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;
use std::sync::Mutex;

use crate::Error;
use crate::base::os::lock;
use crate::base::settings;

/// Returns whether the user asked for the library's choices to be logged.
pub(crate) fn is_verbose() -> bool {
    settings::text(&["RCX_DEBUG", "NCCL_DEBUG"])
        .is_some_and(|level| ["info", "trace"].iter().any(|it| level.eq_ignore_ascii_case(it)))
}

pub fn info(message: impl Display) {
    if is_verbose() {
        line(message);
    }
}

pub fn warn(message: impl Display) {
    line(format_args!("warning: {message}"));
}

/// Prints with a single write, so that the lines of several ranks do not interleave. A closed
/// stderr is ignored.
pub(crate) fn line(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("rcx: {message}\n").as_bytes());
}

/// Prints a warning once in the process, where each communicator would otherwise repeat it.
pub fn warn_once(message: impl Display) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&PRINTED).insert(message.to_string()) {
        warn(message);
    }
}

/// Prints an error unless it is the one printed last, since every later call returns the same
/// failure.
pub fn failure(prefix: Option<&str>, error: &Error) {
    static LAST: Mutex<Option<Error>> = Mutex::new(None);
    if lock(&LAST).replace(error.clone()).as_ref() != Some(error) {
        match prefix {
            Some(prefix) => line(format_args!("{prefix}: {error}")),
            None => line(error),
        }
    }
}
