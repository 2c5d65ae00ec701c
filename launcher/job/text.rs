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
    let text = rcx_algorithms::decode_text(&bytes).replace("\r\n", "\n").replace('\r', "\n");
    // DOS editors end a file with Ctrl-Z.
    Ok(text.trim_end_matches('\x1a').into())
}
