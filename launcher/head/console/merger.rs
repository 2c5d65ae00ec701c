//! Merges many ranks' output into one stream of whole lines, for a console writer. It does no I/O.
//!
//! A rank's unfinished line is held until its newline arrives, unless it is too long, its rank has
//! ended, or it should be seen live (a progress bar, a prompt). It is then *open* in the output,
//! and gets a newline only if another rank writes. So while only one rank writes, the output is
//! exactly its bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::mem;
use std::ops::Range;
use std::time::SystemTime;

use memchr::{memchr, memchr_iter, memchr2_iter, memrchr};

use crate::protocol::OutputStream;

/// The limit on held bytes, for all ranks together.
const MAX_HELD: usize = 4 << 20;
/// A line that is too wide to be erased waits this many redraws for its end before it is shown.
const MAX_DEFERRALS: u32 = 40;
const ERASE_LINE: &[u8] = b"\r\x1b[K";

pub type Source = (u32, OutputStream);

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub tags: bool,
    pub timestamps: bool,
    /// The width of the terminal, if the output is one.
    pub columns: Option<usize>,
    /// The job has only one rank, so nothing can interrupt its lines.
    pub alone: bool,
}

impl Style {
    /// Appends what precedes each line of `rank`.
    pub fn write_prefix(&self, rank: u32, text: &mut Vec<u8>) {
        if self.timestamps {
            let _ = write!(text, "{} ", humantime::format_rfc3339_millis(SystemTime::now()));
        }
        if self.tags {
            let _ = write!(text, "[{rank}] ");
        }
    }
}

#[derive(Default)]
pub struct Merger {
    pub style: Style,
    /// What is ready to be written; the owner takes it.
    pub output: Vec<u8>,
    /// Where in `output` the author changes, and to which rank. `None` is rcx.
    authors: Vec<(usize, Option<u32>)>,
    held: BTreeMap<Source, Vec<u8>>,
    held_bytes: usize,
    /// Sources whose unfinished line should be shown live, and for how many redraws it has been
    /// deferred.
    live: BTreeMap<Source, u32>,
    open: Option<Source>,
    /// The visible text of the open line, if it can be erased and drawn again further down.
    movable: Option<Vec<u8>>,
    /// Sources whose open line was ended for them. Their own next newline is dropped.
    closed_early: BTreeSet<Source>,
    prefix: Vec<u8>,
}

impl Merger {
    pub fn push(&mut self, source: Source, bytes: &[u8]) {
        let (lines, rest) = bytes.split_at(memrchr(b'\n', bytes).map_or(0, |at| at + 1));
        if !lines.is_empty() {
            self.release(source);
            self.emit(source, lines);
        }
        if rest.is_empty() {
            return;
        }
        self.held.entry(source).or_default().extend_from_slice(rest);
        self.held_bytes += rest.len();
        if self.style.columns.is_some()
            || self.style.alone
            || self.open == Some(source)
            || memchr(b'\r', rest).is_some()
        {
            self.live.entry(source).or_default();
        }
        while self.held_bytes > MAX_HELD {
            let longest = self.held.iter().max_by_key(|(_, held)| held.len());
            self.release(longest.map_or(source, |(&source, _)| source));
        }
    }

    /// Releases what is held for a source that has ended.
    pub fn close(&mut self, source: Source) {
        self.release(source);
        self.closed_early.remove(&source);
        if self.open == Some(source) {
            self.movable = None;
        }
    }

    pub fn close_all(&mut self) {
        self.movable = None;
        while let Some(&source) = self.held.keys().next() {
            self.close(source);
        }
    }

    /// Adds whole lines of rcx's own.
    pub fn message(&mut self, lines: &str) {
        self.close_open_line();
        self.set_author(None);
        self.output.extend_from_slice(lines.as_bytes());
    }

    /// Has the unfinished line of `source` shown without waiting for its end.
    pub fn make_live(&mut self, source: Source) {
        if self.held.contains_key(&source) {
            self.live.entry(source).or_default();
        }
    }

    /// The parts of [`Self::output`], each with the rank that wrote it.
    pub fn authors(&self) -> impl Iterator<Item = (Option<u32>, Range<usize>)> {
        let ends = self.authors.iter().skip(1).map(|it| it.0).chain([self.output.len()]);
        self.authors.iter().zip(ends).map(|(&(start, rank), end)| (rank, start..end))
    }

