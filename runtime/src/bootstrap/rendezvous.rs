//! The bootstrap root, which collects the peer info of a new communicator's ranks and sends them
//! the whole table. It runs in rank 0's agent, or in the process that called `ncclGetUniqueId`.

use std::cell::{Cell, RefCell};
use std::collections::btree_map::{BTreeMap, Entry};
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use super::id::rendezvous_key;
use super::join::{Answer, HasPeerInfos, JoinRequest, route};
use super::socket::frame;
use super::tree::{TreeParent, parents};
use super::{ControlSocket, Listener, MOST_SERVED, Table, UniqueId, dial};
use crate::SocketConfig;
use crate::base::os::{host_name, raise_open_file_limit, random_bytes};
use crate::base::wait::{self, Tasks, Worker};
use crate::{Error, ErrorKind, Result};

/// The descriptors to allow for the rest of the process when the limit is raised.
const OTHER_FILES: u64 = 1024;
/// The rendezvous fails a round before it would take the process's last descriptors.
const SPARE_FILES: u64 = 16;

/// A bootstrap root that serves any number of communicators from its own thread, until it is
/// dropped.
pub struct Rendezvous {
    id: UniqueId,
    _worker: Worker,
}

impl Rendezvous {
    pub fn open(network: &SocketConfig) -> Result<Self> {
        let listener = Listener::open(network)?;
        let key = rendezvous_key(random_bytes()?);
        let id = UniqueId::encode(key.secret, listener.endpoint.clone());
        let worker = Worker::start("rcx/rendezvous", move |tasks| {
            let state = RootState::new(tasks, listener.endpoint.netns_id, || {});
            let find = move |name| (name == key.name).then(|| (key.secret, Rc::clone(&state)));
            listener.serve(&tasks.spawner, find, RootState::serve);
        })?;
        Ok(Self { id, _worker: worker })
    }

    pub fn id(&self) -> UniqueId {
        self.id
    }
}

impl UniqueId {
    /// Returns an address at which this host completes a handshake with the rendezvous, or `None`
    /// if the rendezvous is on this host. An error lists the attempts.
    pub fn probe(&self, limit: Duration) -> Result<Option<IpAddr>> {
        let (key, endpoint) = self.decode()?;
        let stream = wait::block_on(wait::timeout(limit, dial(&endpoint, &key, route(&endpoint))));
        let attempts = match stream {
            Some(Ok(stream)) => return Ok(stream.peer_address()),
            Some(Err(cause)) => cause.to_string(),
            None => format!("no answer from port {} of {:?}", endpoint.port, endpoint.addresses),
        };
        Err(Error::new(ErrorKind::LostPeer, attempts))
    }
}

/// The root's state for one unique ID: a round for each communicator that is being created from it.
pub(super) struct RootState {
    tasks: Tasks,
    netns_id: u64,
    /// Runs when all ranks of a round have their answer.
    on_round_end: Box<dyn Fn()>,
    is_closed: Cell<bool>,
    rounds: RefCell<BTreeMap<u64, Round>>,
}

struct Round {
    size: u32,
    /// The ranks' peer infos.
    arrived: BTreeMap<u32, Result<Vec<u8>>>,
    /// By the first of the ranks for which each speaks, with that rank's listener.
    callers: BTreeMap<u32, (ControlSocket, Option<TreeParent>)>,
    /// The error is kept for ranks that arrive after the round has failed.
    failure: Option<Error>,
    /// This is cleared when the round ends, so that its timeout cannot fail a later round with the
    /// same number.
    open: Rc<Cell<bool>>,
}

impl RootState {
    pub(super) fn new(tasks: &Tasks, netns_id: u64, on_round_end: impl Fn() + 'static) -> Rc<Self> {
        let (tasks, on_round_end) = (tasks.clone(), Box::new(on_round_end));
        let (is_closed, rounds) = Default::default();
        Rc::new(Self { tasks, netns_id, on_round_end, is_closed, rounds })
    }

    pub(super) async fn serve(stream: ControlSocket, state: Rc<Self>) {
        if let Ok(requests) = stream.receive::<Vec<JoinRequest>>().await
            && !requests.is_empty()
            && !state.is_closed.get()
        {
            state.on_accept(stream, requests).await;
        }
    }

