//! The meeting point of a new communicator: each rank leaves a card and gets everyone's.

use std::cell::{Cell, RefCell};
use std::collections::btree_map::{BTreeMap, Entry};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::id::rendezvous_key;
use super::stream::frame;
use super::{Endpoint, Listener, Network, Route, Stream, UniqueId, dial, machine};
use crate::os::{lock, random_bytes};
use crate::wait::{self, Tasks, Worker};
use crate::{Error, ErrorKind, Result, settings};

/// A rendezvous that answers at all answers within this time after a rank's own limit.
const TIME_TO_ANSWER: Duration = Duration::from_secs(5);

/// Those that [`UniqueId::new`] opened. An ended one stays until the next is opened.
static SINGLE_USE: Mutex<Vec<Rendezvous>> = Mutex::new(Vec::new());

/// What a rank tells the rendezvous.
#[derive(Serialize, Deserialize)]
pub(crate) struct Application {
    /// Tells apart the communicators that are made from one ID.
    pub(crate) round: u64,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// How long to wait for the others.
    pub(crate) limit: Option<Duration>,
    pub(crate) card: Vec<u8>,
}

/// Every rank's card, in rank order.
type Outcome = Result<Vec<Vec<u8>>>;

/// Serves any number of communicators from a thread of its own, until it is dropped.
pub struct Rendezvous {
    id: UniqueId,
    worker: Worker,
}

impl Rendezvous {
    pub fn open(network: &Network) -> Result<Self> {
        Self::start(network, false)
    }

    pub fn id(&self) -> UniqueId {
        self.id
    }

    fn start(network: &Network, single_use: bool) -> Result<Self> {
        let listener = Listener::open(network)?;
        let key = rendezvous_key(random_bytes()?);
        let id = UniqueId::encode(key.secret, listener.endpoint.clone());
        let worker = Worker::start("rcx-rendezvous", move |tasks| {
            let desk =
                Rc::new(Desk { tasks: tasks.clone(), single_use, rounds: RefCell::default() });
            let find = move |name| (name == key.name).then_some((key.secret, ()));
            listener.serve(&tasks.spawner, find, async move |stream: Stream, ()| {
                if let Ok(application) = stream.receive().await {
                    desk.admit(stream, application).await;
                }
            });
        })?;
        Ok(Self { id, worker })
    }
}

impl UniqueId {
    /// Opens a rendezvous in this process for one communicator. It closes once all ranks have met.
    pub fn new() -> Result<Self> {
        let rendezvous = Rendezvous::start(&settings::network()?, true)?;
        let id = rendezvous.id;
        let mut open = lock(&SINGLE_USE);
        open.retain(|it| !it.worker.has_ended());
        open.push(rendezvous);
        Ok(id)
    }

    /// Closes the rendezvous of an ID that will not be used.
    pub(crate) fn close_if_made_here(&self) {
        lock(&SINGLE_USE).retain(|it| it.id != *self);
    }

    /// An address at which this machine reaches the rendezvous, proven by the secret. `None` if
    /// the rendezvous is on this machine. An error lists the attempts.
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

fn route(endpoint: &Endpoint) -> Route {
    if endpoint.machine == machine() { Route::Local } else { Route::Unknown }
}

struct Desk {
    tasks: Tasks,
    single_use: bool,
    rounds: RefCell<BTreeMap<u64, Round>>,
}

struct Round {
    size: u32,
    arrived: BTreeMap<u32, (Stream, Vec<u8>)>,
    /// Kept for ranks that arrive after the round has failed.
    failure: Option<Error>,
    /// Cleared when the round ends, so that a time limit cannot hit a later one of its number.
    open: Rc<Cell<bool>>,
}

impl Desk {
    async fn admit(&self, stream: Stream, application: Application) {
        let (number, limit) = (application.round, application.limit);
        let is_first = !self.rounds.borrow().contains_key(&number);
        match self.record(stream, application) {
            Ok(None) => {}
            Ok(Some(complete)) => return self.hand_out(complete).await,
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

    /// The round, once this rank completes it.
    fn record(
        &self,
        stream: Stream,
        Application { round: number, rank, size, card, .. }: Application,
    ) -> std::result::Result<Option<Round>, (Stream, Error)> {
        let mut rounds = self.rounds.borrow_mut();
        let round = rounds.entry(number).or_insert_with(|| Round::new(size));
        if let Some(error) = round.failure.clone().or_else(|| round.disagreement(rank, size)) {
            return Err((stream, error));
        }
        let Entry::Vacant(place) = round.arrived.entry(rank) else {
            let message =
                format!("two callers joined a communicator as rank {rank}; give each its own");
            return Err((stream, Error::new(ErrorKind::Mismatch, message)));
        };
        place.insert((stream, card));
        Ok((round.arrived.len() == size as usize).then(|| rounds.remove(&number)).flatten())
    }

    async fn hand_out(&self, round: Round) {
        round.open.set(false);
        let (streams, cards): (Vec<_>, Vec<_>) = round.arrived.into_values().unzip();
        tell(&streams, &Ok(cards)).await;
        if self.single_use {
            self.tasks.stop();
        }
    }

    async fn fail(&self, number: u64, error: Error, newcomer: Option<Stream>) {
        let mut streams = Vec::from_iter(newcomer);
        if let Some(round) = self.rounds.borrow_mut().get_mut(&number) {
            round.open.set(false);
            round.failure = Some(error.clone());
            streams.extend(std::mem::take(&mut round.arrived).into_values().map(|(it, _)| it));
        }
        tell(&streams, &Err(error)).await;
    }
}

impl Round {
    fn new(size: u32) -> Self {
        // Each rank's connection stays open until the last has come.
        if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let wanted = hard.min(u64::from(size) + 512);
            if wanted > soft {
                let _ = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard);
            }
        }
        Self { size, arrived: BTreeMap::new(), failure: None, open: Rc::new(Cell::new(true)) }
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

async fn tell(streams: &[Stream], outcome: &Outcome) {
    let bytes = frame(outcome);
    // A rank that has gone is noticed by the first peer that needs it.
    wait::join_all(streams.iter().map(|stream| stream.write_all(&bytes))).await;
}

/// Applies at the rendezvous that `id` names, and waits for the other ranks.
pub(crate) async fn join(id: &UniqueId, application: &Application) -> Outcome {
    let (key, endpoint) = id.decode()?;
    let lost = |cause: &dyn std::fmt::Display| {
        let message = format!(
            "cannot reach the process that made the unique ID ({cause}); it must run until all \
             ranks have joined, an ID serves one communicator, and no firewall may block its port"
        );
        Error::new(ErrorKind::LostPeer, message)
    };
    let meeting = async {
        let stream = dial(&endpoint, &key, route(&endpoint)).await.map_err(|cause| lost(&cause))?;
        stream.send(application).await.map_err(|cause| lost(&cause))?;
        stream.receive::<Outcome>().await.map_err(|cause| lost(&cause))?
    };
    let limit = application.limit.map_or(Duration::MAX, |it| it.saturating_add(TIME_TO_ANSWER));
    wait::timeout(limit, meeting).await.unwrap_or_else(|| Err(lost(&"it does not answer")))
}
