//! Init: ranks meet, check that they will choose alike, and set up their executors.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use rcx_algorithms::{Directory, Memory, Preferences, Selector, bundled};

use super::Comm;
use super::chooser::Chooser;
use super::derive::{Shrink, Split};
use super::engine::{Device, Engine, Exchange};
use crate::base::os::{host_name, lock};
use crate::base::{log, settings};
use crate::bootstrap::pm;
use crate::bootstrap::{self, Application, Source, Ticket, fingerprint};
use crate::control::{Member, Roster, ask_for_members};
use crate::cpu::{HostExecutor, Scope};
use crate::gpu::{DeviceExecutor, Gpu};
use crate::topology::{Site, directory_name, rdma_network};
use crate::{Error, ErrorKind, Result};

/// Where a rank learns its place.
pub(crate) enum Origin {
    Given(Ticket),
    Split(Split),
    Shrink(Shrink),
}

/// What the environment says about selection.
struct Wishes {
    directories: Vec<Directory>,
    preferences: Preferences,
}

pub(super) async fn init(comm: Arc<Comm>, origin: Origin) -> Result<()> {
    let mut id = if let Origin::Given(ticket) = &origin { Some(ticket.id) } else { None };
    let work = async {
        let ticket = match &origin {
            Origin::Given(ticket) => {
                let name = fingerprint(&[
                    b"communicator",
                    ticket.id.as_bytes(),
                    &ticket.round.to_le_bytes(),
                ]);
                comm.station().recorder.joining(name, ticket.rank, ticket.size);
                Some(*ticket)
            }
            Origin::Split(split) => split.ticket(&comm).await?,
            Origin::Shrink(shrink) => Some(shrink.ticket(&comm).await?),
        };
        let Some(ticket) = ticket else { return Ok(()) };
        id = Some(ticket.id);
        let wishes = meet(&comm, &ticket).await?;
        let engine = start_engine(&comm, wishes).await?;
        *lock(&comm.engine) = Some(engine);
        comm.place.get_or_init(|| (ticket.rank, ticket.size));
        comm.station().recorder.ready();
        Ok(())
    };
    let result = comm.station().guard(pin!(work)).await;
    if let (Err(ErrorKind::Aborted), Some(id)) = (result.as_ref().map_err(Error::kind), id) {
        id.close_if_made_here();
    }
    // Its peers have a split in this place, which this rank may have left half done or not begun.
    if let (Err(ErrorKind::Aborted), Origin::Split(split), None) =
        (result.as_ref().map_err(Error::kind), &origin, id)
    {
        split.parent.station().abort();
    }
    result
}

/// Installs the roster.
async fn meet(comm: &Comm, ticket: &Ticket) -> Result<Wishes> {
    let &Ticket { id, round, rank, size } = ticket;
    let (station, secret) = (comm.station(), id.decode()?.0.secret);
    station.admit_callers_with(secret);

    let wishes = Wishes::read(rank);
    let card = match &wishes {
        Ok(wishes) => Ok(postcard::to_stdvec(&introduce(comm, wishes)).expect("it is plain data")),
        Err(error) => {
            Err(Error::usage(format!("rank {rank} on {} cannot start: {error}", host_name())))
        }
    };
    let source = Source { endpoint: comm.presence.endpoint().clone(), key_name: station.key_name };
    let application =
        Application { round, rank, size, limit: station.stall_timeout, card, source: Some(source) };
    let members = bootstrap::join(&id, &application, ask_for_members).await;
    let mut wishes = wishes?;
    let roster = station.install(Roster::new(rank, members?, secret));

    check_agreement(roster)?;
    warn_of_unused_rdma(roster);
    if roster.members.iter().map(Member::process).collect::<HashSet<_>>().len() < size as usize {
        wishes.preferences.note_shared_process();
    }
    Ok(wishes)
}

fn introduce(comm: &Comm, wishes: &Wishes) -> Member {
    let (station, endpoint) = (comm.station(), comm.presence.endpoint().clone());
    let identity = settings::text(&["RCX_HOST_ID", "NCCL_HOSTID"]).unwrap_or_default();
    let digests: Vec<_> = wishes.directories.iter().map(Directory::digest).collect();
    let preferences = postcard::to_stdvec(&wishes.preferences).expect("preferences are plain data");
    Member {
        host: fingerprint(&[&endpoint.machine.to_le_bytes(), identity.as_bytes()]),
        endpoint,
        key_name: station.key_name,
        bell: station.bell.number(),
        host_name: host_name(),
        job_rank: pm::attach().ok().flatten().map(|welcome| welcome.rank),
        cores: own_cores(),
        site: Site::of_rank(comm.gpu.as_ref().map(Gpu::bus_id).as_deref()),
        has_gpu: comm.gpu.is_some(),
        directories: fingerprint(&[digests.as_flattened()]),
        preferences: fingerprint(&[&preferences]),
    }
}

