//! Reads files into text. The launcher and the runtime decode their files with this too.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;

use crate::error::{Defect, Fault};
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it has zero bytes, so it is binary or UTF-16 without a byte-order mark; save it as UTF-8")]
pub struct NotText;

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces. Invalid bytes become U+FFFD,
/// which is harmless in a comment and which parsers refuse elsewhere.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') { Err(NotText) } else { Ok(text) }
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    decode_text(bytes).map_err(|error| Defect::Malformed.because(error))
}

/// The text of a file that may be compressed.
pub(crate) fn unpack(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let plain = read_within_limit(MultiGzDecoder::new(bytes))?;
        return Ok(decode(&plain)?.into_owned().into());
    }
    limits::check(bytes.len() as u64, limits::FILE_BYTES, "bytes")?;
    decode(bytes)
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
