//! The running call, as the CPU executor and its connections see it.

use std::ops::Range;
use std::sync::Arc;

use super::connector::Connector;
use super::{CommShared, PendingPeer};
use crate::base::os::registered::{self, HostRegion, HostRegistration};
use crate::transport::CallControl;
use crate::{Error, Result, Signature};

#[derive(Clone, Copy)]
pub(crate) struct CallCtx<'a> {
    pub(crate) shared: &'a CommShared,
    pub(crate) signature: &'a Signature,
}

impl<'a> CallCtx<'a> {
    pub(crate) fn connector(&self) -> Connector<'a> {
        self.shared.connector(Some(*self.signature))
    }

    /// Lets adapters use one of the call's buffers, if the program has registered it. Drop the
    /// result when the call ends.
    pub(crate) fn lend_to_adapters(
        &self,
        start: *const u8,
        bytes: usize,
    ) -> Option<HostRegistration> {
        registered::for_call(start, bytes, std::ptr::from_ref(self.shared).addr())
    }
}

impl CallControl for CallCtx<'_> {
    fn signature(&self) -> &Signature {
        self.signature
    }

    #[inline]
    fn check_signature(&self, peer: u32, theirs: &Signature) -> Result<()> {
        match self.signature == theirs {
            true => Ok(()),
            false => Err(self.shared.checker().mismatch(peer, self.signature, theirs)),
        }
    }

    fn waiting_for(&self, peer: u32, is_on_socket: bool) {
        self.shared.waiting_for(PendingPeer { peer, call: Some(*self.signature), is_on_socket });
    }

    fn peer_lost(&self, peer: u32, how: &str) -> Error {
        self.shared.peers().lost(peer, Some(self.signature), how)
    }

    fn registered(&self, addresses: &Range<usize>) -> Option<Arc<HostRegion>> {
        registered::find(addresses, std::ptr::from_ref(self.shared).addr())
    }

    fn notify(&self, doorbell: u64) {
        self.shared.doorbell.notify_other(doorbell);
    }
}