    /// Closes the connections of the ranks that wait, and of those that are about to join.
    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.rounds.take().values().for_each(|round| round.open.set(false));
    }

    async fn on_accept(self: &Rc<Self>, stream: ControlSocket, requests: Vec<JoinRequest>) {
        let (number, limit) = (requests[0].round, requests[0].limit);
        let is_first = !self.rounds.borrow().contains_key(&number);
        match self.record(stream, requests) {
            Ok(None) => {}
            Ok(Some(complete)) => return self.broadcast(complete).await,
            Err((stream, error)) => return self.fail(number, error, Some(stream)).await,
        }
        if let (true, Some(limit)) = (is_first, limit) {
            let open = Rc::clone(&self.rounds.borrow()[&number].open);
            wait::sleep(limit).await;
            if open.get() {
                let error = self.rounds.borrow()[&number].stalled(limit);
                self.fail(number, error, None).await;
            }
        }
    }

    /// Adds a caller's ranks to their round, and returns the round if that completes it.
    fn record(
        &self,
        stream: ControlSocket,
        mut requests: Vec<JoinRequest>,
    ) -> std::result::Result<Option<Round>, (ControlSocket, Error)> {
        let JoinRequest { round: number, rank, size, .. } = requests[0];
        let (mut rounds, listener) = (self.rounds.borrow_mut(), requests[0].source.take());
        let round = rounds.entry(number).or_insert_with(|| Round::new(size));
        let added = requests.into_iter().try_for_each(|request| round.add(request));
        if let Some(error) = added.err().or_else(|| shortage(&stream, size)) {
            return Err((stream, error));
        }
        round.callers.insert(rank, (stream, listener));
        Ok((round.arrived.len() == round.size as usize).then(|| rounds.remove(&number)).flatten())
    }

    async fn broadcast(self: &Rc<Self>, round: Round) {
        round.open.set(false);
        let (streams, listeners): (Vec<_>, Vec<_>) = round.callers.into_values().unzip();
        let peer_infos: Result<Vec<&[u8]>> =
            round.arrived.values().map(|it| it.as_deref().map_err(Error::clone)).collect();
        let table = match peer_infos {
            Ok(peer_infos) => Rc::new(Table::new(&peer_infos)),
            Err(error) => {
                refuse(&streams, error).await;
                return (self.on_round_end)();
            }
        };
        let has_tree = table.len() > MOST_SERVED;
        let listeners: Vec<_> =
            listeners.iter().map(|it| it.as_ref().filter(|_| has_tree)).collect();
        let left = Rc::new(Cell::new(streams.len()));
        for (stream, parent) in streams.into_iter().zip(parents(&listeners, self.netns_id)) {
            let parent = parent.and_then(|caller| listeners[caller].cloned());
            let (state, table, left) = (Rc::clone(self), Rc::clone(&table), Rc::clone(&left));
            self.tasks.spawner.spawn(async move {
                // Errors are ignored: a rank that has died is noticed by the first peer that needs
                // it.
                let _ = answer(&stream, parent, &table).await;
                if left.replace(left.get() - 1) == 1 {
                    (state.on_round_end)();
                }
            });
        }
    }

    async fn fail(&self, number: u64, error: Error, latest: Option<ControlSocket>) {
        let mut streams = Vec::from_iter(latest);
        if let Some(round) = self.rounds.borrow_mut().get_mut(&number) {
            round.open.set(false);
            round.failure = Some(error.clone());
            round.arrived.clear();
            streams.extend(std::mem::take(&mut round.callers).into_values().map(|(it, _)| it));
        }
        refuse(&streams, error).await;
    }
}

impl Round {
    fn new(size: u32) -> Self {
        // Each caller's connection stays open until the last has joined, and without agents every rank
        // is a caller.
        raise_open_file_limit(u64::from(size) + OTHER_FILES);
        let (arrived, callers) = Default::default();
        Self { size, arrived, callers, failure: None, open: Rc::new(Cell::new(true)) }
    }

    fn add(&mut self, JoinRequest { rank, size, peer_info, .. }: JoinRequest) -> Result<()> {
        self.failure.clone().or_else(|| self.disagreement(rank, size)).map_or(Ok(()), Err)?;
        let message = match self.arrived.entry(rank) {
            Entry::Vacant(place) if rank < self.size => {
                place.insert(peer_info);
                return Ok(());
            }
            Entry::Vacant(_) => format!("there is no rank {rank} of {size}"),
            Entry::Occupied(_) => {
                format!("two callers joined a communicator as rank {rank}; give each its own")
            }
        };
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    fn disagreement(&self, rank: u32, size: u32) -> Option<Error> {
        let other = self.arrived.keys().next().filter(|_| size != self.size)?;
        let message = format!(
            "rank {rank} asked for a communicator of {size} ranks, but rank {other} for one of {}; \
             pass the same number on every rank",
            self.size
        );
        Some(Error::new(ErrorKind::Mismatch, message))
    }

    fn stalled(&self, limit: Duration) -> Error {
        let absent = (0..self.size).filter(|rank| !self.arrived.contains_key(rank));
        let named: Vec<String> = absent.take(8).map(|rank| rank.to_string()).collect();
        let more = match self.size as usize - self.arrived.len() - named.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let noun = if named.len() == 1 { "rank" } else { "ranks" };
        let message = format!(
            "init waited {limit:?} for {noun} {}{more}; start every rank, or raise RCX_STALL_TIMEOUT",
            named.join(", ")
        );
        Error::new(ErrorKind::Stalled, message)
    }
}

/// Returns an error if the stream took one of the last descriptors. The kernel always assigns the
/// lowest free number, so the number shows how many are in use.
fn shortage(stream: &ControlSocket, size: u32) -> Option<Error> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    let attempt = || format!("let {size} ranks meet on {} with {limit} open files", host_name());
    (stream.number() + SPARE_FILES >= limit).then(|| Error::system(&attempt(), Errno::EMFILE))
}

async fn answer(
    stream: &ControlSocket,
    parent: Option<TreeParent>,
    table: &Table,
) -> io::Result<()> {
    let has_parent = parent.is_some();
    stream.send(&Answer::Ok(parent)).await?;
    if has_parent && stream.receive::<HasPeerInfos>().await? {
        return Ok(());
    }
    table.send(stream).await
}

async fn refuse(streams: &[ControlSocket], error: Error) {
    let bytes = frame(&Answer::Err(error));
    wait::join_all(streams.iter().map(|stream| stream.write_all(&bytes))).await;
}
