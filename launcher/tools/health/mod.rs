//! `rcx health`: finds the bad host or link before a job does.
//!
//! The scheduler gives requests to a check runner in each host's agent, and keeps the answers in the
//! measurements. The verdict is drawn from that, for the reports, the live screen and `--preflight`.

mod measurements;
mod pairs;
mod preflight;
pub mod report;
mod run;
mod scheduler;
pub mod screen;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::preflight::preflight;
pub use self::run::{HealthOptions, check};
pub use self::verdict::{Status, judge};
