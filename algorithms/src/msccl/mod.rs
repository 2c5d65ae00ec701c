//! Reads MSCCL's XML format into schedules, and writes generated schedules in it.

mod header;
mod lower;
mod parse;
mod spread;
mod write;
mod xml;

pub use header::Header;
pub(crate) use parse::Document;
pub use write::Draft;
