//! Who gets the cards from whom. If the rendezvous sent all cards to all ranks, its traffic would
//! grow with the square of their number.
//!
//! So the first ranks of the machines form a tree, and the others ask their own machine's first.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::Endpoint;

/// Up to this many ranks, another connection costs more than it saves.
const MOST_SERVED: usize = 64;
const BRANCHES: usize = 8;

/// Where a rank passes the cards on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TreeParent {
    pub(crate) endpoint: Endpoint,
    pub(crate) key_name: u64,
}

/// For each rank the earlier one to ask, or `None` for the rendezvous, which is on `home`.
pub(super) fn parents(sources: &[Option<&TreeParent>], home: u64) -> Vec<Option<usize>> {
    let (mut firsts, mut first_of) = (Vec::new(), HashMap::new());
    let refer = |(rank, source): (usize, &Option<&TreeParent>)| {
        let netns_id = source.as_ref()?.endpoint.netns_id;
        if sources.len() <= MOST_SERVED || netns_id == home {
            return None;
        }
        let first = *first_of.entry(netns_id).or_insert(rank);
        if first != rank {
            return Some(first);
        }
        let parent = (firsts.len() / BRANCHES).checked_sub(1).map(|index| firsts[index]);
        firsts.push(rank);
        parent
    };
    sources.iter().enumerate().map(refer).collect()
}
