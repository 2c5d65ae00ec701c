//! A call with its signature and its algorithm, as the communicator's engine gives it to an
//! executor.

use rcx_algorithms::Algorithm;

use crate::{Call, Operation, Signature};

/// A validated call with its number.
pub(crate) struct Scheduled<'a> {
    pub(crate) call: &'a Call,
    pub(crate) signature: Signature,
    /// This is set for an `Operation::Collective`, unless its count is 0.
    pub(crate) algorithm: Option<Algorithm>,
}

impl Scheduled<'_> {
    /// Whether it is a collective with nothing to do.
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self.call.operation, Operation::Collective(_)) && self.call.count == 0
    }
}
