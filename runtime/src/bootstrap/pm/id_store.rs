//! Shares the ID through a store that rank 0 writes and the other ranks poll: torchrun's, or the ID
//! server.
//!
//! A stored ID may be left over from before a restart, so it counts only once all ranks have passed
//! a barrier at its rendezvous. Rank 0 then deletes it. No rank's init ends before that, so the
//! next program of the same script cannot find it.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use super::timed_socket::Deadline;
use super::{RankAndSize, World, open_rendezvous};
use crate::base::{log, wait};
use crate::bootstrap::{self, JoinRequest};
use crate::{Error, ErrorKind, Result, UniqueId};

/// The barrier's round at the rendezvous. Communicators count theirs from 0, so none collides with
/// it.
const BARRIER_ROUND: u64 = u64::MAX;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const TIME_TO_WARN: Duration = Duration::from_secs(30);

pub(super) trait IdStore {
    fn put(&mut self, id: UniqueId) -> Result<()>;

    /// Serves pending readers, and returns the ranks that cannot use the ID, each with its error.
    /// Rank 0 calls it in every poll of its wait for the others.
    fn serve(&mut self) -> Vec<(u32, Error)> {
        Vec::new()
    }

    fn delete(self);

    /// Reads the ID. The inner error says why there is none yet.
    fn read(&mut self, deadline: Deadline) -> Result<std::result::Result<UniqueId, String>>;
}

pub(super) fn share_id(
    store: impl IdStore,
    place: RankAndSize,
    deadline: Deadline,
) -> Result<World> {
    if place.rank == 0 {
        publish(store, place, deadline)
    } else {
        poll_for_id(store, place, deadline)
    }
}

fn publish(mut store: impl IdStore, place: RankAndSize, deadline: Deadline) -> Result<World> {
    let rendezvous = open_rendezvous()?;
    let id = rendezvous.id();
    store.put(id)?;
    let outcome = wait::block_on(async {
        let mut all_joined = pin!(barrier(id, place, deadline, None));
        let mut failed = Vec::new();
        let mut serving = poll_fn(|context| {
            // Rank 0 joins for a rank that cannot, so that the barrier gives every rank the error.
            for (rank, error) in store.serve() {
                if (1..place.size).contains(&rank) {
                    let place = RankAndSize { rank, ..place };
                    failed.push(Box::pin(barrier(id, place, deadline, Some(error))));
                }
            }
            failed.retain_mut(|it| it.as_mut().poll(context).is_pending());
            all_joined.as_mut().poll(context)
        });
        if let Some(outcome) = wait::timeout(TIME_TO_WARN, &mut serving).await {
            return outcome;
        }
        // This happens in the shell of `srun -n 4 --pty bash`, where no other rank will ever start.
        log::warn(format_args!(
            "rank 0 is still waiting for the rest of the {} ranks that its launcher announced",
            place.size
        ));
        serving.await
    });
    store.delete();
    outcome.map(|()| World { id, place, _rendezvous: Some(rendezvous) })
}

fn poll_for_id(mut store: impl IdStore, place: RankAndSize, deadline: Deadline) -> Result<World> {
    let mut pause = FIRST_PAUSE;
    loop {
        let reason = match store.read(deadline)? {
            Ok(id) => match wait::block_on(barrier(id, place, deadline, None)) {
                Ok(()) => return Ok(World { id, place, _rendezvous: None }),
                Err(error) if error.kind() == ErrorKind::LostPeer => error.to_string(),
                Err(error) => return Err(error),
            },
            Err(reason) => reason,
        };
        std::thread::sleep(pause.min(deadline.left()));
        if deadline.left().is_zero() {
            return Err(deadline.missed(&format!("rank 0 ({reason})")));
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn barrier(
    id: UniqueId,
    place: RankAndSize,
    deadline: Deadline,
    failure: Option<Error>,
) -> Result<()> {
    let RankAndSize { rank, size } = place;
    let request = JoinRequest {
        round: BARRIER_ROUND,
        rank,
        size,
        limit: deadline.limit,
        peer_info: failure.map_or(Ok(Vec::new()), Err),
        source: None,
    };
    let ask = async |_| unreachable!("a caller without a listener gets no parent");
    bootstrap::join(&id, &[request], ask).await.map(drop)
}
