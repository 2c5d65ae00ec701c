//! What the ranks' GPUs allow: who can form a team, how kernels wait, and on how many blocks.
//!
//! It is a pure function of the cards that all ranks have, so all come to the same terms.

use std::collections::HashMap;

use rcx_algorithms::NodeMap;
use rcx_kernels::gpu::layout::{CELLS, FERRY_BLOCKS, MAX_RANKS};
use serde::{Deserialize, Serialize};

use super::geometry::Mode;

/// The fewest and the most blocks for a rank with a GPU to itself. Programs make many communicators
/// and keep few of them busy at once, so late ones are not starved.
const BLOCKS_ALONE: (u32, u32) = (16, 64);
/// For ranks that share one, where the limit is the memory's speed and not a link's.
const BLOCKS_SHARED: (u32, u32) = (1, 128);
/// For all ranks on a GPU together, in a program that expects NCCL's modest share of it. Frameworks
/// compute during their collectives, and a matrix product cannot use a multiprocessor with a block.
const BLOCKS_BESIDE_COMPUTE: u32 = 48;
/// Kernels that park need not be resident, and every round costs a change of process.
const PARKING_WAVES: u32 = 8;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Card {
    pub uuid: [u8; 16],
    pub process: u64,
    /// Whether other processes' kernels can run beside this one's.
    pub is_concurrent: bool,
    pub warps_per_block: u32,
    pub multiprocessors: u32,
    pub resident_blocks: u32,
    pub reserved_blocks: u32,
    pub most_blocks: Option<u32>,
    pub stands_in_for_vendor: bool,
}

#[derive(Debug)]
pub(super) struct Terms {
    /// The ranks whose kernels work with this rank's, itself included.
    pub team: Vec<u32>,
    pub mode: Mode,
    /// That must be resident at once.
    pub blocks: u32,
    /// The ranks on this GPU whose kernels run beside this rank's, for each in its process.
    pub sharers: u32,
}

impl Terms {
    /// `has_peer_access` is assumed at first, and denied once mapping has failed.
    pub fn new(cards: &[Card], layout: &NodeMap, rank: u32, has_peer_access: bool) -> Self {
        let mut first_on_gpu = HashMap::new();
        let takes_turns = cards.iter().any(|card| {
            let first = *first_on_gpu.entry(card.uuid).or_insert(card);
            first.process != card.process && !(first.is_concurrent && card.is_concurrent)
        });
        let place = |card: &Card| (card.uuid, takes_turns.then_some(card.process));
        let mut sharers: HashMap<_, u32> = HashMap::new();
        cards.iter().for_each(|card| *sharers.entry(place(card)).or_default() += 1);
        let blocks = cards.iter().map(|card| offer(card, sharers[&place(card)])).min().unwrap_or(1);

        let (hosts, own) = (layout.hosts(), &cards[rank as usize]);
        let neighbours = &hosts[layout.host_of(rank)];
        let can_map =
            has_peer_access && cards.iter().all(|it| it.warps_per_block == own.warps_per_block);
        let has_rails = !takes_turns
            && (2..=CELLS as usize).contains(&neighbours.len())
            && hosts.iter().all(|it| it.len() == neighbours.len());
        let (team, mode, blocks) = if can_map && hosts.len() == 1 && cards.len() <= MAX_RANKS {
            let is_limited = cards.iter().any(|it| it.most_blocks.is_some());
            let waves = if is_limited { 1 } else { PARKING_WAVES };
            (
                neighbours.clone(),
                if takes_turns { Mode::Parking { waves } } else { Mode::Spinning },
                blocks,
            )
        } else if can_map && has_rails {
            (neighbours.clone(), Mode::Ferrying, blocks)
        } else {
            (vec![rank], Mode::Ferrying, blocks.min(FERRY_BLOCKS as u32))
        };
        let here = cards.iter().filter(|it| (it.uuid, it.process) == (own.uuid, own.process));
        Self { team, mode, blocks, sharers: sharers[&place(own)].div_ceil(here.count() as u32) }
    }
}

