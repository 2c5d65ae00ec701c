//! Records the calls of a program that keeps its own NCCL or RCCL, under `--runtime watch`.
//! `preload/watch.c` intercepts the calls and reports them here.
//!
//! This module starts no thread and never calls the GPU driver, so it knows which calls a rank has
//! made but not which have finished. The head finds waits and mismatches by comparing the ranks'
//! records.

mod communicator;
mod hooks;
mod messages;
mod registry;

pub(crate) use messages::LastMessages;
