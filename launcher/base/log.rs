//! Prints for the user: rcx's own messages, which go to stderr and start with `rcx:`, and commands'
//! results.

use std::fmt::Display;
use std::io::{self, Write};

use super::error::{Error, Result, code};

/// Puts `rcx: ` before each line of `message`, and a newline after it.
pub fn format(message: impl Display) -> String {
    message.to_string().lines().flat_map(|line| ["rcx: ", line, "\n"]).collect()
}

pub fn say(message: impl Display) {
    let text = format(message);
    if !super::full_screen::hold(&text) {
        // If stderr is closed, there is nowhere to report that.
        let _ = io::stderr().write_all(text.as_bytes());
    }
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

/// Writes a command's result to stdout. A reader that leaves early, as `head` does, is no error.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(bytes.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(code::FAILED, format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}
