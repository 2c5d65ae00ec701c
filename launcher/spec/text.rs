//! Reads host lists and job files into text.

use std::fs::File;
use std::io::{self, Read};
use std::mem;
use std::path::Path;

pub fn read(path: &Path, most_mib: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take((most_mib << 20) + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most_mib << 20 {
        return Err(io::Error::other(format!("it is larger than the limit of {most_mib} MiB")));
    }
    let mut text = rcx_algorithms::decode_text(&bytes).map_err(io::Error::other)?.into_owned();
    // Windows' `copy a+b` ends its result with Ctrl-Z.
    text.truncate(text.trim_end_matches('\x1a').len());
    Ok(text)
}

/// Splits at LF, CRLF and CR.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let mut follows_cr = false;
    text.split_inclusive(['\n', '\r'])
        .filter(move |line| !(mem::replace(&mut follows_cr, line.ends_with('\r')) && *line == "\n"))
        .map(|line| line.trim_end_matches(['\n', '\r']))
}
