//! The types that the transports, the control plane and the executors share.

pub(crate) mod call;
pub(crate) mod channel;
pub(crate) mod scheduled;
pub(crate) mod signature;
