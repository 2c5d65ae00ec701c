//! Initialises a communicator. The ranks exchange peer info through the bootstrap root, check that
//! their settings select the same algorithms, and set up the transport and the executors.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use rcx_algorithms::{AlgoSet, Memory, Preferences, Selector, bundled};

use super::algo_cache::AlgoCache;
use super::derive::{Shrink, Split};
use super::engine::{BootstrapColl, Engine, GpuEngine};
use super::{Comm, network};
use crate::base::os::{host_name, lock};
use crate::base::{log, settings};
use crate::bootstrap::pm;
use crate::bootstrap::{InitArgs, JoinRequest, TreeParent, fingerprint};
use crate::control::{self, NetOffer, PeerInfo, PeerTable};
use crate::cpu::CpuExecutor;
use crate::gpu::{Gpu, GpuExecutor};
use crate::topology::{RankLocality, directory_name};
use crate::{Error, ErrorKind, Result};

/// How a new communicator gets its unique ID, rank and size.
pub enum InitKind {
    Given(InitArgs),
    Split(Split),
    Shrink(Shrink),
}

/// The settings that steer the choice of algorithms and of the transport.
struct SelectionConfig {
    directories: Vec<AlgoSet>,
    preferences: Preferences,
    net: NetOffer,
}

pub(super) async fn init(comm: Arc<Comm>, kind: InitKind) -> Result<()> {
    let mut id = if let InitKind::Given(args) = &kind { Some(args.id) } else { None };
    let work = async {
        let args = match &kind {
            InitKind::Given(args) => {
                let name =
                    fingerprint(&[b"communicator", args.id.as_bytes(), &args.round.to_le_bytes()]);
                comm.shared().recorder.joining(name, args.rank, args.size);
                Some(*args)
            }
            InitKind::Split(split) => split.args(&comm).await?,
            InitKind::Shrink(shrink) => Some(shrink.args(&comm).await?),
        };
        let Some(args) = args else { return Ok(()) };
        id = Some(args.id);
        let selection = exchange_peer_info(&comm, &args).await?;
        let engine = start_engine(&comm, selection).await?;
        *lock(&comm.engine) = Some(engine);
        comm.place.get_or_init(|| (args.rank, args.size));
        comm.shared().recorder.ready();
        Ok(())
    };
    let result = comm.shared().guard(pin!(work)).await;
    if let (Err(ErrorKind::Aborted), Some(id)) = (result.as_ref().map_err(Error::kind), id) {
        id.close_if_made_here();
    }
    // To the peers a split is a collective on the parent. This rank may have aborted before
    // finishing it, so the parent is aborted too.
    if let (Err(ErrorKind::Aborted), InitKind::Split(split), None) =
        (result.as_ref().map_err(Error::kind), &kind, id)
    {
        split.parent.shared().abort();
    }
    result
}

/// Joins the rendezvous, and installs the [`PeerTable`].
async fn exchange_peer_info(comm: &Comm, args: &InitArgs) -> Result<SelectionConfig> {
    let &InitArgs { id, round, rank, size } = args;
    let (shared, secret) = (comm.shared(), id.decode()?.0.secret);
    shared.admit_callers_with(secret);

    let selection = SelectionConfig::read(rank, size);
    let peer_info = match &selection {
        Ok(selection) => Ok(local_peer_info(comm, selection)),
        Err(error) => {
            Err(Error::usage(format!("rank {rank} on {} cannot start: {error}", host_name())))
        }
    };
    let source =
        TreeParent { endpoint: comm.service.endpoint().clone(), key_name: shared.key_name };
    let request = JoinRequest {
        round,
        rank,
        size,
        limit: shared.stall_timeout(),
        peer_info,
        source: Some(source),
    };
    let joined = control::join(&id, request).await;
    let (mut selection, joined) = (selection?, joined?);
    if joined.has_fallen_back {
        log::info(format_args!("rank {rank} falls back on the rendezvous"));
    }
    let peers = shared.install(PeerTable::new(rank, joined.table, secret));

    check_agreement(peers)?;
    if peers.infos.iter().map(|it| it.process()).collect::<HashSet<_>>().len() < size as usize {
        selection.preferences.note_shared_process();
    }
    Ok(selection)
}

