//! Hands out the ID by leaving it where the other ranks keep looking.
//!
//! What they find may be left over from before a restart, so an ID counts only once all ranks have
//! answered a roll call at its rendezvous. Rank 0 then takes it down. No rank's init ends before
//! that, so the next program of the same script cannot find it.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use super::wire::Deadline;
use super::{Place, World, open_rendezvous};
use crate::base::{log, wait};
use crate::bootstrap::{self, Application};
use crate::{ErrorKind, Result, UniqueId};

/// Communicators count their rounds from 0.
const ROLL_CALL: u64 = u64::MAX;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const TIME_TO_WARN: Duration = Duration::from_secs(30);

pub(super) trait Noticeboard {
    fn post(&mut self, id: UniqueId) -> Result<()>;

    /// Rank 0 calls it in every poll of its wait for the others.
    fn attend(&mut self) {}

    fn take_down(self);

    /// The inner error says why there is no ID yet.
    fn read(&mut self, deadline: Deadline) -> Result<std::result::Result<UniqueId, String>>;
}

pub(super) fn meet(board: impl Noticeboard, place: Place, deadline: Deadline) -> Result<World> {
    if place.rank == 0 { lead(board, place, deadline) } else { follow(board, place, deadline) }
}

fn lead(mut board: impl Noticeboard, place: Place, deadline: Deadline) -> Result<World> {
    let rendezvous = open_rendezvous()?;
    let id = rendezvous.id();
    board.post(id)?;
    let outcome = wait::block_on(async {
        let mut roll_call = pin!(answer_roll_call(id, place, deadline));
        let mut attended = poll_fn(|context| {
            board.attend();
            roll_call.as_mut().poll(context)
        });
        if let Some(outcome) = wait::timeout(TIME_TO_WARN, &mut attended).await {
            return outcome;
        }
        // As in the shell of `srun -n 4 --pty bash`, where no other rank will ever come.
        log::warn(format_args!(
            "rank 0 is still waiting for the rest of the {} ranks that its launcher announced",
            place.size
        ));
        attended.await
    });
    board.take_down();
    outcome.map(|()| World { id, place, _rendezvous: Some(rendezvous) })
}

fn follow(mut board: impl Noticeboard, place: Place, deadline: Deadline) -> Result<World> {
    let mut pause = FIRST_PAUSE;
    loop {
        let obstacle = match board.read(deadline)? {
            Ok(id) => match wait::block_on(answer_roll_call(id, place, deadline)) {
                Ok(()) => return Ok(World { id, place, _rendezvous: None }),
                Err(error) if error.kind() == ErrorKind::LostPeer => error.to_string(),
                Err(error) => return Err(error),
            },
            Err(obstacle) => obstacle,
        };
        std::thread::sleep(pause.min(deadline.left()));
        if deadline.left().is_zero() {
            return Err(deadline.missed(&format!("rank 0 ({obstacle})")));
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn answer_roll_call(id: UniqueId, place: Place, deadline: Deadline) -> Result<()> {
    let Place { rank, size } = place;
    let application = Application {
        round: ROLL_CALL,
        rank,
        size,
        limit: deadline.limit,
        card: Ok(Vec::new()),
        source: None,
    };
    bootstrap::join::<()>(&id, &application, async |_| Ok(Vec::new())).await.map(drop)
}
