//! The clients of process managers, from which `rcxCommInitWorld` learns its rank, the job's size
//! and a unique ID.
//!
//! `rcx run` gives every rank the ID of its rendezvous. Under another launcher rank 0 opens a
//! rendezvous, and its ID is broadcast once, in the first call. docs/library.md lists the
//! methods.

mod agent;
mod ancestry;
mod detect;
mod id_server;
mod id_store;
mod pmi;
mod pmix;
#[doc(hidden)]
pub mod pmix_types;
mod program_mpi;
mod timed_socket;
mod torch_store;
mod user_key;

pub use crate::base::settings::AGENT_VARIABLE;
pub(crate) use agent::attach;
pub use agent::{Hello, answer_attach};

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use self::detect::{BootstrapMethod, Job, RankAndSize};
use self::pmix::Pmix;
use self::timed_socket::Deadline;
use self::torch_store::TorchStore;
use super::InitArgs;
use crate::base::{log, settings};
use crate::{Error, ErrorKind, Rendezvous, Result, UniqueId};

/// The job's rendezvous, which serves every communicator of all its ranks.
struct World {
    id: UniqueId,
    place: RankAndSize,
    /// Only the rank that opened the rendezvous has it.
    _rendezvous: Option<Rendezvous>,
}

/// Returns this process's arguments for the next communicator of all the job's ranks.
pub(crate) fn world() -> Result<InitArgs> {
    // A failure is kept too, since it leaves the connection to the launcher in an unknown state.
    static WORLD: OnceLock<Result<World>> = OnceLock::new();
    static ROUNDS: AtomicU64 = AtomicU64::new(0);
    let world = match WORLD.get() {
        Some(world) => world,
        None => match detect::job()? {
            Some(job) => WORLD.get_or_init(|| World::find(&job)),
            None => return InitArgs::new(UniqueId::new()?, 0, 0, 1),
        },
    };
    let World { id, place, .. } = world.as_ref().map_err(Error::clone)?;
    InitArgs::new(*id, ROUNDS.fetch_add(1, Ordering::Relaxed), place.rank, place.size)
}

impl World {
    fn find(job: &Job) -> Result<Self> {
        let deadline = Deadline::after(settings::stall_timeout()?);
        Self::through(&job.method, job.place, deadline).map_err(|error| {
            Error::new(error.kind(), format!("{job} cannot find the other ranks: {error}"))
        })
    }

    fn through(
        method: &BootstrapMethod,
        place: Option<RankAndSize>,
        deadline: Deadline,
    ) -> Result<Self> {
        let known = || place.ok_or_else(|| Error::usage("its rank or the job's size is not set"));
        match method {
            BootstrapMethod::Agent => {
                let reply = attach()?.ok_or_else(|| Error::usage("it has lost its agent"))?;
                Ok(Self { id: reply.id, place: known()?, _rendezvous: None })
            }
            BootstrapMethod::Pmi(descriptor) => {
                let connection = pmi::Connection::borrow(*descriptor, deadline)?;
                Self::by_broadcast(known()?, |text| connection.broadcast(text))
            }
            BootstrapMethod::Pmix { otherwise } => match (Pmix::load(), otherwise) {
                (Ok(library), _) => {
                    let client = library.connect(deadline)?;
                    Self::by_broadcast(client.place, |text| client.broadcast(text, deadline))
                }
                (Err(error), Some(other)) => {
                    log::info(format_args!("doing without PMIx: {error}"));
                    Self::through(other, place, deadline)
                }
                (Err(error), None) => Err(error),
            },
            BootstrapMethod::TorchStore { host, port, run } => {
                let store = TorchStore::connect(host, *port, run, deadline)?;
                id_store::share_id(store, known()?, deadline)
            }
            BootstrapMethod::IdServer(address) => {
                let place = known()?;
                id_store::share_id(id_server::IdServer::new(address, place.rank)?, place, deadline)
            }
            BootstrapMethod::Missing(explanation) => Err(Error::usage(*explanation)),
        }
    }

    /// Shares rank 0's ID through `broadcast`, which takes a string on rank 0 only and returns it
    /// on every rank.
    fn by_broadcast(
        place: RankAndSize,
        broadcast: impl FnOnce(Option<String>) -> Result<String>,
    ) -> Result<Self> {
        let opened = (place.rank == 0).then(open_rendezvous);
        // Rank 0 takes part even if it has failed, or the others would wait for it.
        let value =
            |it: &Result<Rendezvous>| it.as_ref().map_or("none".into(), |it| to_hex(it.id()));
        let received = broadcast(opened.as_ref().map(value));
        let rendezvous = opened.transpose()?;
        let id = from_hex(received?.as_bytes()).ok_or_else(|| {
            Error::new(ErrorKind::LostPeer, "rank 0 opened no rendezvous; its message says why")
        })?;
        Ok(Self { id, place, _rendezvous: rendezvous })
    }
}

fn open_rendezvous() -> Result<Rendezvous> {
    Rendezvous::open(&settings::network()?)
}

fn to_hex(id: UniqueId) -> String {
    hex::encode(id.as_bytes())
}

fn from_hex(text: &[u8]) -> Option<UniqueId> {
    hex::decode(text).ok()?.try_into().ok().map(UniqueId::from_bytes)
}