/// Returns this rank's entry in the peer table.
fn local_peer_info(comm: &Comm, selection: &SelectionConfig) -> Vec<u8> {
    let (shared, endpoint) = (comm.shared(), comm.service.endpoint().clone());
    let identity = settings::text(&["RCX_HOST_ID", "NCCL_HOSTID"]).unwrap_or_default();
    let digests: Vec<_> = selection.directories.iter().map(AlgoSet::digest).collect();
    let preferences =
        postcard::to_stdvec(&selection.preferences).expect("preferences are plain data");
    let info = PeerInfo {
        endpoint,
        key_name: shared.key_name,
        host_name: host_name(),
        job_rank: pm::attach().ok().flatten().map(|reply| reply.rank),
        cores: own_cores(),
        locality: RankLocality::of_rank(comm.gpu.as_ref().map(Gpu::bus_id).as_deref()),
    };
    let mut summary = info.summary(&selection.net, comm.gpu.is_some());
    summary.host = fingerprint(&[&info.endpoint.netns_id.to_le_bytes(), identity.as_bytes()]);
    summary.doorbell = shared.doorbell.number();
    summary.directories = fingerprint(&[digests.as_flattened()]);
    summary.preferences = fingerprint(&[&preferences]);
    info.encode(&summary)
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

fn check_agreement(peers: &PeerTable) -> Result<()> {
    let first = peers.infos.summary(0);
    for (rank, member) in (0..).zip(peers.infos.iter()) {
        let what = if member.directories != first.directories {
            "algorithm directories; give every rank the same files".to_owned()
        } else if member.preferences != first.preferences {
            format!("settings; give every rank the same {}", Preferences::VARIABLES.join(", "))
        } else {
            continue;
        };
        let message = format!("{} and {} have different {what}", peers.name(0), peers.name(rank));
        return Err(Error::new(ErrorKind::Mismatch, message));
    }
    Ok(())
}

async fn start_engine(comm: &Comm, selection: SelectionConfig) -> Result<Engine> {
    let (shared, peers) = (comm.shared(), comm.shared().peers());
    let executor = CpuExecutor::open(shared).await?;
    let algo_cache =
        selection.algo_cache(peers, Memory::Host, executor.has_direct_paths(), None)?;
    let mut engine = Engine::new(executor, algo_cache);
    let chosen = network::choose(
        shared,
        comm.gpu.as_ref().map(Gpu::device),
        &mut BootstrapColl::in_init(&mut engine.host, shared),
    )
    .await?;
    let mut speed = None;
    if let Some(transport) = chosen {
        log::info(format_args!(
            "{} reaches other hosts by {}",
            peers.name(peers.rank),
            transport.name()
        ));
        shared.rdma.get_or_init(|| transport);
        crate::base::wait::note_hidden_traffic();
        let mut exchange = BootstrapColl::in_init(&mut engine.host, shared);
        speed = network::agree_on_speed(shared, &mut exchange).await?;
        // The executor is reopened, because its connections so far use TCP.
        engine =
            Engine::new(CpuExecutor::open(shared).await?, engine.host.algo_cache.with_rdma(speed));
    }
    let mut exchange = BootstrapColl::in_init(&mut engine.host, shared);
    if let Some(gpu) = comm.gpu.as_ref().filter(|_| peers.infos.iter().all(|it| it.has_gpu())) {
        let (blocks, preferences) = (comm.config.most_blocks, selection.preferences.clone());
        engine.device = match GpuExecutor::open(
            gpu,
            shared,
            &mut exchange,
            blocks,
            speed,
            preferences,
        )
        .await?
        {
            Ok(executor) => Ok(GpuEngine {
                algo_cache: selection
                    .algo_cache(
                        peers,
                        Memory::Device,
                        executor.has_direct_paths(),
                        Some(&executor),
                    )?
                    .with_rdma(speed),
                executor,
            }),
            Err(error) => Err(error),
        };
    }
    // After this barrier the bootstrap root's process may exit. It also makes a blocked port fail
    // init instead of the first call.
    exchange.barrier().await?;
    Ok(engine)
}

impl SelectionConfig {
    fn read(rank: u32, size: u32) -> Result<Self> {
        let (preferences, warnings) = settings::preferences();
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
            paths.iter().map(|path| settings::algorithms(path)).collect::<Result<_>>()?;
        Ok(Self { directories, preferences, net: network::offer(size)? })
    }

    fn algo_cache(
        &self,
        peers: &PeerTable,
        memory: Memory,
        has_direct_paths: bool,
        gpu: Option<&GpuExecutor>,
    ) -> Result<AlgoCache> {
        let hosts: Vec<u32> =
            (0..peers.size()).map(|rank| peers.nodes.host_of(rank) as u32).collect();
        // They matter only for calls on device memory, and decoding them all takes time.
        let ranks = (0..peers.size()).filter(|_| memory == Memory::Device);
        let localities: Vec<RankLocality> =
            ranks.map(|it| peers.infos.decode(it).locality).collect();
        let name = directory_name(&hosts, &localities, memory);
        if let Some(name) = name.as_ref().filter(|_| peers.rank == 0) {
            log::info(format_args!("calls on {memory} memory use the bundled directory {name}"));
        }
        let detected = name.and_then(|name| bundled::directory(&name));
        let directories = self.directories.iter().cloned().chain(detected).collect();
        let selector = Selector::new(
            peers.nodes.clone(),
            memory,
            has_direct_paths,
            directories,
            self.preferences.clone(),
        )?
        .with_peer_access(gpu.is_none_or(GpuExecutor::has_peer_access))
        .with_one_shot_up_to(gpu.map_or(0, GpuExecutor::pinned_one_shot_bytes));
        if peers.rank == 0 {
            selector.warnings().iter().for_each(log::warn_once);
        }
        Ok(AlgoCache::new(selector, memory, peers.rank))
    }
}