    /// Keeps at most `capacity` bytes of memory for the next output.
    pub fn clear_output(&mut self, capacity: usize) {
        self.authors.clear();
        self.output.clear();
        self.output.shrink_to(capacity);
    }

    fn set_author(&mut self, rank: Option<u32>) {
        if self.authors.last().is_none_or(|&(_, last)| last != rank) {
            self.authors.push((self.output.len(), rank));
        }
    }

    /// Whether [`Self::show_live_lines`] has anything to do.
    pub fn has_live_lines(&self) -> bool {
        !self.live.is_empty()
    }

    /// Shows the unfinished lines that should be seen live.
    pub fn show_live_lines(&mut self) {
        let mut deferred = BTreeMap::new();
        for (source, redraws) in mem::take(&mut self.live) {
            if redraws < MAX_DEFERRALS && self.could_be_torn(source) {
                deferred.insert(source, redraws + 1);
                continue;
            }
            let earlier =
                if self.open == Some(source) { self.movable.take() } else { Some(vec![]) };
            let text = self.release(source);
            self.movable = earlier.zip(self.style.columns).and_then(|(mut line, columns)| {
                line.extend_from_slice(&text);
                line.drain(..memrchr(b'\r', &line).unwrap_or(0));
                self.fits(&line, columns).then_some(line)
            });
        }
        // Sources that were displaced above are dropped, or two idle prompts would displace each
        // other for ever.
        self.live = deferred;
    }

    /// Whether the held bytes are probably the first half of an ordinary line, and too wide to be
    /// erased if another rank interrupts.
    fn could_be_torn(&mut self, source: Source) -> bool {
        self.set_prefix(source.0);
        let Some((held, columns)) = self.held.get(&source).zip(self.style.columns) else {
            return false;
        };
        let shown = if self.open == Some(source) { self.movable.as_deref() } else { Some(&[][..]) };
        let Some(line) = shown.map(|shown| [shown, held].concat()) else { return false };
        !self.style.alone && !line.contains(&b'\r') && !self.fits(&line, columns)
    }

    fn fits(&self, line: &[u8], columns: usize) -> bool {
        let width = || console::measure_text_width(&String::from_utf8_lossy(line));
        line.len() < 4096 && self.prefix.len() + width() <= columns
    }

    /// Emits what is held for `source`, and returns it.
    fn release(&mut self, source: Source) -> Vec<u8> {
        self.live.remove(&source);
        let held = self.held.remove(&source).unwrap_or_default();
        self.held_bytes -= held.len();
        self.emit(source, &held);
        held
    }

    fn emit(&mut self, source: Source, mut bytes: &[u8]) {
        if !bytes.is_empty() && self.closed_early.remove(&source) {
            bytes = bytes.strip_prefix(b"\n").unwrap_or(bytes);
        }
        let Some(&last) = bytes.last() else { return };
        let continues = self.open == Some(source);
        if !continues {
            self.close_open_line();
        }
        self.set_author(Some(source.0));
        self.set_prefix(source.0);
        if !continues {
            self.output.extend_from_slice(&self.prefix);
        }
        if self.prefix.is_empty() {
            self.output.extend_from_slice(bytes);
        } else if self.style.columns.is_some() {
            // On a terminal, what follows a carriage return would overwrite the prefix.
            let starts_over = |&at: &usize| !bytes[at..].starts_with(b"\r\n");
            self.copy_with_prefixes(bytes, memchr2_iter(b'\n', b'\r', bytes).filter(starts_over));
        } else {
            self.copy_with_prefixes(bytes, memchr_iter(b'\n', bytes));
        }
        self.open = (last != b'\n').then_some(source);
        self.movable = None;
    }

    /// Copies `bytes`, with the prefix after each of `breaks` but a final newline.
    fn copy_with_prefixes(&mut self, bytes: &[u8], breaks: impl Iterator<Item = usize>) {
        let mut start = 0;
        for at in breaks {
            self.output.extend_from_slice(&bytes[start..=at]);
            start = at + 1;
            if start < bytes.len() || bytes[at] == b'\r' {
                self.output.extend_from_slice(&self.prefix);
            }
        }
        self.output.extend_from_slice(&bytes[start..]);
    }

    fn set_prefix(&mut self, rank: u32) {
        self.prefix.clear();
        self.style.write_prefix(rank, &mut self.prefix);
    }

