//! Split and shrink, which give init the arguments for a communicator of some of a parent's ranks.
//! The new rank 0 creates a unique ID, and the others fetch it from its service thread.

use std::sync::Arc;
use std::time::Duration;

use super::{Comm, InitKind};
use crate::base::os::lock;
use crate::base::wait;
use crate::bootstrap::{InitArgs, fingerprint};
use crate::{Error, ErrorKind, Result, UniqueId};

pub struct Split {
    pub(super) parent: Arc<Comm>,
    /// `None` for a rank that joins no new communicator (`NCCL_SPLIT_NOCOLOR`).
    color: Option<i32>,
    key: i32,
}

pub struct Shrink {
    parent: Arc<Comm>,
    members: Vec<u32>,
    /// The key under which the new rank 0 publishes the unique ID.
    number: u64,
}

impl InitKind {
    pub fn split(parent: &Arc<Comm>, color: Option<i32>, key: i32) -> Result<Self> {
        parent.place()?;
        Ok(Self::Split(Split { parent: Arc::clone(parent), color, key }))
    }

    /// Prepares a shrink. The excluded ranks take no part, so it works after they have failed.
    pub fn shrink(parent: &Arc<Comm>, excluded: &[u32]) -> Result<Self> {
        let (rank, ranks) = parent.place_after_init()?;
        if let Some(bad) = excluded.iter().find(|&&it| it >= ranks || it == rank) {
            return Err(Error::argument(format!(
                "rank {rank} of {ranks} cannot exclude rank {}; only the ranks that stay shrink a communicator",
                *bad as i32
            )));
        }
        if parent.check().is_err() {
            // The program has seen the failure, so its streams need not be held any longer.
            parent.shared().release_streams();
        }
        let mut excluded = excluded.to_vec();
        excluded.sort_unstable();
        excluded.dedup();
        let members = (0..ranks).filter(|it| excluded.binary_search(it).is_err()).collect();
        let set =
            fingerprint(&[&excluded.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>()]);
        let mut shrinks = lock(&parent.shrinks);
        let earlier = shrinks.entry(set).and_modify(|count| *count += 1).or_default();
        Ok(Self::Shrink(Shrink {
            parent: Arc::clone(parent),
            members,
            number: set.wrapping_add(*earlier),
        }))
    }
}

impl Split {
    pub(super) async fn args(&self, child: &Comm) -> Result<Option<InitArgs>> {
        let own = [self.color.map_or(i64::MAX, i64::from), self.key.into()].map(i64::to_le_bytes);
        let shared = self.parent.shared();
        let (number, all) = self
            .parent
            .with_engine(async |engine| engine.gather_for_split(shared, own.as_flattened()).await)
            .await?;
        if self.color.is_none() {
            return Ok(None);
        }
        let (cards, _) = all.as_chunks::<8>().0.as_chunks::<2>();
        let mut members: Vec<u32> =
            (0..).zip(cards).filter(|(_, it)| it[0] == own[0]).map(|it| it.0).collect();
        members.sort_by_key(|&rank| i64::from_le_bytes(cards[rank as usize][1]));
        share_id(&self.parent, child, &members, number).await.map(Some)
    }
}

impl Shrink {
    pub(super) async fn args(&self, child: &Comm) -> Result<InitArgs> {
        share_id(&self.parent, child, &self.members, self.number).await
    }
}

/// Gets the new unique ID to all `members`, which are ranks of the parent in their new order and
/// include this rank.
async fn share_id(parent: &Comm, child: &Comm, members: &[u32], number: u64) -> Result<InitArgs> {
    let (shared, peers) = (parent.shared(), parent.shared().peers());
    let rank = members.iter().position(|&it| it == peers.rank).expect("the caller is a member");
    // The init is recorded before the ID arrives, so that the launcher can report which rank is
    // missing from this wait too.
    let name = [shared.recorder.id(), number, members[0].into()].map(u64::to_le_bytes);
    child.shared().recorder.joining(
        fingerprint(&[name.as_flattened()]),
        rank as u32,
        members.len() as u32,
    );
    let id = if rank == 0 {
        UniqueId::new().inspect(|&id| shared.ids.publish(number, id, members.len() - 1))?
    } else {
        let limit = shared.stall_timeout().unwrap_or(Duration::MAX);
        wait::timeout(limit, shared.ids.fetch(peers, members[0], number)).await.ok_or_else(|| {
            let message = format!(
                "waited {limit:?} for {} to start the new communicator; make the same call there, \
                 or raise RCX_STALL_TIMEOUT",
                peers.name(members[0])
            );
            Error::new(ErrorKind::Stalled, message)
        })??
    };
    InitArgs::new(id, 0, rank as u32, members.len() as u32)
}
