//! Init on the GPU: the ranks agree on a config, allocate their arenas and find their routes.
//!
//! Each step ends with an exchange of outcomes, so either all ranks get an executor or none does.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::{Zeroable, bytes_of};
use rcx_algorithms::RdmaSpeed;
use rcx_kernels::gpu::abi::{DevComm, MAX_ZERO_COPY_RANKS};
use rcx_kernels::gpu::{self, Kernel, Vendor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Gpu;
use super::arena::ArenaLayout;
use super::config::{GpuInfo, KernelConfig, LARGEST_TEAM};
use super::node_page::NodeSharedPage;
use super::peer_access::{Mapped, Team};
use super::pinned_arenas::PinnedArenas;
use super::reg_table::RegTable;
use super::resources::{ResourceRef, Resources};
use super::routes::{AllowedRoutes, Routes};
use crate::base::os::lock;
use crate::base::{log, settings};
use crate::control::{CommShared, PeerTable};
use crate::proxy::{ProxyClient, ProxyStatus};
use crate::topology::{Distance, PciPlace};
use crate::types::channel::ChannelId;
use crate::{Error, ErrorKind, Result};

/// What each rank sends in an exchange.
const OUTCOME_BYTES: usize = 320;

/// The library's own allgather on host memory.
pub(crate) trait Allgather {
    /// Returns all ranks' bytes, in rank order. Every rank passes the same length.
    async fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>>;
}

/// All that a rank's kernels use from init on.
pub(super) struct DeviceComm {
    pub kernel: Kernel,
    pub rank: u32,
    pub layout: ArenaLayout,
    pub routes: Routes,
    pub has_direct_paths: bool,
    pub pinned_arenas: Option<PinnedArenas>,
    /// Whether launches end instead of waiting, as time-sliced ranks with peer access do.
    pub suspends: bool,
    pub stands_in_for_vendor: bool,
    /// Whether another rank of the communicator is in this process.
    pub shares_process: bool,
    /// For sends and receives in a launch that has collectives too.
    pub ctas_beside_works: u32,
    pub proxy_status: Arc<ProxyStatus>,
    pub resources: ResourceRef,
    /// This rank's kernels use the memory of these other ranks of the process.
    _neighbours: Vec<ResourceRef>,
}

pub(super) enum SetupError {
    /// The reason from the first rank that could not set up its GPU, which all ranks have received.
    Unavailable(String),
    Broken(Error),
}

impl From<Error> for SetupError {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

pub(super) async fn open(
    gpu: &Gpu,
    shared: &CommShared,
    ranks: &mut impl Allgather,
    max_ctas: Option<u32>,
    rdma: Option<RdmaSpeed>,
) -> std::result::Result<DeviceComm, SetupError> {
    let (peers, device) = (shared.peers(), gpu.device);
    let allowed = AllowedRoutes::read()?;
    let kernel = Kernel::load(&device).map_err(Error::from);
    let info = kernel.clone().and_then(|kernel| describe(gpu, &kernel, peers, max_ctas, allowed));
    let (infos, kernel) = (exchange(info, peers, ranks).await?, kernel?);
    let distance = |a: u32, b: u32| {
        let pci = [a, b].map(|it| infos[it as usize].pci.as_ref());
        Distance::between([a, b].map(|it| &peers.info(it).locality), pci)
    };
    let config = KernelConfig::new(&infos, &peers.nodes, peers.rank, distance, rdma);
    let threads = (kernel.threads_per_cta, kernel.threads_per_cta / kernel.warps_per_cta);
    let layout = ArenaLayout::new(&config, &peers.nodes, threads);

    let needs_page = config.is_one_team
        && peers.size() > 1
        && (config.is_time_sliced || peers.size() as usize <= MAX_ZERO_COPY_RANKS);
    let page = shared.connector(None).share_on_host(
        c"rcx-node",
        ChannelId::NodeSharedPage,
        NodeSharedPage::BYTES,
    );
    let page = if needs_page { Some(page.await?) } else { None };
    let ctas_beside_works = config.ctas.div_ceil(4);
    let bytes = if config.p2p_peers.is_empty() { layout.private_bytes } else { layout.bytes };
    let resources = page.map(|it| NodeSharedPage::new(device, it)).transpose().and_then(|page| {
        Resources::create(
            device,
            bytes as usize,
            (config.ctas + ctas_beside_works) * config.ranks_per_gpu,
            page,
            shared.recorder.tracer().is_some(),
        )
    });
    let team = |resources| Team { config: &config, layout: &layout, resources, shared };
    let (arena, export) =
        match resources.as_deref().map_err(Error::clone).and_then(|it| team(it).publish()) {
            Ok((arena, export)) => (Ok(arena), export),
            Err(error) => (Err(error), None),
        };
    let arenas = exchange(arena, peers, ranks).await?;
    let team = team(resources.as_deref().map_err(Error::clone)?);

    let mut mapped = team.map(&arenas, export).await?;
    exchange(team.probe(&kernel, &mapped).await, peers, ranks).await?;
    let arrivals = exchange(team.arrivals(), peers, ranks).await?;
    let has_peer_access = keep_proven(&mut mapped, &config, &arrivals, peers);

    let is_one_team = config.is_one_team && has_peer_access;
    let mut has_ll128 = is_one_team && config.may_use_ll128;
    if has_ll128 {
        has_ll128 = !exchange(team.test_lines(&kernel, &mapped).await, peers, ranks)
            .await?
            .contains(&false);
        if !has_ll128 && peers.rank == 0 {
            log::info("init's test of 128-byte stores did not pass, so Simple takes LL128's place");
        }
    }
    let (resources, mut layout) = (resources?, layout);
    layout.has_ll128 = has_ll128;
    let pinned_arenas = match is_one_team {
        true => None,
        false => PinnedArenas::open(&config, &mut layout, &resources, shared).await?,
    };
    let own_process = peers.info(peers.rank).process();
    let comm = DeviceComm {
        kernel,
        rank: peers.rank,
        layout,
        routes: Routes::new(&config, mapped.arenas, has_peer_access),
        has_direct_paths: is_one_team,
        suspends: is_one_team && config.is_time_sliced,
        stands_in_for_vendor: settings::stands_in_for_vendor(),
        shares_process: peers.infos.iter().filter(|it| it.process() == own_process).count() > 1,
        ctas_beside_works,
        proxy_status: Arc::default(),
        pinned_arenas,
        resources,
        _neighbours: mapped.neighbours,
    };
    if let Some(page) = comm.resources.node_page.as_ref().filter(|_| comm.has_zero_copy()) {
        let table = RegTable::new(comm.rank, page.host_view());
        comm.resources.reg_table.get_or_init(|| Mutex::new(table));
    }
    let Resources { arena, side_stream, .. } = &*comm.resources;
    arena.upload(0, bytes_of(&comm.for_kernel()), side_stream).map_err(Error::from)?;
    Ok(comm)
}

fn describe(
    gpu: &Gpu,
    kernel: &Kernel,
    peers: &PeerTable,
    max_ctas: Option<u32>,
    allowed: AllowedRoutes,
) -> Result<GpuInfo> {
    let usual_level = || {
        let neighbours = &peers.nodes.hosts()[peers.nodes.host_of(peers.rank)];
        let gpus: HashSet<_> =
            neighbours.iter().map(|&it| peers.info(it).locality.bus_id()).collect();
        Distance::default_for_peer_access(gpu.device.vendor() == Vendor::Amd, gpus.len())
    };
    Ok(GpuInfo {
        uuid: gpu.device.uuid()?,
        process: peers.info(peers.rank).process(),
        is_concurrent: gpu.device.is_under_mps(),
        generation: gpu.device.generation(),
        multiprocessors: kernel.multiprocessors,
        resident_ctas: kernel.resident_ctas,
        reserved_ctas: Resources::ctas_reserved_on(gpu.device),
        max_ctas,
        pci: PciPlace::of(&gpu.bus_id),
        p2p_level: allowed.p2p.then(|| allowed.p2p_level.unwrap_or_else(usual_level)),
        is_shm_disabled: !allowed.shm,
    })
}

/// Forgets the peers with which a probe has failed in either direction. Returns whether every rank
/// of the communicator has peer access to every other on its host.
fn keep_proven(
    mapped: &mut Mapped,
    config: &KernelConfig,
    arrivals: &[u64],
    peers: &PeerTable,
) -> bool {
    let has_arrived = |from: u32, at: u32| {
        arrivals[at as usize] >> config.team.partition_point(|&it| it < from) & 1 == 1
    };
    let lost = mapped.arenas.keys().filter(|&&peer| !has_arrived(peers.rank, peer)).min();
    let lost = lost.map(|peer| {
        format!("stores to the GPU of rank {peer} do not arrive, which ACS or an IOMMU can cause")
    });
    if let Some(problem) = mapped.problem.take().or(lost) {
        // Only the first rank with a problem reports it for its team.
        let is_whole =
            |&rank: &u32| config.p2p_peers.iter().all(|&at| at == rank || has_arrived(rank, at));
        if config.team.iter().take_while(|&&it| it < peers.rank).all(is_whole) {
            log::warn_once(format_args!(
                "{}: {problem}. Such pairs use host memory instead",
                peers.name(peers.rank)
            ));
        }
    }
    mapped.arenas.retain(|&peer, _| has_arrived(peers.rank, peer) && has_arrived(peer, peers.rank));
    peers.nodes.hosts().iter().all(|host| {
        host.len() <= LARGEST_TEAM
            && host.iter().all(|&it| arrivals[it as usize].count_ones() as usize == host.len() - 1)
    })
}

impl DeviceComm {
    pub fn gpu(&self) -> gpu::Gpu {
        self.resources.arena.gpu()
    }

    pub fn arena(&self) -> u64 {
        self.resources.arena.as_ptr() as u64
    }

    pub fn has_zero_copy(&self) -> bool {
        self.has_direct_paths
            && !self.suspends
            && (2..=MAX_ZERO_COPY_RANKS).contains(&(self.layout.ranks as usize))
    }

    /// Returns the address of the flag that lets a time-sliced peer's messages go on, or 0.
    pub fn wake_flag_of(&self, peer: u32) -> u64 {
        let page = self.resources.node_page.as_ref().filter(|_| self.suspends);
        page.map_or(0, |it| it.0.on_gpu(&it.contents().wait_flags[peer as usize].after_messages))
    }

    /// Returns the address of scratch with this much room for each CTA, and the bytes between two
    /// CTAs' parts. Those depend only on the buffer, since CTAs may be in different calls.
    pub fn plan_scratch(&self, bytes: u32) -> Result<(u64, u32)> {
        if bytes == 0 {
            return Ok((0, 0));
        }
        let ctas = u64::from(self.layout.plan_ctas);
        let all = (ctas * u64::from(bytes.next_multiple_of(128))) as usize;
        let scratch = lock(&self.resources.plan_scratch).room(self.gpu(), all)?;
        Ok((scratch.start, ((scratch.end - scratch.start) / ctas) as u32))
    }

    pub fn start_proxy(&self, shared: &CommShared) -> Result<ProxyClient> {
        ProxyClient::new(shared, Arc::clone(&self.proxy_status), self.resources.activity())
    }

    fn for_kernel(&self) -> DevComm {
        let Self { resources, rank, .. } = self;
        let page_if = |is_used: bool| resources.node_page.as_ref().filter(|_| is_used);
        let arena_of = |peer: usize| match &self.pinned_arenas {
            Some(pinned) => pinned.of_rank(peer),
            None => self.routes.arenas.get(&(peer as u32)).copied().unwrap_or(self.arena()),
        };
        DevComm {
            arena: self.arena(),
            arenas: std::array::from_fn(arena_of),
            status: resources.status_page.on_gpu(resources.status()),
            wait_flags: page_if(self.suspends)
                .map_or(0, |it| it.0.on_gpu(&it.contents().wait_flags)),
            reg_entries: page_if(self.has_zero_copy())
                .map_or(0, |it| it.0.on_gpu(&it.contents().entries[*rank as usize])),
            timings: resources.timings.as_ref().map_or(0, |it| it.on_gpu(it.at::<u8>(0))),
            rank: *rank,
            ranks: self.layout.ranks,
            areas: self.layout.areas,
            ..DevComm::zeroed()
        }
    }
}

impl fmt::Display for DeviceComm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ctas =
            if self.has_direct_paths { self.layout.direct_ctas } else { self.layout.plan_ctas };
        let mebibytes = self.resources.arena.bytes().div_ceil(1 << 20);
        write!(formatter, "each rank uses up to {ctas} GPU blocks and {mebibytes} MiB")?;
        if self.layout.has_ll128 {
            write!(formatter, "; LL128 is allowed")?;
        }
        if self.suspends {
            write!(formatter, "; ranks take turns on a GPU, so their streams do the waiting")?;
        }
        Ok(())
    }
}

/// Returns every rank's value, or the first rank's problem.
async fn exchange<T: Serialize + DeserializeOwned>(
    own: Result<T>,
    peers: &PeerTable,
    ranks: &mut impl Allgather,
) -> std::result::Result<Vec<T>, SetupError> {
    let garbled = |error: postcard::Error| Error::new(ErrorKind::Internal, error.to_string());
    let own = own.map_err(|problem| {
        let problem = problem.to_string();
        problem[..problem.floor_char_boundary(OUTCOME_BYTES - 8)].to_owned()
    });
    let mut bytes = [0; OUTCOME_BYTES];
    postcard::to_slice(&own, &mut bytes).map_err(garbled)?;
    let all = ranks.all_gather(&bytes).await?;
    let outcomes = (0..).zip(all.chunks(OUTCOME_BYTES)).map(|(rank, bytes)| {
        let outcome: std::result::Result<T, String> =
            postcard::from_bytes(bytes).map_err(garbled)?;
        outcome
            .map_err(|problem| SetupError::Unavailable(format!("{}: {problem}", peers.name(rank))))
    });
    outcomes.collect()
}
