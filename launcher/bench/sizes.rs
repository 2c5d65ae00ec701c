//! The sizes to measure.

use crate::error::{Error, Result};

const LARGEST: u64 = 1 << 40;

/// Reads `8`, `64K`, `16M` or `1G`, in powers of 1024.
pub fn parse_size(text: &str) -> std::result::Result<u64, String> {
    match rcx_algorithms::parse_size(text)? {
        bytes @ 1..=LARGEST => Ok(bytes),
        _ => Err("a size is from 1 to 1024G".into()),
    }
}

/// From `first` up to `last`, each size `factor` times the one before.
pub fn series(first: u64, last: u64, factor: u64) -> Result<Vec<u64>> {
    if first > last {
        return Err(Error::usage(format!(
            "the first size, {first} bytes, is above the last, {last}; lower -b or raise -e"
        )));
    }
    let sizes = std::iter::successors(Some(first), |size| size.checked_mul(factor));
    Ok(sizes.take_while(|&size| size <= last).collect())
}
