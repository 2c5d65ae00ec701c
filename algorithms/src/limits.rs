//! The limits that the parser and the verifier put on an algorithm file, so that a bad one cannot
//! exhaust time or memory. Each is well above every published file.

use std::fmt::Display;

use crate::error::{Defect, Fault};

/// The size of one file, after decompression.
pub const FILE_BYTES: u64 = 32 << 20;
pub const DIRECTORY_BYTES: u64 = 128 << 20;
pub const DIRECTORY_FILES: u64 = 1024;
/// The rules in one index, which selection searches linearly.
pub const RULES: u64 = 1 << 16;
pub const RANKS: u64 = 1024;
pub const CHANNELS: u64 = 1024;
pub const SEQUENCES_PER_RANK: u64 = 1024;
pub const STEPS_PER_SEQUENCE: u64 = 16_384;
pub const STEPS: u64 = 1 << 19;
pub const CHUNKS_PER_STEP: u64 = 256;
pub const CHUNKS_PER_BUFFER: u64 = 1 << 16;
/// Chunks in the buffers of all ranks, and also chunks moved by all steps.
pub const CHUNKS: u64 = 1 << 22;
/// Messages that a FIFO must hold.
pub const DEPTH: u64 = 32;

pub(crate) fn check(amount: u64, limit: u64, what: impl Display) -> Result<(), Fault> {
    if amount <= limit {
        return Ok(());
    }
    Err(Defect::TooLarge.because(format!("{amount} {what}, where the limit is {limit}")))
}
