//! How many CTAs a communicator's kernels use, and how its arena is divided among them. The arena
//! is the device memory that a rank allocates at init and that its peers map.
//!
//! Sizes count *rows*, one vector for each thread of a CTA, so that they follow the size of a CTA.
//! Nothing here grows with the communicator: the regions of a team share a fixed budget.

use rcx_algorithms::NodeMap;
use rcx_kernels::gpu::abi::{
    Area, Areas, ConnState, Counters, DIRECT_LAG, DevComm, LINE_LANES, LineTest, MAILBOX_BYTES,
    MAX_DIRECT_RANKS, MAX_P2P_FIFOS, MAX_ZERO_COPY_RANKS, RegAddrs, VECTOR,
};

use super::config::{KernelConfig, LARGEST_TEAM};
use super::region::Region;
use crate::types::channel::Traffic;

const LINE: u32 = 128;
/// An arena has whole pages to itself, since a legacy IPC handle shares whole pages.
const PAGE: u32 = 2 << 20;
/// The LL buffer grows with the rows of all its CTAs, times the ranks.
const MOST_LL_ROWS_TIMES_RANKS: u32 = 128;
/// One CTA takes longer for more rows of packets than this, times the ranks, than for a fence.
const MOST_LL_ROWS_SENT: u32 = 8;
/// Larger teams get smaller regions.
const LARGEST_SMALL_TEAM: u32 = 8;
const _: () = assert!(LARGEST_TEAM <= MAX_DIRECT_RANKS);
/// How many connection states fit into the arena.
pub(super) const CONN_STATES: u32 = 4096;

/// The offsets and sizes within an arena, which are the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct ArenaLayout {
    pub ranks: u32,
    /// The bytes that a CTA moves with one instruction.
    pub row_bytes: u32,
    /// The bytes in a line of the LL128 protocol.
    pub line_bytes: u32,
    /// Whether the regions have slots for LL128, and after init whether its test has passed.
    pub has_ll128: bool,
    /// 0 unless all ranks try peer access with each other.
    pub direct_ctas: u32,
    /// What a CTA of a direct path can stage in one step.
    pub staging_slot_bytes: u32,
    pub ll_ctas: u32,
    /// The rows of a block that each of those CTAs can take.
    pub ll_rows: u32,
    pub plan_ctas: u32,
    /// For a launch of sends and receives alone.
    pub p2p_ctas: u32,
    /// The ranks in the largest team.
    pub team_size: u32,
    pub has_rdma: bool,
    pub areas: Areas,
    /// The offset of the peer-access test: the owner's token, then a word for each rank of the team
    /// to copy it to.
    pub probe_offset: u32,
    pub line_test_offset: u32,
    pub states_offset: u32,
    /// An arena that no peer maps ends here.
    pub private_bytes: u32,
    pub bytes: u32,
    /// For each kind of [`Traffic`]: the shape of its regions, and the offset of the first.
    regions: [(Region, u32); 2],
}

