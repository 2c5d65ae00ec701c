//! End-to-end tests, through the binary and the C ABI. One test binary links faster than many.

mod algo;
mod bench;
mod support;
mod topology;
mod train;
