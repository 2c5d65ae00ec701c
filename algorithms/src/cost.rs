//! The selector's cost model: how long a schedule should take, from its hops, messages and bytes.
//!
//! It uses only the four basic operations on floats, which give the same bits on every machine, so
//! all ranks rank the candidates alike.

use crate::generate::{CostSummary, Task};
use crate::pipeline::MOST_SPLIT_MESSAGES;
use crate::{Collective, Memory, Request};

/// The bytes of one FIFO, which bound a pass.
const FIFO_BYTES: f64 = 512.0 * 1024.0;

/// What one pass of a schedule puts on one kind of link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traffic {
    /// Messages that follow one another on the longest path.
    pub hops: u32,
    /// Messages that the busiest rank handles.
    pub messages: u32,
    /// Blocks through the busiest rank, or between hosts through the busiest host.
    pub blocks: f64,
}

impl Traffic {
    pub const NONE: Self = Self::new(0, 0, 0.0);

    pub const fn new(hops: u32, messages: u32, blocks: f64) -> Self {
        Self { hops, messages, blocks }
    }

    /// A path on which each hop moves one block.
    pub fn whole_blocks(hops: u32) -> Self {
        Self::new(hops, hops, hops.into())
    }
}

/// The speed of the RDMA links between hosts, in Mb/s each way. Where ranks or hosts differ, these
/// are the slowest one's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RdmaSpeed {
    /// Of the adapters over which one rank stripes.
    pub of_rank: u32,
    /// Of all of a host's adapters.
    pub of_host: u32,
}

impl RdmaSpeed {
    /// Bytes per microsecond for this many ranks of a host, each of which moves `most` at best.
    fn rate(self, ranks: u32, most: f64) -> f64 {
        let [rank, host] = [self.of_rank, self.of_host].map(|it| f64::from(it) / 8.0);
        (f64::from(ranks) * rank.min(most)).min(host)
    }
}

/// A kind of link. Times are in microseconds.
struct LinkCost {
    per_hop: f64,
    per_message: f64,
    bytes_per_microsecond: f64,
}

impl LinkCost {
    /// Returns the cost for this many ranks of a host together, given that of one rank alone.
    fn at(self, speed: RdmaSpeed, ranks: u32) -> Self {
        Self { bytes_per_microsecond: speed.rate(ranks, self.bytes_per_microsecond), ..self }
    }
}

const SHARED_MEMORY: LinkCost =
    LinkCost { per_hop: 0.5, per_message: 0.2, bytes_per_microsecond: 6e3 };
const GPU_PEERS: LinkCost = LinkCost { per_hop: 2.0, per_message: 1.0, bytes_per_microsecond: 1e5 };
const NETWORK: LinkCost = LinkCost { per_hop: 10.0, per_message: 5.0, bytes_per_microsecond: 2e3 };
/// Between GPUs without peer access, through pinned memory.
const PINNED_MEMORY: LinkCost =
    LinkCost { per_hop: 8.0, per_message: 0.3, bytes_per_microsecond: 12e3 };
/// The share of that speed which a rank gets if it receives from several peers at once.
const WITH_SEVERAL_PEERS: f64 = 0.85;
/// Between CPUs over RDMA, where a rank reduces no faster than it does in shared memory.
const RDMA: LinkCost = LinkCost { per_hop: 3.0, per_message: 0.5, ..SHARED_MEMORY };
/// Through one rank's proxy over RDMA. The hop is NCCL's figure for its Simple protocol.
const RDMA_PROXY: LinkCost = LinkCost { per_hop: 14.0, per_message: 1.0, ..GPU_PEERS };
/// Through one rank's proxy over TCP. A host's ranks add up, to the speed of its link.
const PROXY: LinkCost = LinkCost { per_hop: 20.0, per_message: 4.0, bytes_per_microsecond: 4e3 };
/// A call waits for its slowest rail, so each further rail adds this much latency.
const PER_FURTHER_RAIL: f64 = 1.0;
const HOST_LINK_BYTES_PER_MICROSECOND: f64 = 12e3;
/// What the CTAs of a plan take of each chunk in one pass.
const GPU_PASS_BYTES: f64 = 512.0 * 1024.0;
const KERNEL_LAUNCH: f64 = 3.0;
/// One way, over PCIe 4 x16 or one XGMI link.
const SINGLE_LINK_BYTES_PER_MICROSECOND: f64 = 25e3;

/// The link inside a host, and the time to start a call.
fn machine(memory: Memory) -> (LinkCost, f64) {
    match memory {
        Memory::Host => (SHARED_MEMORY, 0.1),
        Memory::Device => (GPU_PEERS, KERNEL_LAUNCH),
    }
}

