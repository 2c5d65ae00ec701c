//! What the host and the kernel share. `device/abi.h` is generated from these files.
//!
//! Addresses are those of the launching rank's GPU. The launches of one [`DevComm`] never overlap.
//! A *vector* is what a thread moves with one instruction, and a *row* is a vector for each thread
//! of a CTA.

mod args;
mod comm;
mod conn;
mod plan;
mod status;
mod work;

pub use args::*;
pub use comm::*;
pub use conn::*;
pub use plan::*;
pub use status::*;
pub use work::*;

use bytemuck::NoUninit;

/// The bytes in a vector.
pub const VECTOR: u32 = 16;
/// The rows that a warp copies at once for a send or a receive.
pub const TILE_ROWS: u32 = 8;
pub const MAX_DIRECT_RANKS: usize = 64;
pub const MAX_ZERO_COPY_RANKS: usize = 8;
/// The steps after which a direct path reads what its peers have staged.
pub const DIRECT_LAG: u32 = 2;
/// An absent index, rank or step.
pub const NONE: u32 = 0xffff_ffff;

/// An address that the kernel sees as `u8*`.
pub type BytePtr = u64;
/// An address that the kernel sees as `u64*`.
pub type WordPtr = u64;

/// What ranks must agree on for a call. The number is never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit)]
#[repr(C)]
pub struct Signature {
    pub number: u64,
    pub count: u64,
    pub fields: u64,
}
