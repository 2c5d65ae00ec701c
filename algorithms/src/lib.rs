//! Collective schedules: their one form, where they come from, and which one a call gets.

#![forbid(unsafe_code)]

mod collective;
mod plan;

pub use collective::Collective;
pub use plan::{Action, Buffer, Dependency, Lane, Place, Plan, Port, Shape, Step, Wire};