fn own_cores() -> Vec<u64> {
    let Ok(set) = sched_getaffinity(Pid::from_raw(0)) else { return Vec::new() };
    let mut words = Vec::new();
    for core in (0..CpuSet::count()).filter(|&core| set.is_set(core) == Ok(true)) {
        words.resize(core / 64 + 1, 0);
        words[core / 64] |= 1 << (core % 64);
    }
    words
}

fn check_agreement(roster: &Roster) -> Result<()> {
    let first = roster.member(0);
    for (rank, member) in (0..).zip(&roster.members) {
        let what = if member.directories != first.directories {
            "algorithm directories; give every rank the same files".to_owned()
        } else if member.preferences != first.preferences {
            format!("settings; give every rank the same {}", Preferences::VARIABLES.join(", "))
        } else {
            continue;
        };
        let message = format!("{} and {} have different {what}", roster.name(0), roster.name(rank));
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    Ok(())
}

/// One rank speaks for the job.
fn warn_of_unused_rdma(roster: &Roster) {
    let own = roster.member(roster.rank);
    if own.job_rank.unwrap_or(roster.rank) == 0
        && roster.members.iter().any(|it| it.host != own.host)
        && let Some(network) = rdma_network()
    {
        log::warn_once(format_args!(
            "{} has {network}, but between hosts rcx's library uses TCP, which is far slower; \
             `rcx run --runtime watch` keeps NCCL or RCCL and still explains hangs",
            own.host_name
        ));
    }
}

async fn start_engine(comm: &Comm, wishes: Wishes) -> Result<Engine> {
    let (station, roster) = (comm.station(), comm.station().roster());
    let executor = HostExecutor::open(station, Scope::default()).await?;
    let chooser =
        wishes.chooser(roster, Memory::Host, (Memory::Host, executor.has_direct_paths()))?;
    let mut engine = Engine::new(executor, chooser);
    let mut exchange = Exchange::in_init(&mut engine.host, station);
    if let Some(gpu) = comm.gpu.as_ref().filter(|_| roster.members.iter().all(|it| it.has_gpu)) {
        engine.device =
            match DeviceExecutor::open(gpu, station, &mut exchange, comm.config.most_blocks).await?
            {
                Ok(executor) => Ok(Device {
                    chooser: wishes.chooser(roster, Memory::Device, executor.medium())?,
                    executor,
                }),
                Err(error) => Err(error),
            };
    }
    // The process that holds the rendezvous may exit after this, and a blocked port shows now.
    exchange.barrier().await?;
    Ok(engine)
}

impl Wishes {
    fn read(rank: u32) -> Result<Self> {
        let (preferences, warnings) = Preferences::from_env();
        if rank == 0 {
            warnings.iter().for_each(log::warn_once);
        }
        let list = settings::path(&["RCX_ALGO_DIR"]).unwrap_or_default();
        let paths = match list.as_os_str().is_empty() {
            true => Vec::from_iter(settings::path(&["MSCCL_ALGO_DIR"])),
            false if list.is_dir() => vec![list],
            false => std::env::split_paths(&list).filter(|it| !it.as_os_str().is_empty()).collect(),
        };
        let directories =
            paths.iter().map(|path| Ok(Directory::load(path)?)).collect::<Result<_>>()?;
        Ok(Self { directories, preferences })
    }

    /// For calls on `buffers`, whose algorithms run in `memory`.
    fn chooser(
        &self,
        roster: &Roster,
        buffers: Memory,
        (memory, direct): (Memory, bool),
    ) -> Result<Chooser> {
        let hosts: Vec<u32> =
            (0..roster.size()).map(|rank| roster.layout.host_of(rank) as u32).collect();
        let sites: Vec<Site> = roster.members.iter().map(|it| it.site.clone()).collect();
        let detected =
            directory_name(&hosts, &sites, memory).and_then(|name| bundled::directory(&name));
        let directories = self.directories.iter().cloned().chain(detected).collect();
        let selector = Selector::new(
            roster.layout.clone(),
            memory,
            direct,
            directories,
            self.preferences.clone(),
        )?;
        if roster.rank == 0 {
            selector.warnings().iter().for_each(log::warn_once);
        }
        Ok(Chooser::new(selector, buffers, roster.rank))
    }
}
