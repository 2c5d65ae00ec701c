//! Lets an agent join the rendezvous for its host's ranks, so that the root of a large communicator
//! has a connection for each host and not for each rank. It serves any unique ID.
//!
//! A rank sends its request to the agent, which holds it briefly for the host's other ranks. It
//! answers all of them with one [`Table`].

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::request::fetch_table;
use crate::base::settings::{self, AGENT_VARIABLE};
use crate::base::wait::{self, Worker};
use crate::bootstrap::{
    self, ControlSocket, Endpoint, JoinRequest, Joined, Key, Listener, MOST_SERVED, Route, Table,
    dial, fingerprint, lost, pm, within,
};
use crate::{Result, UniqueId};

/// How long a request is held if the communicator is as large as the job. All of the host's ranks
/// must then come, so the wait costs nothing. The root's time limit starts later by this much, which
/// `bootstrap::within` allows for.
const HOLD_FOR_ALL: Duration = Duration::from_secs(2);
/// In a smaller communicator, this host may have fewer ranks than its share.
const HOLD_FOR_SOME: Duration = Duration::from_millis(100);

/// The unique ID, and the request to join it.
type Question = (Vec<u8>, JoinRequest);
/// [`Joined::has_fallen_back`]. The table follows.
type Answer = Result<bool>;

/// Serves from its own thread, until it is dropped.
pub struct JoinAggregator {
    _worker: Worker,
}

struct State {
    local_size: u32,
    job_size: u32,
    /// By the ID's key name and the round's number.
    rounds: RefCell<HashMap<(u64, u64), Weak<Round>>>,
}

#[derive(Default)]
struct Round {
    arrived: Cell<u64>,
    held: RefCell<Vec<(ControlSocket, JoinRequest)>>,
}

/// The key's name is also the number of the socket. Only the job's processes can derive it.
fn key(job: &UniqueId, agent: &str) -> Result<Key> {
    let secret = job.decode()?.0.secret;
    Ok(Key { name: fingerprint(&[b"aggregator", &secret, agent.as_bytes()]), secret })
}

impl JoinAggregator {
    /// `agent` is the name of the agent's socket. Returns `None` if the job is too small to gain
    /// from it, or has only this host.
    pub fn open(
        job: &UniqueId,
        agent: &str,
        local_size: u32,
        job_size: u32,
    ) -> Result<Option<Self>> {
        if job_size as usize <= MOST_SERVED || local_size == job_size {
            return Ok(None);
        }
        let key = key(job, agent)?;
        let listener = Listener::open_local(key.name)?;
        let worker = Worker::start("rcx/aggregator", move |tasks| {
            let state = Rc::new(State { local_size, job_size, rounds: RefCell::default() });
            let find = move |name| (name == key.name).then(|| (key.secret, Rc::clone(&state)));
            listener.serve(&tasks.spawner, find, async |socket, state: Rc<State>| {
                state.serve(socket).await;
            });
        })?;
        Ok(Some(Self { _worker: worker }))
    }
}

impl State {
    async fn serve(&self, socket: ControlSocket) -> Option<()> {
        let (id, request): Question = socket.receive().await.ok()?;
        let id = UniqueId::from_bytes(id.try_into().ok()?);
        let round = self.round(id.decode().ok()?.0.name, request.round);
        let share = u64::from(request.size) * u64::from(self.local_size) / u64::from(self.job_size);
        let hold = if request.size == self.job_size { HOLD_FOR_ALL } else { HOLD_FOR_SOME };
        let hold = request.limit.map_or(hold, |limit| hold.min(limit / 4));
        round.arrived.set(round.arrived.get() + 1);
        round.held.borrow_mut().push((socket, request));
        if round.arrived.get() < share.min(self.local_size.into()) {
            // The first request that is held keeps the time for all.
            if round.held.borrow().len() > 1 {
                return None;
            }
            wait::sleep(hold).await;
        }
        let (sockets, requests): (Vec<_>, Vec<_>) = round.held.take().into_iter().unzip();
        requests.first()?;
        let joined = bootstrap::join(&id, &requests, fetch_table).await;
        let answer = async |socket: &ControlSocket| {
            let answer: Answer = joined.as_ref().map(|it| it.has_fallen_back).map_err(Clone::clone);
            socket.send(&answer).await.ok()?;
            joined.as_ref().ok()?.table.send(socket).await.ok()
        };
        // A rank that has died is noticed by the first peer that needs it.
        wait::join_all(sockets.iter().map(&answer)).await;
        Some(())
    }

