//! The C symbols of `librcx.so`: the NCCL and RCCL ABI, the hooks behind `--runtime watch`, and
//! the entry for the Python package.
//!
//! The crate has no Rust API. It is separate from `rcx-runtime` so that a Rust program which links
//! the runtime does not export NCCL's names.

mod abi;
mod interpose;
mod nccl_profiler;
mod profiler;
mod python;
