//! Decides at init whether the proxy's FIFOs have their slots in device memory (GPUDirect RDMA) or
//! in pinned memory. It follows NCCL's rules, and trusts only a route that has passed its proof.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rcx_kernels::gpu::Gpu;

use super::Allgather;
use super::gpudirect_proof::prove;
use super::slot_pool::{SlotKind, SlotPool};
use super::user_buffers::UserBuffers;
use crate::base::os::lock;
use crate::base::{log, settings};
use crate::control::{CommShared, PeerTable};
use crate::proxy::{Slots, UserBuffer};
use crate::topology::{Distance, format_cpu_list};
use crate::transport::{GpuMapping, GpuRoute, NetHandle, NetTransport, Rails};
use crate::types::channel::{Lane, NetFifoShape};
use crate::{Error, ErrorKind, Result};

const AMPERE: u32 = 8;
const HOPPER: u32 = 9;

/// A route, or why there is none.
type Found = std::result::Result<GpuRoute, String>;

/// What NCCL's settings say.
struct Settings {
    /// The farthest adapter that touches the GPU's memory while no rail has failed.
    level: Distance,
    /// Whether adapters also read it, for sends.
    reads: Option<bool>,
    allows_dma_buf: bool,
    forces_flush: bool,
    allows_user_buffers: bool,
}

impl Settings {
    fn read() -> Result<Self> {
        // As in NCCL, a negative value means unset.
        let switch = |name| {
            let number = settings::parsed(name, "0 or 1", |it| it.parse::<i64>().ok())?;
            Ok::<_, Error>(number.filter(|&it| it >= 0).map(|it| it > 0))
        };
        let levels = "LOC, PIX, PXB, PHB or SYS";
        let level = settings::parsed("NCCL_NET_GDR_LEVEL", levels, Distance::parse)?;
        Ok(Self {
            level: level.unwrap_or(Distance::Pxb),
            reads: switch("NCCL_NET_GDR_READ")?,
            allows_dma_buf: switch("NCCL_DMABUF_ENABLE")? != Some(false),
            forces_flush: switch("NCCL_NET_FORCE_FLUSH")? == Some(true),
            allows_user_buffers: switch("NCCL_LOCAL_REGISTER")? != Some(false),
        })
    }
}

/// One rank's use of GPUDirect in a communicator.
pub(super) struct GpuDirect {
    /// Or why there is no route.
    pool: std::result::Result<SlotPool, String>,
    buffers: Option<UserBuffers>,
    reads: bool,
    peers: Vec<Peer>,
}

struct Peer {
    has_route: bool,
    /// The adapters that carry this rank's receives from it, and its sends, if all are near enough
    /// and part of the route.
    adapters: [Option<Vec<usize>>; 2],
}

impl GpuDirect {
    /// All ranks call it together. Returns `None` on TCP.
    pub async fn open(
        gpu: Gpu,
        shared: &CommShared,
        ranks: &mut impl Allgather,
    ) -> Result<Option<Self>> {
        let Some(transport) = shared.rdma.get() else { return Ok(None) };
        let Some(rails) = transport.rails() else { return Ok(None) };
        let (settings, peers) = (Settings::read()?, shared.peers());
        let reads = settings.reads.unwrap_or_else(|| reads_by_default(gpu, peers));
        let (found, failures) = find_once(gpu, &**transport, rails, &settings, reads).await;
        warn(&failures, peers, ranks).await?;
        let mut near = found.as_ref().map_or(Vec::new(), |it| it.adapters.clone());
        near.retain(|&it| rails.choice().distance(it) <= settings.level);
        let pool = match found {
            Ok(route) => Ok(SlotPool::new(gpu, route)?),
            Err(reason) => Err(reason),
        };
        let buffers = pool.as_ref().ok().filter(|_| settings.allows_user_buffers).map(|pool| {
            UserBuffers { gpu, route: pool.route.clone(), driver: Arc::clone(&pool.driver) }
        });
        let mut this = Self { pool, buffers, reads, peers: Vec::new() };
        for (has_route, summary) in exchange(this.pool.is_ok(), rails, ranks).await? {
            let adapters = |is_send| {
                let used = rails.adapters_for(&summary, is_send)?;
                let is_near = !used.is_empty() && used.iter().all(|it| near.contains(it));
                Ok::<_, Error>(is_near.then_some(used))
            };
            let adapters = [adapters(false)?, adapters(true)?.filter(|_| reads)];
            this.peers.push(Peer { has_route, adapters });
        }
        Ok(Some(this))
    }