    fn round(&self, id: u64, number: u64) -> Rc<Round> {
        let mut rounds = self.rounds.borrow_mut();
        rounds.retain(|_, round| round.strong_count() > 0);
        let round = rounds.get(&(id, number)).and_then(Weak::upgrade).unwrap_or_default();
        rounds.insert((id, number), Rc::downgrade(&round));
        round
    }
}

/// Joins one rank to the rendezvous that `id` names, through its agent if that has an aggregator.
pub(crate) async fn join(id: &UniqueId, request: JoinRequest) -> Result<Joined> {
    let through_agent = async {
        let job = pm::attach().ok()?.filter(|_| request.size as usize > MOST_SERVED)?.id;
        call(&job, &settings::text(&[AGENT_VARIABLE])?).await
    };
    match through_agent.await {
        Some(socket) => join_through(&socket, id, &request).await,
        None => bootstrap::join(id, &[request], fetch_table).await,
    }
}

async fn call(job: &UniqueId, agent: &str) -> Option<ControlSocket> {
    let key = key(job, agent).ok()?;
    dial(&Endpoint::local(key.name), &key, Route::Local).await.ok()
}

async fn join_through(
    socket: &ControlSocket,
    id: &UniqueId,
    request: &JoinRequest,
) -> Result<Joined> {
    let exchange = async {
        socket.send(&(id.as_bytes().as_slice(), request)).await.map_err(lost)?;
        let has_fallen_back = socket.receive::<Answer>().await.map_err(lost)??;
        Ok(Joined { table: Table::receive(socket).await.map_err(lost)?, has_fallen_back })
    };
    within(request, exchange).await
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{Rendezvous, SocketConfig};

    const SIZE: u32 = 80;

    /// Joins each (rank, size) through one of two agents, which share a job of `SIZE` ranks equally.
    fn join_all(ranks: impl Iterator<Item = (u32, u32)>, limit: Duration) -> Vec<Result<Joined>> {
        let rendezvous = Rendezvous::open(&SocketConfig::default()).unwrap();
        let (id, agents) = (rendezvous.id(), ["a", "b"]);
        let _open = agents.map(|it| JoinAggregator::open(&id, it, SIZE / 2, SIZE).unwrap());
        let join = async |(rank, size): (u32, u32)| {
            let (limit, peer_info) = (Some(limit), Ok(vec![rank as u8]));
            let request = JoinRequest { round: 0, rank, size, limit, peer_info, source: None };
            let socket = call(&id, agents[usize::from(rank >= SIZE / 2)]).await.unwrap();
            join_through(&socket, &id, &request).await
        };
        wait::block_on(wait::join_all(ranks.map(&join)))
    }

    #[test]
    fn ranks_get_one_table_however_they_are_spread() {
        for size in [SIZE, SIZE - 1, 65] {
            let mut files = HashSet::new();
            for joined in join_all((0..size).map(|rank| (rank, size)), Duration::from_secs(600)) {
                let table = joined.unwrap().table;
                assert!((0..table.len()).map(|it| table.entry(it)[0]).eq(0..size as u8));
                let Table::Shared(_, file) = table else { panic!("it is a copy") };
                files.insert(nix::sys::stat::fstat(file).unwrap().st_ino);
            }
            assert_eq!(files.len(), 1);
        }
    }

    #[test]
    fn every_rank_learns_who_is_missing_or_disagrees() {
        let assert_all_say = |results: Vec<Result<Joined>>, words: &str| {
            for error in results.into_iter().map(|it| it.err().unwrap().to_string()) {
                assert!(error.contains(words), "{error}");
            }
        };
        let present = (0..SIZE).filter(|&rank| rank != 47).map(|rank| (rank, SIZE));
        assert_all_say(join_all(present, Duration::from_secs(3)), "for rank 47; start every rank");
        let sizes = (0..SIZE).map(|rank| (rank, SIZE + u32::from(rank == 47)));
        assert_all_say(join_all(sizes, Duration::from_secs(600)), "pass the same number");
    }
}
