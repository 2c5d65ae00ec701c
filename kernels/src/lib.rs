//! The arithmetic of collectives: SIMD reductions for the runtime's CPU executor, and the driver
//! bindings and kernel for its GPU executor.

pub mod cpu;
pub mod gpu;
mod types;

pub use types::{DataType, Operator, average_divisor, average_weight};
