//! The output that a full disk has refused. The job goes on, and the writer tries
//! again with each flush.

/// What does not fit in this many bytes is dropped.
const LIMIT: usize = 16 << 20;

#[derive(Default)]
pub struct Backlog {
    pub bytes: Vec<u8>,
    dropped: usize,
    pub has_gap: bool,
}

impl Backlog {
    /// Adds `more`. Once bytes have been dropped, it takes nothing until all before them has been
    /// written, and then marks the gap.
    pub fn push(&mut self, more: &[u8]) {
        if self.dropped > 0 && self.bytes.is_empty() {
            let dropped = std::mem::take(&mut self.dropped);
            let note = format!("\nrcx: warning: {dropped} bytes could not be written here\n");
            self.bytes = note.into();
        }
        if self.dropped > 0 || !self.bytes.is_empty() && self.bytes.len() + more.len() > LIMIT {
            self.dropped += more.len();
            self.has_gap = true;
        } else {
            self.bytes.extend_from_slice(more);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_exceeds_the_limit_leaves_one_marked_gap() {
        let mut backlog = Backlog::default();
        [&vec![b'x'; LIMIT - 2][..], b"123", b"4"].into_iter().for_each(|it| backlog.push(it));
        assert_eq!(std::mem::take(&mut backlog.bytes).len(), LIMIT - 2);
        backlog.push(b"next");
        assert_eq!(backlog.bytes, b"\nrcx: warning: 4 bytes could not be written here\nnext");
    }
}
