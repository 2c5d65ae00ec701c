//! The output that a full disk has refused. It waits in memory, and beyond that in `$TMPDIR`, while
//! the job goes on.

use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use tempfile::NamedTempFile;

const MEMORY_LIMIT: usize = 16 << 20;
const SPOOL_LIMIT: u64 = 1 << 30;
const CUT_SHORT: &str = "\nrcx: warning: the rest could not be written here\n";
const READ_SIZE: u64 = 64 << 10;

#[derive(Default)]
pub struct Backlog {
    /// The older bytes: a file, and which part of it is still to be written.
    spool: Option<(NamedTempFile, Range<u64>)>,
    newer: Vec<u8>,
    dropped: usize,
    pub has_gap: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.spool.is_none() && self.newer.is_empty()
    }

    /// Whether it takes `length` more bytes. If not, they count as dropped, and so does all that
    /// follows until the backlog has been written.
    pub fn make_room(&mut self, length: usize) -> bool {
        let fits = self.newer.is_empty() || self.newer.len() + length <= MEMORY_LIMIT;
        if self.dropped == 0 && (fits || self.spill().is_ok()) {
            return true;
        }
        self.dropped += length;
        self.has_gap = true;
        false
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.newer.extend_from_slice(bytes);
    }

    /// Returns the line that marks dropped bytes, if there are any, and starts to take bytes again.
    pub fn end_gap(&mut self) -> Option<String> {
        let dropped = std::mem::take(&mut self.dropped);
        (dropped > 0)
            .then(|| format!("\nrcx: warning: {dropped} bytes could not be written here\n"))
    }

    fn spill(&mut self) -> io::Result<()> {
        let (file, range) = match self.spool.take() {
            Some(spool) => self.spool.insert(spool),
            None => self.spool.insert((new_spool()?, 0..0)),
        };
        let end = range.end + self.newer.len() as u64;
        if end > SPOOL_LIMIT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        file.as_file().write_all_at(&self.newer, range.end)?;
        range.end = end;
        self.newer.clear();
        Ok(())
    }

    /// Writes as much as `output` takes.
    pub fn drain(&mut self, output: &mut impl Write) -> io::Result<()> {
        while let Some((file, range)) = self.spool.as_mut().filter(|it| !it.1.is_empty()) {
            let mut bytes = vec![0; (range.end - range.start).min(READ_SIZE) as usize];
            file.as_file().read_exact_at(&mut bytes, range.start)?;
            range.start += output.write(&bytes)? as u64;
        }
        self.spool = None;
        let mut rest = self.newer.as_slice();
        let mut result = Ok(());
        while !rest.is_empty() && result.is_ok() {
            result = output.write(rest).map(|written| rest = &rest[written..]);
        }
        self.newer.drain(..self.newer.len() - rest.len());
        result
    }

    /// Leaves it in a file in `$TMPDIR`. If that fills up too, the file ends with a line that says so.
    pub fn keep(mut self) -> io::Result<PathBuf> {
        let (spool, range) =
            self.spool.take().map_or_else(|| new_spool().map(|it| (it, 0..0)), Ok)?;
        let (file, mut length) = (spool.as_file(), 0);
        // The bytes move within the file, which takes no room.
        for start in range.clone().step_by(READ_SIZE as usize) {
            let mut bytes = vec![0; (range.end - start).min(READ_SIZE) as usize];
            file.read_exact_at(&mut bytes, start)?;
            file.write_all_at(&bytes, length)?;
            length += bytes.len() as u64;
        }
        let note = self.end_gap().unwrap_or_default();
        self.push(note.as_bytes());
        if file.write_all_at(&self.newer, length).is_ok() {
            length += self.newer.len() as u64;
        } else {
            length = length.max(CUT_SHORT.len() as u64);
            file.write_all_at(CUT_SHORT.as_bytes(), length - CUT_SHORT.len() as u64)?;
        }
        file.set_len(length)?;
        Ok(spool.keep()?.1)
    }
}

fn new_spool() -> io::Result<NamedTempFile> {
    NamedTempFile::with_prefix("rcx-output-")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(backlog: &mut Backlog, bytes: &[u8]) {
        if backlog.make_room(bytes.len()) {
            backlog.push(bytes);
        }
    }

    #[test]
    fn more_than_memory_holds_comes_back_in_order() {
        let all: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(MEMORY_LIMIT / 100);
        let (mut backlog, mut written) = (Backlog::default(), vec![0; 100_000]);
        all.chunks(1 << 20).for_each(|it| offer(&mut backlog, it));
        assert!(backlog.newer.len() <= MEMORY_LIMIT);
        let mut short = io::Cursor::new(&mut written[..]);
        assert!(backlog.drain(&mut Full(&mut short)).is_err());
        backlog.drain(&mut written).unwrap();
        assert!(written == all && backlog.is_empty() && !backlog.has_gap);
    }

    struct Full<W>(W);

    impl<W: Write> Write for Full<W> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            Some(self.0.write(bytes)?).filter(|&it| it > 0).ok_or(io::ErrorKind::StorageFull.into())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn what_exceeds_the_limit_leaves_one_marked_gap() {
        let spool = Some((new_spool().unwrap(), SPOOL_LIMIT..SPOOL_LIMIT));
        let mut backlog = Backlog { spool, ..Backlog::default() };
        for bytes in [&vec![b'x'; MEMORY_LIMIT - 2][..], b"123", b"4"] {
            offer(&mut backlog, bytes);
        }
        let kept = tempfile::TempPath::try_from_path(backlog.keep().unwrap()).unwrap();
        let kept = std::fs::read(kept).unwrap();
        assert_eq!(
            kept[MEMORY_LIMIT - 3..],
            *b"x\nrcx: warning: 4 bytes could not be written here\n"
        );
    }
}
