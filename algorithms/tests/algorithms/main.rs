//! The crate's behaviour, through its public API.

mod bundled;
mod corpus;
mod generators;
