//! Init on the GPU: the ranks agree on a geometry, then allocate their arenas and map each other's.
//!
//! Each step ends with an exchange of outcomes, so either all ranks get an executor or none does.

use rcx_kernels::gpu::layout::{MAX_RANKS, Team};
use rcx_kernels::gpu::{self, Gpu, IpcHandle, Kernel};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::geometry::Geometry;
use super::program::bytes_of;
use super::resources::{Lease, Resources};
use crate::comm::Exchange;
use crate::os::lock;
use crate::service::Roster;
use crate::{Error, ErrorKind};

/// The fewest and the most blocks for a rank with a GPU to itself. Programs make many communicators
/// and keep few of them busy at once, so late ones are not starved.
const BLOCKS_ALONE: (u32, u32) = (16, 64);
/// For ranks that share one, where the limit is the memory's speed and not a link's.
const BLOCKS_SHARED: (u32, u32) = (1, 128);

/// What each rank sends in an exchange.
const NOTE_BYTES: usize = 320;

/// All that a rank's kernels use.
pub(super) struct Opened {
    pub kernel: Kernel,
    pub geometry: Geometry,
    pub resources: Lease,
    /// Those of the other ranks in this process.
    pub neighbours: Vec<Lease>,
}

pub(super) enum Failure {
    /// Why the ranks' kernels cannot work together, so that calls must be relayed.
    Unavailable(String),
    Broken(Error),
}

