//! The proxy: threads that move the messages of GPU FIFOs over a [`NetTransport`].
//!
//! It serves the whole process. It learns of work from the FIFOs alone, so a graph replay needs no
//! host call, and it only moves bytes: the GPU does all arithmetic and checks the signatures.
//!
//! [`NetTransport`]: crate::transport::NetTransport

mod client;
mod fifo;
mod large;
#[cfg(test)]
mod speed;
mod stripe;
mod threads;

pub(crate) use client::{ProxyClient, ProxyStatus};
pub(crate) use fifo::{ProxyFifos, Slots};
pub(crate) use large::UserBuffer;
