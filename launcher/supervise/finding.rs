//! What the supervisor concludes while a job runs. `head::report` turns a finding into text.

use std::time::Duration;

use super::{Cause, Stall};
use crate::base::error::Error;
use crate::protocol::PreloadMode;

/// Something to tell the user at once. What ends the job is a [`Cause`].
#[derive(Debug, PartialEq)]
pub enum Finding {
    /// The host has been out of reach for half the host timeout.
    HostSilent { host: usize, timeout: Duration },
    /// A host is lost, and the job goes on under `--keep-going`.
    HostLost(Error),
    /// This rank has failed, and the job goes on under `--keep-going`.
    RankFailed(u32),
    /// Ranks have waited for a tenth of the stall timeout. The job ends once they have waited for
    /// `limit`, if there is one.
    Stall { stall: Stall, limit: Option<Duration> },
    /// The job has printed nothing for this long, and its stacks look like a hang.
    Hang { silence: Duration },
    /// These ranks slow the job down. [`JobState::stragglers`](super::JobState) has the details.
    Stragglers(Vec<u32>),
    /// No rank has made a call that rcx can see, so stalls cannot be detected.
    NoCallsSeen(PreloadMode),
    /// The program links an MPI library, but no rank used rcx's PMI server.
    MpiUnused,
    /// The ranks were told to stop for this cause, and some are slow to exit.
    Stopping(Cause),
}
