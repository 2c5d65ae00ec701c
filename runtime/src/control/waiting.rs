//! What a rank waits for, and the guard that ends any wait when the communicator fails.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use super::CommShared;
use crate::base::os::lock;
use crate::base::wait;
use crate::{Result, Signature};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PendingPeer {
    pub(crate) peer: u32,
    /// `None` in init.
    pub(crate) call: Option<Signature>,
    /// The wait is on a TCP link. Data may still be on its way after the peer has left, and the
    /// link itself reports the end.
    pub(crate) is_on_socket: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WaitState {
    /// Empty unless the rank is blocked.
    pub(crate) needs: Vec<PendingPeer>,
    /// Changes whenever data has moved.
    pub(crate) progress_count: u64,
    /// Rises whenever the rank has looked again in vain. It tells a rank that waits from one that
    /// is merely not running, which would find its data if it looked.
    pub(crate) idle_polls: u64,
}

/// The service thread's view of a communicator's GPU kernels.
pub(crate) trait KernelStatus: Send + Sync {
    /// Called up to ten times a second. Must not call the driver.
    fn report(&self) -> KernelReport;

    /// Makes running and future kernels leave.
    fn abort(&self);
}

#[derive(Clone, Debug, Default)]
pub(crate) struct KernelReport {
    /// The number of the last collective that finished.
    pub(crate) finished: u64,
    pub(crate) waiting: WaitState,
    /// A peer, this rank's signature and the peer's. The kernel that saw them waits for the abort,
    /// so that its stream cannot finish before the error shows.
    pub(crate) mismatch: Option<(u32, Signature, Signature)>,
}

#[derive(Default)]
pub(super) struct CpuWait {
    pub(super) shown: WaitState,
    /// Gathered during the last poll before a sleep.
    gathered: Vec<PendingPeer>,
}

impl CommShared {
    /// To be called by whatever returns `Pending` for want of a peer.
    pub(crate) fn needs(&self, need: PendingPeer) {
        wait::set_spin_policy(self.peers().spin_policy());
        self.show_need(need);
    }

    pub(super) fn show_need(&self, need: PendingPeer) {
        if wait::about_to_sleep() {
            let gathered = &mut lock(&self.cpu_wait).gathered;
            if !gathered.contains(&need) {
                gathered.push(need);
            }
        }
    }

    /// Runs `work` until it ends or the communicator fails. Its own error fails the communicator.
    /// Only one guard of a station may be active at a time.
    pub(crate) async fn guard<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T> {
        let mut is_shown = false;
        let result = poll_fn(|context| {
            let about_to_sleep = wait::about_to_sleep();
            if about_to_sleep {
                self.doorbell.listen();
                self.limit_sleep();
            }
            let progress_count = wait::progress_count();
            let poll = match self.check() {
                Ok(()) => work.as_mut().poll(context),
                Err(error) => Poll::Ready(Err(error)),
            };
            if is_shown || about_to_sleep {
                let has_moved = poll.is_ready() || wait::progress_count() != progress_count;
                is_shown = self.show_wait(about_to_sleep, has_moved);
            }
            poll
        })
        .await;
        match result {
            Ok(value) => Ok(value),
            Err(error) => Err(Box::pin(self.fail(error)).await),
        }
    }

    /// Whether the service thread now sees a wait.
    #[cold]
    fn show_wait(&self, about_to_sleep: bool, has_moved: bool) -> bool {
        let CpuWait { shown, gathered } = &mut *lock(&self.cpu_wait);
        if has_moved {
            shown.progress_count += 1;
            shown.needs.clear();
        } else if about_to_sleep {
            shown.idle_polls += 1;
            std::mem::swap(&mut shown.needs, gathered);
        }
        gathered.clear();
        !shown.needs.is_empty()
    }
}
