//! The arithmetic of collectives, on the CPU and on GPUs.

pub mod cpu;
mod types;

pub use types::{DataType, Operator};
