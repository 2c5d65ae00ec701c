//! Tracks which peers a rank waits for. Calling threads and GPU kernels report their waits through
//! these types, and the watchdog reads them.

use std::sync::Mutex;

use crate::Signature;
use crate::base::os::lock;
use crate::base::wait;
use crate::bootstrap::ControlSocket;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PendingPeer {
    pub(crate) peer: u32,
    /// The call that needs the peer, or `None` in init.
    pub(crate) call: Option<Signature>,
    /// The wait is on a TCP connection. Data may still be on its way after the peer has left,
    /// and the connection itself reports the end.
    pub(crate) is_on_socket: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WaitState {
    /// The awaited peers. It is empty unless the rank is blocked.
    pub(crate) needs: Vec<PendingPeer>,
    /// Changes whenever data has moved.
    pub(crate) progress_count: u64,
    /// Rises with each poll that finds nothing. It tells a rank that waits from one that is merely
    /// not running, which would find its data if it polled.
    pub(crate) idle_polls: u64,
}

/// The service thread's view of a communicator's GPU kernels.
pub(crate) trait KernelStatus: Send + Sync {
    /// Reads the kernels' status. It runs up to ten times a second, and must not call the driver.
    fn report(&self) -> KernelReport;

    /// Returns whether a kernel has reported a wait since the last call. It must not call the
    /// driver either.
    fn has_waited(&self) -> bool;

    /// Called once the program can see that the communicator has failed.
    fn on_failure(&self) -> FailedCalls;

    /// Makes running and future kernels exit, so that their streams continue.
    fn release(&self);

    /// Has another thread map the registered memory that a peer offers on this socket.
    fn accept_memory(&self, socket: ControlSocket);
}

/// What has become of the calls on a GPU that may have been unfinished at a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FailedCalls {
    None,
    /// They hold their streams until the program ends the communicator.
    Held,
    Released,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct KernelReport {
    /// The number of the last collective that finished.
    pub(crate) finished: u64,
    /// A call has ended or data has moved, since the last report.
    pub(crate) has_progressed: bool,
    pub(crate) waiting: WaitState,
    /// A peer, this rank's signature and the peer's. The kernel that saw them waits for the abort,
    /// so that its stream cannot finish before the error shows.
    pub(crate) mismatch: Option<(u32, Signature, Signature)>,
    /// A peer whose connection to the proxy has broken, and how.
    pub(crate) broken: Option<(u32, String)>,
}

/// The wait of the thread that runs the communicator's call.
#[derive(Default)]
pub(super) struct WaitTracker(Mutex<CpuWait>);

#[derive(Default)]
struct CpuWait {
    shown: WaitState,
    /// The awaited peers that futures have added during the last poll before a sleep.
    gathered: Vec<PendingPeer>,
}

impl WaitTracker {
    pub(super) fn add(&self, pending: PendingPeer) {
        if wait::about_to_sleep() {
            let gathered = &mut lock(&self.0).gathered;
            if !gathered.contains(&pending) {
                gathered.push(pending);
            }
        }
    }

    /// Publishes the awaited peers of this poll. Returns whether the watchdog now sees a wait.
    #[cold]
    pub(super) fn end_poll(&self, about_to_sleep: bool, has_moved: bool) -> bool {
        let CpuWait { shown, gathered } = &mut *lock(&self.0);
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

    pub(super) fn state(&self) -> WaitState {
        lock(&self.0).shown.clone()
    }
}