impl ArenaLayout {
    /// Takes the threads of a CTA and of a warp.
    pub fn new(config: &KernelConfig, nodes: &NodeMap, (threads, lanes): (u32, u32)) -> Self {
        let (ranks, row_bytes, ctas) = (nodes.ranks(), threads * VECTOR, config.ctas);
        let largest_host = nodes.hosts().iter().map(Vec::len).max().unwrap_or(1);
        let team = largest_host.min(LARGEST_TEAM) as u32;
        let is_small_team = team <= LARGEST_SMALL_TEAM;
        let direct = |ctas: u32| if config.is_one_team { ctas } else { 0 };
        let direct_ctas = direct(ctas * config.waves);
        let ll_ctas = if config.is_time_sliced {
            0
        } else {
            direct(ctas).min(MOST_LL_ROWS_TIMES_RANKS / ranks)
        };
        let ll_rows = (MOST_LL_ROWS_SENT / ranks)
            .min(MOST_LL_ROWS_TIMES_RANKS / (ll_ctas * ranks).max(1))
            .max(1);
        let plan_ctas = ctas.min((128 / team).max(8)).min(32);
        let p2p_ctas = ctas.min(if is_small_team { MAX_P2P_FIFOS } else { MAX_P2P_FIFOS / 2 });

        // Without direct paths, the plans carry all collectives and get those paths' memory too.
        let (plan_budget, p2p_budget) = match is_small_team {
            true => (if direct_ctas > 0 { 2688 } else { 3584 }, 1792),
            false => (if direct_ctas > 0 { 720 } else { 1920 }, 960),
        };
        // A region bounds the messages to other hosts too, and RDMA's many CTAs would make it small.
        let plan_budget = if config.has_rdma { 2 * plan_budget } else { plan_budget };
        let rows =
            |budget: u32, ctas: u32, most: u32| (budget / ctas / (team - 1).max(1)).clamp(2, most);
        let plan_rows = rows(plan_budget, plan_ctas, 128);
        let for_plans = Region {
            fifos: 64,
            slots: 128,
            ll_bytes: (plan_rows / 4).clamp(1, 8) * row_bytes,
            ll128_bytes: if config.may_use_ll128 {
                (plan_rows / 4).clamp(1, 32) * row_bytes
            } else {
                0
            },
            simple_bytes: plan_rows * row_bytes,
        };
        let simple_bytes = rows(p2p_budget, p2p_ctas, 128) * row_bytes;
        let for_p2p = Region { fifos: 1, slots: 4, ll_bytes: 0, ll128_bytes: 0, simple_bytes };

        // A step must take longer than its flag does to travel.
        let (staging_slots, slot_rows) = match config.is_time_sliced {
            true => (2, 8),
            false => (2 * DIRECT_LAG, if is_small_team && ctas <= 16 { 16 } else { 8 }),
        };
        let zero_copy_ctas = if ranks as usize <= MAX_ZERO_COPY_RANKS { direct_ctas } else { 0 };

        let mut end = size_of::<DevComm>() as u32;
        let mut area = |parts: u32, bytes_per_cta: u32| {
            let offset = end.next_multiple_of(LINE);
            end = offset + parts * bytes_per_cta;
            Area { offset, bytes_per_cta }
        };
        let counters = area(direct_ctas.max(plan_ctas), size_of::<Counters>() as u32);
        let states_offset = area(CONN_STATES, size_of::<ConnState>() as u32).offset;
        let probe_offset = area(1 + team, 8).offset;
        let line_test_offset = area(1, size_of::<LineTest>() as u32).offset;
        let for_each_rank = |bytes: u32| (direct(ranks) * bytes).next_multiple_of(LINE);
        let areas = Areas {
            counters,
            arrivals: area(direct_ctas, for_each_rank(8)),
            signatures: area(2, for_each_rank(MAILBOX_BYTES)),
            reg_addrs: area(zero_copy_ctas, for_each_rank(size_of::<RegAddrs>() as u32)),
            ll_buf: area(ll_ctas, for_each_rank(4 * ll_rows * row_bytes)),
            staging_buf: area(direct_ctas, staging_slots * slot_rows * row_bytes),
        };
        let regions = [(for_plans, plan_ctas), (for_p2p, p2p_ctas)]
            .map(|(region, ctas)| (region, area((team - 1) * ctas, region.bytes()).offset));
        Self {
            ranks,
            row_bytes,
            line_bytes: lanes.min(LINE_LANES) * VECTOR,
            has_ll128: config.may_use_ll128,
            direct_ctas,
            staging_slot_bytes: slot_rows * row_bytes,
            ll_ctas,
            ll_rows,
            plan_ctas,
            p2p_ctas,
            team_size: team,
            has_rdma: config.has_rdma,
            areas,
            probe_offset,
            line_test_offset,
            states_offset,
            private_bytes: regions[0].1,
            bytes: end.next_multiple_of(PAGE),
            regions,
        }
    }

    pub fn region(&self, traffic: Traffic) -> Region {
        self.regions[traffic as usize].0
    }

    /// The regions that one rank has for one peer.
    pub fn regions_per_peer(&self, traffic: Traffic) -> u32 {
        match traffic {
            Traffic::Collectives => self.plan_ctas,
            Traffic::P2p => self.p2p_ctas,
        }
    }

    /// Where the arena of a team's member `owner` has its first region for member `other`.
    pub fn region_offset(&self, traffic: Traffic, owner: usize, other: usize) -> u64 {
        let (region, first) = self.regions[traffic as usize];
        let earlier = (other - usize::from(other > owner)) as u32 * self.regions_per_peer(traffic);
        (first + earlier * region.bytes()).into()
    }
}

/// Returns the CTAs for `bytes`, at `each` bytes per CTA: at least one, and at most `most`.
pub(super) fn ctas_for(bytes: u64, each: u32, most: u32) -> u32 {
    bytes.div_ceil(each.into()).clamp(1, most.into()) as u32
}

#[cfg(test)]
mod tests {
    use super::super::config::tests::infos;
    use super::*;

    fn bytes(hosts: u32, per_host: u32) -> u32 {
        let nodes = NodeMap::uniform(hosts, per_host);
        let mut infos = infos((0..hosts * per_host).map(|it| it as u8), false);
        (0..)
            .zip(&mut infos)
            .for_each(|(rank, it): (u64, _)| it.uuid[..8].copy_from_slice(&rank.to_le_bytes()));
        ArenaLayout::new(
            &KernelConfig::new(&infos, &nodes, 0, |_, _| None, None),
            &nodes,
            (512, 32),
        )
        .bytes
    }

    #[test]
    fn an_arena_for_16_ranks_leaves_room_for_the_rest_within_32_mb() {
        assert!(bytes(1, 16) <= 28 << 20, "{}", bytes(1, 16));
    }

    #[test]
    fn an_arena_does_not_grow_with_the_communicator() {
        assert_eq!([bytes(8, 8), bytes(80, 8)], [bytes(2, 8); 2]);
        assert_eq!(bytes(1, 640), bytes(2, 64));
        assert!((1..=64).all(|ranks| bytes(1, ranks).max(bytes(2, ranks)) <= 64 << 20));
    }
}
