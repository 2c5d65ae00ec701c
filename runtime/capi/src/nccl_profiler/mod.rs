//! rcx's profiler plug-in for NCCL and RCCL. It writes their calls and kernels to the recorder
//! page, so that the head can name a hung rank, a mismatch or a straggler in an unchanged program.
//!
//! The library calls it from three kinds of thread. The one that launches a group announces its
//! calls; in a graph replay, a thread of the GPU's driver does; and the library's proxy or profiler
//! thread reports each kernel's start and end. No callback waits for another, fails or unwinds.
//!
//! Contexts and event handles are numbers and not pointers, since the library keeps a handle after
//! its event has stopped, and never stops the events of an aborted communicator.

mod abi;
mod calls;
mod kernels;
mod release;
mod table;
