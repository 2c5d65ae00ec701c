//! The exits of a host's ranks, kept in the cache while the head may not have them. A head that has
//! lost the host asks for them before it restarts the job.

use std::fs;
use std::path::{Path, PathBuf};

use super::handover;
use crate::install::scratch;
use crate::protocol::{AgentId, Exit};

const EXITS: &str = "exits";

/// The cache's pruning clears it, if the head never comes back.
pub fn directory(agent_id: AgentId, cache: &Path) -> PathBuf {
    agent_id.directory(cache).with_extension("results")
}

pub fn store(agent_id: AgentId, cache: &Path, exits: &[(u32, Exit)]) {
    if let Ok(bytes) = postcard::to_stdvec(exits) {
        // A full disk must not fail a job that has finished.
        let _ = scratch::append(&directory(agent_id, cache), EXITS.as_ref(), &bytes);
    }
}

pub fn clear(agent_id: AgentId, cache: &Path) {
    scratch::clear(&directory(agent_id, cache));
}

/// Kills what is left of another agent, and takes the exits that it stored. Returns `None` if its
/// ranks may live on.
pub fn settle(agent_id: AgentId, cache: &Path) -> Option<Vec<(u32, Exit)>> {
    if !agent_id.is_from_here() {
        return None;
    }
    agent_id.kill_tagged();
    let stored = fs::read(directory(agent_id, cache).join(EXITS)).ok();
    let exits = stored.and_then(|bytes| postcard::from_bytes(&bytes).ok());
    clear(agent_id, cache);
    exits.or_else(|| (!handover::is_listening(agent_id)).then(Vec::new))
}
