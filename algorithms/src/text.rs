//! Text as people really save it.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;

use crate::error::{Defect, Fault};
use crate::limits;

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark. Bad sequences become U+FFFD.
pub fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    // Without a mark, UTF-16 shows in the zero half of its first character.
    let (unit, body): (fn([u8; 2]) -> u16, _) = match bytes {
        [0xff, 0xfe, body @ ..] | body @ [1..=0x7f, 0, ..] => (u16::from_le_bytes, body),
        [0xfe, 0xff, body @ ..] | body @ [0, 1..=0x7f, ..] => (u16::from_be_bytes, body),
        [0xef, 0xbb, 0xbf, body @ ..] | body => {
            return str::from_utf8(body).map_or_else(|_| String::from_utf8_lossy(body), Cow::from);
        }
    };
    let units = body.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// The text of a file that may be compressed.
pub(crate) fn unpack(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let plain = read_within_limit(MultiGzDecoder::new(bytes))?;
        return Ok(decode_text(&plain).into_owned().into());
    }
    limits::check(bytes.len() as u64, limits::FILE_BYTES, "bytes")?;
    Ok(decode_text(bytes))
}

pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>, Fault> {
    read_within_limit(File::open(path).map_err(|error| Defect::Unreadable.because(error))?)
}

fn read_within_limit(source: impl Read) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    let read = source.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes);
    read.map_err(|error| Defect::Unreadable.because(error))?;
    limits::check(bytes.len() as u64, limits::FILE_BYTES, "bytes or more")?;
    Ok(bytes)
}