    /// Whether this rank or the peer has a route. Both get the same answer.
    pub fn is_used_with(&self, peer: u32) -> bool {
        self.peers.get(peer as usize).is_some_and(|it| it.has_route || self.pool.is_ok())
    }

    /// Lets the adapters to or from a peer use a large message where it lies, if they can.
    pub async fn register(
        &self,
        shared: &CommShared,
        peer: u32,
        is_send: bool,
        message: Range<usize>,
    ) {
        if let Some((buffers, adapters)) = self.buffers_for(peer, is_send) {
            let rails = shared.rdma.get().and_then(|it| it.rails()).expect("`open` had them");
            buffers.register(rails, message, adapters, is_send).await;
        }
    }

    /// Returns the message's buffer if [`Self::register`] has succeeded for it.
    pub fn registered(
        &self,
        peer: u32,
        is_send: bool,
        message: Range<usize>,
    ) -> Option<Arc<UserBuffer>> {
        let (buffers, adapters) = self.buffers_for(peer, is_send)?;
        buffers.registered(message, adapters, is_send)
    }

    fn buffers_for(&self, peer: u32, is_send: bool) -> Option<(&UserBuffers, &[usize])> {
        let adapters = self.peers[peer as usize].adapters[usize::from(is_send)].as_deref();
        self.buffers.as_ref().zip(adapters)
    }

    /// Chooses, allocates and registers the slots for FIFOs to or from a peer.
    pub async fn slots(
        &mut self,
        shared: &CommShared,
        peer: u32,
        is_send: bool,
        shape: NetFifoShape,
    ) -> Slots {
        // The proxy unpacks LL packets, and a small message would gain less than a flush costs.
        let is_small = shape.is_ll || shape.lane == Lane::Eager;
        let Some(peer) = self.peers.get(peer as usize).filter(|_| !is_small) else {
            return Slots::Pinned;
        };
        match (&mut self.pool, &peer.adapters[usize::from(is_send)]) {
            (Ok(pool), Some(adapters)) => {
                let rails = shared.rdma.get().and_then(|it| it.rails()).expect("`open` had them");
                let kind =
                    SlotKind { bytes: shape.gpu_bytes(), is_send, adapters: adapters.clone() };
                pool.take(rails, kind).await.unwrap_or(Slots::PinnedApart)
            }
            (Err(_), _) if !peer.has_route => Slots::Pinned,
            _ => Slots::PinnedApart,
        }
    }

    /// The device memory that the slots take.
    pub fn gpu_bytes(&self) -> usize {
        self.pool.as_ref().map_or(0, |it| it.bytes)
    }

    /// For example "with GPUDirect through dma-buf and a flush".
    pub fn describe(&self) -> String {
        match &self.pool {
            Ok(SlotPool { route, .. }) => format!(
                "with GPUDirect through {}{}{}",
                name_of(route.mapping),
                if route.needs_flush { " and a flush" } else { "" },
                if self.reads { "" } else { ", for receives only" }
            ),
            Err(reason) => format!("through pinned memory ({reason})"),
        }
    }
}

fn name_of(mapping: GpuMapping) -> &'static str {
    match mapping {
        GpuMapping::DmaBuf => "dma-buf",
        GpuMapping::PeerMemory => "peermem",
    }
}

/// Before Ampere, an adapter's reads are slow while the GPU also talks to others over PCIe.
fn reads_by_default(gpu: Gpu, peers: &PeerTable) -> bool {
    let (own, host) = (peers.rank, &peers.nodes.hosts()[peers.nodes.host_of(peers.rank)]);
    let is_linked = |&other: &u32| {
        let localities = [own, other].map(|it| &peers.info(it).locality);
        other != own && Distance::between(localities, [None; 2]).is_some()
    };
    gpu.generation().is_none_or(|it| it >= AMPERE) || host.len() == 1 || host.iter().any(is_linked)
}

/// Only the lowest rank with failures prints them, since a job's hosts tend to fail alike.
async fn warn(failures: &[String], peers: &PeerTable, ranks: &mut impl Allgather) -> Result<()> {
    let all = ranks.all_gather(&[u8::from(!failures.is_empty())]).await?;
    let failed = Vec::from_iter((0..).zip(all).filter(|it| it.1 != 0).map(|it: (u32, u8)| it.0));
    if failed.first() == Some(&peers.rank) {
        let others = match &failed[1..] {
            [] => String::new(),
            others => format!(" (and {} more: {})", others.len(), format_cpu_list(others)),
        };
        for failure in failures {
            log::warn(format_args!("{}{others}: {failure}", peers.name(peers.rank)));
        }
    }
    Ok(())
}

