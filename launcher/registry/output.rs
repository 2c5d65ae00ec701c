//! A detached job's stored output, which its head writes and `rcx logs` reads.
//!
//! `stdout` and `stderr` are plain files. A third, `order`, lists their pieces as the head received
//! them. The reader returns every byte of the two once, whatever `order` lacks, so it also reads
//! jobs that have none.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::protocol::OutputStream;

/// By stream.
pub const STREAMS: [&str; 2] = ["stdout", "stderr"];
pub const ORDER: &str = "order";
const RECORD: u64 = 16;
/// Stands for rcx itself in a record.
const NO_RANK: u32 = u32::MAX >> 1;
const READ_SIZE: u64 = 64 << 10;

/// The link to the end of `file`, if a full disk made the head keep that elsewhere.
pub fn rest_of(file: &Path) -> PathBuf {
    file.with_extension("rest")
}

/// Consecutive bytes of a stream that have one author.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub stream: OutputStream,
    /// `None` for rcx's own messages, and if the author is not known.
    pub rank: Option<u32>,
    pub bytes: Range<u64>,
}

impl Piece {
    /// Its record in `order`: the start in eight bytes, the length in four, and in four more twice
    /// the rank plus the stream. All are little-endian.
    pub fn record(&self) -> [u8; RECORD as usize] {
        let author = self.rank.unwrap_or(NO_RANK) << 1 | self.stream as u32;
        let length = (self.bytes.end - self.bytes.start) as u32;
        (u128::from(self.bytes.start) | u128::from(length) << 64 | u128::from(author) << 96)
            .to_le_bytes()
    }

    fn from_record(record: [u8; RECORD as usize]) -> Self {
        let all = u128::from_le_bytes(record);
        let (start, length, author) = (all as u64, (all >> 64) as u32, (all >> 96) as u32);
        Self {
            stream: OutputStream::BOTH[author as usize & 1],
            rank: Some(author >> 1).filter(|&rank| rank != NO_RANK),
            bytes: start..start.saturating_add(length.into()),
        }
    }
}

/// One of the three files, followed by its rest. A file that was deleted reads as empty.
struct Stored {
    path: PathBuf,
    /// Each with its length at the last [`Self::refresh`].
    parts: [(Option<File>, u64); 2],
}

impl Stored {
    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { parts: [(open_if_present(&path)?, 0), (None, 0)], path })
    }

    fn refresh(&mut self) -> io::Result<()> {
        // The rest is opened first, since the file is complete once that exists.
        if self.parts[1].0.is_none() {
            self.parts[1].0 = open_if_present(&rest_of(&self.path))?;
        }
        for (file, length) in &mut self.parts {
            *length = file.as_ref().map(File::metadata).transpose()?.map_or(0, |it| it.len());
        }
        Ok(())
    }

    fn length(&self) -> u64 {
        self.parts[0].1 + self.parts[1].1
    }

    /// `range` must lie within [`Self::length`].
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let [(first, boundary), (rest, _)] = &self.parts;
        let in_first = boundary.clamp(&range.start, &range.end) - range.start;
        let (front, back) = bytes.split_at_mut(in_first as usize);
        first.iter().try_for_each(|it| it.read_exact_at(front, range.start))?;
        rest.iter()
            .try_for_each(|it| it.read_exact_at(back, range.start.saturating_sub(*boundary)))?;
        Ok(bytes)
    }
}

