//! Init on the GPU: the ranks come to terms, then allocate their arenas and map each other's.
//!
//! Each step ends with an exchange of outcomes, so either all ranks get an executor or none does.

use std::sync::Mutex;

use rcx_kernels::gpu::layout::{MAX_RANKS, Team};
use rcx_kernels::gpu::{self, Gpu, IpcHandle, Kernel};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::commons::Commons;
use super::geometry::{Geometry, Mode};
use super::listings::Listings;
use super::program::bytes_of;
use super::resources::{Lease, Resources};
use super::terms::{Card, Terms};
use crate::base::os::lock;
use crate::base::{log, settings};
use crate::comm::BootstrapColl;
use crate::control::{CommShared, PeerTable};
use crate::transport::COMMONS_CHANNEL;
use crate::{Error, ErrorKind};

/// What each rank sends in an exchange.
const NOTE_BYTES: usize = 320;

/// All that a rank's kernels use.
pub(super) struct Opened {
    pub kernel: Kernel,
    pub geometry: Geometry,
    /// The communicator's ranks that are in this rank's team, and its place among them.
    pub team: Vec<u32>,
    pub rank: u32,
    pub resources: Lease,
    /// Those of the other ranks in this process.
    pub neighbours: Vec<Lease>,
}

pub(super) enum Failure {
    /// What all ranks have heard from the first that could not go on.
    Unavailable(String),
    Broken(Error),
}

#[derive(Serialize, Deserialize)]
struct Arena {
    address: u64,
    /// Empty where the whole team is in one process.
    handle: Vec<u8>,
}

pub(super) async fn open(
    gpu: Gpu,
    shared: &CommShared,
    ranks: &mut BootstrapColl<'_>,
    most_blocks: Option<u32>,
) -> Result<Opened, Failure> {
    let peers = shared.peers();
    let kernel = Kernel::load(&gpu);
    let card = kernel.clone().and_then(|kernel| describe(gpu, &kernel, peers, most_blocks));
    let cards = exchange(card, peers, ranks).await?;
    let kernel = kernel.map_err(|error| Failure::Broken(error.into()))?;
    let terms = |has_peer_access| Terms::new(&cards, &peers.nodes, peers.rank, has_peer_access);
    match form_team(gpu, kernel, terms(true), shared, ranks).await {
        Err(Failure::Unavailable(reason)) => {
            if peers.rank == 0 {
                log::warn_once(format_args!("{reason}. GPU calls go through host memory instead"));
            }
            form_team(gpu, kernel, terms(false), shared, ranks).await
        }
        outcome => outcome,
    }
}

fn describe(
    gpu: Gpu,
    kernel: &Kernel,
    peers: &PeerTable,
    most_blocks: Option<u32>,
) -> gpu::Result<Card> {
    Ok(Card {
        uuid: gpu.uuid()?,
        process: peers.info(peers.rank).process(),
        is_concurrent: gpu.is_under_mps(),
        warps_per_block: kernel.warps_per_block,
        multiprocessors: kernel.multiprocessors,
        resident_blocks: kernel.resident_blocks,
        reserved_blocks: Resources::blocks_reserved_on(gpu),
        most_blocks,
        stands_in_for_vendor: settings::stands_in_for_vendor(),
    })
}

async fn form_team(
    gpu: Gpu,
    kernel: Kernel,
    Terms { team, mode, blocks, sharers }: Terms,
    shared: &CommShared,
    ranks: &mut BootstrapColl<'_>,
) -> Result<Opened, Failure> {
    let peers = shared.peers();
    let geometry = Geometry::new(
        team.len() as u32,
        blocks,
        mode,
        kernel.threads_per_block,
        kernel.warps_per_block,
    );
    let rank = team.partition_point(|&it| it < peers.rank) as u32;
    let own_process = peers.info(peers.rank).process();
    let is_here: Vec<bool> =
        team.iter().map(|&it| peers.info(it).process() == own_process).collect();

    let commons = match geometry.parks() || geometry.has_zero_copy() {
        true => Some(
            shared
                .connector(None)
                .share_on_host(c"rcx-commons", COMMONS_CHANNEL, Commons::BYTES)
                .await
                .map_err(Failure::Broken)?,
        ),
        false => None,
    };
    let reserved_blocks = (blocks + geometry.pair_blocks) * sharers;
    let resources = commons
        .map(|it| Commons::new(gpu, it))
        .transpose()
        .and_then(|commons| Resources::lease(gpu, &geometry, reserved_blocks, commons));
    let arena =
        resources.clone().and_then(|it| Ok(publish(&it, &geometry, is_here.contains(&false))?));
    let arenas = exchange(arena, peers, ranks).await?;
    let resources = resources.map_err(Failure::Broken)?;

    let mut opened = Opened { kernel, geometry, team, rank, resources, neighbours: Vec::new() };
    let connected = opened.connect(&arenas, &is_here);
    if geometry.has_zero_copy() {
        opened.resources.listings.get_or_init(|| Mutex::new(Listings::new(gpu, rank, is_here)));
    }
    exchange(connected, peers, ranks).await.map(|_| opened)
}

