//! The arithmetic of collectives, on the CPU and on GPUs.

pub mod cpu;
pub mod gpu;
mod types;

pub use types::{DataType, Operator};
