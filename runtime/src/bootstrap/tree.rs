//! Arranges the root's callers in a tree along which the peer table is broadcast. If the root sent the table to
//! every rank, its traffic would grow with the square of their number.
//!
//! The first callers of the hosts form the tree, and every other asks its own host's first. A
//! caller that speaks for several ranks serves its children through one of them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Endpoint;

const BRANCHES: usize = 8;

/// The listener at which a rank serves the peer table to its children.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TreeParent {
    pub(crate) endpoint: Endpoint,
    pub(crate) key_name: u64,
}

/// Returns the index of each caller's parent, which is lower than its own, or `None` for the root.
/// `root_netns` is the root's network namespace.
pub(super) fn parents(listeners: &[Option<&TreeParent>], root_netns: u64) -> Vec<Option<usize>> {
    let (mut firsts, mut first_of) = (Vec::new(), HashMap::new());
    let parent_of = |(caller, listener): (usize, &Option<&TreeParent>)| {
        let netns_id = listener.as_ref()?.endpoint.netns_id;
        if netns_id == root_netns {
            return None;
        }
        let first = *first_of.entry(netns_id).or_insert(caller);
        if first != caller {
            return Some(first);
        }
        let parent = (firsts.len() / BRANCHES).checked_sub(1).map(|index| firsts[index]);
        firsts.push(caller);
        parent
    };
    listeners.iter().enumerate().map(parent_of).collect()
}
