//! Records the calls of a program that keeps its own NCCL or RCCL. `preload/watch.c` reports them.
//!
//! It starts no thread and never calls the GPU's driver, so it knows which calls a rank has made but
//! not which have finished. The head finds waits and mismatches by comparing the ranks' records.

mod communicator;
mod hooks;
mod registry;
