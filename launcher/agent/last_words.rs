//! Reads from the end of a rank's stderr why it ended: its Python exception, and whether its
//! library says that it lost another rank. Libraries other than rcx's leave no other evidence.

use std::time::{Duration, Instant};

use memchr::memmem;

use crate::protocol::LastWords;

/// Enough for a traceback, and for what loggers print as they close.
const TAIL_BYTES: usize = 16 << 10;
const TAIL_LINES: usize = 5;
const TRACEBACK: &str = "Traceback (most recent call last):";
/// An older exception was handled, or the rank would have exited by now.
const RECENTLY: Duration = Duration::from_secs(30);

/// What Gloo, PyTorch, NCCL, JAX and MPI print when another rank has gone or never came. A line must
/// have all the words of one entry.
const LOST_PEER: &[&[&str]] = &[
    &["gloo", "Connection closed by peer"],
    &["gloo", "Connection reset by peer"],
    &["gloo", "Broken pipe"],
    &["gloo", "Timed out waiting"],
    &["gloo", "Socket closed"],
    &["runtimeerror: connection reset by peer"],
    &["runtimeerror: broken pipe"],
    &["DistNetworkError", "by peer"],
    &["DistNetworkError", "Broken pipe"],
    &["DistNetworkError", "got 0 bytes"],
    &["DistStoreError", "Timed out"],
    &["DistStoreError", "wait timeout"],
    &["Timed out initializing process group"],
    &["Watchdog caught collective operation timeout"],
    &["ncclRemoteError"],
    &["remote process exited or there was a network error"],
    &["JAX distributed service detected fatal errors"],
    &["mca_btl_tcp", "Connection reset by peer"],
    &["An error occurred in Socket closed"],
    &["MPI", "Process failed"],
];

/// The end of what a rank has written to stderr.
#[derive(Default)]
pub struct Tail {
    bytes: Vec<u8>,
    last_traceback: Option<Instant>,
}

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        let unsearched = self.bytes.len().saturating_sub(TRACEBACK.len() - 1);
        self.bytes.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        if memmem::find(&self.bytes[unsearched..], TRACEBACK.as_bytes()).is_some() {
            self.last_traceback = Some(Instant::now());
        }
        if self.bytes.len() > 2 * TAIL_BYTES {
            self.bytes.drain(..self.bytes.len() - TAIL_BYTES);
        }
    }

    /// The last few lines, and what the whole tail says.
    pub fn read(&self) -> (Vec<String>, LastWords) {
        let lines = visible_lines(&self.bytes);
        let is_recent = self.last_traceback.is_some_and(|at| at.elapsed() < RECENTLY);
        let exception = exception(&lines).filter(|_| is_recent);
        // Earlier lines may be about an error that the program got over.
        let last_error = exception.unwrap_or(lines.len().saturating_sub(100));
        let has = |line: &str, word: &str| line.contains(&word.to_lowercase());
        let lost_peer = lines[last_error..]
            .iter()
            .map(|line| line.to_lowercase())
            .any(|line| LOST_PEER.iter().any(|words| words.iter().all(|word| has(&line, word))));
        let short = |line: &str| console::truncate_str(line, 300, "...").into_owned();
        let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
        let exception = exception.map(|index| short(without_rank(&lines[index])));
        (last.iter().map(|line| short(line)).collect(), LastWords { exception, lost_peer })
    }
}

/// The lines as a terminal would have left them, without control characters.
fn visible_lines(tail: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(tail);
    let text = console::strip_ansi_codes(&text);
    let visible =
        text.lines().filter_map(|line| line.rsplit('\r').find(|it| !it.trim().is_empty()));
    visible.map(|line| line.replace(char::is_control, " ")).collect()
}

/// The index of the line that names the last traceback's exception.
fn exception(lines: &[String]) -> Option<usize> {
    let is_start = |&index: &usize| {
        let before = index.checked_sub(1).map_or("", |it| &lines[it]);
        // Python goes on after an error in a destructor or an exit handler.
        lines[index].ends_with(TRACEBACK) && !before.contains("Exception ignored")
    };
    let start = (0..lines.len()).rfind(is_start)?;
    (start + 1..lines.len()).find(|&it| without_rank(&lines[it]).starts_with(char::is_alphabetic))
}

/// PyTorch starts each line of a traceback with `[rank3]: `.
fn without_rank(line: &str) -> &str {
    line.strip_prefix("[rank").and_then(|it| it.split_once("]: ")).map_or(line, |it| it.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &[u8]) -> (Vec<String>, LastWords) {
        let mut tail = Tail::default();
        text.chunks(7).for_each(|chunk| tail.push(chunk));
        tail.read()
    }

    #[test]
    fn last_lines_drop_colours_blank_lines_and_overwritten_text() {
        let tail = b"1\n2\n3\n\n\x1b[31m4\x1b[0m\r\n10%\r20%\nbad \xff\x07\nend";
        assert_eq!(read(tail).0, ["3", "4", "20%", "bad \u{fffd} ", "end"]);
    }

    #[test]
    fn the_exception_is_found_behind_later_lines_and_says_whose_fault_it_is() {
        let raised = |error: &str| {
            let text = format!(
                "gloo: Connection reset by peer, trying again\n\
                 [rank2]: {TRACEBACK}\n[rank2]:   File \"train.py\", line 7\n[rank2]: {error}\n\
                 Exception ignored in: <function close>\n{TRACEBACK}\n  File \"x\"\nKeyError: 1\n{}",
                "logger: syncing\n".repeat(50)
            );
            let LastWords { exception, lost_peer } = read(text.as_bytes()).1;
            assert_eq!(exception.as_deref(), Some(error));
            lost_peer
        };
        assert!(!raised("ValueError: bad batch"));
        assert!(!raised("ConnectionResetError: [Errno 104] Connection reset by peer"));
        assert!(raised("RuntimeError: [gloo/tcp/pair.cc:534] Connection closed by peer [::1]:5"));
    }
}
