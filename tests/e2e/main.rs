//! End-to-end tests, through the binary and the C ABI. One test binary links faster than many.

mod algo;
mod bench;
mod cc;
mod cluster;
mod deploy;
mod gpu;
mod library;
mod schedules;
mod ssh;
mod supervision;
mod support;
mod topology;
mod train;
mod tune;