fn open_if_present(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

pub struct OutputReader {
    streams: [Stored; 2],
    order: Stored,
    next_record: u64,
    /// By stream: how much has been returned or skipped.
    done: [u64; 2],
}

impl OutputReader {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let [stdout, stderr] = STREAMS.map(|name| Stored::open(directory.join(name)));
        let order = Stored::open(directory.join(ORDER))?;
        let mut reader = Self { streams: [stdout?, stderr?], order, next_record: 0, done: [0; 2] };
        reader.refresh()?;
        Ok(reader)
    }

    /// Takes in what has been written since the last call.
    pub fn refresh(&mut self) -> io::Result<()> {
        // The head writes a record before its bytes, so in this order no byte is seen without it.
        self.streams.iter_mut().chain([&mut self.order]).try_for_each(Stored::refresh)
    }

    /// Whether any byte is known to be a rank's. It is not for jobs of rcx 0.1.0.
    pub fn knows_ranks(&self) -> bool {
        self.order.parts[0].0.is_some()
    }

    /// The names of the streams whose link to their rest leads nowhere.
    pub fn incomplete_streams(&self) -> impl Iterator<Item = &'static str> {
        let is_lost = |it: &Stored| it.parts[1].0.is_none() && rest_of(&it.path).is_symlink();
        self.streams.iter().zip(STREAMS).filter(move |it| is_lost(it.0)).map(|it| it.1)
    }

    fn record(&self, index: u64) -> io::Result<Option<Piece>> {
        let range = index * RECORD..(index + 1) * RECORD;
        let bytes = (range.end <= self.order.length()).then(|| self.order.read(range));
        Ok(bytes.transpose()?.and_then(|it| it.try_into().ok()).map(Piece::from_record))
    }

    /// With `may_grow` it stops at a piece whose bytes are not all there, which keeps the order.
    pub fn next_piece(&mut self, may_grow: bool) -> io::Result<Option<Piece>> {
        while let Some(Piece { stream, rank, bytes }) = self.record(self.next_record)? {
            if let Some(unlisted) = self.take(stream, None, bytes.start) {
                return Ok(Some(unlisted));
            }
            let piece = self.take(stream, rank, bytes.end);
            if may_grow && self.done[stream as usize] < bytes.end {
                return Ok(piece);
            }
            self.next_record += 1;
            if piece.is_some() {
                return Ok(piece);
            }
        }
        Ok(OutputStream::BOTH.into_iter().find_map(|stream| self.take(stream, None, u64::MAX)))
    }

    fn take(&mut self, stream: OutputStream, rank: Option<u32>, end: u64) -> Option<Piece> {
        let (end, done) =
            (end.min(self.streams[stream as usize].length()), &mut self.done[stream as usize]);
        (*done < end).then(|| Piece { stream, rank, bytes: std::mem::replace(done, end)..end })
    }

    pub fn copy(&self, piece: &Piece, output: &mut impl Write) -> io::Result<()> {
        let stored = &self.streams[piece.stream as usize];
        piece.bytes.clone().step_by(READ_SIZE as usize).try_for_each(|start| {
            output.write_all(&stored.read(start..piece.bytes.end.min(start + READ_SIZE))?)
        })
    }

    pub fn ends_line(&self, piece: &Piece) -> io::Result<bool> {
        let end = piece.bytes.end;
        Ok(self.streams[piece.stream as usize].read(end - 1..end)? == b"\n")
    }

    /// Skips all but the last `lines` lines of the authors that are `chosen`, reading from the end.
    pub fn skip_to_last(
        &mut self,
        mut lines: u64,
        chosen: impl Fn(Option<u32>) -> bool,
    ) -> io::Result<()> {
        self.done = self.streams.each_ref().map(Stored::length);
        self.next_record = self.order.length() / RECORD;
        while lines > 0 && self.next_record > 0 {
            self.next_record -= 1;
            let Some(piece) = self.record(self.next_record)? else { continue };
            let (stream, start) = (piece.stream as usize, piece.bytes.start);
            if chosen(piece.rank) {
                self.go_back(stream, start, &mut lines)?;
            } else {
                self.done[stream] = self.done[stream].min(start);
            }
        }
        (0..2).rev().try_for_each(|stream| self.go_back(stream, 0, &mut lines))
    }

    /// Goes back over `lines` starts of lines, but not beyond `limit`, and subtracts those it found.
    fn go_back(&mut self, stream: usize, limit: u64, lines: &mut u64) -> io::Result<()> {
        let (stored, done) = (&self.streams[stream], &mut self.done[stream]);
        while *lines > 0 && *done > limit {
            let from = done.saturating_sub(READ_SIZE).max(limit);
            // A line starts at 0, and after each newline.
            let before = from.saturating_sub(1);
            let bytes = stored.read(before..*done - 1)?;
            let starts = memchr::memrchr_iter(b'\n', &bytes).map(|at| before + at as u64 + 1);
            *done = from;
            for start in starts.chain((from == 0).then_some(0)) {
                *lines -= 1;
                if *lines == 0 {
                    *done = start;
                    break;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn printed(directory: &Path, tail: Option<u64>, rank: Option<u32>) -> String {
        let chosen = |author: Option<u32>| author.zip(rank).is_none_or(|(a, b)| a == b);
        let (mut reader, mut text) = (OutputReader::open(directory).unwrap(), Vec::new());
        tail.inspect(|&lines| reader.skip_to_last(lines, chosen).unwrap());
        while let Some(piece) = reader.next_piece(false).unwrap() {
            if chosen(piece.rank) {
                reader.copy(&piece, &mut text).unwrap();
            }
        }
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn any_tail_of_any_ranks_is_in_order_wherever_the_files_were_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..40 {
            let directory = tempfile::tempdir().unwrap();
            let (mut files, mut lines) = ([vec![], vec![], vec![]], Vec::new());
            for _ in 0..random.usize(..30) {
                let (stream, rank) = (random.usize(..2), random.u32(..3));
                let start = files[stream].len() as u64;
                for _ in 0..random.usize(1..4) {
                    let width = if random.u8(..40) == 0 { 70_000 } else { random.usize(..3) };
                    lines.push((rank, lines.len().to_string().repeat(width) + "\n"));
                    files[stream].extend(lines.last().unwrap().1.bytes());
                }
                let (bytes, stream) =
                    (start..files[stream].len() as u64, OutputStream::BOTH[stream]);
                files[2].extend(Piece { stream, rank: Some(rank), bytes }.record());
            }
            for (name, bytes) in STREAMS.into_iter().chain([ORDER]).zip(files) {
                let (first, rest) = bytes.split_at(random.usize(..=bytes.len()));
                fs::write(directory.path().join(name), first).unwrap();
                fs::write(rest_of(&directory.path().join(name)), rest).unwrap();
            }
            for (tail, rank) in [None, Some(0), Some(1), Some(7), Some(999)]
                .into_iter()
                .flat_map(|tail| [(tail, None), (tail, Some(1))])
            {
                let own: Vec<_> =
                    lines.iter().filter(|it| rank.is_none_or(|rank| it.0 == rank)).collect();
                let skipped = tail.map_or(0, |it| own.len().saturating_sub(it as usize));
                let expected: String = own[skipped..].iter().map(|it| it.1.as_str()).collect();
                assert!(printed(directory.path(), tail, rank) == expected, "{tail:?} {rank:?}");
            }
        }
    }

    #[test]
    fn bytes_that_the_order_lacks_are_still_read_once() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("stdout"), "a\nb\nc").unwrap();
        fs::write(directory.path().join("stderr"), "x\ny\n").unwrap();
        assert_eq!(printed(directory.path(), None, None), "a\nb\ncx\ny\n");
        assert_eq!(printed(directory.path(), Some(3), None), "cx\ny\n");

        let piece = |stream, bytes| Piece { stream, rank: Some(0), bytes }.record();
        let order = [piece(OutputStream::Stderr, 2..4), piece(OutputStream::Stdout, 2..99)];
        fs::write(directory.path().join(ORDER), [order.as_flattened(), b"cut"].concat()).unwrap();
        assert_eq!(printed(directory.path(), None, None), "x\ny\na\nb\nc");
    }
}
