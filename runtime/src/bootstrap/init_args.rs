//! The validated arguments with which a rank joins a communicator.

use crate::types::signature::MOST_RANKS;
use crate::{Error, Result, UniqueId};

#[derive(Clone, Copy)]
pub struct InitArgs {
    pub(crate) id: UniqueId,
    /// The round tells apart the communicators that are created from one ID.
    pub(crate) round: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
}

impl InitArgs {
    pub fn new(id: UniqueId, round: u64, rank: u32, size: u32) -> Result<Self> {
        if !(1..=MOST_RANKS).contains(&size) || rank >= size {
            return Err(Error::argument(format!(
                "there is no rank {} of {}; a communicator has 1 to {MOST_RANKS} ranks, numbered from 0",
                rank as i32, size as i32
            )));
        }
        id.decode().map(|_| Self { id, round, rank, size })
    }
}
