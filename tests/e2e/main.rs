//! End-to-end tests, through the binary and the C ABI. One test binary links faster than many.

mod algo;
mod bench;
mod cc;
mod cluster;
mod deploy;
mod gpu;
mod health;
mod help;
mod hip;
mod job_files;
mod library;
mod limits;
mod migrating;
mod mpi;
mod preload;
mod schedules;
mod security;
mod slurm;
mod ssh;
mod stage;
mod supervision;
mod support;
mod topology;
mod train;
mod tune;
mod world;
