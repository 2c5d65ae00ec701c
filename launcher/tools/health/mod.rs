//! `rcx health`: finds a bad host or link before a job does.
//!
//! The scheduler sends requests to the check runner in each host's agent, and collects the results
//! as `Measurements`. The verdict is a pure function of those, which the reports, the live screen
//! and `--preflight` render.

mod measurements;
mod pairs;
mod preflight;
mod rails;
mod recheck;
pub mod report;
mod run;
mod scheduler;
pub mod screen;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::preflight::preflight;
pub use self::recheck::recheck;
pub use self::run::{HealthOptions, check};
pub use self::verdict::{Status, judge};
