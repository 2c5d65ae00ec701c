//! The arithmetic of collectives, on the CPU and on GPUs.

mod types;

pub use types::{DataType, Operator};