    fn close_open_line(&mut self) {
        let Some(source) = self.open.take() else { return };
        self.set_author(Some(source.0));
        if let Some(text) = self.movable.take() {
            self.output.extend_from_slice(ERASE_LINE);
            self.held_bytes += text.len();
            self.held.entry(source).or_default().splice(..0, text);
            self.live.insert(source, 0);
        } else {
            self.output.push(b'\n');
            self.closed_early.insert(source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: Source = (0, OutputStream::Stdout);
    const B: Source = (1, OutputStream::Stdout);

    fn merger(tags: bool, columns: Option<usize>) -> Merger {
        Merger { style: Style { tags, columns, ..Style::default() }, ..Merger::default() }
    }

    fn taken(merger: &mut Merger) -> String {
        String::from_utf8(mem::take(&mut merger.output)).unwrap()
    }

    #[test]
    fn lines_stay_whole_and_in_order_however_they_are_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let texts: Vec<String> = (0..4)
            .map(|_| (0..300).map(|n| format!("{}\n", n.to_string().repeat(n % 40))).collect())
            .collect();
        let mut left: Vec<&[u8]> = texts.iter().map(|text| text.as_bytes()).collect();
        let mut merger = merger(true, None);
        while left.iter().any(|rest| !rest.is_empty()) {
            let rank = random.usize(..4);
            let (piece, rest) = left[rank].split_at(random.usize(..200).min(left[rank].len()));
            left[rank] = rest;
            merger.push((rank as u32, OutputStream::Stdout), piece);
            merger.show_live_lines();
        }
        let output = taken(&mut merger);
        for (rank, text) in texts.iter().enumerate() {
            let tag = format!("[{rank}] ");
            let own = output.split_inclusive('\n').filter_map(|line| line.strip_prefix(&tag));
            assert_eq!(&own.collect::<String>(), text);
        }
    }

    #[test]
    fn an_unfinished_last_line_gets_a_newline_only_if_something_follows() {
        let mut merger = merger(false, None);
        merger.push(A, b"end");
        merger.close(A);
        assert_eq!(taken(&mut merger), "end");
        merger.push(B, b"more\n");
        assert_eq!(taken(&mut merger), "\nmore\n");
    }

    #[test]
    fn a_progress_bar_in_a_file_yields_to_other_ranks() {
        let mut merger = merger(true, None);
        merger.push(A, b"\r10%");
        merger.show_live_lines();
        merger.push(B, b"line\n");
        merger.push(A, b"\n");
        assert_eq!(taken(&mut merger), "[0] \r10%\n[1] line\n");
    }

    #[test]
    fn a_prompt_on_a_terminal_moves_below_other_ranks_lines() {
        let mut merger = merger(true, Some(80));
        merger.push(A, b"name? ");
        merger.show_live_lines();
        merger.push(B, b"line\n");
        merger.show_live_lines();
        merger.push(A, b"ok\n");
        assert_eq!(taken(&mut merger), "[0] name? \r\x1b[K[1] line\n[0] name? ok\n");
    }

    #[test]
    fn a_line_wider_than_the_terminal_waits_for_its_end_but_not_for_ever() {
        let mut merger = merger(false, Some(4));
        merger.push(A, b"first ");
        merger.show_live_lines();
        merger.push(B, b"line\n");
        merger.push(A, b"half\nprompt? ");
        assert_eq!(taken(&mut merger), "line\nfirst half\n");
        (0..=MAX_DEFERRALS).for_each(|_| merger.show_live_lines());
        assert_eq!(taken(&mut merger), "prompt? ");
    }

    #[test]
    fn other_ranks_long_lines_do_not_tear_a_short_one() {
        let mut merger = merger(false, None);
        (2..4)
            .for_each(|rank| merger.push((rank, OutputStream::Stdout), &vec![b'x'; MAX_HELD / 2]));
        merger.push(A, b"half ");
        merger.push(B, b"line\n");
        merger.push(A, b"and half\n");
        assert!(taken(&mut merger).ends_with("x\nline\nhalf and half\n"));
    }

    #[test]
    fn an_endless_line_is_not_held_without_bound() {
        let mut merger = merger(false, None);
        for _ in 0..3 * MAX_HELD / 65536 {
            merger.push(A, &[b'x'; 65536]);
            assert!(merger.held_bytes <= MAX_HELD);
        }
        merger.close_all();
        assert_eq!(merger.output, vec![b'x'; 3 * MAX_HELD]);
    }
}