/// Kernels that wait for each other must all fit on their GPUs at once, beside those of other
/// communicators. So each communicator takes three quarters of what is left, at most.
fn offer(card: &Card, sharers: u32) -> u32 {
    let free = card.resident_blocks.saturating_sub(card.reserved_blocks);
    let (least, most) = if sharers == 1 { BLOCKS_ALONE } else { BLOCKS_SHARED };
    let least = least.min(card.resident_blocks / 8);
    let usual = card.stands_in_for_vendor.then_some(BLOCKS_BESIDE_COMPUTE / sharers);
    let most = card.most_blocks.or(usual).map_or(most, |limit| limit.min(most));
    (free * 3 / 4 / sharers).max(least).min(most).min(leaving_room(card, sharers)).max(1)
}

/// Blocks are spread over all multiprocessors, and a program's kernel may need a whole one. So on a
/// shared GPU, the ranks that wait must leave some empty for the one that is still computing.
fn leaving_room(card: &Card, sharers: u32) -> u32 {
    // A fifth of what is reserved is for messages, which seldom wait beside a large collective.
    let waiting = card.reserved_blocks * 4 / 5 / sharers * (sharers - 1);
    let room = (card.multiprocessors * 15 / 16).saturating_sub(waiting);
    (room * 15 / 16).checked_div(sharers - 1).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cards(gpus: &[u8], is_concurrent: bool) -> Vec<Card> {
        let card = |(process, &gpu)| Card {
            uuid: [gpu; 16],
            process,
            is_concurrent,
            warps_per_block: 8,
            multiprocessors: 132,
            resident_blocks: 264,
            reserved_blocks: 0,
            most_blocks: None,
            stands_in_for_vendor: false,
        };
        (0..).zip(gpus).map(card).collect()
    }

    #[test]
    fn kernels_park_only_where_processes_take_turns_on_a_gpu() {
        let mode = |gpus, mps| Terms::new(&cards(gpus, mps), &NodeMap::uniform(1, 3), 0, true).mode;
        assert_eq!(mode(&[0, 1, 2], false), Mode::Spinning);
        assert_eq!(mode(&[0, 1, 1], true), Mode::Spinning);
        assert_eq!(mode(&[0, 1, 1], false), Mode::Parking { waves: PARKING_WAVES });
    }

    #[test]
    fn ranks_that_wait_in_two_communicators_leave_multiprocessors_empty() {
        for sharers in 2..=8 {
            let mut card = cards(&[0], true).remove(0);
            let first = offer(&card, sharers);
            card.reserved_blocks = (first + first.div_ceil(4)) * sharers;
            let waiting = (first + offer(&card, sharers)) * (sharers - 1);
            assert!(first >= 16 && waiting <= 132 - 8, "{sharers}: {first}, {waiting}");
        }
    }

    #[test]
    fn a_program_for_nccl_gets_fewer_blocks_unless_it_asks() {
        let card = Card { stands_in_for_vendor: true, ..cards(&[0], true).remove(0) };
        assert_eq!([1, 2].map(|sharers| offer(&card, sharers)), [48, 24]);
        assert_eq!(offer(&Card { most_blocks: Some(60), ..card }, 1), 60);
    }

    #[test]
    fn hosts_form_teams_only_if_they_are_alike_and_have_peer_access() {
        let team = |hosts: [u32; 4], access| {
            let terms =
                Terms::new(&cards(&[0, 1, 2, 3], false), &NodeMap::new(hosts.into()), 3, access);
            assert_eq!(terms.mode, Mode::Ferrying);
            terms.team
        };
        assert_eq!(team([0, 1, 0, 1], true), [1, 3]);
        assert_eq!(team([0, 1, 0, 1], false), [3]);
        assert_eq!(team([0, 1, 1, 1], true), [3]);
        assert_eq!(team([0, 0, 0, 0], false), [3]);
    }
}