/// Microseconds for a schedule on GPUs.
pub(crate) fn on_gpus(
    summary: &CostSummary,
    has_peer_access: bool,
    rdma: Option<RdmaSpeed>,
    request: &Request,
) -> f64 {
    let block = request.block_bytes() as f64;
    let message = block * f64::from(summary.widest_message) / f64::from(summary.chunks_per_block);
    let rate = f64::from(summary.rails) * PROXY.bytes_per_microsecond;
    let network = rdma.map_or(
        LinkCost { bytes_per_microsecond: rate.min(HOST_LINK_BYTES_PER_MICROSECOND), ..PROXY },
        |speed| RDMA_PROXY.at(speed, summary.rails),
    );
    // The kernel posts and polls the messages of an op together.
    let peers = LinkCost { per_message: PINNED_MEMORY.per_message, ..GPU_PEERS };
    let share = if summary.most_incoming > 1 { WITH_SEVERAL_PEERS } else { 1.0 };
    let bytes_per_microsecond = share * PINNED_MEMORY.bytes_per_microsecond;
    let inside =
        if has_peer_access { peers } else { LinkCost { bytes_per_microsecond, ..PINNED_MEMORY } };
    let [local, remote] = [(inside, summary.local), (network, summary.remote)].map(|(link, it)| {
        let latency = f64::from(it.hops) * link.per_hop + f64::from(it.messages) * link.per_message;
        (latency, it.blocks * block / link.bytes_per_microsecond)
    });
    let passes = (message / GPU_PASS_BYTES).ceil().max(1.0);
    let (latency, shorter, longer) =
        (local.0 + remote.0, local.1.min(remote.1), local.1.max(remote.1));
    KERNEL_LAUNCH
        + f64::from((summary.rails - 1) * summary.remote.hops.min(1)) * PER_FURTHER_RAIL
        + longer
        + match summary.overlaps || summary.most_messages <= MOST_SPLIT_MESSAGES {
            // The same CTAs serve both kinds of link, so only about half is hidden.
            true => latency + shorter / passes.min(2.0),
            false => latency * passes + shorter,
        }
}

/// Microseconds for a schedule on CPUs.
pub(crate) fn on_cpus(summary: &CostSummary, rdma: Option<RdmaSpeed>, request: &Request) -> f64 {
    let block = request.block_bytes() as f64;
    let chunk = block / f64::from(summary.chunks_per_block);
    let slice = FIFO_BYTES / f64::from((summary.depth + 1) * summary.widest_message);
    let passes = (chunk / slice).ceil().max(1.0);
    let time_on = |link: &LinkCost, traffic: &Traffic| {
        let hops = f64::from(traffic.hops);
        let path = if request.collective.has_root() {
            // Data flows one way, so passes overlap and only the first has to cover the path.
            hops * link.per_hop
                + (hops - 1.0).max(0.0) * chunk.min(slice) / link.bytes_per_microsecond
        } else {
            hops * link.per_hop * passes
        };
        path + f64::from(traffic.messages) * link.per_message * passes
            + traffic.blocks * block / link.bytes_per_microsecond
    };
    let (local, start) = machine(Memory::Host);
    let network = rdma.map_or(NETWORK, |speed| RDMA.at(speed, summary.rails));
    // The ranks of a host take turns in its network stack, or at its adapters.
    let turns = f64::from((summary.rails - 1) * summary.remote.hops.min(1)) * network.per_message;
    start + turns + time_on(&local, &summary.local) + time_on(&network, &summary.remote)
}

/// Microseconds for a direct path of one shot or two.
pub(crate) fn of_direct_path(shots: u32, ranks: u32, memory: Memory, request: &Request) -> f64 {
    let peers = f64::from(ranks - 1);
    let blocks = match request.collective {
        Collective::Broadcast => 1.0,
        _ if shots == 2 => 2.0 * peers / f64::from(ranks),
        _ => peers.max(1.0),
    };
    let (link, start) = machine(memory);
    start
        + f64::from(shots) * link.per_hop
        + blocks * request.block_bytes() as f64 / link.bytes_per_microsecond
}

/// The largest block that one shot reduces faster than two.
pub(crate) fn one_shot_limit(collective: Collective, ranks: u32, memory: Memory) -> u64 {
    match memory {
        // Between two ranks, a second shot moves no fewer bytes.
        Memory::Host if ranks <= 2 => 16 * 1024,
        // Only the root reads, so one shot stays cheap for longer.
        Memory::Host if collective == Collective::Reduce => {
            (96 * 1024 / u64::from(ranks)).min(16 * 1024)
        }
        Memory::Host => 8 * 1024 / u64::from(ranks),
        Memory::Device if ranks <= 2 => 2 * 1024 * 1024,
        Memory::Device if ranks <= 4 => 128 * 1024,
        Memory::Device => 64 * 1024,
    }
}

/// Between GPUs that are not fully connected, a direct path sends half of its bytes through the
/// links in the middle, where a ring loads all links alike but takes more hops.
pub(crate) fn rings_beat_direct_paths(task: &Task, request: &Request) -> bool {
    let ranks = f64::from(task.nodes.ranks());
    // A link in the middle carries this share of what one half of the ranks sends to the other.
    let share = 1.0 / task.rings.len() as f64;
    let across = ranks * ranks / 4.0;
    let (hops, ring_blocks, direct_blocks) = match request.collective {
        Collective::AllReduce => (2.0 * (ranks - 1.0), 2.0 - 2.0 / ranks, 2.0 * across / ranks),
        // The same blocks must cross either way, but a pivot spreads them over both directions.
        Collective::AllToAll => (across, across / 2.0, across),
        _ => (ranks - 1.0, ranks - 1.0, across),
    };
    let saved_bytes = (direct_blocks - ring_blocks) * share * request.block_bytes() as f64;
    saved_bytes / SINGLE_LINK_BYTES_PER_MICROSECOND
        > hops * (GPU_PEERS.per_hop + GPU_PEERS.per_message)
}
