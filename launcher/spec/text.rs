//! Reads text files however an editor saved them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The file's text with `\n` line ends. Bytes that are no text become U+FFFD.
pub fn read(path: &Path, most_mib: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take((most_mib << 20) + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most_mib << 20 {
        return Err(io::Error::other(format!("it is larger than the limit of {most_mib} MiB")));
    }
    let mut text = rcx_algorithms::decode_text(&bytes).into_owned();
    // DOS editors end a file with Ctrl-Z.
    text.truncate(text.trim_end_matches('\x1a').len());
    Ok(if text.contains('\r') { with_newlines(text) } else { text })
}

/// In place, since the text may be three times as large as its file.
fn with_newlines(text: String) -> String {
    let mut buffer = text.into_bytes();
    let bytes = &mut buffer[..];
    let (mut read, mut written, mut previous, end) = (0, 0, 0, bytes.len());
    while read < end {
        let byte = bytes[read];
        if byte != b'\n' || previous != b'\r' {
            bytes[written] = if byte == b'\r' { b'\n' } else { byte };
            written += 1;
        }
        (read, previous) = (read + 1, byte);
    }
    buffer.truncate(written);
    String::from_utf8(buffer).expect("only line ends were changed")
}