/// Returns what each rank has and says of its adapters, or nothing if no rank has a route.
async fn exchange(
    has_route: bool,
    rails: &dyn Rails,
    ranks: &mut impl Allgather,
) -> Result<Vec<(bool, NetHandle)>> {
    let garbled = |error: postcard::Error| Error::new(ErrorKind::Internal, error.to_string());
    let mut own = postcard::to_stdvec(&(has_route, rails.summary())).map_err(garbled)?;
    let heads = ranks.all_gather(bytemuck::bytes_of(&[has_route.into(), own.len() as u32])).await?;
    let heads: Vec<[u32; 2]> = heads.chunks(8).map(bytemuck::pod_read_unaligned).collect();
    if heads.iter().all(|it| it[0] == 0) {
        return Ok(Vec::new());
    }
    own.resize(heads.iter().map(|it| it[1] as usize).max().unwrap_or(0), 0);
    let all = ranks.all_gather(&own).await?;
    all.chunks(own.len()).map(|it| postcard::from_bytes(it).map_err(garbled)).collect()
}

/// Also returns what has failed. Later communicators of the process take the first one's result.
async fn find_once(
    gpu: Gpu,
    transport: &dyn NetTransport,
    rails: &dyn Rails,
    settings: &Settings,
    reads: bool,
) -> (Found, Vec<String>) {
    type Key = (Gpu, String, bool);
    static KNOWN: Mutex<Vec<(Key, Found)>> = Mutex::new(Vec::new());
    let key = (gpu, transport.name(), reads);
    if let Some((_, found)) = lock(&KNOWN).iter().find(|it| it.0 == key) {
        return (found.clone(), Vec::new());
    }
    let mut failures = Vec::new();
    let found = find(gpu, rails, settings, reads, &mut failures).await;
    lock(&KNOWN).push((key, found.clone()));
    (found, failures)
}

/// Returns the first route that all of the rank's nearest adapters prove. It also has the others
/// that do, however far they are if a connection may move to them: the alternative there is a copy
/// by the driver, which can deadlock with the program's work.
async fn find(
    gpu: Gpu,
    rails: &dyn Rails,
    settings: &Settings,
    reads: bool,
    warnings: &mut Vec<String>,
) -> Found {
    let (choice, level) = (rails.choice(), settings.level);
    let distance = choice.distance(choice.nearest()[0]);
    if distance > level {
        return Err(format!("the adapter is at {distance}, and NCCL_NET_GDR_LEVEL is {level}"));
    }
    if !gpu.supports_rdma() {
        return Err("the GPU has no GPUDirect".into());
    }
    let is_offered = |&mapping: &GpuMapping| {
        (mapping != GpuMapping::DmaBuf || settings.allows_dma_buf && gpu.supports_dma_buf())
            && choice.nearest().iter().all(|&it| rails.takes(it, mapping))
    };
    let mappings = [GpuMapping::DmaBuf, GpuMapping::PeerMemory].into_iter().filter(is_offered);
    let mappings = Vec::from_iter(mappings);
    for (index, &mapping) in mappings.iter().enumerate() {
        let is_allowed = |&it: &usize| {
            (choice.distance(it) <= level || rails.fails_over()) && rails.takes(it, mapping)
        };
        let adapters = Vec::from_iter(choice.fast().filter(is_allowed));
        // Hopper orders an adapter's writes before the CPU's, unless those come over Grace's own
        // link.
        let needs_flush = gpu.generation().is_none_or(|it| it < HOPPER)
            || cfg!(target_arch = "aarch64")
            || settings.forces_flush
            || adapters.iter().any(|&it| rails.forces_flush(it));
        let mut route = GpuRoute { mapping, adapters, needs_flush };
        let failures = prove(gpu, rails, &route, reads).await;
        let Some((adapter, cause)) = failures.iter().find(|it| choice.nearest().contains(&it.0))
        else {
            route.adapters.retain(|&it| failures.iter().all(|failure| failure.0 != it));
            return Ok(route);
        };
        warnings.push(format!(
            "GPUDirect through {} fails on {}: {cause}; check PCI ACS and the IOMMU. It {}",
            name_of(mapping),
            rails.adapter_name(*adapter),
            match mappings.get(index + 1) {
                Some(&next) => format!("tries {}", name_of(next)),
                None => "uses pinned memory, which is slower".into(),
            }
        ));
    }
    Err(match mappings.is_empty() {
        true => "neither dma-buf nor peermem is available".into(),
        false => "GPUDirect failed its test".into(),
    })
}
