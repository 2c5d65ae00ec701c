//! Starts the library's threads with all signals blocked, so that the program's threads get them.

use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::{Error, Result};

pub(crate) fn spawn_thread(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    // A new thread inherits this mask, so there is no moment at which it could take a signal.
    let before = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(|cause| Error::system("block signals", cause))?;
    let thread = Builder::new().name(name.into()).spawn(body);
    before.thread_set_mask().map_err(|cause| Error::system("unblock signals", cause))?;
    thread.map_err(|cause| Error::system("start a thread", cause))
}