fn publish(resources: &Resources, geometry: &Geometry, exports: bool) -> gpu::Result<Arena> {
    let arena = &resources.arena;
    arena.fill(0, geometry.areas.outbox.offset as usize, &arena.gpu().stream()?)?;
    let handle = if exports { arena.export()?.0.to_vec() } else { Vec::new() };
    Ok(Arena { address: arena.as_ptr() as u64, handle })
}

impl Opened {
    pub fn gpu(&self) -> Gpu {
        self.resources.arena.gpu()
    }

    pub fn ferries(&self) -> bool {
        self.geometry.mode == Mode::Ferrying
    }

    /// Maps the team's arenas, and tells the kernel where they are.
    fn connect(&mut self, arenas: &[Arena], is_here: &[bool]) -> Result<(), String> {
        let gpu = self.gpu();
        let mut team = self.describe_team();
        for (index, &peer) in self.team.iter().enumerate() {
            let arena = &arenas[peer as usize];
            let unreachable = |error: gpu::Error| {
                format!(
                    "no access to the GPU of rank {peer} ({error}); for speed, use GPUs with peer \
                     access, each visible to all ranks"
                )
            };
            team.arenas[index] = if is_here[index] {
                let theirs = Resources::with_arena_at(arena.address).ok_or("a rank gave up")?;
                if theirs.arena.gpu() != gpu {
                    gpu.enable_access_to(&theirs.arena.gpu()).map_err(unreachable)?;
                }
                self.neighbours.extend((index as u32 != self.rank).then_some(theirs));
                arena.address
            } else {
                let handle = arena.handle.as_slice().try_into().map_err(|_| "a bad handle")?;
                let imported = gpu.import(IpcHandle(handle)).map_err(unreachable)?;
                let address = imported.as_ptr() as u64;
                lock(&self.resources.imports).push(imported);
                address
            };
        }
        let arena = &self.resources.arena;
        let uploaded = gpu.stream().and_then(|it| arena.upload(0, bytes_of(&[team]), &it));
        uploaded.map_err(|error| error.to_string())
    }

    /// All but the arenas.
    fn describe_team(&self) -> Team {
        let Self { geometry, resources, rank, .. } = self;
        let commons_if = |is_used: bool| resources.commons.as_ref().filter(|_| is_used);
        Team {
            arenas: [0; MAX_RANKS],
            status: resources.status_page.on_gpu(resources.status()),
            gates: commons_if(geometry.parks()).map_or(0, |it| it.0.on_gpu(&it.contents().gates)),
            listings: commons_if(geometry.has_zero_copy())
                .map_or(0, |it| it.0.on_gpu(&it.contents().listings[*rank as usize])),
            rank: *rank,
            ranks: geometry.ranks,
            broken: 0,
            blocks_left: 0,
            blocked_message: 0,
            pair_blocks: geometry.pair_blocks,
            pair_crews: geometry.pair_crews,
            pair_slot_bytes: geometry.pair_slot_bytes,
            areas: geometry.areas,
            lent: Default::default(),
        }
    }
}

/// Every rank's value, or the first rank's problem.
async fn exchange<T: Serialize + DeserializeOwned>(
    own: Result<T, impl ToString>,
    peers: &PeerTable,
    ranks: &mut BootstrapColl<'_>,
) -> Result<Vec<T>, Failure> {
    let garbled = |error: postcard::Error| {
        Failure::Broken(Error::new(ErrorKind::Internal, error.to_string()))
    };
    let own = own.map_err(|problem| {
        let problem = problem.to_string();
        problem[..problem.floor_char_boundary(NOTE_BYTES - 8)].to_owned()
    });
    let mut note = [0; NOTE_BYTES];
    postcard::to_slice(&own, &mut note).map_err(garbled)?;
    let notes = ranks.all_gather(&note).await.map_err(Failure::Broken)?;
    let outcomes = (0..).zip(notes.chunks(NOTE_BYTES)).map(|(rank, note)| {
        let outcome: Result<T, String> = postcard::from_bytes(note).map_err(garbled)?;
        outcome.map_err(|problem| Failure::Unavailable(format!("{}: {problem}", peers.name(rank))))
    });
    outcomes.collect()
}
