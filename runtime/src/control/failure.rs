//! A communicator's first failure, and how it reaches every rank.
//!
//! A rank tells the ranks 1, 2, 4, … places after it, and each of those does the same. Only then
//! does its program see the error: a program may exit at once, and would otherwise be mistaken
//! for the cause.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::CommShared;
use crate::base::os::lock;
use crate::base::{log, wait};
use crate::recorder::Failure;
use crate::{Error, ErrorKind, Result, Signature};

/// For a neighbour to take a notice. A stopped one never does.
pub(super) const TIME_TO_TELL: Duration = Duration::from_millis(500);
/// For the notice that explains why a peer has gone.
pub(super) const TIME_TO_SETTLE: Duration = Duration::from_millis(150);

#[derive(Default)]
pub(super) struct AsyncError {
    cause: OnceLock<Error>,
    is_visible: AtomicBool,
    /// A peer whose history may turn a vague mismatch into a precise one.
    pub(super) mismatch_peer: Mutex<Option<(u32, Signature)>>,
}

impl CommShared {
    /// The failure, if the communicator has one.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self.error.is_visible.load(Ordering::Acquire) {
            false => Ok(()),
            true => self.error.cause.get().cloned().map_or(Ok(()), Err),
        }
    }

    /// Ends this rank's waits and kernels. Peers find out if and when they need it.
    pub(crate) fn abort(&self) {
        self.error
            .cause
            .get_or_init(|| Error::new(ErrorKind::Aborted, "the communicator was aborted"));
        self.publish_error();
    }

    /// Fails the communicator on all ranks. Returns its first failure, which may be another.
    pub(crate) async fn fail(&self, error: Error) -> Error {
        let mismatch_peer = lock(&self.error.mismatch_peer).take();
        let error = match (error.kind(), mismatch_peer) {
            (ErrorKind::Mismatch, Some((peer, call))) => {
                self.explain(peer, call).await.unwrap_or(error)
            }
            (ErrorKind::LostPeer, _) if self.peers.get().is_some() => {
                wait::timeout(TIME_TO_SETTLE, self.failure()).await.unwrap_or(error)
            }
            _ => error,
        };
        self.broadcast_error(error).await;
        self.failure().await
    }

    /// Like [`Self::fail`], for an error that needs no second thoughts.
    pub(super) async fn broadcast_error(&self, error: Error) {
        /// Reveals the failure even if the future is dropped half way.
        struct Publish<'a>(&'a CommShared);
        impl Drop for Publish<'_> {
            fn drop(&mut self) {
                self.0.publish_error();
            }
        }

        if self.error.cause.set(error.clone()).is_err() {
            return;
        }
        let _publish = Publish(self);
        let Some(peers) = self.peers.get() else {
            self.recorder.failed(&Failure { error: error.clone(), culprit: None });
            return log::failure(None, &error);
        };
        let notice = self.for_peers(&error);
        let culprit = notice.culprit().and_then(|rank| peers.info(rank).job_rank);
        self.recorder.failed(&Failure { error: error.clone(), culprit });
        log::failure(Some(&peers.name(peers.rank)), &error);

        let distances = (0..u32::BITS).map(|bit| 1 << bit).take_while(|&it| it < peers.size());
        let neighbours = distances.map(|distance| (peers.rank + distance) % peers.size());
        let notices = wait::join_all(neighbours.map(|peer| self.notify(peer, notice.clone())));
        wait::timeout(TIME_TO_TELL, notices).await;
    }

    /// The first failure, also while peers are still being told.
    pub(super) fn cause(&self) -> Option<&Error> {
        self.error.cause.get()
    }

    /// To its peers, a rank with a problem of its own is a lost rank.
    pub(super) fn for_peers(&self, error: &Error) -> Error {
        let peers = self.peers();
        match error.kind() {
            ErrorKind::Mismatch | ErrorKind::LostPeer | ErrorKind::Stalled => error.clone(),
            _ => Error::new(
                ErrorKind::LostPeer,
                format!("{} failed: {error}", peers.name(peers.rank)),
            )
            .caused_by(peers.rank),
        }
    }

    /// The error for a peer that can no longer do its part in `call`.
    pub(crate) fn lost(&self, peer: u32, call: Option<&Signature>, how: &str) -> Error {
        let peers = self.peers();
        let message = format!(
            "lost {} in {}: {how}; that rank's own output or exit status says why",
            peers.name(peer),
            describe(call)
        );
        Error::new(ErrorKind::LostPeer, message).caused_by(peer)
    }

    async fn failure(&self) -> Error {
        wait::until(|| self.check().err()).await
    }

    fn publish_error(&self) {
        self.error.is_visible.store(true, Ordering::Release);
        self.doorbell.notify();
        lock(&self.pending_accepts).clear();
        if let Some(kernels) = self.kernels.get() {
            kernels.abort();
        }
    }
}

pub(super) fn describe(call: Option<&Signature>) -> String {
    call.filter(|it| it.number() > 0).map_or("init".into(), Signature::to_string)
}
