//! Finds the lines of a host list that say something.
//!
//! A file may have millions of lines, so these are plain loops, which are quick in any build.

/// Each line's number and its text up to any comment, passing over lines that have none.
#[derive(Clone)]
pub struct Lines<'a> {
    text: &'a str,
    at: usize,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0, number: 1 }
    }
}

impl<'a> Iterator for Lines<'a> {
    type Item = (usize, &'a str);

    fn next(&mut self) -> Option<Self::Item> {
        let bytes = self.text.as_bytes();
        let (mut at, end, mut in_comment) = (self.at, bytes.len(), false);
        while at < end {
            match bytes[at] {
                b'\n' => (self.number, in_comment) = (self.number + 1, false),
                b'#' => in_comment = true,
                b' ' | b'\t' | b',' | b';' => {}
                _ if in_comment => {}
                _ => break,
            }
            at += 1;
        }
        let start = at;
        while at < end && bytes[at] != b'\n' && bytes[at] != b'#' {
            at += 1;
        }
        self.at = at;
        if start < end { Some((self.number, &self.text[start..at])) } else { None }
    }
}
