//! `rcx health`: finds the bad host or link before a job does.
//!
//! The conductor gives orders to an examiner in each host's agent, and keeps the answers in a
//! survey. The verdict is drawn from that, for the reports, the live screen and `--preflight`.

mod conductor;
mod pairs;
mod preflight;
pub mod report;
mod run;
pub mod screen;
mod survey;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::preflight::Preflight;
pub use self::run::{Terms, check};
pub use self::verdict::{Status, judge};
