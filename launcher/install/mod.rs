//! The files that the binary carries, and the per-user cache into which it unpacks them.

pub mod cache;
mod embedded;
mod pruning;
pub mod scratch;
