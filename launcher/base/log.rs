//! rcx's own lines: they go to stderr and start with `rcx:`.

use std::fmt::Display;
use std::io::{self, Write};

/// Puts `rcx: ` before each line of `message`, and a newline after it.
pub fn format(message: impl Display) -> String {
    message.to_string().lines().flat_map(|line| ["rcx: ", line, "\n"]).collect()
}

pub fn say(message: impl Display) {
    let text = format(message);
    if !super::full_screen::hold(&text) {
        // With stderr closed there is nobody left to tell.
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}
