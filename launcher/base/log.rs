//! Prints for the user: rcx's own messages, which go to stderr and start with `rcx:`, and commands'
//! results.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

use super::error::{Error, Result, code};

static REDIRECTED: OnceLock<fn(String)> = OnceLock::new();

/// From now on, gives each message to `sink` in place of stderr.
pub fn redirect(sink: fn(String)) {
    REDIRECTED.get_or_init(|| sink);
}

/// Puts `rcx: ` before each line of `message`, and a newline after it.
pub fn format(message: impl Display) -> String {
    message.to_string().lines().flat_map(|line| ["rcx: ", line, "\n"]).collect()
}

pub fn say(message: impl Display) {
    if let Some(sink) = REDIRECTED.get() {
        return sink(message.to_string());
    }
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
