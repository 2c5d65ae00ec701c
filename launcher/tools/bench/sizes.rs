//! The flags that choose the sizes for `rcx bench` and `rcx tune`.

use crate::base::error::{Error, Result};

const LARGEST: u64 = 1 << 40;

/// Reads `8`, `64K`, `16M` or `1G`, in powers of 1024.
pub fn parse_size(text: &str) -> std::result::Result<u64, String> {
    match rcx_algorithms::parse_size(text)? {
        bytes @ 1..=LARGEST => Ok(bytes),
        _ => Err("a size is from 1 to 1024G".into()),
    }
}

#[derive(clap::Args)]
pub struct Span {
    /// The first size, in bytes of a rank's larger buffer
    #[arg(long, short = 'b', value_name = "SIZE", default_value = "8", value_parser = parse_size)]
    min_bytes: u64,
    /// The last size [default: 64M, or the first if that is larger]
    #[arg(long, short = 'e', value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<u64>,
    /// Each size is this many times the one before
    #[arg(long, short = 'f', value_name = "N", default_value = "2")]
    #[arg(value_parser = clap::value_parser!(u64).range(2..))]
    factor: u64,
}

impl Span {
    pub fn sizes(&self) -> Result<Vec<u64>> {
        series(self.min_bytes, self.max_bytes.unwrap_or(self.min_bytes.max(64 << 20)), self.factor)
    }
}

/// From `first` up to `last`, each size `factor` times the one before.
fn series(first: u64, last: u64, factor: u64) -> Result<Vec<u64>> {
    if first > last {
        return Err(Error::usage(format!(
            "the first size, {first} bytes, is above the last, {last}; lower -b or raise -e"
        )));
    }
    let sizes = std::iter::successors(Some(first), |size| size.checked_mul(factor));
    Ok(sizes.take_while(|&size| size <= last).collect())
}
