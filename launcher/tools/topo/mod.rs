//! Hosts' topologies: how they are shown, and the algorithm directory that a job on them gets.

mod drawing;
mod json;

pub use self::drawing::draw;
pub use self::json::describe;
