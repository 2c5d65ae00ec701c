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
    let text = decode(bytes);
    let text =
        if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text };
    // DOS editors end a file with Ctrl-Z.
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\x1a').into())
}

fn decode(bytes: Vec<u8>) -> String {
    // Without a byte-order mark, UTF-16 shows in the zero half of its first character.
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes)
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into());
        }
    };
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}
