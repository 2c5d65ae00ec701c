//! What a rank learns from whatever started it.

mod agent;

pub(crate) use agent::attach;
pub use agent::{AGENT_VARIABLE, Hello, welcome};

use std::sync::atomic::{AtomicU64, Ordering};

use crate::comm::Ticket;
use crate::{Error, Result, UniqueId, settings};

/// This process's place in the next communicator of all the job's ranks.
pub(crate) fn world() -> Result<Ticket> {
    static ROUNDS: AtomicU64 = AtomicU64::new(0);
    let Some(welcome) = attach()? else { return Ticket::new(UniqueId::new()?, 0, 0, 1) };
    let size = settings::parsed("RCX_SIZE", "the number of ranks", |it| it.parse().ok())?;
    let size = size.ok_or_else(|| Error::usage("RCX_SIZE is not set; pass on rcx's variables"))?;
    Ticket::new(welcome.id, ROUNDS.fetch_add(1, Ordering::Relaxed), welcome.rank, size)
}