#[derive(Serialize, Deserialize)]
struct Card {
    uuid: [u8; 16],
    warps_per_block: u32,
    resident_blocks: u32,
    reserved_blocks: u32,
    most_blocks: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct Arena {
    address: u64,
    /// Empty where all ranks are in one process.
    handle: Vec<u8>,
}

pub(super) async fn open(
    gpu: Gpu,
    roster: &Roster,
    ranks: &mut Exchange<'_>,
    most_blocks: Option<u32>,
) -> Result<Opened, Failure> {
    if let Some(obstacle) = obstacle(roster) {
        return Err(Failure::Unavailable(obstacle));
    }
    let kernel = Kernel::load(&gpu);
    let card = kernel.clone().and_then(|kernel| describe(gpu, &kernel, most_blocks));
    let cards = exchange(card, roster, ranks).await?;
    let kernel = kernel.map_err(|error| Failure::Broken(error.into()))?;
    if cards.iter().any(|card| card.warps_per_block != kernel.warps_per_block) {
        return Err(Failure::Unavailable("the ranks have GPUs of different vendors".into()));
    }
    let geometry = Geometry::new(roster.size(), agreed_blocks(&cards), &kernel);

    let is_here = |rank: u32| roster.member(rank).process() == roster.member(roster.rank).process();
    let sharers =
        || (0..).zip(&cards).filter(|(_, it)| it.uuid == cards[roster.rank as usize].uuid);
    let sharers_here = sharers().filter(|&(rank, _)| is_here(rank)).count() as u32;
    let reserved_blocks =
        (geometry.blocks + geometry.pair_blocks) * sharers().count() as u32 / sharers_here;
    let resources = Resources::lease(gpu, &geometry, reserved_blocks);
    let arena =
        resources.clone().and_then(|it| publish(&it, &geometry, !(0..roster.size()).all(is_here)));
    let arenas = exchange(arena, roster, ranks).await?;
    let resources = resources.map_err(|error| Failure::Broken(error.into()))?;

    let mut opened = Opened { kernel, geometry, resources, neighbours: Vec::new() };
    let connected = opened.connect(roster.rank, &arenas, is_here);
    exchange(connected, roster, ranks).await.map(|_| opened)
}

/// Why a communicator with these ranks cannot use device memory, as far as all know at the start.
fn obstacle(roster: &Roster) -> Option<String> {
    if let Some(rank) =
        (0..roster.size()).find(|&rank| roster.member(rank).host != roster.member(0).host)
    {
        Some(format!("{} and {} are on different hosts", roster.name(0), roster.name(rank)))
    } else {
        (roster.size() as usize > MAX_RANKS).then(|| format!("there are over {MAX_RANKS} ranks"))
    }
}

fn describe(gpu: Gpu, kernel: &Kernel, most_blocks: Option<u32>) -> gpu::Result<Card> {
    Ok(Card {
        uuid: gpu.uuid()?,
        warps_per_block: kernel.warps_per_block,
        resident_blocks: kernel.resident_blocks,
        reserved_blocks: Resources::blocks_reserved_on(gpu),
        most_blocks,
    })
}

/// Kernels that wait for each other must all fit on their GPUs at once, beside those of other
/// communicators. So each communicator takes three quarters of what is left, at most.
fn agreed_blocks(cards: &[Card]) -> u32 {
    let offers = cards.iter().map(|card| {
        let sharers = cards.iter().filter(|other| other.uuid == card.uuid).count() as u32;
        let free = card.resident_blocks.saturating_sub(card.reserved_blocks);
        let (least, most) = if sharers == 1 { BLOCKS_ALONE } else { BLOCKS_SHARED };
        let least = least.min(card.resident_blocks / 8);
        let most = card.most_blocks.map_or(most, |limit| limit.min(most));
        (free * 3 / 4 / sharers).max(least).min(most).max(1)
    });
    offers.min().unwrap_or(1)
}

fn publish(resources: &Resources, geometry: &Geometry, exports: bool) -> gpu::Result<Arena> {
    let arena = &resources.arena;
    arena.fill(0, geometry.areas.outbox.offset as usize, &arena.gpu().stream()?)?;
    let handle = if exports { arena.export()?.0.to_vec() } else { Vec::new() };
    Ok(Arena { address: arena.as_ptr() as u64, handle })
}

impl Opened {
    /// Maps the peers' arenas, and tells the kernel where they are.
    fn connect(
        &mut self,
        rank: u32,
        arenas: &[Arena],
        is_here: impl Fn(u32) -> bool,
    ) -> Result<(), String> {
        let Self { geometry, resources, neighbours, .. } = self;
        let gpu = resources.arena.gpu();
        let mut team = Team {
            arenas: [0; MAX_RANKS],
            status: &raw const *resources.status() as u64,
            rank,
            ranks: geometry.ranks,
            broken: 0,
            pair_blocks: geometry.pair_blocks,
            pair_crews: geometry.pair_crews,
            pair_slot_bytes: geometry.pair_slot_bytes,
            areas: geometry.areas,
        };
        for ((peer, arena), address) in (0..).zip(arenas).zip(&mut team.arenas) {
            let unreachable = |error: gpu::Error| {
                format!(
                    "no access to the GPU of rank {peer}; use GPUs with peer access, each visible \
                     to all ranks, or host memory: {error}"
                )
            };
            *address = if is_here(peer) {
                let theirs = Resources::with_arena_at(arena.address).ok_or("a rank gave up")?;
                if theirs.arena.gpu() != gpu {
                    gpu.enable_access_to(&theirs.arena.gpu()).map_err(unreachable)?;
                }
                neighbours.extend((peer != rank).then_some(theirs));
                arena.address
            } else {
                let handle = arena.handle.as_slice().try_into().map_err(|_| "a bad handle")?;
                let imported = gpu.import(IpcHandle(handle)).map_err(unreachable)?;
                let address = imported.as_ptr() as u64;
                lock(&resources.imports).push(imported);
                address
            };
        }
        let uploaded =
            gpu.stream().and_then(|it| resources.arena.upload(0, bytes_of(&[team]), &it));
        uploaded.map_err(|error| error.to_string())
    }
}

/// Every rank's value, or the first rank's problem.
async fn exchange<T: Serialize + DeserializeOwned>(
    own: Result<T, impl ToString>,
    roster: &Roster,
    ranks: &mut Exchange<'_>,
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
        outcome.map_err(|problem| Failure::Unavailable(format!("{}: {problem}", roster.name(rank))))
    });
    outcomes.collect()
}
